"""The settings of a training, and the optimizer and scheduler that they define."""

import math
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sharpscape.core.batches import make_batch_slices
from sharpscape.core.errors import InputError, format_suggestion
from sharpscape.core.models import require_model
from sharpscape.core.validation import PositiveInteger, Seed, validate_value
from sharpscape.optim.clipping import add_gradient_clipping
from sharpscape.optim.custom import CustomOptimizer
from sharpscape.optim.factory import BaseOptimizerName, OptimizerName, create_base_optimizer
from sharpscape.optim.gdtuo import GDTUO
from sharpscape.optim.groups import ParameterGroup, group_parameters, set_momentum
from sharpscape.optim.kfac import KFAC
from sharpscape.optim.kfac_factors import Likelihood
from sharpscape.optim.sam import SAM
from sharpscape.optim.schedules import DEFAULT_WARMUP_FRACTION, ScheduleName, evaluate_schedule
from sharpscape.storage.files import read_text, require_file
from sharpscape.storage.records import parse_json, parse_record, write_record
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys
from sharpscape.training.recipe_summary import format_summary
from sharpscape.training.settings import (
    SAM_OPTIMIZERS,
    AdamBeta2,
    AdamEpsilon,
    BatchSize,
    EpochCount,
    GradientNorm,
    LabelSmoothing,
    LayerName,
    LearningRate,
    Momentum,
    Period,
    RateFactor,
    Rho,
    SelectionMetric,
    TrainingPrecision,
    WarmupFraction,
    WeightDecay,
    find_unused_settings,
    get_update_setting,
)

# Stored only where they differ from their defaults, so that earlier files and checkpoints stay valid.
OPTIONAL_SETTING_KEYS = (
    "warmup_fraction",
    "max_grad_norm",
    "label_smoothing",
    "adam_beta2",
    "adam_epsilon",
    "custom_optimizer",
)
# The keys of a recipe file and of a checkpoint's identity, in their stored order.
_SETTING_KEYS = (
    "optimizer",
    "learning_rate",
    "momentum",
    "batch_size",
    "epochs",
    "seed",
    "schedule",
    "weight_decay",
    "lowest_momentum",
    "period",
    "accumulate",
    "precision",
    "choose_by",
    "rho",
    "base_optimizer",
    "rate_factors",
    "undecayed",
    *OPTIONAL_SETTING_KEYS,
)
_STORED_AS_GIVEN = ("period", "rho", "rate_factors")  # an integer in these is not converted to a float
# For error messages.
_COMMON_ALIASES = {
    "lr": "learning_rate",
    "wd": "weight_decay",
    "criterion": "loss",
    "eps": "adam_epsilon",
    "betas": "adam_beta2",
    "warmup": "warmup_fraction",
}

# Periods in a training, unless `period` is given: two decays, or four complete cycles.
_STEP_PERIOD_COUNT = 3
_CYCLICAL_PERIOD_COUNT = 8


