"""A memory-mapped cache of decoded files, which are decoded once and in parallel.

Each encoder's settings name a directory with two files. The file of rows is append-only, with one row for
each distinct input. `index.json` maps files to rows. A row is used only if the index lists it and its
checksum matches, so neither a killed process nor a corrupt file yields wrong values.
"""

import atexit
import functools
import logging
import math
import os
import shutil
import tempfile
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from sharpscape.core.arrays import Indices
from sharpscape.core.digests import compute_bytes_digest
from sharpscape.core.errors import CorruptFileError, InputError
from sharpscape.core.progress import ProgressCallback, ignore_progress
from sharpscape.storage.files import attach_filename_to_errors
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.records import read_record, write_record
from sharpscape.storage.serialization import Record
from sharpscape.tasks.datasets.stamps import is_writable_cache, read_stamps
from sharpscape.tasks.datasets.threads import estimate_file_size

logger = logging.getLogger(__name__)


_INDEX_FILENAME = "index.json"
_JOBS_PER_THREAD = 32  # in one round, after which the threads wait and the index can be saved; empirical
_MIN_SAVE_INTERVAL_SECONDS = 10.0  # the work that a killed process loses; empirical
_ROWS_PER_INTERVAL_SECOND = 2000  # a larger index takes longer to write, so it is saved less often; empirical

type AddInput = Callable[[NDArray[Any]], str]  # queues an input for the cache, and returns its digest
type VerifiedRows = dict[Path, dict[int, int]]  # by file of rows, the checksums that are known, by row index


@dataclass(frozen=True)
class FileEntry:
    """What the index stores about one file."""

    file_digest: str  # of its bytes, which unlike its decoded values are the same on every machine
    size: float  # in the encoder's unit, such as seconds
    input_digests: list[str]  # of the input of each of its rows
    flags: Sequence[bool] = ()  # the encoder defines them

    def to_record(self) -> list[Any]:
        """Return the stored list, whose order is the format."""
        return [self.file_digest, self.size, self.input_digests, *self.flags]

    @classmethod
    def from_record(cls, record: list[Any]) -> Self:
        file_digest, size, input_digests, *flags = record
        return cls(file_digest, size, input_digests, flags)


class RowEncoder(ABC):
    """Decodes a file into inputs, and transforms batches of those into rows. Several threads call it."""

    rows_filename: ClassVar[str]
    dtype: ClassVar[np.dtype[Any]]

    def __init__(self, settings: Record, row_shape: tuple[int, ...], batch_size: int, job_size: int) -> None:
        """`settings` determine the rows. `job_size` is the number of files that a thread takes at once."""
        self.settings = settings
        self.row_shape = row_shape
        self.batch_size = batch_size
        self.job_size = job_size

    @abstractmethod
    def decode_file(self, path: Path, add_input: AddInput) -> FileEntry:
        """Raises `InputError` with the predicate of a sentence, such as "is truncated"."""

    def compute_rows(self, inputs: NDArray[Any]) -> NDArray[Any]:
        return inputs

    def accepts_entry(self, entry: FileEntry) -> bool:
        """Return whether a stored entry may be used. Otherwise its file is decoded again."""
        return True

    @abstractmethod
    def reserve_threads(self, file_size: float) -> AbstractContextManager[int]:
        """Provide the number of threads that decode files, of a mean `file_size` in bytes, within a block."""

    def initialize_thread(self) -> None:
        """Prepare one of those threads, before it decodes a file."""
        return


@dataclass(frozen=True)
class RowFile:
    path: Path
    shape: tuple[int, ...]  # of all rows
    dtype: np.dtype[Any]

    def map_rows(self) -> NDArray[Any]:
        """Map the file copy-on-write, so that a model that writes to its input cannot change the cache."""
        return np.memmap(self.path, self.dtype, "c", shape=self.shape)


