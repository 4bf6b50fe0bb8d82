"""Progress display on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

# Markup is disabled because the text contains users' labels and paths.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_BAR_DELAY_SECONDS = 1.0  # so that a short call shows no bar
_LINE_INTERVAL_SECONDS = 30.0  # between progress lines, so that they do not flood a log file


class ProgressCallback(Protocol):
    """Receives the completed and the expected amount of work, in any one unit, and a status text."""

    def __call__(self, done: float, total: float, note: str = "") -> None: ...


def ignore_progress(done: float, total: float, note: str = "") -> None:
    """The `ProgressCallback` that shows nothing."""


@contextmanager
def show_progress(title: str, enabled: bool = True) -> Iterator[ProgressCallback]:
    """Show a bar with the remaining time on a terminal or in a notebook, and otherwise periodic lines.

    The lines are not log records: `progress=True` must show them to a caller who has not configured logging.
    """
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[remaining]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    task_id = bar.add_task(title, remaining="")
    start_time = time.monotonic()
    last_line_time = start_time

    def report_progress(done: float, total: float, note: str = "") -> None:
        nonlocal last_line_time
        now = time.monotonic()
        elapsed_seconds = now - start_time
        description = f"{title}: {note}" if note else title
        # Rich's estimate is not used, because it is reset whenever `total` changes.
        remaining = f"about {elapsed_seconds * max(total - done, 0) / done:.0f} s left" if done else ""
        if console.is_terminal or console.is_jupyter:
            bar.update(task_id, completed=done, total=total, description=description, remaining=remaining)
            if elapsed_seconds > _BAR_DELAY_SECONDS:
                bar.start()
        elif now - last_line_time > _LINE_INTERVAL_SECONDS:
            last_line_time = now
            console.print(f"{description} ({remaining})")

    try:
        yield report_progress if enabled else ignore_progress
    finally:
        if bar.live.is_started:
            bar.stop()
