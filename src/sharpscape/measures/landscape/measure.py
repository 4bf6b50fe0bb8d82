"""The [landscape] section of a study file."""

from pathlib import Path

from sharpscape.measures.base import FileMeasure, MeasureContext, omit_none
from sharpscape.measures.costs import FORWARD_COSTS, get_sample_size
from sharpscape.measures.landscape.api import landscape
from sharpscape.measures.landscape.config import DEFAULT_RADIUS, LandscapeConfig
from sharpscape.measures.landscape.surface import Surface
from sharpscape.storage.serialization import Record


class LandscapeMeasure(LandscapeConfig, FileMeasure):
    name = "landscape"
    repeatable = False

    def compute(self, context: MeasureContext) -> Record:
        examples = context.splits[self.on].examples
        landscape(
            context.model, examples, out=context.output_path, **self.get_options(), **context.get_keywords()
        )
        return {}

    def get_identity(self) -> Record:
        identity = {
            "seed": self.seed,
            "radius": self.radius or DEFAULT_RADIUS,
            "points": self.points,
            "normalization": self.normalization,
            "examples": self.examples,
        }
        identity |= self.omit_unset({"line": self.line})
        return omit_none(identity) | self.get_selection_identity() | self.get_batch_norm_identity()

    def estimate_cost(self, example_count: int) -> float:
        point_count: int = self.points**self.direction_count
        return point_count * get_sample_size(self.examples, example_count) * FORWARD_COSTS[self.batch_norm]

    def is_complete(self, path: Path) -> bool:
        return path.exists() and Surface.load(path).status != "partial"
