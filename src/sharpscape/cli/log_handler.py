"""Rendering of the library's log records on standard error."""

import logging

from sharpscape.core.progress import console


class ConsoleHandler(logging.Handler):
    """Prints through the console of the progress bars, so that a message does not overwrite a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + self.format(record))


_HANDLER = ConsoleHandler()


def configure_logging() -> None:
    """Show the records of the `sharpscape` logger from level INFO, and keep them from the root logger."""
    logger = logging.getLogger("sharpscape")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)
    logger.propagate = False
