"""A run's loss curves as the coordinates of a small inline SVG.

Hundreds of matplotlib figures would take minutes to draw.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sharpscape.training.diagnosis import Diagnosis, Epoch

# In SVG units. The viewBox in page.html adds a margin to these.
_WIDTH = 200
_HEIGHT = 90
_MAX_LOSS_RATIO = 2  # over the first epoch's training loss; higher spikes are clipped


@dataclass(frozen=True)
class Sparkline:
    """Each `..._points` is the `points` attribute of an SVG polyline or polygon."""

    run_name: str
    train_points: str
    valid_points: str
    gap_points: str
    diagnosis: Diagnosis
    diagnosis_x: float
    max_loss: float
    epoch_count: int


def build_sparkline(run_name: str, history: Sequence[Epoch], diagnosis: Diagnosis) -> Sparkline:
    losses = np.array([(epoch.train_loss, epoch.valid_loss) for epoch in history], float)
    first_loss = losses[0, 0]
    max_loss = 1.0
    if np.isfinite(first_loss):
        max_loss = min(losses[np.isfinite(losses)].max(), _MAX_LOSS_RATIO * first_loss)
    x = np.linspace(0, _WIDTH, len(losses))
    y = _HEIGHT * (1 - np.nan_to_num(losses / (max_loss or 1), nan=1).clip(0, 1))
    stride = 1 + len(losses) // _WIDTH
    train_points = _format_points(x[::stride], y[::stride, 0])
    valid_points = _format_points(x[::stride], y[::stride, 1])
    return Sparkline(
        run_name=run_name,
        train_points=" ".join(train_points),
        valid_points=" ".join(valid_points),
        gap_points=" ".join(train_points + valid_points[::-1]),
        diagnosis=diagnosis,
        diagnosis_x=x[diagnosis.since - 1],
        max_loss=max_loss,
        epoch_count=len(losses),
    )


def _format_points(x_values: np.ndarray, y_values: np.ndarray) -> list[str]:
    return [f"{x:.0f},{y:.1f}" for x, y in zip(x_values, y_values, strict=True)]
