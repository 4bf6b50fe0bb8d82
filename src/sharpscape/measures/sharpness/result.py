"""The result of `sharpness`."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from sharpscape.core.errors import CorruptFileError, InputError
from sharpscape.engine.execution import Execution
from sharpscape.losses.options import BatchNormMode
from sharpscape.measures.sharpness.config import Variant
from sharpscape.storage.files import read_text, require_file
from sharpscape.storage.records import parse_record, write_record
from sharpscape.storage.result import Result, format_with_interval
from sharpscape.storage.serialization import Record, declare_keys, from_record

SharpnessStatus = Literal[
    "complete", "converged", "flat", "no_effect", "out_of_time", "plane_limit", "overflow", "diverged"
]

SamplingMethod = Literal["all", "uniform", "fragility", "raced"]

_MIN_PLANES_FOR_NORMALITY = 10  # with fewer, the skew of the planes' values may distort the interval


@declare_keys("seed", "value", "alpha", "beta", "loss", "accuracy", "examples", "deviation")
@dataclass(frozen=True)
class Plane:
    """The maximum of one plane.

    Attributes:
        seed: `directions(model, seed)` returns the plane.
        value: The plane's ε-sharpness.
        alpha: The maximum's coordinate along the first direction.
        beta: Its coordinate along the second direction.
        loss: The loss at the maximum.
        accuracy: The accuracy at the maximum, if the loss defines one.
        examples: The number of examples that selected the point. If that is all, the values are exact.
        deviation: The plane's influence on the mean, from which errors and comparisons are computed.
    """

    seed: int
    value: float
    alpha: float
    beta: float
    loss: float
    accuracy: float | None
    examples: int
    deviation: float


@declare_keys("seed", "alpha", "beta", "change")
@dataclass(frozen=True)
class LowerPoint:
    """A point on the plane `seed` whose loss is L(θ*) + `change`, with `change` negative."""

    seed: int
    alpha: float
    beta: float
    change: float


@declare_keys(
    "value",
    "stderr",
    "interval",
    "status",
    "planes",
    "choice_error",
    "center_loss",
    "center_loss_stderr",
    "center_accuracy",
    "peak_loss",
    "peak_accuracy",
    "chance_loss",
    "lower_point",
    "radius",
    "seed",
    "tolerance",
    "variant",
    "exhaustive",
    "examples",
    "evaluations",
    "execution",
    "notes",
    "looked_lower",
    "groups",
    "relative_error",
    "saturated",
    "sampling",
    "rounding_correction",
    "top_eigenvalue",
    "batch_norm",
    omit_if_default=["sampling", "rounding_correction", "top_eigenvalue", "batch_norm"],
)
@dataclass(frozen=True, repr=False)
class Sharpness(Result):
    """The mean ε-sharpness over random planes. See the manual's page "Measuring sharpness".

    Attributes:
        value: The mean over planes.
        stderr: Its standard error; None for one plane or a value that is not finite.
        interval: Its 95% confidence interval, truncated at zero; None if `stderr` is.
        status: Why the measurement stopped.
        planes: The maximum of each plane.
        choice_error: The part of `stderr` that is due to the selection of the maxima.
        center_loss: L(θ*).
        center_loss_stderr: Its standard error; zero if it was computed on all the data.
        center_accuracy: The accuracy at θ*, if the loss defines one.
        peak_loss: The mean loss at the maxima.
        peak_accuracy: The mean accuracy at the maxima.
        chance_loss: The loss of a uniform prediction, if it is known.
        lower_point: A nearby point with a loss below L(θ*), if one was found.
        radius: The argument of `sharpness`.
        seed: The argument of `sharpness`.
        tolerance: The tolerance that applied; None for a fixed number of planes.
        variant: The argument of `sharpness`.
        exhaustive: The argument of `sharpness`.
        examples: The number of examples in the data.
        evaluations: The number of examples that the whole call passed through the model.
        execution: How the losses were computed.
        notes: Anything else that affects the value.
        looked_lower: Whether `lower_point` was searched for.
        groups: The result for each label in `by`.
        sampling: How the planes' examples were drawn: "all" of them, "uniform" samples, samples by
            "fragility", or the "raced" samples of release 0.1.0. It is empty in a result of that release.
        rounding_correction: The part of `value` that float32 evaluations added to scores in the precision
            `execution.screening`; None if no plane was scored in that precision.
        top_eigenvalue: The Hessian's, from a `SharpnessMonitor` with `hessian=True`.
        batch_norm: The argument of `sharpness`.
    """

    value: float
    stderr: float | None
    interval: tuple[float, float] | None
    status: SharpnessStatus
    planes: tuple[Plane, ...]
    choice_error: float

    center_loss: float
    center_loss_stderr: float | None
    center_accuracy: float | None
    peak_loss: float
    peak_accuracy: float | None
    chance_loss: float | None
    lower_point: LowerPoint | None

    radius: float
    seed: int
    tolerance: float | None
    variant: Variant
    exhaustive: bool
    examples: int
    evaluations: int
    execution: Execution
    notes: tuple[str, ...] = ()
    looked_lower: bool = True
    groups: dict[Any, Sharpness] = field(default_factory=dict)
    sampling: tuple[SamplingMethod, ...] = ()
    rounding_correction: float | None = None
    top_eigenvalue: float | None = None
    batch_norm: BatchNormMode = "running"

    @property
    def relative_error(self) -> float | None:
        """The half-width of the interval, as a fraction of the value."""
        return self.interval[1] / self.value - 1 if self.interval and self.value > 0 else None

    @property
    def is_approximate(self) -> bool:
        """Whether the interval is based on so few planes that their skew may matter."""
        return len(self.planes) < _MIN_PLANES_FOR_NORMALITY

    @property
    def saturated(self) -> bool:
        """Whether the mean loss at the maxima is at least `chance_loss`."""
        return self.chance_loss is not None and self.peak_loss >= self.chance_loss

    def to_dict(self) -> dict[str, Any]:
        # Each group is a complete result, with a format version.
        return super().to_dict() | {
            "groups": {str(key): group.to_dict() for key, group in self.groups.items()}
        }

    def to_metrics(self, prefix: str = "sharpness") -> dict[str, float]:
        """Return the value, its interval and any top eigenvalue as numbers for a logger.

        Args:
            prefix: The key of the value. The other keys append `_low`, `_high` and `_top_eigenvalue`.

        Returns:
            The quantities that the result has. There is no value for the status "no_effect".
        """
        low, high = self.interval or (None, None)
        metrics = {} if self.status == "no_effect" else {"": self.value, "_low": low, "_high": high}
        metrics["_top_eigenvalue"] = self.top_eigenvalue
        return {prefix + suffix: float(value) for suffix, value in metrics.items() if value is not None}

    def save(self, file: str | PathLike[str]) -> None:
        """Write the result to `file` as JSON, for `load`."""
        write_record(Path(file), self.to_dict())

    @classmethod
    def load(cls, file: str | PathLike[str]) -> Sharpness:
        """Read a stored result.

        Args:
            file: A file of `save`, the `out` of a finished call, or the output of the command's `--json`.

        Returns:
            The result. The keys of its `groups` are strings.

        Raises:
            InputError: `file` is missing, or does not hold exactly one finished result.
        """
        path = require_file(file, "result")
        text = read_text(path)
        if text.startswith("["):
            raise InputError(f"{path} holds a list, such as that of several radii; save one result alone")
        record = parse_record(text, path)
        if "peaks" in record:
            record = _get_result_from_resume_file(record, path)
        try:
            return from_record(cls, record, path)
        except CorruptFileError:
            raise InputError(f"{path} does not hold a result of sharpness; choose another file") from None

    def __repr__(self) -> str:
        return f"<Sharpness {self.in_short()}, {self.status}>"

    def __str__(self) -> str:
        if self.status == "diverged":
            return "Sharpness is undefined: the loss at the model's weights is not finite."
        variant = " by the authors' variant" if self.variant == "authors" else ""
        statistics = " with batch statistics" if self.batch_norm == "batch" else ""
        sentences = [
            f"Sharpness{variant}{statistics} at radius {self.radius:g} is {self.in_short()}.",
            self._describe_status(),
            self.losses_in_words(),
            self._describe_saturation(),
            self._describe_lower_point(),
            *self.notes,
        ]
        group_lines = [f"  {label}: {group.in_short()}" for label, group in self.groups.items()]
        return "\n".join([" ".join(filter(None, sentences)), *group_lines])

    def losses_in_words(self) -> str:
        """Return a sentence with the loss and accuracy at the model's weights and at the maxima."""
        return (
            f"The loss is {_format_loss(self.center_loss, self.center_accuracy)} at the model's weights and "
            f"{_format_loss(self.peak_loss, self.peak_accuracy)} at the maxima."
        )

    def in_short(self) -> str:
        """Return the value with its interval and the number of planes."""
        planes = "1 plane" if len(self.planes) == 1 else f"{len(self.planes)} planes"
        if self.interval is None:
            return f"{self.value:.4g} (no interval, {planes})"
        return format_with_interval(self.value, *self.interval, planes, self.is_approximate)

    def _describe_status(self) -> str:
        precision = "" if self.relative_error is None else f" at ±{self.relative_error:.0%}"
        return {
            "flat": "The loss is flat: the value is too near zero for a relative precision.",
            "no_effect": "That is not flatness: the selected parameters have no effect on the loss.",
            "out_of_time": f"The time budget stopped it{precision}.",
            "plane_limit": f"The limit on planes stopped it{precision}.",
            "overflow": "The loss is not finite somewhere on the disc; a smaller radius may avoid that.",
        }.get(self.status, "")

    def _describe_lower_point(self) -> str:
        if self.lower_point is None:
            return "No lower point was found nearby." if self.looked_lower else ""
        return (
            f"The loss is {-self.lower_point.change:.2g} lower at a point nearby, so the weights are not at "
            "a minimum; the value is still the rise from where they are."
        )

    def _describe_saturation(self) -> str:
        if self.chance_loss is None or self.status == "overflow":
            return ""
        at_chance = f"a loss above chance level ({self.chance_loss:.3g})"
        if self.saturated:
            return (
                f"The maxima have {at_chance}; use a smaller radius to describe curvature near the weights."
            )
        saturated_count = sum(plane.loss >= self.chance_loss for plane in self.planes)
        return f"On {saturated_count} of the planes the maximum has {at_chance}." if saturated_count else ""


def _get_result_from_resume_file(record: Record, path: Path) -> Record:
    results = record.get("results", ())
    if not results:
        raise InputError(f"the measurement in {path} is unfinished; resume it first")
    if len(results) > 1:
        raise InputError(f"the measurement in {path} has several radii; save one result alone")
    return results[0]


def _format_loss(loss: float, accuracy: float | None) -> str:
    return f"{loss:.3g}" if accuracy is None else f"{loss:.3g} (accuracy {accuracy:.1%})"
