"""Atomic writes, directory locks, and the paths and text files that users supply."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sharpscape.core.errors import InputError
from sharpscape.storage.outputs import LOCK_SIGNATURE, require_replaceable

LOCK_FILENAME = "lock"

_LOCK_TIMEOUT_SECONDS = 0.5  # outlasts the shared lock that `is_directory_locked` briefly holds


@contextmanager
def attach_filename_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError`, since the error of a failed write has none."""
    try:
        yield
    except OSError as error:
        # Without an errno, a filename would replace the error's message.
        error.filename = str(path) if error.errno else None
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with attach_filename_to_errors(path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed processes. No other process may be writing to `directory`."""
    for path in directory.rglob(".*.partial"):
        path.unlink()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its exclusive lock, which is also released if the process is killed."""
    if directory.is_file():
        raise InputError(f"{directory} is a file, not a directory")
    lock_path = directory / LOCK_FILENAME
    require_replaceable({lock_path: LOCK_SIGNATURE})
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise InputError(
            f"another command is working in {directory}; wait for it or choose another output directory"
        ) from None
    with lock:
        yield


def is_directory_locked(directory: Path) -> bool:
    """Return whether a process holds the lock of `directory`. Needs no write permission."""
    lock_path = directory / LOCK_FILENAME
    if not lock_path.is_file():
        return False
    try:
        if sys.platform == "win32":
            with FileLock(lock_path, timeout=0):
                return False
        else:
            import fcntl

            # FileLock takes the same kind of lock, but opens the file for writing.
            with lock_path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return False
    except Timeout, BlockingIOError:
        return True


def require_file(file: str | os.PathLike[str], description: str) -> Path:
    """Return `file` with `~` expanded. Raises `InputError`, naming it by `description`, if it is no file."""
    path = Path(file).expanduser()
    if path.is_dir():
        raise InputError(f"the {description} {path} is a directory, not a file")
    if not path.is_file():
        raise InputError(f"the {description} {path} does not exist")
    return path


def resolve_relative_path(base_directory: Path, path: str) -> Path:
    """Resolve a path from a user's file against `base_directory`. It may contain `~` and backslashes."""
    return (base_directory / Path(path.replace("\\", "/")).expanduser()).resolve()


def read_text(path: Path) -> str:
    """Read a user's UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text; save it again as UTF-8 (in Excel, as 'CSV UTF-8')"
        ) from None
