"""Selection of the batch size from step counts, memory and the type of device. Nothing is timed."""

from typing import NamedTuple

from sharpscape.core.devices import is_out_of_memory
from sharpscape.core.fallbacks import Fallback, report_fallback
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.trial_runner import TrialRunner

_MIN_BATCH_SIZE = 16
_DEFAULT_BATCH_SIZE = 32
# The steps that a batch size must leave in the whole training (empirical).
_MIN_STEP_COUNT = 200  # for the default size
_MIN_LARGE_BATCH_STEP_COUNT = 1000  # for a larger one
# A CPU gains little speed from larger batches, and has no recoverable out-of-memory error.
_MAX_CPU_BATCH_SIZE = 64
_MAX_ACCELERATOR_BATCH_SIZE = 512

_PROBE_LEARNING_RATE = 1e-6
_PROBE_STEP_COUNT = 2  # the first step allocates the optimizer's state only after its backward pass


class BatchSizeSelection(NamedTuple):
    batch_size: int
    reason: str
    fallbacks: tuple[Fallback, ...]


def select_batch_size(runner: TrialRunner, recipe: Recipe) -> BatchSizeSelection:
    """Return the largest size that leaves enough steps, halved until it fits in memory.

    Halving the default size or a smaller one is a fallback.
    """
    size, reason = _limit_batch_size(recipe, len(runner.context.train_examples), runner.context.device.type)
    fallbacks: list[Fallback] = []
    while True:
        memory_error = _probe_memory(runner, recipe.changed(batch_size=size))
        if memory_error is None:
            return BatchSizeSelection(size, reason, tuple(fallbacks))
        reason = f"{size} does not fit in memory."
        if size <= _DEFAULT_BATCH_SIZE:
            action = f"tuning continues with batch_size={size // 2} instead of {size}"
            fallbacks.append(report_fallback("batch_size", action, memory_error))
        size //= 2


def _limit_batch_size(recipe: Recipe, example_count: int, device_type: str) -> tuple[int, str]:
    """Return the largest batch size that the data and the device allow, and the reason."""
    max_size = _MAX_CPU_BATCH_SIZE if device_type == "cpu" else _MAX_ACCELERATOR_BATCH_SIZE
    size = min(_MIN_BATCH_SIZE, example_count)
    while size < max_size:
        doubled = 2 * size
        if doubled > example_count:
            return size, f"{doubled} exceeds the {example_count:,} training examples."
        step_count = recipe.changed(batch_size=doubled).steps(example_count)
        min_step_count = _MIN_STEP_COUNT if doubled <= _DEFAULT_BATCH_SIZE else _MIN_LARGE_BATCH_STEP_COUNT
        if step_count < min_step_count:
            return size, (
                f"with {example_count:,} training examples, {doubled} would leave only {step_count:,} steps, "
                f"under the minimum of {min_step_count:,}."
            )
        size = doubled
    return size, f"the largest that is used on a {device_type} device."


def _probe_memory(runner: TrialRunner, recipe: Recipe) -> str | None:
    """Return the first line of the error if a training step does not fit in memory."""
    try:
        loop = runner.create_loop(recipe.changed(learning_rate=_PROBE_LEARNING_RATE))
        runner.run_steps(loop, _PROBE_STEP_COUNT)
    except RuntimeError as error:
        if not is_out_of_memory(error) or recipe.batch_size == 1:
            raise
        return str(error).partition("\n")[0]  # the exception would keep the batch's tensors alive
    return None
