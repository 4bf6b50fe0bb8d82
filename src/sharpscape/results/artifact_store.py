"""Caching of a run's artifacts: each is one file, computed only if it is absent or corrupt."""

import logging
from collections.abc import Callable
from pathlib import Path

from sharpscape.core.errors import CorruptFileError
from sharpscape.core.interrupts import preserve_interrupts
from sharpscape.results.run_directory import RunDirectory
from sharpscape.storage.hashing import compute_file_sha256
from sharpscape.storage.records import read_record, write_record
from sharpscape.storage.serialization import Record

logger = logging.getLogger(__name__)


class ArtifactStore:
    """The artifacts of one run. `has_computed` tells whether any had to be computed."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self.has_computed = False

    def set_activity(self, activity: str) -> None:
        """Record what the run is doing, for `sharpscape status`."""
        self._directory.activity_path.write_text(activity, encoding="utf-8")

    def load_or_compute_record(
        self, path: Path, activity: str, compute: Callable[[], Record], companion_path: Path | None = None
    ) -> Record:
        """Return the record at `path`, after storing the result of `compute` there if there is none.

        `companion_path` is a file that `compute` also writes, and whose SHA-256 it returns as "digest".
        """

        def load_record() -> Record:
            if not path.exists():
                self.set_activity(activity)
                write_record(path, compute(), with_checksum=True)
                self.has_computed = True
            record = read_record(path)
            if companion_path and not _has_digest(companion_path, record["digest"]):
                raise CorruptFileError(path, f"{companion_path.name} is missing or has another checksum")
            return record

        return self.retry_after_corruption(load_record)

    def retry_after_corruption[T](self, function: Callable[[], T]) -> T:
        """Call `function`. If it finds a file of this run corrupt, delete that file and call it again."""
        deleted_paths: set[Path] = set()
        while True:
            try:
                with preserve_interrupts():  # so that an interrupt is not mistaken for corruption
                    return function()
            except CorruptFileError as error:
                if error.path.parent != self._directory.path or error.path in deleted_paths:
                    raise
                logger.warning("%s is corrupt (%s), so it is recomputed", error.path, error.detail)
                error.path.unlink()
                deleted_paths.add(error.path)


def _has_digest(path: Path, expected_digest: str) -> bool:
    return path.exists() and compute_file_sha256(path) == expected_digest
