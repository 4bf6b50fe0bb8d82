"""The [sharpness] section of a study file."""

from typing import NamedTuple

from sharpscape.data.units import DEFAULT_FIXED_BATCH_SIZE
from sharpscape.measures.base import Column, Measure, MeasureContext, omit_none
from sharpscape.measures.costs import FORWARD_COSTS
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.api import sharpness
from sharpscape.measures.sharpness.config import DEFAULT_TOLERANCE, SharpnessConfig
from sharpscape.measures.sharpness.estimator import PASSES_PER_RACE
from sharpscape.measures.sharpness.estimator_constants import MIN_PLANE_COUNT
from sharpscape.storage.serialization import Record


class _TypicalCounts(NamedTuple):
    """The counts of the cost model that depend on `batch_norm`. An evaluation is one example at one point."""

    plane_count: int  # at the default tolerance; it grows as 1 / tolerance²
    evaluations_per_plane: int  # without `planes`
    min_sample_size: int  # with `examples`
    race_sample_size: int  # examples on which a race evaluates the whole disc


# Empirical. Those of "batch" are for a model with batch norm, which is sampled in fixed batches.
_TYPICAL_COUNTS = {
    "running": _TypicalCounts(100, 250, 1, 64),
    "batch": _TypicalCounts(55, 2400, 2 * DEFAULT_FIXED_BATCH_SIZE, 4 * DEFAULT_FIXED_BATCH_SIZE),
}
_EVALUATIONS_PER_SAMPLED_EXAMPLE = 9  # with `examples`
_AUTHORS_RACE_COUNT = 2  # for the maximum and the minimum
_GROUPING_COST_FACTOR = 4  # with `by`


class SharpnessMeasure(SharpnessConfig, Measure):
    name = "sharpness"
    supports_groups = True

    def compute(self, context: MeasureContext) -> Record:
        split = context.splits[self.on]
        result = sharpness(
            context.model,
            split.examples,
            by=None if self.by is None else split.get_field(self.by),
            out=context.output_path,
            **self.get_options(),
            **context.get_keywords(),
        )
        return result.to_dict()

    def get_identity(self) -> Record:
        return omit_none(self._get_stored_options())

    def get_columns(self, record: Record) -> list[Column]:
        name = f"sharpness_{self.radius:g}"
        label = f"sharpness at radius {self.radius:g}"
        if self.batch_norm == "batch":
            name += "_batch"
            label += " (batch statistics)"
        if self.variant == "authors":
            name += "_authors"
            label += " (authors' variant)"
        if self.get_selection_identity():
            name += "_partial"
            label += f" of {self.format_selection()}"
        return [Column(name, label, record["value"], record["stderr"])]

    def estimate_cost(self, example_count: int) -> float:
        cost = self._estimate_evaluation_count(example_count) * FORWARD_COSTS[self.batch_norm]
        return cost if self.by is None else cost * _GROUPING_COST_FACTOR

    def to_record(self) -> Record:
        return {"on": self.on, **self._get_stored_options(), "by": self.by, "over_epochs": self.over_epochs}

    def _get_stored_options(self) -> Record:
        options: Record = {
            "seed": self.seed,
            "tolerance": self.tolerance,
            "planes": self.planes,
            "examples": self.examples,
            "radius": self.radius,
            "variant": self.variant,
            "exhaustive": self.exhaustive,
            "time_budget": self.time_budget,
        }
        if self.precision != "mixed":  # release 0.1.0 has no such key
            options["precision"] = self.precision
        return options | self.get_selection_identity() | self.get_batch_norm_identity()

    def _estimate_evaluation_count(self, example_count: int) -> float:
        counts = _TYPICAL_COUNTS[self.batch_norm]
        if self.planes is None:
            plane_count = counts.plane_count * (DEFAULT_TOLERANCE / self.effective_tolerance) ** 2
            return counts.evaluations_per_plane * max(plane_count, MIN_PLANE_COUNT)
        if self.examples is not None:
            sample_size = min(max(self.examples, counts.min_sample_size), example_count)
            return self.planes * _EVALUATIONS_PER_SAMPLED_EXAMPLE * sample_size
        if self.exhaustive:
            return self.planes * len(grid.SQUARE_INDICES) * example_count
        first_rounds_cost = len(grid.DISC_INDICES) * min(example_count, counts.race_sample_size)
        race_count = _AUTHORS_RACE_COUNT if self.variant == "authors" else 1
        return self.planes * race_count * (PASSES_PER_RACE * example_count + first_rounds_cost)