@dataclass(frozen=True)
class CachedFiles:
    """Both dicts are keyed by path, for the requested files that are readable."""

    row_file: RowFile
    entries: dict[str, FileEntry]
    row_indices: dict[str, list[int]]
    errors: dict[str, str]  # for each other file, the predicate of a sentence

    def get_row_indices(self, paths: Sequence[str]) -> Indices:
        return np.array([index for path in paths for index in self.row_indices[path]], np.intp)

    def require_readable(self, root: Path, noun: str) -> None:
        if self.errors:
            messages = "; ".join(f"{path} {error}" for path, error in sorted(self.errors.items()))
            raise InputError(
                f"{len(self.errors):,} {noun} in {root} cannot be used; replace or remove them "
                f"(the others stay in the cache): {messages}"
            )


def load_cached_files(
    root: Path,
    paths: Sequence[str],
    encoder: RowEncoder,
    cache_directory: Path | None,
    report_progress: ProgressCallback = ignore_progress,
    verified_rows: VerifiedRows | None = None,
) -> CachedFiles:
    """Return the rows of `paths`, decoding new and changed files. The default cache is a temporary one.

    Calls that share `verified_rows`, which they fill, compute each row's checksum once.
    """
    verified_rows = {} if verified_rows is None else verified_rows
    stamps = read_stamps(root, paths)
    errors = {path: "does not exist" for path in paths if path not in stamps}
    directory = (cache_directory or _get_temporary_cache()).resolve() / compute_fingerprint(encoder.settings)
    is_writable = is_writable_cache(directory)
    store = None if is_writable else _RowStore(directory, encoder, verified_rows)
    if store is None or store.find_stale_paths(stamps):
        if not is_writable:
            logger.warning("%s is read-only, so the files are decoded into a temporary directory", directory)
            directory = _get_temporary_cache() / directory.name
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            (directory / encoder.rows_filename).touch()
            store = _RowStore(directory, encoder, verified_rows)
            stale_paths = store.find_stale_paths(stamps)
            if stale_paths:
                writer = _StoreWriter(store, root, stamps, errors)
                with encoder.reserve_threads(estimate_file_size(root, stale_paths)) as thread_count:
                    writer.add_files(stale_paths, thread_count, report_progress)
    entries = {path: store.entries[path] for path in paths if path not in errors}
    row_indices = {
        path: [store.rows[digest][0] for digest in entry.input_digests] for path, entry in entries.items()
    }
    row_file = RowFile(store.rows_path, (store.row_count, *encoder.row_shape), encoder.dtype)
    return CachedFiles(row_file, entries, row_indices, errors)


