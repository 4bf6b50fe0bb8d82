"""Evaluating a surface's grid from coarse to fine, so that it can be interrupted, plotted and resumed."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sharpscape.core.arrays import Floats, Indices
from sharpscape.core.progress import ProgressCallback
from sharpscape.core.statistics import estimate_ratio
from sharpscape.data.units import count_examples
from sharpscape.engine.session import EngineSession
from sharpscape.measures.landscape.subspaces import Subspace
from sharpscape.measures.landscape.surface import Surface
from sharpscape.measures.resume import SAVE_INTERVAL_SECONDS, create_mismatch_error
from sharpscape.storage.serialization import Record

_MAX_REQUEST_POINT_COUNT = 64  # empirical
_MAX_REQUEST_LOSS_COUNT = 1 << 22  # per-example losses; bounds the memory of a response

# Resuming recomputes this many stored points. The tolerances allow for another device or batch size.
_VERIFIED_POINT_COUNT = 3
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-9


class GridEvaluator:
    """Computes the loss, the accuracy and the loss's standard error at each point of a grid."""

    def __init__(
        self,
        session: EngineSession,
        subspace: Subspace,
        axes: Sequence[Floats],
        example_indices: Indices,
        settings: Record,
        data_digest: str | None,
    ) -> None:
        self._session = session
        self._subspace = subspace
        self._example_indices = example_indices
        self._unsampled_fraction = 1 - len(example_indices) / len(session.profile.make_units())
        shape = [len(axis) for axis in axes]
        self._points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
        self._order = order_coarse_to_fine(shape, first_index=int(np.abs(self._points).sum(1).argmin()))
        self._values = np.full((3, len(self._points)), np.nan)  # rows: loss, accuracy, standard error
        self._empty_surface = Surface(
            alphas=axes[0],
            betas=axes[1] if len(axes) > 1 else None,
            loss=np.full(shape, np.nan),
            kind=subspace.kind,
            path=subspace.path,
            explained=subspace.explained_variances,
            eigenvalues=subspace.eigenvalues,
            examples=count_examples(example_indices),
            settings=settings,
            notes=session.profile.notes,
            data_digest=data_digest,
        )

    def build_surface(self) -> Surface:
        """Return the surface with the points that are computed so far."""
        loss, accuracy, stderr = self._values.reshape(3, *self._empty_surface.loss.shape)
        moved_names = dict.fromkeys(name for direction in self._subspace.directions for name in direction)
        return replace(
            self._empty_surface,
            loss=loss,
            accuracy=None if np.isnan(accuracy).all() else accuracy,
            stderr=stderr if self._unsampled_fraction else None,
            execution=self._session.get_execution(moved_names),
        )

    def resume_from_surface(self, stored: Surface, path: Path) -> None:
        """Adopt the points of `stored`, from `path`. Raises `InputError` if it is another landscape."""
        difference = self._find_difference(stored)
        if difference:
            raise create_mismatch_error(path, difference, "landscape")
        arrays = (stored.loss, stored.accuracy, stored.stderr)
        for row, array in zip(self._values, arrays, strict=True):
            if array is not None:
                row[:] = array.ravel()

    def evaluate_missing_points(self, report_progress: ProgressCallback, output_path: Path | None) -> None:
        """Compute the remaining points, and save to `output_path` periodically and on any exit."""
        missing_indices = self._order[np.isnan(self._values[0, self._order])]
        total_count = len(missing_indices)
        done_count = 0
        request_size = 1
        last_save_time = -math.inf
        try:
            while done_count < total_count:
                start_time = time.monotonic()
                point_indices = missing_indices[done_count : done_count + request_size]
                self._values[:, point_indices] = self._compute_points(point_indices)
                done_count += len(point_indices)
                report_progress(done_count, total_count, f"{done_count:,} of {total_count:,} points")
                if output_path and time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                    self.build_surface().save(output_path)
                    last_save_time = time.monotonic()
                # The points of one request share one read of the data.
                is_fast = time.monotonic() - start_time < SAVE_INTERVAL_SECONDS
                if is_fast and 2 * request_size * len(self._example_indices) <= _MAX_REQUEST_LOSS_COUNT:
                    request_size = min(2 * request_size, _MAX_REQUEST_POINT_COUNT)
        finally:
            if output_path and done_count:
                self.build_surface().save(output_path)

    def _find_difference(self, stored: Surface) -> str | None:
        """Describe how `stored` differs. Recomputing some points checks the model and the directions."""
        current = self._empty_surface
        if stored.kind != current.kind:
            return f"its directions are {stored.kind!r}, not {current.kind!r}"
        if stored.batch_norm != current.batch_norm:
            return f"it has batch_norm={stored.batch_norm!r}, not {current.batch_norm!r}"
        if stored.examples != current.examples:
            return f"it has {stored.examples} examples, not {current.examples}"
        if stored.loss.shape != current.loss.shape or not np.allclose(
            stored.coordinates(), current.coordinates(), _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE
        ):
            return "its axes differ"
        if stored.data_digest and current.data_digest and stored.data_digest != current.data_digest:
            return "its examples differ"
        stored_losses = stored.loss.ravel()
        point_indices = self._order[np.isfinite(stored_losses[self._order])][:_VERIFIED_POINT_COUNT]
        if not len(point_indices):
            point_indices = self._order[np.isinf(stored_losses[self._order])][:1]
        if len(point_indices):
            losses = self._compute_points(point_indices)[0]
            if not np.allclose(
                losses, stored_losses[point_indices], _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE
            ):
                return "the losses at its points differ"
        return None

    def _compute_points(self, point_indices: Indices) -> Floats:
        """Return the columns of `_values` for these points."""
        request = self._subspace.build_request(self._points[point_indices], self._example_indices)
        (losses,) = self._session.compute_losses([request])
        means, stderrs = np.array([estimate_ratio(sums, losses.weights) for sums in losses.sums]).T
        accuracies = losses.correct.sum(1) / losses.weights.sum()
        finite_population_correction = math.sqrt(self._unsampled_fraction)
        return np.array([means, accuracies, stderrs * finite_population_correction])


def order_coarse_to_fine(shape: Sequence[int], first_index: int) -> Indices:
    """Return a grid's flat indices: `first_index`, the corners, then each level that halves the spacing."""
    levels = np.max(np.meshgrid(*map(_compute_axis_levels, shape), indexing="ij"), axis=0).ravel()
    levels[first_index] = -1
    return levels.argsort(kind="stable")


def _compute_axis_levels(point_count: int) -> Floats:
    """Return, for each point of an axis, the number of bisections that reach it."""
    levels = np.full(point_count, np.inf)
    for level in range(point_count.bit_length(), -1, -1):
        levels[np.linspace(0, point_count - 1, 2**level + 1).round().astype(int)] = level
    return levels
