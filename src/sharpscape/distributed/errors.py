"""One-line messages from Ray's errors."""

from sharpscape.core.errors import InputError


def get_task_cause(error: BaseException) -> BaseException | None:
    """Return the exception that a task raised, or None for another failure, such as a dead worker."""
    return getattr(error, "cause", None)


def summarize_ray_error(error: BaseException) -> str:
    """Return the message of a task's InputError, or else the last line of the report, which has the cause."""
    cause = get_task_cause(error)
    if isinstance(cause, InputError):
        return str(cause)
    return str(error).strip().splitlines()[-1]
