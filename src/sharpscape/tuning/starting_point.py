"""The settings from which the search starts, each with its reason."""

from typing import NamedTuple

from torch import Tensor, nn

from sharpscape.optim.schedules import CYCLIC_SCHEDULES, WARMUP_SCHEDULES
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.budget import NoLearningRateError
from sharpscape.tuning.range_test import CONSTANT_LR_FRACTION, RangeTest

# The values are empirical unless a reason is given.
LEARNING_RATE_FACTOR = 3  # between two trials

# A custom optimizer has no default, since the size of its steps is not known.
_DEFAULT_PEAK_LEARNING_RATES = {"muon": 0.02, "adamw": 0.01, "adam": 0.01, "sgd": 0.03}
_MIN_FULL_RATE_BATCH_SIZE = 32  # a smaller batch lowers the default in proportion
_MAX_ADVICE_MULTIPLE = 2  # a range test of few steps advises too little

# Adam normalizes the weight decay together with the gradient, which makes a small value strong.
_COUPLED_WEIGHT_DECAYS = {"sgd": 5e-4, "adam": 1e-4}
# A decoupled weight decay acts at every step, so a longer training needs less for the same effect.
_DECAY_STEP_PRODUCT = 300
_MIN_DECOUPLED_DECAY = 0.01
_MAX_DECOUPLED_DECAY = 0.3
_MAX_STEP_SHRINKAGE = 0.006  # learning rate × decay; a task with a high learning rate needs large weights

_MAX_MUON_OVERHEAD = 1.0  # Muon needs about half of AdamW's steps

# If the loss never fell in the range test, the initial learning rate is `failing_lr` over a divisor.
_UNTRAINED_LOSS_FRACTION = 0.8  # of the chance loss; a model with a lower loss is trained already
_UNTRAINED_DIVISOR = 4  # the task starts slowly, and needs a high learning rate
_FINE_TUNING_DIVISOR = 30


class OptimizerSelection(NamedTuple):
    name: str
    alternative: str | None  # to compare in a trial
    reason: str


def is_pretrained(model: nn.Module) -> bool:
    """Return whether a normalization layer has unequal gains. In a new layer they are equal."""
    gains = (getattr(layer, "weight", None) for layer in model.modules() if "Norm" in type(layer).__name__)
    return any(isinstance(gain, Tensor) and bool(gain.min() < gain.max()) for gain in gains)


def get_default_peak_learning_rate(recipe: Recipe) -> float | None:
    default = _DEFAULT_PEAK_LEARNING_RATES.get(recipe.optimizer)
    if default is None:
        return None
    return default * min(recipe.batch_size * recipe.accumulate / _MIN_FULL_RATE_BATCH_SIZE, 1)


def select_initial_optimizer(
    muon_overhead: float, has_learning_rate: bool, is_fine_tuning: bool
) -> OptimizerSelection:
    """`muon_overhead` is the result of `compute_muon_overhead`."""
    if not muon_overhead:
        return OptimizerSelection(
            "adamw", None, "no product with a trained weight matrix was found, which muon needs."
        )
    overhead = f"adds {muon_overhead:,.0%} to the arithmetic of a step"
    if muon_overhead > _MAX_MUON_OVERHEAD:
        return OptimizerSelection(
            "adamw", None, f"muon {overhead}, above the limit of {_MAX_MUON_OVERHEAD:.0%}."
        )
    if has_learning_rate:
        return OptimizerSelection("adamw", "muon", "with a given learning rate it starts from adamw.")
    if is_fine_tuning:
        return OptimizerSelection("adamw", "muon", "for a pretrained model it starts from adamw.")
    return OptimizerSelection("muon", "adamw", f"it starts from muon, which {overhead}.")