@functools.cache
def _get_temporary_cache() -> Path:
    """Return a directory that lasts as long as the process, since its rows are mapped on demand."""
    directory = tempfile.mkdtemp(prefix="sharpscape-features-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


class _RowStore:
    """The rows and the index of one encoder."""

    def __init__(self, directory: Path, encoder: RowEncoder, verified_rows: VerifiedRows) -> None:
        self.encoder = encoder
        self.rows_path = directory / encoder.rows_filename
        self._checksums = verified_rows.setdefault(self.rows_path, {})
        self._index_path = directory / _INDEX_FILENAME
        self._row_bytes = math.prod(encoder.row_shape) * encoder.dtype.itemsize
        self._lock = threading.Lock()
        self.row_count = self.rows_path.stat().st_size // self._row_bytes if self.rows_path.exists() else 0
        # Only verified rows are reused. The others stay in the index for other studies.
        self.verified_digests: set[str] = set()
        self.stamps: dict[str, str] = {}  # by path
        self.entries: dict[str, FileEntry] = {}  # likewise
        self.rows: dict[str, Sequence[int]] = {}  # an input's digest → its row index and the row's checksum
        with suppress(FileNotFoundError, CorruptFileError):
            record = read_record(self._index_path)
            for path, (stamp, *entry) in record["clips"].items():
                self.stamps[path] = stamp
                self.entries[path] = FileEntry.from_record(entry)
            self.rows = record["rows"]

    def find_stale_paths(self, stamps: dict[str, str]) -> list[str]:
        """Verify the rows of the files in `stamps`. Return those that are new, changed or fail the check."""
        if not self.row_count:
            return list(stamps)
        entries = {path: self.entries[path] for path in stamps if path in self.entries}
        entries = {path: entry for path, entry in entries.items() if self.encoder.accepts_entry(entry)}
        requested_digests = {digest for entry in entries.values() for digest in entry.input_digests}
        with self.rows_path.open("rb") as file:
            for digest, (row_index, checksum) in self.rows.items():
                if digest not in requested_digests or row_index >= self.row_count:
                    continue
                if row_index not in self._checksums:
                    file.seek(row_index * self._row_bytes)
                    self._checksums[row_index] = zlib.crc32(file.read(self._row_bytes))
                if self._checksums[row_index] == checksum:
                    self.verified_digests.add(digest)
        valid_paths = {
            path
            for path, entry in entries.items()
            if self.stamps[path] == stamps[path] and self.verified_digests.issuperset(entry.input_digests)
        }
        return [path for path in stamps if path not in valid_paths]

    def append_rows(self, inputs: dict[str, NDArray[Any]]) -> None:
        """Compute and store the rows of `inputs`, which are keyed by digest. Thread-safe."""
        if not inputs:
            return
        rows = np.ascontiguousarray(self.encoder.compute_rows(np.stack(list(inputs.values()))))
        with self._lock:
            with attach_filename_to_errors(self.rows_path), self.rows_path.open("r+b") as file:
                file.seek(self.row_count * self._row_bytes)  # overwrites a partially written row
                file.write(rows.data)
            for digest, row in zip(inputs, rows, strict=True):
                self._checksums[self.row_count] = zlib.crc32(row.data)
                self.rows[digest] = (self.row_count, self._checksums[self.row_count])
                self.row_count += 1
            self.verified_digests.update(inputs)

    def save_index(self) -> None:
        with self.rows_path.open("ab") as file:
            os.fsync(file.fileno())
        record = {
            "settings": self.encoder.settings,
            "clips": {path: [self.stamps[path], *entry.to_record()] for path, entry in self.entries.items()},
            "rows": self.rows,
        }
        write_record(self._index_path, record, with_checksum=True)


class _StoreWriter:
    """Decodes files in a thread pool and adds their rows to a store. It adds each failure to `errors`."""

    def __init__(self, store: _RowStore, root: Path, stamps: dict[str, str], errors: dict[str, str]) -> None:
        self._store = store
        self._root = root
        self._stamps = stamps
        self._errors = errors
        self._cancelled = threading.Event()

    def add_files(self, paths: list[str], thread_count: int, report_progress: ProgressCallback) -> None:
        store = self._store
        jobs = list(batched(paths, store.encoder.job_size, strict=False))
        pool = ThreadPoolExecutor(thread_count, initializer=store.encoder.initialize_thread)
        saved_time = time.monotonic()
        finished_count = 0
        try:
            for round_jobs in batched(jobs, _JOBS_PER_THREAD * thread_count, strict=False):
                for entries in pool.map(self._run_job, round_jobs):
                    finished_count += 1
                    store.stamps |= {path: self._stamps[path] for path in entries}
                    store.entries |= entries
                    report_progress(finished_count, len(jobs))
                # No worker runs between two rounds, so the index is consistent here.
                save_interval = max(_MIN_SAVE_INTERVAL_SECONDS, len(store.rows) / _ROWS_PER_INTERVAL_SECOND)
                if time.monotonic() - saved_time > save_interval:
                    store.save_index()
                    saved_time = time.monotonic()
        finally:
            self._cancelled.set()
            pool.shutdown(cancel_futures=True)
            store.save_index()

    def _run_job(self, paths: Sequence[str]) -> dict[str, FileEntry]:
        store = self._store
        batch: dict[str, NDArray[Any]] = {}

        def add_input(values: NDArray[Any]) -> str:
            if self._cancelled.is_set():
                raise CancelledError
            digest = compute_bytes_digest(values.data)
            if digest not in store.verified_digests:
                batch[digest] = values
            if len(batch) == store.encoder.batch_size:
                store.append_rows(batch)
                batch.clear()
            return digest

        entries = {}
        for path in paths:
            try:
                entries[path] = store.encoder.decode_file(self._root / path, add_input)
            except InputError as error:
                self._errors[path] = str(error)
        store.append_rows(batch)
        return entries
