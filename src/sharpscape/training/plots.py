"""The learning curves of a run."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sharpscape.rendering.figures import StyledFigure, apply_style
from sharpscape.rendering.style import COLORS
from sharpscape.training.diagnosis import Diagnosis, Epoch

_LOG_SCALE_RATIO = 20  # the highest loss over the median, above which a linear axis would hide the trend


@apply_style
def draw_run(history: Sequence[Epoch], diagnosis: Diagnosis, best_epoch: int | None) -> StyledFigure:
    has_accuracy = history[0].valid_accuracy is not None
    figure = StyledFigure(figsize=(10 if has_accuracy else 7, 3.4))
    panels = figure.subplots(1, 3 if has_accuracy else 2, sharex=True)
    _draw_losses(panels[0], history, diagnosis)
    if has_accuracy:
        _draw_accuracies(panels[1], history, best_epoch)
    _draw_learning_rates(panels[-1], history)
    figure.suptitle(diagnosis.finding, fontsize=10)
    return figure


def _draw_losses(axes: Axes, history: Sequence[Epoch], diagnosis: Diagnosis) -> None:
    epochs = np.arange(1, len(history) + 1)
    train_losses = np.ma.masked_invalid([epoch.train_loss for epoch in history])
    valid_losses = np.ma.masked_invalid([epoch.valid_loss for epoch in history])
    axes.plot(epochs, train_losses, ".-", color=COLORS[0], markersize=3, label="training")
    axes.plot(epochs, valid_losses, ".--", color=COLORS[1], markersize=3, label="validation")
    axes.fill_between(epochs, train_losses, valid_losses, color="gray", alpha=0.15, linewidth=0, label="gap")
    axes.axvline(diagnosis.since, color="black", linewidth=0.8, linestyle=":", label=diagnosis.state)
    losses = np.ma.concatenate([train_losses, valid_losses]).compressed()
    has_spike = len(losses) > 0 and losses.min() > 0 and losses.max() > _LOG_SCALE_RATIO * np.median(losses)
    axes.set(xlabel="Epoch", ylabel="Loss", yscale="log" if has_spike else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(fontsize=8)


def _draw_accuracies(axes: Axes, history: Sequence[Epoch], best_epoch: int | None) -> None:
    epochs = np.arange(1, len(history) + 1)
    train_percentages = [100 * (epoch.train_accuracy or 0) for epoch in history]
    valid_percentages = [100 * (epoch.valid_accuracy or 0) for epoch in history]
    axes.plot(epochs, train_percentages, ".-", color=COLORS[0])
    axes.plot(epochs, valid_percentages, ".-", color=COLORS[1])
    if best_epoch:
        best_percentage = valid_percentages[best_epoch - 1]
        axes.plot(best_epoch, best_percentage, "*", color="black", markersize=10, label="kept epoch")
        axes.legend(fontsize=8)
    axes.set(xlabel="Epoch", ylabel="Accuracy (%)")


def _draw_learning_rates(axes: Axes, history: Sequence[Epoch]) -> None:
    epochs = np.arange(1, len(history) + 1)
    axes.plot(epochs, [epoch.learning_rate for epoch in history], ".-", color=COLORS[2])
    axes.set(xlabel="Epoch", ylabel="Learning rate")
    axes.axhline(0, color="gray", linewidth=0.5)