def select_initial_learning_rate(
    range_test: RangeTest, recipe: Recipe, chance_loss: float | None, is_fine_tuning: bool
) -> tuple[float, str]:
    """Return the default, moved into the range that `range_test` supports, and the reason.

    Raises:
        NoLearningRateError: The range test found no learning rate.
    """
    has_peak = recipe.schedule in (*CYCLIC_SCHEDULES, *WARMUP_SCHEDULES)
    scale = 1 if has_peak else CONSTANT_LR_FRACTION
    default_peak = get_default_peak_learning_rate(recipe)
    default = None if default_peak is None else round_learning_rate(scale * default_peak)
    if range_test.status == "never_turned" and default:
        return (
            default,
            f"in the range test the loss never turned up, so it starts from the default {default:g}.",
        )
    if range_test.max_lr is None:
        return _derive_from_failing_lr(range_test, chance_loss, is_fine_tuning)
    advice = round_learning_rate(scale * range_test.max_lr)
    origin = f"the range test advises {'a peak' if has_peak else 'a constant'} of {advice:g}."
    minimum = round_learning_rate(advice / LEARNING_RATE_FACTOR)
    if is_fine_tuning:
        return minimum, f"{origin} A pretrained model starts from a third of that, {minimum:g}."
    if default is None:
        return advice, origin
    maximum = round_learning_rate(_MAX_ADVICE_MULTIPLE * advice)
    value = min(max(default, minimum), maximum)
    return value, (
        f"{origin} From a third to twice that, {minimum:g} to {maximum:g}, "
        f"the value nearest to the default {default:g} is {value:g}."
    )


def select_initial_weight_decay(optimizer: str, step_count: int) -> tuple[float, str]:
    """Return the weight decay for a training of `step_count` steps, and the reason."""
    if optimizer in _COUPLED_WEIGHT_DECAYS:
        value = _COUPLED_WEIGHT_DECAYS[optimizer]
        return value, f"it starts from the default {value:g}."
    unclipped_value = _round_weight_decay(_DECAY_STEP_PRODUCT / step_count)
    value = min(max(unclipped_value, _MIN_DECOUPLED_DECAY), _MAX_DECOUPLED_DECAY)
    return value, (
        f"it starts from {value:g}, which is {_DECAY_STEP_PRODUCT} / {step_count:,} steps to one digit, "
        f"limited to between {_MIN_DECOUPLED_DECAY:g} and {_MAX_DECOUPLED_DECAY:g}."
    )


def limit_weight_decay(recipe: Recipe) -> tuple[float, str] | None:
    """Return a lower weight decay and the reason, if the recipe's is too strong for its learning rate."""
    limit = _round_weight_decay(_MAX_STEP_SHRINKAGE / recipe.learning_rate)
    if recipe.optimizer in _COUPLED_WEIGHT_DECAYS or recipe.weight_decay <= limit:
        return None
    return limit, (
        f"The learning rate limits it to {_MAX_STEP_SHRINKAGE:g} / {recipe.learning_rate:g}, "
        f"which is {limit:g} to one digit."
    )


def round_learning_rate(value: float) -> float:
    """Round to two significant digits, since the trials cannot resolve more."""
    return float(f"{value:.2g}")


def _round_weight_decay(value: float) -> float:
    """Round to one significant digit, as in Smith (2018)."""
    return float(f"{value:.1g}")


def _derive_from_failing_lr(
    range_test: RangeTest, chance_loss: float | None, is_fine_tuning: bool
) -> tuple[float, str]:
    if range_test.status != "never_fell" or not range_test.failing_lr:
        raise NoLearningRateError(
            f"no recipe was found. {range_test} range_test shows the curve; learning_rate skips it"
        )
    initial_loss = range_test.curves[0].valid_loss[0]
    is_trained = chance_loss is None or initial_loss <= _UNTRAINED_LOSS_FRACTION * chance_loss
    divisor = _FINE_TUNING_DIVISOR if is_trained or is_fine_tuning else _UNTRAINED_DIVISOR
    failing_lr = round_learning_rate(range_test.failing_lr)
    value = round_learning_rate(failing_lr / divisor)
    return value, (
        f"in the range test the loss never fell, and rose from {failing_lr:g}. "
        f"Dividing that by {divisor} gives {value:g}."
    )
