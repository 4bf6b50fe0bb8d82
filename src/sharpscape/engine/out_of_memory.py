"""The response of every engine to a batch that does not fit in memory."""

from sharpscape.core.errors import InputError
from sharpscape.engine.profile import ModelProfile
from sharpscape.engine.runner import ModelRunner


class BatchTooLargeError(InputError):
    """A fixed batch does not fit in memory."""


def reduce_memory_use(
    runner: ModelRunner, profile: ModelProfile, batch_size: int, cause: BaseException
) -> int | None:
    """Halve the batch size, or else release the device's copy of the data, and record the fallback.

    Returns:
        The batch size with which to retry, or None if nothing could be reduced.

    Raises:
        BatchTooLargeError: Only a smaller batch would help, and it would change the value.
    """
    minimum = profile.batch_sizes.minimum
    if batch_size > minimum and not profile.has_fixed_batches:
        halved_size = max(batch_size // 2, minimum)
        action = f"The batch size was reduced from {batch_size} to {halved_size}"
        runner.log.record_fallback("batch_size", action, cause)
        return halved_size
    if runner.examples.release_device_cache():
        runner.log.record_fallback("device_cache", f"The data is no longer cached on {runner.device}", cause)
        return batch_size
    if batch_size > minimum:
        raise BatchTooLargeError(
            f"a batch of {batch_size} does not fit in the memory of {runner.device}, and the loss depends on "
            "the batch size; pass a smaller batch_size, which changes the value"
        ) from None
    return None
