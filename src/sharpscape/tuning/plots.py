"""The figures of a range test and of the tuner's trials."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from sharpscape.rendering.figures import StyledFigure, apply_style
from sharpscape.rendering.style import COLORS
from sharpscape.tuning.lr_sweep import Curve
from sharpscape.tuning.trial import Trial, format_setting

_CURVE_COLUMN_COUNT = 4
_MAX_LOSS_SPAN_RATIO = (
    1.5  # the axis over the median trial's range; a diverged trial would compress the others
)


@apply_style
def draw_range_test(
    curves: Sequence[Curve],
    *,
    is_logarithmic: bool,
    min_lr: float | None,
    max_lr: float | None,
    constant_lr: float | None,
    failing_lr: float | None,
) -> StyledFigure:
    has_accuracy = curves[0].valid_accuracy is not None
    figure = StyledFigure(figsize=(9 if has_accuracy else 5.5, 3.8))
    panels = figure.subplots(1, 2 if has_accuracy else 1, squeeze=False)[0]
    for index, curve in enumerate(curves):
        color = COLORS[index % len(COLORS)]
        label = f"weight decay {curve.weight_decay:g}" if len(curves) > 1 else "smoothed"
        panels[0].plot(curve.rates, curve.valid_loss, ".", color=color, markersize=3)
        panels[0].plot(curve.rates, curve.compute_smoothed_loss(), color=color, label=label)
        if curve.valid_accuracy is not None:
            percentages = 100 * np.array(curve.valid_accuracy)
            panels[1].plot(curve.rates, percentages, ".-", color=color, markersize=3)
    for axes, quantity in zip(panels, ("loss", "accuracy (%)"), strict=False):
        axes.set(xlabel="Learning rate", ylabel=f"Validation {quantity}")
        axes.set_xscale("log" if is_logarithmic else "linear")
        if max_lr and min_lr and constant_lr:
            label = f"cycle: {min_lr:.2g} to {max_lr:.2g}"
            axes.axvspan(min_lr, max_lr, color="gray", alpha=0.2, linewidth=0, label=label)
            axes.axvline(constant_lr, color="black", linestyle=":", label=f"constant: {constant_lr:.2g}")
        if failing_lr:
            axes.axvline(failing_lr, color=COLORS[1], linestyle="--", label=f"fails: {failing_lr:.2g}")
    _set_loss_limits(panels[0], curves)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=9)
    return figure


@apply_style
def draw_trials(trials: Sequence[Trial]) -> StyledFigure:
    """Draw each trial's loss, and the loss that it needed to replace the best trial before it."""
    figure = StyledFigure(figsize=(9, 1.5 + 0.3 * len(trials)))
    axes = figure.subplots()
    rows = range(len(trials))
    axes.plot([trial.loss for trial in trials], rows, "o", color=COLORS[0], label="its loss")
    required_losses = np.array([trial.required_loss for trial in trials], dtype=float)
    label = "the loss that it needed, to beat the best run before it by more than the noise"
    axes.plot(required_losses, rows, "|", color=COLORS[1], markersize=14, markeredgewidth=2, label=label)
    axes.set_yticks(
        rows, [f"{number}. {_format_trial_label(trial)}" for number, trial in enumerate(trials, 1)]
    )
    axes.set(xlabel="Validation loss after the short run", ylim=(len(trials) - 0.4, -0.6))
    figure.legend(loc="outside lower center", ncols=2, fontsize=9)
    return figure


@apply_style
def draw_trial_curves(trials: Sequence[Trial]) -> StyledFigure:
    """Draw each trial's training and validation loss in its own panel, all on one scale."""
    column_count = min(len(trials), _CURVE_COLUMN_COUNT)
    row_count = math.ceil(len(trials) / column_count)
    figure = StyledFigure(figsize=(9, 0.7 + 2.1 * row_count))
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for number, (axes, trial) in enumerate(zip(panels, trials, strict=False), 1):
        curves = trial.curves
        axes.plot(curves.train_steps, curves.train_loss, color=COLORS[0], label="training")
        label = f"validation, {curves.valid_example_count:,} examples"
        axes.plot(curves.valid_steps, curves.valid_loss, ".--", color=COLORS[1], label=label)
        axes.plot(trial.step_count, trial.loss, "*", color="black", label="the loss in the table")
        axes.set_title(f"{number}. {_format_trial_label(trial)}", fontsize=9)
        axes.set_xlim(0, 1.05 * trial.step_count)
    for axes in panels[len(trials) :]:
        axes.remove()
    _set_curve_limits(panels[0], trials)
    figure.supxlabel("Step", fontsize=10)
    figure.supylabel("Loss", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, fontsize=9)
    return figure


def _set_curve_limits(axes: Axes, trials: Sequence[Trial]) -> None:
    losses = [np.array([*trial.curves.train_loss, *trial.curves.valid_loss, trial.loss]) for trial in trials]
    finite_losses = [values[np.isfinite(values)] for values in losses if np.isfinite(values).any()]
    low = min(values.min() for values in finite_losses)
    highs = [values.max() for values in finite_losses]
    high = min(max(highs), low + _MAX_LOSS_SPAN_RATIO * (np.median(highs) - low))
    if high > low:
        margin = 0.06 * (high - low)
        axes.set_ylim(low - margin, high + margin)


def _set_loss_limits(axes: Axes, curves: Sequence[Curve]) -> None:
    """Fit the axis to the decrease of the loss, which a diverged loss would compress to a line."""
    initial_loss = curves[0].valid_loss[0]
    min_loss = min(curve.compute_smoothed_loss().min() for curve in curves)
    span = max(initial_loss - min_loss, 0.1 * abs(initial_loss))
    if math.isfinite(initial_loss) and span:
        axes.set_ylim(min_loss - 0.25 * span, initial_loss + 0.6 * span)


def _format_trial_label(trial: Trial) -> str:
    label = trial.purpose.replace("_", " ")
    if trial.purpose in trial.settings:
        label += f" {format_setting(trial.settings[trial.purpose])}"
    if math.isinf(trial.loss):
        label += " (diverged)"
    return label
