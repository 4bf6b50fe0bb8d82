"""`Surface`, the result of `landscape`. Reports load and plot it, so this module must not import torch."""

import math
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import PlainValidator

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import CorruptFileError, InputError
from sharpscape.core.validation import PositiveFloat, validate_value
from sharpscape.engine.execution import Execution
from sharpscape.losses.options import BatchNormMode
from sharpscape.measures.landscape import hdf5
from sharpscape.measures.landscape.config import PlotQuantity, PlotStyle, SurfaceKind
from sharpscape.measures.landscape.disc_maximum import DiscMaximum, find_disc_maximum
from sharpscape.measures.landscape.panel import Panel
from sharpscape.measures.sharpness.config import DEFAULTS as SHARPNESS_DEFAULTS
from sharpscape.measures.sharpness.config import Variant
from sharpscape.storage.files import require_file
from sharpscape.storage.records import read_record, write_record
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys, from_record, to_json_value

if TYPE_CHECKING:
    from sharpscape.rendering.figures import StyledFigure

# Maxima over MPI ranks and `nan_to_num` turn a value that is not finite into one of these.
_OVERFLOW_VALUES = (float(np.finfo(np.float32).max), float(np.finfo(np.float64).max), math.inf)
_ACCURACY_OVERFLOW_THRESHOLD = 1e30  # below each of those after its conversion from percent
_END_TOLERANCE = 1e-9  # of α at the two ends of a line, for rounding in a given axis


def _parse_array(value: object) -> Floats:
    return np.array(validate_value("array", value, list[float] | list[list[float]]), float)


FloatArray = Annotated[Floats, PlainValidator(_parse_array)]


