"""Records of an optimization that was abandoned at run time, such as kernel fusion or a batch size."""

import logging
from dataclasses import dataclass

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fallback:
    """An optimization that was abandoned. The result is still correct, but it may have taken longer.

    Attributes:
        kind: What was abandoned, such as "fusion", "bfloat16" or "batch_size".
        action: What was done instead.
        cause: The error or the failed check that required it.
    """

    kind: str
    action: str
    cause: str


def report_fallback(kind: str, action: str, cause: str | BaseException) -> Fallback:
    """Log a fallback as a warning, and return the record that the caller adds to its result.

    The log record has the attribute `fallback`, on which a handler can act.
    """
    if isinstance(cause, BaseException):
        first_line = str(cause).partition("\n")[0]
        cause = f"{type(cause).__name__}: {first_line}"
    fallback = Fallback(kind, action, cause)
    logger.warning("%s (%s)", action, cause, extra={"fallback": fallback})
    return fallback
