"""When a callback measures, so that it takes a bounded share of the training time."""

import math
from dataclasses import dataclass

# Forward passes that take as long as one example of a training step. It is at least this, so the prediction
# of the first measurement is on the long side.
_PASSES_PER_TRAINED_EXAMPLE = 2
_MIN_SECONDS = 1e-9  # prevents a division by zero


@dataclass
class TimeShareSchedule:
    """Allows a measurement once its estimated duration fits within a share of the elapsed training time.

    Attributes:
        time_fraction: The time of all measurements, as a fraction of the training time.
        cost_in_steps: The predicted time of the first measurement, in training steps.
        measured_seconds: The time of the measurements so far.
        last_seconds: The time of the latest one.
    """

    time_fraction: float
    cost_in_steps: float
    measured_seconds: float = 0.0
    last_seconds: float | None = None

    @classmethod
    def from_cost(
        cls, time_fraction: float, evaluation_count: float, examples_per_step: int
    ) -> TimeShareSchedule:
        return cls(time_fraction, evaluation_count / _PASSES_PER_TRAINED_EXAMPLE / examples_per_step)

    def record_measurement(self, seconds: float) -> None:
        self.measured_seconds += seconds
        self.last_seconds = seconds

    def count_remaining_steps(self, step_count: int, elapsed_seconds: float) -> int:
        """Return the number of steps until the next check, or 0 if a measurement is due.

        `elapsed_seconds` is the time since the start of training, which includes the measurements.
        """
        training_seconds = max(elapsed_seconds - self.measured_seconds, _MIN_SECONDS)
        step_seconds = training_seconds / step_count
        next_seconds = self.cost_in_steps * step_seconds if self.last_seconds is None else self.last_seconds
        missing_seconds = (self.measured_seconds + next_seconds) / self.time_fraction - training_seconds
        return math.ceil(max(missing_seconds, 0) / step_seconds)