@declare_keys(
    "alphas",
    "betas",
    "loss",
    "accuracy",
    "stderr",
    "kind",
    "path",
    "explained",
    "eigenvalues",
    "examples",
    "settings",
    "execution",
    "notes",
    "data_digest",
)
@dataclass(frozen=True, eq=False, repr=False)
class Surface(Result):
    """The loss on a plane or a line through a model's weights.

    Attributes:
        alphas: The values along the first direction.
        betas: The values along the second direction, or None on a line.
        loss: `loss[i, j]` is at `alphas[i]`, `betas[j]`. NaN marks a point that is not computed yet.
        accuracy: The accuracy at each point, for a classifier.
        stderr: The standard error of each loss, if it is from a sample.
        kind: How the directions were chosen.
        path: The (α, β) of each checkpoint.
        explained: Each axis's fraction of a trajectory's variance.
        eigenvalues: The Hessian's eigenvalue along each axis.
        examples: The number of examples at each point.
        settings: The options that define the directions, and `batch_norm` unless it is "running".
        execution: How the losses were computed.
        notes: Sentences on what else the values depend on.
        data_digest: A hash of the examples, if they were in memory and `out` was given.
    """

    alphas: FloatArray
    betas: FloatArray | None
    loss: FloatArray
    accuracy: FloatArray | None = None
    stderr: FloatArray | None = None
    kind: SurfaceKind = "imported"
    path: FloatArray | None = None
    explained: tuple[float, ...] | None = None
    eigenvalues: tuple[float, ...] | None = None
    examples: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    execution: Execution | None = None
    notes: tuple[str, ...] = ()
    data_digest: str | None = None

    @property
    def status(self) -> Literal["complete", "partial", "overflow"]:
        """Whether all points are computed, and if so whether all losses are finite."""
        if np.isnan(self.loss).any():
            return "partial"
        return "overflow" if np.isinf(self.loss).any() else "complete"

    @property
    def batch_norm(self) -> BatchNormMode:
        """The argument of `landscape`."""
        return "batch" if self.settings.get("batch_norm") == "batch" else "running"

    @property
    def barrier(self) -> float | None:
        """The loss barrier of a line toward a checkpoint (Entezari et al. 2022).

        It is the largest excess of the loss over the linear interpolation of its values at α = 0 and 1,
        between those ends. It is None for any other surface, and unless the line has both ends and a point
        between them, and all of those are computed.
        """
        if self.kind != "checkpoints" or self.betas is not None:
            return None
        is_between = (self.alphas > -_END_TOLERANCE) & (self.alphas < 1 + _END_TOLERANCE)
        alphas = self.alphas[is_between]
        losses = self.loss[is_between]
        if len(alphas) < 3 or not np.allclose(alphas[[0, -1]], [0, 1], rtol=0, atol=_END_TOLERANCE):
            return None
        if np.isnan(losses).any() or np.isinf(losses[[0, -1]]).any():
            return None
        return float(max((losses - np.interp(alphas, [0, 1], losses[[0, -1]])).max(), 0))

    def to_dict(self) -> dict[str, Any]:
        barrier = self.barrier
        return super().to_dict() | ({} if barrier is None else {"barrier": to_json_value(barrier)})

    def coordinates(self) -> tuple[Floats, Floats]:
        """Return α and β of every point, in the shape of `loss`."""
        alpha, beta = np.meshgrid(self.alphas, [0.0] if self.betas is None else self.betas, indexing="ij")
        return alpha.reshape(self.loss.shape), beta.reshape(self.loss.shape)

    def sharpness(
        self, radius: float = SHARPNESS_DEFAULTS.radius, variant: Variant = SHARPNESS_DEFAULTS.variant
    ) -> DiscMaximum:
        """Compute ε-sharpness from this surface's points.

        It equals a plane's value in `sharpscape.sharpness` if the grid's step is a fifth of the radius.

        Args:
            radius: The radius of the disc.
            variant: "standard", or "authors" to follow the paper's code.

        Returns:
            The value, and the point in the disc with the highest loss.

        Raises:
            InputError: This is not a random filter-normalized plane, or its points do not cover the disc.
        """
        radius = validate_value("radius", radius, PositiveFloat)
        variant = validate_value("variant", variant, Variant)
        is_partial = self.settings.get("layers") or self.settings.get("trainable_only")
        may_be_random = self.kind in ("random", "imported", "given") and not is_partial
        is_filter_normalized = self.settings.get("normalization", "filter") == "filter"
        if self.betas is None or not (may_be_random and is_filter_normalized):
            raise InputError("ε-sharpness is defined on random filter-normalized planes, and this is not one")
        maximum = find_disc_maximum(*self.coordinates(), self.loss, radius, variant)
        return replace(maximum, batch_norm=self.batch_norm)

    def disc_maximum(
        self, radius: float = SHARPNESS_DEFAULTS.radius, variant: Variant = SHARPNESS_DEFAULTS.variant
    ) -> DiscMaximum | None:
        """Return `sharpness(radius, variant)`, or None if it is undefined or the directions were given."""
        if self.kind == "given":
            return None
        try:
            return self.sharpness(radius, variant)
        except InputError:
            return None

    def plot(self, file: str | PathLike[str] | None = None, **options: Any) -> "StyledFigure":
        """Plot contours, or a curve for a line. `file` and `options` are as for `plot_surfaces`."""
        return plot_surfaces({"": self}, file, **options)

    def save(self, file: str | PathLike[str], split: str = "train") -> None:
        """Write the surface, for `load`.

        Args:
            file: A .json file, or an .h5 or .hdf5 file for loss-landscape's format.
            split: The split to write in loss-landscape's format: "train" or "test".

        Raises:
            InputError: `file` has another suffix, or is an HDF5 file with data that would be lost.
        """
        path = Path(file)
        if hdf5.has_hdf5_suffix(path):
            arrays = hdf5.SurfaceArrays(self.alphas, self.betas, self.loss, self.accuracy)
            hdf5.write_surface(path, arrays, split, hdf5.SurfaceOrigin(self.kind, self.settings))
        elif path.suffix.lower() == ".json":
            write_record(path, self.to_dict(), with_checksum=True)
        else:
            raise InputError(f"cannot save a surface as {file}; end its name in .json or .h5, or use plot")

    @classmethod
    def load(cls, file: str | PathLike[str], split: str | None = None) -> "Surface":
        """Read a complete or partial surface.

        Args:
            file: A .json file of `save` or of `landscape(out=...)`, or an HDF5 file of loss-landscape.
            split: "train" or "test", for an HDF5 file. By default, the first of those that it has.

        Raises:
            InputError: `file` does not exist, is corrupt or holds no surface.
        """
        path = require_file(file, "surface file")
        if hdf5.has_hdf5_suffix(path):
            arrays = hdf5.read_surface(path, split)
            origin = hdf5.read_origin(path) or hdf5.SurfaceOrigin("imported", {})
            return cls(*arrays, kind=origin.kind, settings=origin.settings)._mark_overflow()
        if split is not None:
            raise InputError(f"{path} holds one surface, so there is no split to choose")
        record = read_record(path)
        try:
            return from_record(cls, record, path)._mark_overflow()
        except CorruptFileError:
            raise InputError(f"{path} does not hold a landscape; choose another file") from None

    def _mark_overflow(self) -> "Surface":
        """Return a copy whose loss is `inf`, and whose accuracy is NaN, where they overflowed."""
        loss = np.where(np.isin(np.abs(self.loss), _OVERFLOW_VALUES), np.inf, self.loss)
        accuracy = self.accuracy
        if accuracy is not None:
            accuracy = np.where(np.abs(accuracy) > _ACCURACY_OVERFLOW_THRESHOLD, np.nan, accuracy)
        return replace(self, loss=loss, accuracy=accuracy)

    def _format_shape(self) -> str:
        return " × ".join(map(str, self.loss.shape))

    def __repr__(self) -> str:
        return f"<Surface of {self._format_shape()} points, {self.status}>"

    def __str__(self) -> str:
        noun = "line" if self.betas is None else "plane"
        summary = f"A {noun} of {self._format_shape()} points"
        if self.examples:
            qualifier = "" if self.stderr is None else "a sample of "
            summary += f", each on {qualifier}{self.examples:,} examples"
        if self.batch_norm == "batch":
            summary += ", with batch statistics"
        sentences = [f"{summary}."]
        if self.status == "partial":
            sentences.append(f"{(~np.isnan(self.loss)).sum():,} are computed so far.")
        finite_losses = self.loss[np.isfinite(self.loss)]
        if len(finite_losses):
            sentences.append(f"The loss runs from {finite_losses.min():.4g} to {finite_losses.max():.4g}.")
        if np.isinf(self.loss).any():
            sentences.append(f"It is not finite at {np.isinf(self.loss).sum():,} of them.")
        if self.barrier is not None:
            sentences.append(f"The loss barrier between the model and the checkpoint is {self.barrier:.4g}.")
        if self.explained:
            sentences.append(f"The {noun} explains {sum(self.explained):.1%} of the checkpoints' variance.")
        maximum = self.disc_maximum()
        if maximum:
            sentences.append(str(maximum))
        return " ".join([*sentences, *self.notes])


