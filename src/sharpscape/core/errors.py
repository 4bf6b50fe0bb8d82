"""Exceptions for invalid input, and formatting of their messages."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class InputError(ValueError):
    """An argument, option or input file is invalid. The one-line message names the cause and the fix."""


class CorruptFileError(InputError):
    """A file that sharpscape wrote has been truncated or modified."""

    def __init__(self, path: Path, detail: str) -> None:
        super().__init__(path, detail)
        self.path = path
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.path} is corrupt ({self.detail}); restore it, or delete it to have it recomputed"


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def format_truncated_list(items: Iterable[object], max_items: int = 5) -> str:
    """Format `items` as "a, b, c, d, e and 7 more"."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_items:,} more" if len(names) > max_items else ""
    return ", ".join(names[:max_items]) + suffix


def format_suggestion(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Format the end of a message about `unknown_name`: the most similar valid name, or else all of them."""
    choices = {name.lower(): name for name in valid_names}
    matches = get_close_matches(unknown_name.lower(), choices, n=1)
    if matches:
        return f"did you mean {choices[matches[0]]!r}?"
    return f"the choices are {format_truncated_list(choices.values(), max_items=15)}"
