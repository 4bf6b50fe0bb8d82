"""The [adaptive] and [keskar] sections of a study file."""

from sharpscape.measures.base import Column, Measure, MeasureContext
from sharpscape.measures.costs import GRADIENT_COST, get_sample_size
from sharpscape.measures.neighborhood.api import adaptive_sharpness, keskar_sharpness
from sharpscape.measures.neighborhood.config import AdaptiveConfig, KeskarConfig
from sharpscape.storage.serialization import Record

_POINTS_PER_DRAW = 3  # θ* and θ* ± δ


class AdaptiveMeasure(AdaptiveConfig, Measure):
    name = "adaptive"

    def compute(self, context: MeasureContext) -> Record:
        examples = context.splits[self.on].examples
        result = adaptive_sharpness(
            context.model, examples, out=context.state_path, **self.get_options(), **context.get_keywords()
        )
        return result.to_dict()

    def get_identity(self) -> Record:
        identity = {
            "seed": self.seed,
            "case": self.case,
            "norm": self.norm,
            "normalize_logits": self.normalize_logits,
        }
        optional = {
            "rho": self.rho,
            "examples": self.examples,
            "group_size": self.group_size,
            "steps": self.steps,
            "draws": self.draws,
        }
        return identity | self.omit_unset(optional) | self.get_selection_identity()

    def get_columns(self, record: Record) -> list[Column]:
        case = f"worst_{self.norm}" if self.case == "worst" else "average"
        name = f"adaptive_{case}_{self.effective_rho:g}"
        label = self.format_label()
        if self.normalize_logits == "l2":
            name += "_l2_normalized"
            label += " (ℓ2-normalized logits)"
        elif self.normalize_logits:
            name += "_normalized"
            label += " (normalized logits)"
        return [Column(name, label, record["value"], record["stderr"])]

    def estimate_cost(self, example_count: int) -> float:
        if self.case == "average":
            return self.draws * _POINTS_PER_DRAW * min(self.group_size, example_count)
        sample_size = get_sample_size(self.examples, example_count)
        group_size = min(self.group_size, sample_size)
        return _estimate_ascent_cost(self.steps, sample_size - sample_size % group_size)


class KeskarMeasure(KeskarConfig, Measure):
    name = "keskar"

    def compute(self, context: MeasureContext) -> Record:
        examples = context.splits[self.on].examples
        result = keskar_sharpness(
            context.model, examples, out=context.state_path, **self.get_options(), **context.get_keywords()
        )
        return result.to_dict()

    def get_identity(self) -> Record:
        optional = {"steps": self.steps, "examples": self.examples}
        return (
            {"seed": self.seed, "epsilon": self.epsilon}
            | self.omit_unset(optional)
            | self.get_selection_identity()
        )

    def get_columns(self, record: Record) -> list[Column]:
        return [Column(f"keskar_{self.epsilon:g}", self.format_label(), record["value"])]

    def estimate_cost(self, example_count: int) -> float:
        return _estimate_ascent_cost(self.steps, get_sample_size(self.examples, example_count))


def _estimate_ascent_cost(step_count: int, sample_size: int) -> float:
    """Count the loss at θ*, and the gradient at the start and after each step."""
    return sample_size * (1 + (step_count + 1) * GRADIENT_COST)
