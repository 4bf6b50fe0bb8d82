"""Reading the two containers of `torch.save`: the zip format, and the legacy one of torch 1.5 and earlier."""

import io
import os
import sys
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sharpscape.core.errors import InputError
from sharpscape.core.interrupts import preserve_interrupts
from sharpscape.core.torch_internals import open_archive
from sharpscape.storage.safe_pickle import WeightsUnpickler

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001


def read_torch_file(path: Path) -> Any:
    """Return the saved object as `WeightsUnpickler` builds it, without running any code in the file."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        file.seek(0)
        try:
            with preserve_interrupts():
                value, unpickler = _read_zip(path) if is_zip else _read_legacy(file)
                for validate_indices in unpickler.sparse_validators:
                    validate_indices()
        except Exception as error:  # a corrupt pickle can raise any type
            raise InputError(
                f"{path} is corrupt, truncated or not a file of torch.save; copy it again, or save "
                "model.state_dict() with torch.save or as .safetensors"
            ) from error
    return value


def _read_zip(path: Path) -> tuple[Any, WeightsUnpickler]:
    with zipfile.ZipFile(path) as listing:
        records = {info.filename.partition("/")[2]: info for info in listing.infolist()}
    archive = open_archive(path)
    pickled_object = archive.get_record("data.pkl")
    # Torch's reader ignores the checksums, and its writer can be configured not to compute them.
    has_checksums = zlib.crc32(pickled_object) == records["data.pkl"].CRC

    def load_storage(key: str, byte_count: int) -> Tensor:
        name = f"data/{key}"
        record = records[name]
        if not 0 <= byte_count <= record.file_size:
            raise ValueError(f"the record {name} has fewer than {byte_count} bytes")
        storage = archive.get_storage_from_record(name, byte_count, torch.uint8).untyped_storage()
        content = torch.empty(0, dtype=torch.uint8).set_(storage)
        if (
            has_checksums
            and byte_count == record.file_size
            and zlib.crc32(content.numpy().data) != record.CRC
        ):
            raise ValueError(f"the checksum of the record {name} differs")
        return content

    unpickler = WeightsUnpickler(io.BytesIO(pickled_object), load_storage)
    value = unpickler.load()
    byte_order = archive.get_record("byteorder").decode() if archive.has_record("byteorder") else "little"
    _convert_byte_order(unpickler, byte_order)
    return value, unpickler


def _read_legacy(file: io.BufferedReader) -> tuple[Any, WeightsUnpickler]:
    """Read five pickles (magic number, version, system, object, storage keys), then the storages in order.

    A storage is its element count in 8 bytes, and its elements. Both are little-endian.
    """
    file_size = os.fstat(file.fileno()).st_size

    def allocate_storage(key: str, byte_count: int) -> Tensor:
        if byte_count > file_size:
            raise ValueError(f"the storage {key} has {byte_count} bytes, but the file only {file_size}")
        return torch.empty(byte_count, dtype=torch.uint8)

    def read_pickle() -> Any:
        return WeightsUnpickler(file, allocate_storage).load()

    if read_pickle() != _LEGACY_MAGIC_NUMBER or read_pickle() != _LEGACY_VERSION:
        raise ValueError("the magic number or the version differs from that of torch.save")
    read_pickle()  # the system information
    unpickler = WeightsUnpickler(file, allocate_storage)
    value = unpickler.load()
    keys = read_pickle()
    if sorted(keys) != sorted(unpickler.storages):
        raise ValueError("the listed storage keys differ from those that the tensors refer to")
    for key in keys:
        storage = unpickler.storages[key]
        element_count = int.from_bytes(file.read(8), "little", signed=True)
        expected_bytes = storage.nbytes
        read_bytes = file.readinto(storage.view(torch.uint8).numpy().data) if expected_bytes else 0
        if element_count != storage.numel() or read_bytes != expected_bytes:
            raise ValueError(f"the storage {key} does not have {storage.numel()} elements")
    _convert_byte_order(unpickler, "little")
    return value, unpickler


def _convert_byte_order(unpickler: WeightsUnpickler, stored_order: str) -> None:
    if stored_order not in ("little", "big"):
        raise ValueError(f"the byte order {stored_order!r} is unknown")
    if stored_order != sys.byteorder:
        for storage in unpickler.storages.values():
            storage.untyped_storage().byteswap(storage.dtype)
