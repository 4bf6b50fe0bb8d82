"""Fetching of a public dataset: each archive is downloaded, verified, unpacked and deleted in turn."""

import hashlib
import logging
import re
import shutil
import zipfile
import zlib
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock

from sharpscape.core.errors import InputError
from sharpscape.core.progress import show_progress
from sharpscape.storage.files import write_atomically
from sharpscape.storage.records import read_record, write_record
from sharpscape.tasks.audio.download.catalog import DatasetDownloadSpec
from sharpscape.tasks.audio.download.transfer import count_downloaded_bytes, download_file
from sharpscape.tasks.audio.files.decoding import AUDIO_EXTENSIONS

logger = logging.getLogger(__name__)

# Downloads of a corrupt archive. The first may have resumed a file that the server has since replaced.
_MAX_DOWNLOADS = 2
_RECORD_FILENAME = ".fetched.json"


class _CorruptArchiveError(InputError):
    """An archive fails verification. The caller prefixes the message with its URL."""


def fetch_dataset(spec: DatasetDownloadSpec, directory: Path, mirror: str | None = None) -> int:
    """Download and unpack the archives that `directory` lacks. Return the dataset's file count."""
    logger.info("%s, by %s. License: %s.", spec.title, spec.credit, spec.license)
    record_path = directory / _RECORD_FILENAME
    download_directory = directory / ".downloads"
    if directory.exists() and not record_path.exists() and any(directory.glob("[!.]*")):
        raise InputError(f"{directory} contains other files; fetch into a new or empty directory")
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        record: dict[str, Any] = {"title": spec.title, "archives": {}}
        if record_path.exists():
            record = read_record(record_path)
        if record["title"] != spec.title:
            raise InputError(f"{directory} contains {record['title']}; fetch into another directory")
        # For each archive that is unpacked, its files' sizes by name.
        unpacked_sizes = {
            name: sizes
            for name, sizes in record["archives"].items()
            if all((directory / file_name).is_file() for file_name in sizes)
        }
        missing_names = [name for name in spec.archives if name not in unpacked_sizes]
        if missing_names:
            used_bytes = sum(sum(sizes.values()) for sizes in unpacked_sizes.values())
            used_bytes += sum(count_downloaded_bytes(download_directory / name) for name in missing_names)
            _require_free_space(directory, spec.required_bytes - used_bytes)
        write_record(record_path, record)

        for archive_index, name in enumerate(missing_names):
            url = f"{(mirror or spec.base_url).rstrip('/')}/{name}"
            archive_path = download_directory / name
            unpacked_sizes[name] = _fetch_archive(
                url, archive_path, spec, directory, f"Archive {archive_index + 1} of {len(missing_names)}"
            )
            write_record(record_path, record | {"archives": unpacked_sizes})
            archive_path.unlink()
    return sum(map(len, unpacked_sizes.values()))


def _fetch_archive(
    url: str, archive_path: Path, spec: DatasetDownloadSpec, directory: Path, title: str
) -> dict[str, int]:
    """Return the sizes of the unpacked files. An intact archive is kept if it cannot be unpacked."""
    for _ in range(_MAX_DOWNLOADS):
        with show_progress(title) as report_progress:
            download_file(url, archive_path, report_progress)
        try:
            _verify_checksum(archive_path, spec.archives[archive_path.name])
            return _unpack_archive(archive_path, spec, directory)
        except (_CorruptArchiveError, zipfile.BadZipFile, zlib.error) as error:
            cause = str(error)
            archive_path.unlink()
    raise InputError(f"{url} cannot be used after {_MAX_DOWNLOADS} downloads: {cause}; try another --mirror")


def _verify_checksum(archive_path: Path, checksum: str | None) -> None:
    if checksum is None:
        return
    algorithm, _, expected = checksum.partition(":")
    with archive_path.open("rb") as file:
        actual = hashlib.file_digest(file, algorithm).hexdigest()
    if actual != expected:
        raise _CorruptArchiveError(f"its {algorithm} checksum is {actual}, not {expected}")


def _unpack_archive(archive_path: Path, spec: DatasetDownloadSpec, directory: Path) -> dict[str, int]:
    with zipfile.ZipFile(archive_path) as zip_file:
        members = {}
        for member in zip_file.infolist():
            match = re.fullmatch(spec.member_regex, member.filename)
            if match and not member.is_dir():
                members[match[1]] = member
        for name in members:
            if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
                raise _CorruptArchiveError(f"it would write outside the directory ({name})")
        _require_free_space(directory, sum(member.file_size for member in members.values()))
        if spec.audio_digest and _compute_audio_digest(zip_file, members) != spec.audio_digest:
            raise _CorruptArchiveError("the checksum of its recordings differs from the expected one")
        for name, member in members.items():  # as regular files, so that no link is created
            with (
                write_atomically(directory / name) as partial_path,
                zip_file.open(member) as source,
                partial_path.open("wb") as target,
            ):
                shutil.copyfileobj(source, target)
    return {name: member.file_size for name, member in members.items()}


def _compute_audio_digest(zip_file: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo]) -> str:
    """Return the SHA-256 over each recording's name and SHA-256, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(members):
        if Path(name).suffix in AUDIO_EXTENSIONS:
            digest.update(name.encode() + hashlib.sha256(zip_file.read(members[name])).digest())
    return digest.hexdigest()


def _require_free_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"the dataset needs {required_bytes / 1e9:.3g} GB but {directory} has {free_bytes / 1e9:.3g} GB "
            "free; free some space, or choose another --out"
        )
