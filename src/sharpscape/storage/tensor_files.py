"""Safetensors files. Those that sharpscape writes have a versioned record and a checksum as metadata."""

import os
import re
from pathlib import Path

from torch import Tensor

from sharpscape.core.batches import compute_tensors_digest
from sharpscape.core.errors import CorruptFileError
from sharpscape.core.interrupts import preserve_interrupts
from sharpscape.storage.files import write_atomically
from sharpscape.storage.records import dump_record, parse_record
from sharpscape.storage.serialization import Record

Tensors = dict[str, Tensor]

_METADATA_KEY = "sharpscape"
_DIGEST_KEY = "digest"


def compute_weights_digest(weights: Tensors) -> str:
    return compute_tensors_digest(weights[name] for name in sorted(weights))


def save_tensors(path: Path, tensors: Tensors, record: Record) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    metadata = dump_record(record | {_DIGEST_KEY: compute_weights_digest(contiguous)}, with_checksum=True)
    with write_atomically(path) as temporary_path:
        try:
            with preserve_interrupts():
                save_file(contiguous, temporary_path, {_METADATA_KEY: metadata})
        except SafetensorError as error:
            errno = _parse_errno(error)
            if errno is None:
                raise
            raise OSError(errno, os.strerror(errno)) from None


def load_tensors(path: Path, require_record: bool = True) -> tuple[Tensors, Record]:
    """Return a file's tensors and its record, which is empty if another program wrote the file.

    Raises:
        CorruptFileError: The file is unreadable, its checksum differs, or it lacks a required record.
    """
    from safetensors import SafetensorError, safe_open

    try:
        with preserve_interrupts(), safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = (file.metadata() or {}).get(_METADATA_KEY, "")
    except SafetensorError:
        raise CorruptFileError(path, "it is truncated, or is not a safetensors file") from None
    record = parse_record(metadata, path) if require_record or metadata else {}
    if record and record.pop(_DIGEST_KEY, None) != compute_weights_digest(tensors):
        raise CorruptFileError(path, "its checksum differs")
    return tensors, record


def _parse_errno(error: Exception) -> int | None:
    """Return the errno of a failed write, which safetensors reports only in its message."""
    match = re.search(r"os error (\d+)", str(error))
    return int(match[1]) if match else None