@declare_keys(
    *_SETTING_KEYS, "reasons", "tuner_version", omit_if_default=[*OPTIONAL_SETTING_KEYS, "tuner_version"]
)
@dataclass(frozen=True, repr=False, eq=False)
class Recipe(Result):
    """The settings of a training.

    Attributes:
        optimizer: "sgd", "adam", "adamw", "muon", "kfac", "gdtuo", "sam", "asam" or "custom".
        learning_rate: The peak of the schedule.
        momentum: The momentum, or β1 for Adam and AdamW. In a cycle, its highest value.
        batch_size: The number of examples in a batch.
        epochs: The number of passes over the training data.
        seed: The seed for the order of the examples, dropout and augmentation.
        schedule: "constant", "step", "cyclical", "1cycle", "cosine" or "linear".
        weight_decay: Decoupled for AdamW and Muon, and otherwise added to the gradient.
        lowest_momentum: In a cycle, the momentum at the peak of the learning rate.
        period: The epochs between two decays of "step", or from the minimum to the peak of "cyclical".
        accumulate: The number of batches in one optimizer step.
        precision: "float32", or "bfloat16" for mixed precision.
        choose_by: The validation metric that selects the best epoch, or "last" for the last finite one.
        rho: The radius of SAM's perturbation.
        base_optimizer: The optimizer that takes SAM's step.
        rate_factors: A multiplier of the learning rate for each named layer. 0 freezes the layer.
        undecayed: The layers without weight decay.
        warmup_fraction: The fraction of the steps in which "cosine" and "linear" rise. None is 0.1.
        max_grad_norm: The total norm to which the gradients of each step are clipped.
        label_smoothing: That of the cross-entropy's gradient. All reported losses are without it.
        adam_beta2: β2 of Adam, AdamW, Muon's AdamW and, initially, GDTUO.
        adam_epsilon: ε of Adam, AdamW and Muon's AdamW.
        custom_optimizer: The class and settings of "custom", which `tune` reads from a torch optimizer.
        reasons: Sentences that explain the settings. Equality ignores them.
        tuner_version: The version of the search that selected the settings, if known. Equality ignores it.

    Raises:
        InputError: A setting is invalid.
    """

    optimizer: Literal[OptimizerName, "custom"] = "adam"
    learning_rate: LearningRate = 1e-3
    momentum: Momentum = 0.9
    batch_size: BatchSize = 32
    epochs: EpochCount = 50
    seed: Seed = 0
    schedule: ScheduleName = "constant"
    weight_decay: WeightDecay = 0.0
    lowest_momentum: Momentum = 0.85
    period: Period | None = None
    accumulate: BatchSize = 1
    precision: TrainingPrecision = "float32"
    choose_by: SelectionMetric = "accuracy"
    rho: Rho | None = None
    base_optimizer: Literal[BaseOptimizerName, "custom"] = "sgd"
    rate_factors: dict[str, RateFactor] = field(default_factory=dict)
    undecayed: tuple[LayerName, ...] = ()
    warmup_fraction: WarmupFraction | None = None
    max_grad_norm: GradientNorm | None = None
    label_smoothing: LabelSmoothing = 0.0
    adam_beta2: AdamBeta2 = 0.999
    adam_epsilon: AdamEpsilon = 1e-8
    custom_optimizer: CustomOptimizer | None = None
    reasons: tuple[str, ...] = ()
    tuner_version: PositiveInteger | None = None

    def __post_init__(self) -> None:
        for setting in fields(Recipe):
            value = validate_value(setting.name, getattr(self, setting.name), setting.type)
            if setting.name not in _STORED_AS_GIVEN:
                object.__setattr__(self, setting.name, value)
        if self.optimizer == "gdtuo" and (self.schedule != "constant" or not self.momentum):
            raise InputError(
                "gdtuo learns its learning rate and momentum, so it needs a constant schedule and momentum "
                f"above 0, got schedule={self.schedule!r} and momentum={self.momentum}"
            )
        self._require_effective_settings()

    @property
    def optimizer_name(self) -> str:
        """The value of `optimizer`, or for "custom" the name of its class in lowercase."""
        if self.custom_optimizer and self.optimizer == "custom":
            return self.custom_optimizer.class_name.lower()
        return self.optimizer

    def settings(self) -> dict[str, Any]:
        """Return the settings by name, without `reasons` and `tuner_version`."""
        return {name: getattr(self, name) for name in _SETTING_KEYS}

    def get_stored_settings(self) -> dict[str, Any]:
        """Return the settings that a file has. Raises `InputError` if JSON cannot represent one."""
        if self.custom_optimizer:
            self.custom_optimizer.require_storable()
        return self._get_explicit_settings()

    def changed(self, /, **settings: Any) -> Self:
        """Return a copy with other `settings`. It keeps `reasons` only if nothing but the seed changes.

        Raises:
            InputError: A setting is unknown or invalid.
        """
        for name in settings:
            if name not in _SETTING_KEYS:
                suggestion = format_suggestion(_COMMON_ALIASES.get(name, name), [*_SETTING_KEYS, "loss"])
                raise InputError(f"a recipe has no setting {name!r}; {suggestion}")
        is_changed = any(getattr(self, name) != value for name, value in settings.items() if name != "seed")
        optimizer = settings.get("optimizer", self.optimizer)
        base_optimizer = settings.get("base_optimizer", self.base_optimizer)
        if (base_optimizer if optimizer in SAM_OPTIMIZERS else optimizer) != "custom":
            settings.setdefault("custom_optimizer", None)
        return replace(self, **settings, reasons=() if is_changed else self.reasons)

    def steps(self, examples: int) -> int:
        """Return the number of optimizer steps in a whole training on `examples` examples."""
        batch_count = len(make_batch_slices(examples, self.batch_size))
        return self.epochs * math.ceil(batch_count / self.accumulate)

    def at(self, step: int, steps_per_epoch: float) -> tuple[float, float]:
        """Return the learning rate, as a fraction of its peak, and the momentum at an optimizer step."""
        period_count = _STEP_PERIOD_COUNT if self.schedule == "step" else _CYCLICAL_PERIOD_COUNT
        period = self.period or self.epochs / period_count
        point = evaluate_schedule(
            self.schedule,
            step,
            step_count=round(self.epochs * steps_per_epoch),
            period=max(period * steps_per_epoch, 1),
            warmup_fraction=DEFAULT_WARMUP_FRACTION if self.warmup_fraction is None else self.warmup_fraction,
        )
        momentum_range = max(self.momentum - self.lowest_momentum, 0)
        return point.learning_rate_factor, self.momentum - point.momentum_reduction * momentum_range

    def make_optimizer(self, model: nn.Module, likelihood: Likelihood | None = "categorical") -> Optimizer:
        """Create the optimizer for `model`, at the peak learning rate. Its step clips the gradients.

        Args:
            model: The model to train.
            likelihood: The meaning of the model's output, as for `KFAC`. Other optimizers ignore it.

        Raises:
            InputError: A named layer does not exist, no parameter is trainable, or K-FAC has no likelihood.
        """
        require_model(model)
        groups = group_parameters(
            model, self.learning_rate, self.weight_decay, self.rate_factors, self.undecayed
        )
        optimizer = self._create_update_optimizer(model, groups, likelihood)
        if self.max_grad_norm:
            add_gradient_clipping(optimizer, self.max_grad_norm)
        if self.optimizer in SAM_OPTIMIZERS:
            return SAM(model, optimizer, self.rho, adaptive=self.optimizer == "asam")
        return optimizer

    def build(self, model: nn.Module, batches: int) -> tuple[Optimizer, LRScheduler]:
        """Create an optimizer and its scheduler, for a custom training loop.

        Step both after every `accumulate` batches, and after the last batch of an epoch. The optimizer
        applies `max_grad_norm`, and the loop's own loss must apply `label_smoothing`.

        Args:
            model: The model to train.
            batches: The length of the data loader, whose batch size should be the recipe's.

        Raises:
            InputError: `batches` is not a positive integer, or as for `make_optimizer`.
        """
        batch_count = validate_value("batches", batches, PositiveInteger)
        optimizer = self.make_optimizer(model)
        return optimizer, _Scheduler(optimizer, self, math.ceil(batch_count / self.accumulate))

    def save(self, file: str | PathLike[str]) -> None:
        """Write the settings, `reasons` and `tuner_version` as JSON, without the trials of a tuned recipe."""
        record = self.get_stored_settings() | {"reasons": self.reasons}
        if self.tuner_version:
            record["tuner_version"] = self.tuner_version
        write_record(Path(file), record)

    @staticmethod
    def load(file: str | PathLike[str]) -> Recipe:
        """Read a file from `save` or `sharpscape tune`, or any JSON object of settings.

        Raises:
            InputError: The file is missing or is not a JSON object, or a setting is unknown or invalid.
        """
        path = require_file(file, "recipe")
        text = read_text(path)
        try:
            record = parse_json(text)
        except ValueError as error:
            raise InputError(f"the recipe {path} is not valid JSON: {error}") from None
        if not isinstance(record, dict) or not isinstance(record.get("reasons", []), list):
            raise InputError(f'the recipe {path} must be a JSON object of settings, such as {{"epochs": 5}}')
        if "format_version" in record:
            record = parse_record(text, path)
        reasons = record.pop("reasons", ())
        tuner_version = record.pop("tuner_version", None)
        try:
            return replace(Recipe().changed(**record), reasons=reasons, tuner_version=tuner_version)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.settings() == other.settings()

    def __repr__(self) -> str:
        return f"<Recipe: {self._format_summary()}>"

    def __str__(self) -> str:
        return "\n".join([f"{self._format_summary()}.", *(f"- {reason}" for reason in self.reasons)])

    def _get_explicit_settings(self) -> dict[str, Any]:
        """Return the settings without the optional ones that have their defaults."""
        return {
            name: value
            for name, value in self.settings().items()
            if name not in OPTIONAL_SETTING_KEYS or value != getattr(Recipe, name)
        }

    def _require_effective_settings(self) -> None:
        """Reject an optional setting that training would ignore. The others occur in stored recipes."""
        settings = self._get_explicit_settings()
        for name, cause in find_unused_settings(settings).items():
            if name in OPTIONAL_SETTING_KEYS and name in settings:
                raise InputError(
                    f"{name} has no effect with {cause}={settings[cause]!r}; omit it, or change {cause}"
                )
        custom = self.custom_optimizer
        if custom is None:
            if settings[get_update_setting(self.optimizer)] == "custom":
                raise InputError(
                    "the optimizer 'custom' needs custom_optimizer; pass a torch optimizer to tune"
                )
            return
        for name, values in (("momentum", custom.momenta), ("weight_decay", custom.weight_decays)):
            if settings[name] and not values:
                raise InputError(
                    f"{name}={settings[name]:g} has no effect, since {custom.class_name} has none"
                )
        if self.label_smoothing and custom.class_name == "LBFGS":  # it reads the loss, which is not smoothed
            raise InputError("LBFGS needs label_smoothing in the loss, and not in the recipe")

    def _create_update_optimizer(
        self, model: nn.Module, groups: list[ParameterGroup], likelihood: Likelihood | None
    ) -> Optimizer:
        """Create the optimizer that updates the weights, which for SAM is its base."""
        if self.custom_optimizer:
            return self.custom_optimizer.create_optimizer(model, groups, self.momentum)
        name = getattr(self, get_update_setting(self.optimizer))
        betas = (self.momentum, self.adam_beta2)
        if name == "kfac":
            if likelihood is None:
                raise InputError("optimizer='kfac' needs cross-entropy, BCEWithLogitsLoss or MSELoss")
            return KFAC(model, momentum=self.momentum, params=groups, likelihood=likelihood, seed=self.seed)
        if name == "gdtuo":
            return GDTUO(groups, betas=betas)
        return create_base_optimizer(name, model, groups, betas, self.adam_epsilon)

    def _format_summary(self) -> str:
        return format_summary(self._get_explicit_settings(), self.optimizer_name)


def get_default_batch_size(train_data: Any) -> int:
    """Return the batch size of a `DataLoader`, and for other data the default of a recipe."""
    return getattr(train_data, "batch_size", None) or Recipe.batch_size


class _Scheduler(LRScheduler):
    """Sets the learning rate and the momentum of each parameter group from a recipe's schedule."""

    def __init__(self, optimizer: Optimizer, recipe: Recipe, steps_per_epoch: int) -> None:
        self._recipe = recipe
        self._steps_per_epoch = steps_per_epoch  # a key of the state dicts that users store
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        if isinstance(self.optimizer, GDTUO):
            return [group["lr"] for group in self.optimizer.param_groups]
        learning_rate_factor, momentum = self._recipe.at(self.last_epoch, self._steps_per_epoch)
        set_momentum(self.optimizer.param_groups, momentum)
        return [peak * learning_rate_factor for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Return plain values only, so that `torch.load` reads them with `weights_only`."""
        return {name: value for name, value in super().state_dict().items() if name != "_recipe"}
