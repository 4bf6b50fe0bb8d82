"""The part of a sharpness callback that is the same for every framework."""

import logging
import time
from collections.abc import Callable
from typing import Any

from torch import nn

from sharpscape.core import devices
from sharpscape.core.errors import InputError
from sharpscape.core.ranks import Ranks, get_default_group
from sharpscape.core.validation import PositiveFloat, PositiveInteger, validate_value
from sharpscape.integrations.schedule import TimeShareSchedule
from sharpscape.measures.monitor import SharpnessMonitor
from sharpscape.measures.sharpness.result import Sharpness

logger = logging.getLogger(__name__)


class MonitorCallback:
    """Runs a `SharpnessMonitor` between optimizer steps. Under DDP, rank 0 sets the schedule.

    Args:
        data: By default the trainer's training data.
        time_fraction: The most that measuring adds to the training time. A training that is too short for
            any measurement within that limit gets one at its end.
        every_n_steps: Measure at the multiples of this optimizer step instead, whatever that costs.
        prefix: The name of the logged value, as in `Sharpness.to_metrics`.
        **options: The keywords of `SharpnessMonitor`. The loss is by default the trainer's.

    Attributes:
        results: Each measurement, by its optimizer step.
        seconds: The time that the callback has taken in the current or last training.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        data: Any = None,
        *,
        time_fraction: float = 0.1,
        every_n_steps: int | None = None,
        prefix: str = "sharpness",
        **options: Any,
    ) -> None:
        super().__init__()
        self.results: dict[int, Sharpness] = {}
        self.seconds = 0.0
        self._data = data
        self._time_fraction = validate_value("time_fraction", time_fraction, PositiveFloat)
        self._every_n_steps = None
        if every_n_steps is not None:
            self._every_n_steps = validate_value("every_n_steps", every_n_steps, PositiveInteger)
        self._prefix = validate_value("prefix", prefix, str)
        SharpnessMonitor(range(1) if data is None else data, **options)  # validates the options now
        self._options = options
        self._has_loss = options.get("loss") is not None or options.get("batch_loss") is not None

    def _start_training(
        self,
        model: nn.Module,
        training_data: Any,
        loss_options: dict[str, Any],
        step: int,
        examples_per_step: int,
    ) -> None:
        """Check the model now, so that an error does not end the training after hours."""
        self._start_time = time.monotonic()
        group = get_default_group()
        self._ranks = Ranks(group)
        self._device = next(model.parameters()).device
        options = {"device": self._device, "process_group": group, **({} if self._has_loss else loss_options)}
        self._monitor = SharpnessMonitor(
            training_data if self._data is None else self._data, **options | self._options
        )
        try:
            self._monitor.check_model(model)
        except InputError as error:
            if self._has_loss or "batch_loss" not in loss_options:
                raise
            raise InputError(
                f"{error}. The loss was the trainer's own; the callback also takes loss or batch_loss"
            ) from error
        self.results = {
            earlier_step: result for earlier_step, result in self.results.items() if earlier_step <= step
        }
        self._first_step = step
        self._last_step = step
        self._next_check_step = step + 1
        self._has_measured = False
        self._schedule = TimeShareSchedule.from_cost(
            self._time_fraction, self._monitor.estimate_cost(), examples_per_step
        )
        self.seconds = time.monotonic() - self._start_time
        self._schedule.measured_seconds = self.seconds

    def _finish_step(
        self, model: nn.Module, step: int, log_metrics: Callable[[dict[str, float]], None]
    ) -> None:
        """Measure if that is due. `step` does not advance while gradients are accumulated."""
        if step != self._last_step:
            self._last_step = step
            if self._is_due(step):
                self._measure_model(model, step, log_metrics)

    def _finish_training(
        self, model: nn.Module, step: int, log_metrics: Callable[[dict[str, float]], None]
    ) -> None:
        if not self._has_measured and self._every_n_steps is None:
            logger.warning(
                "Training was too short to measure sharpness within time_fraction=%g, so it is measured once "
                "now; for a curve, lower planes and examples, or pass every_n_steps",
                self._time_fraction,
            )
            self._measure_model(model, step, log_metrics)

    def _is_due(self, step: int) -> bool:
        if self._every_n_steps is not None:
            return step % self._every_n_steps == 0
        if step < self._next_check_step:
            return False
        devices.synchronize_device(self._device)  # the queued steps are training time
        elapsed_seconds = time.monotonic() - self._start_time
        remaining_count = self._schedule.count_remaining_steps(step - self._first_step, elapsed_seconds)
        self._next_check_step = step + self._ranks.broadcast_value(remaining_count)
        return self._next_check_step == step

    def _measure_model(
        self, model: nn.Module, step: int, log_metrics: Callable[[dict[str, float]], None]
    ) -> None:
        start_time = time.monotonic()
        self._has_measured = True
        try:
            self.results[step] = self._monitor.measure(model)
        except Exception as error:  # such as out of memory, which must not end the training
            logger.warning("Sharpness was not measured at step %d: %s", step, error)
        else:
            metrics = self.results[step].to_metrics(self._prefix)
            if metrics:
                log_metrics(metrics)
        self._schedule.record_measurement(time.monotonic() - start_time)
        self.seconds = self._schedule.measured_seconds
