"""The types and limits of a recipe's settings, and which of them have an effect. A grid uses both too."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sharpscape.core.validation import Integer, NonNegativeFloat, PositiveFloat, PositiveInteger
from sharpscape.optim.schedules import WARMUP_SCHEDULES

# Far above any practical value; they turn a typing mistake into an error.
MAX_EPOCHS = 100_000
_MAX_BATCH_SIZE = 1 << 24

LearningRate = PositiveFloat
Momentum = Annotated[NonNegativeFloat, Field(lt=1)]
WeightDecay = NonNegativeFloat
BatchSize = Annotated[PositiveInteger, Field(le=_MAX_BATCH_SIZE)]
EpochCount = Annotated[PositiveInteger, Field(le=MAX_EPOCHS)]
Period = PositiveFloat
Rho = PositiveFloat
WarmupFraction = Annotated[NonNegativeFloat, Field(lt=1)]
GradientNorm = PositiveFloat
LabelSmoothing = Annotated[NonNegativeFloat, Field(lt=1)]
AdamBeta2 = Annotated[PositiveFloat, Field(lt=1)]
AdamEpsilon = PositiveFloat
TrainingPrecision = Literal["float32", "bfloat16"]
SelectionMetric = Literal["accuracy", "balanced_accuracy", "loss", "last"]


def _convert_bool_to_float(value: object) -> object:
    return float(value) if isinstance(value, bool) else value


# A bool is accepted, as in {"stem": is_trainable}.
RateFactor = Annotated[NonNegativeFloat, BeforeValidator(_convert_bool_to_float)]
LayerName = str | Integer  # an integer is the index of a layer in a Sequential

SAM_OPTIMIZERS = ("sam", "asam")
_ADAM_OPTIMIZERS = ("adam", "adamw", "muon")


def get_update_setting(optimizer: str) -> str:
    """Return the name of the setting that selects the weight update of `optimizer`."""
    return "base_optimizer" if optimizer in SAM_OPTIMIZERS else "optimizer"


def find_unused_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Map each setting that has no effect to the setting that is the cause.

    A schedule that is not a known name, such as a grid's "tuned", is taken for a 1cycle.
    """
    update_setting = get_update_setting(settings["optimizer"])
    update = settings[update_setting]
    schedule = settings["schedule"]
    rules = [
        ("rho", "optimizer", settings["optimizer"] in SAM_OPTIMIZERS),
        ("base_optimizer", "optimizer", settings["optimizer"] in SAM_OPTIMIZERS),
        ("period", "schedule", schedule in ("step", "cyclical")),
        ("lowest_momentum", "schedule", schedule not in ("constant", "step", *WARMUP_SCHEDULES)),
        ("warmup_fraction", "schedule", schedule in WARMUP_SCHEDULES),
        ("adam_beta2", update_setting, update in (*_ADAM_OPTIMIZERS, "gdtuo")),
        ("adam_epsilon", update_setting, update in _ADAM_OPTIMIZERS),
        ("custom_optimizer", update_setting, update == "custom"),
    ]
    return {name: cause for name, cause, is_used in rules if not is_used}
