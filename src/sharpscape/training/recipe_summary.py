"""The one-line description of a recipe's settings."""

from collections.abc import Mapping
from typing import Any

from sharpscape.core.errors import format_truncated_list
from sharpscape.optim.schedules import CYCLIC_SCHEDULES, DEFAULT_WARMUP_FRACTION, WARMUP_SCHEDULES

_MAX_LISTED_ITEMS = 3  # of layers, and of their learning rates

# The clause for each of these settings, where it differs from its default.
_OPTIONAL_CLAUSES = {
    "adam_beta2": "β2 {:g}",
    "adam_epsilon": "ε {:g}",
    "max_grad_norm": "gradients clipped to a norm of {:g}",
    "label_smoothing": "label smoothing {:g}",
}


def format_summary(settings: Mapping[str, Any], optimizer_name: str) -> str:
    """Describe `settings`, which are the stored settings of a recipe."""
    epochs = "1 epoch" if settings["epochs"] == 1 else f"{settings['epochs']} epochs"
    batches = f"batches of {settings['batch_size']}"
    if settings["accumulate"] > 1:
        batches += f", {settings['accumulate']} to a step"
    momentum = f"momentum {settings['momentum']:g}"
    if settings["schedule"] in CYCLIC_SCHEDULES and settings["lowest_momentum"] < settings["momentum"]:
        momentum += f" to {settings['lowest_momentum']:g}"
    summary = (
        f"{epochs} of {optimizer_name} in {batches}, "
        f"with {_format_schedule(settings)}, {momentum} and weight decay {settings['weight_decay']:g}"
    )
    clauses = [
        clause.format(settings[name]) for name, clause in _OPTIONAL_CLAUSES.items() if name in settings
    ]
    return "; ".join([summary, *clauses, *_format_layer_settings(settings)])


def _format_schedule(settings: Mapping[str, Any]) -> str:
    schedule = settings["schedule"]
    if schedule == "constant":
        return f"a constant learning rate of {settings['learning_rate']:.3g}"
    text = f"a {schedule} learning rate that peaks at {settings['learning_rate']:.3g}"
    if schedule in WARMUP_SCHEDULES:
        text += f" after {100 * settings.get('warmup_fraction', DEFAULT_WARMUP_FRACTION):g}% of the steps"
    return text


def _format_layer_settings(settings: Mapping[str, Any]) -> list[str]:
    layers_by_factor: dict[float, list[str]] = {}
    for layer, factor in settings["rate_factors"].items():
        layers_by_factor.setdefault(factor, []).append(layer)
    clauses = [
        f"the learning rate is {settings['learning_rate'] * factor:.3g} "
        f"for {format_truncated_list(layers, _MAX_LISTED_ITEMS)}"
        for factor, layers in list(layers_by_factor.items())[:_MAX_LISTED_ITEMS]
    ]
    if len(layers_by_factor) > _MAX_LISTED_ITEMS:
        clauses.append("rate_factors has more")
    if settings["undecayed"]:
        layer_list = format_truncated_list(settings["undecayed"], _MAX_LISTED_ITEMS)
        clauses.append(f"no weight decay for {layer_list}")
    return clauses
