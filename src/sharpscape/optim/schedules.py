"""Learning rate and momentum schedules, as pure functions of the optimizer step, counted from 0."""

import math
from typing import Literal, NamedTuple

import numpy as np

ScheduleName = Literal["constant", "step", "cyclical", "1cycle", "cosine", "linear"]

CYCLIC_SCHEDULES = ("cyclical", "1cycle")
WARMUP_SCHEDULES = ("cosine", "linear")
DEFAULT_WARMUP_FRACTION = 0.1  # of all steps

_STEP_DECAY_FACTOR = 0.1  # of the learning rate in each period; the default of torch's StepLR

# The shapes of the cycles are those of Smith (2018).
CYCLICAL_MIN_FACTOR = 1 / 4  # of the peak learning rate
_ONE_CYCLE_INITIAL_FACTOR = 1 / 10  # of the peak learning rate
_ONE_CYCLE_FINAL_DIVISOR = 1000  # the initial learning rate over the final one
_ONE_CYCLE_PHASE_FRACTION = 0.45  # of all steps, for the increase and again for the decrease


class SchedulePoint(NamedTuple):
    learning_rate_factor: float  # fraction of the peak learning rate
    momentum_reduction: float  # 0 at the highest momentum, and 1 at the lowest


def evaluate_schedule(
    name: ScheduleName, step: int, step_count: int, period: float, warmup_fraction: float
) -> SchedulePoint:
    """Return the schedule's values at `step`. After the last step they stay constant.

    `period` is the number of steps between two decays, or from a cycle's minimum to its peak.
    """
    step = min(step, step_count - 1)
    match name:
        case "constant":
            return SchedulePoint(1.0, 0.0)
        case "step":
            return SchedulePoint(_STEP_DECAY_FACTOR ** (step // period), 0.0)
        case "cyclical":
            return _evaluate_cyclical(step, period)
        case "1cycle":
            return _evaluate_one_cycle(step, step_count)
        case "cosine" | "linear":
            return SchedulePoint(_evaluate_warmup_and_decay(name, step, step_count, warmup_fraction), 0.0)


def _evaluate_warmup_and_decay(
    name: ScheduleName, step: int, step_count: int, warmup_fraction: float
) -> float:
    """Rise from 0 and decay towards 0, as the schedules of transformers do. The peak is always reached."""
    warmup_step_count = min(math.ceil(warmup_fraction * step_count), step_count - 1)
    if step < warmup_step_count:
        return step / warmup_step_count
    progress = (step - warmup_step_count) / (step_count - warmup_step_count)
    return (1 + math.cos(math.pi * progress)) / 2 if name == "cosine" else 1 - progress


def _evaluate_cyclical(step: int, period: float) -> SchedulePoint:
    height = 1 - abs(step / period % 2 - 1)
    return SchedulePoint(CYCLICAL_MIN_FACTOR + (1 - CYCLICAL_MIN_FACTOR) * height, height)


def _evaluate_one_cycle(step: int, step_count: int) -> SchedulePoint:
    """Interpolate the three phases of torch's `OneCycleLR`, each at least one step long."""
    phase_length = _ONE_CYCLE_PHASE_FRACTION * step_count
    boundaries = np.maximum([0, phase_length - 1, 2 * phase_length - 2, step_count - 1], [0, 1, 2, 3])
    initial = _ONE_CYCLE_INITIAL_FACTOR
    factors = [initial, 1, initial, initial / _ONE_CYCLE_FINAL_DIVISOR]
    return SchedulePoint(
        learning_rate_factor=float(np.interp(step, boundaries, factors)),
        momentum_reduction=float(np.interp(step, boundaries, [0, 1, 0, 0])),
    )