def plot_surfaces(
    surfaces: dict[str, Surface],
    file: str | PathLike[str] | None = None,
    *,
    style: PlotStyle = "contour",
    quantity: PlotQuantity = "loss",
    log: bool | None = None,
    radius: float | None = SHARPNESS_DEFAULTS.radius,
) -> "StyledFigure":
    """Plot planes side by side on one color scale, or lines on one pair of axes.

    Args:
        surfaces: The surfaces by title. They must be all planes or all lines.
        file: A .png, .svg or .pdf file to write, or an .html page in which the planes can be rotated.
        style: "contour" or "3d". It does not apply to lines.
        quantity: "loss" or "accuracy".
        log: Whether the scale is logarithmic. By default it is for a loss that spans more than a factor
            of 30.
        radius: The radius of the ε-disc that is marked on random planes, or None for no mark.

    Returns:
        The matplotlib figure.

    Raises:
        InputError: An argument is invalid, or a surface does not have `quantity`.
    """
    # Importing matplotlib and plotly is slow.
    from sharpscape.measures.landscape.color_scale import fit_color_scale
    from sharpscape.measures.landscape.plots import draw_panels

    style = validate_value("style", style, PlotStyle)
    quantity = validate_value("quantity", quantity, PlotQuantity)
    _require_comparable_surfaces(surfaces)
    panels = [_build_panel(name, surface, quantity, radius) for name, surface in surfaces.items()]
    scale = fit_color_scale(panels, quantity, log)
    if file is not None and Path(file).suffix.lower() == ".html":
        from sharpscape.measures.landscape.interactive import write_interactive_html

        write_interactive_html(panels, scale, Path(file))
        return draw_panels(panels, scale, style)
    return draw_panels(panels, scale, style).write(file)


def _require_comparable_surfaces(surfaces: object) -> None:
    values = surfaces.values() if isinstance(surfaces, dict) else []
    are_surfaces = all(isinstance(value, Surface) for value in values)
    if not are_surfaces or len({surface.loss.ndim for surface in values}) != 1:
        raise InputError(
            "surfaces must be a dict from names to surfaces, all planes or all lines; "
            "Surface.load reads a file"
        )


def _build_panel(name: str, surface: Surface, quantity: PlotQuantity, radius: float | None) -> Panel:
    is_loss = quantity == "loss"
    if is_loss:
        values = surface.loss
    elif surface.accuracy is None:
        raise InputError("the surface has no accuracy, since its loss is not a classifier's")
    else:
        values = 100 * surface.accuracy
    alpha, beta = surface.coordinates()
    return Panel(
        name=name,
        kind=surface.kind,
        axis_labels=_format_axis_labels(surface),
        alpha=alpha,
        beta=beta,
        loss=surface.loss,
        values=values,
        stderr=surface.stderr if is_loss else None,
        path=surface.path,
        disc_maximum=surface.disc_maximum(radius) if radius and is_loss else None,
    )


def _format_axis_labels(surface: Surface) -> list[str]:
    if surface.explained:
        fractions = enumerate(surface.explained, 1)
        return [f"Component {rank} ({fraction:.1%} of variance)" for rank, fraction in fractions]
    if surface.eigenvalues:
        return [f"Eigenvector {rank} (λ = {value:.3g})" for rank, value in enumerate(surface.eigenvalues, 1)]
    return ["α", "β"]
