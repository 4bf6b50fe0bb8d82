"""Downloading one file over HTTP, with retries that resume where the last attempt stopped."""

import logging
import re
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from sharpscape import __version__
from sharpscape.core.errors import InputError
from sharpscape.core.progress import ProgressCallback

logger = logging.getLogger(__name__)

# Consecutive attempts that receive no new bytes. A download that makes progress is retried without limit.
MAX_ATTEMPTS = 4
MAX_RETRY_AFTER_SECONDS = 900  # rate limits reset within minutes; a longer wait is left to the user

_TIMEOUT_SECONDS = 60  # to connect, and between two received blocks
_FIRST_BACKOFF_SECONDS = 1  # doubled after each failure, where the server asks for no particular wait
_CHUNK_BYTES = 1 << 16  # the most that a dropped connection loses
_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_TRANSIENT_ERRORS = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)
_HEADERS = {
    "User-Agent": f"sharpscape/{__version__} {requests.utils.default_user_agent()}",
    "Accept-Encoding": "identity",  # a range counts encoded bytes, and the partial file holds decoded ones
}


def download_file(url: str, path: Path, report_progress: ProgressCallback) -> None:
    """Write `url` to `path`, unless that exists. The caller must verify the contents."""
    partial_path = _get_partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    largest_size = _get_size(partial_path)
    failure_count = 0
    while not path.exists():
        try:
            _download_remainder(url, partial_path, report_progress)
            partial_path.replace(path)
        except requests.RequestException as error:
            size = _get_size(partial_path)
            failure_count = 0 if size > largest_size else failure_count + 1
            largest_size = max(largest_size, size)
            _wait_for_retry(url, error, failure_count)


def count_downloaded_bytes(path: Path) -> int:
    """Return the size of a finished or unfinished download to `path`."""
    return _get_size(path) + _get_size(_get_partial_path(path))


def _download_remainder(url: str, partial_path: Path, report_progress: ProgressCallback) -> None:
    """Complete the file with one request, or raise `requests.RequestException`."""
    offset = _get_size(partial_path)
    headers = (_HEADERS | {"Range": f"bytes={offset}-"}) if offset else _HEADERS
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # No byte follows `offset`.
        response.raise_for_status()
        start, total_size = _get_content_range(response)
        if start > offset:
            partial_path.unlink(missing_ok=True)
            raise requests.ConnectionError(f"the server sent bytes from {start:,}, not from {offset:,}")
        with partial_path.open("ab") as file:
            size = file.truncate(start)  # A server that ignores Range starts at 0.
            for chunk in response.iter_content(_CHUNK_BYTES):
                size += file.write(chunk)
                report_progress(min(size, total_size), total_size, f"{size / 1e6:,.0f} MB")
    if size < total_size:
        raise requests.ConnectionError(f"the response ended after {size:,} of {total_size:,} bytes")


def _get_content_range(response: requests.Response) -> tuple[int, int]:
    """Return the offset of the response's first byte, and the file's total size or 0 if it is unknown."""
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
    start, total_size = match.groups() if match else ("0", response.headers.get("Content-Length", ""))
    return int(start), int(total_size) if total_size.isdecimal() else 0


def _wait_for_retry(url: str, error: requests.RequestException, failure_count: int) -> None:
    """Sleep until the next attempt. Raise `InputError` if `error` is permanent or a limit is reached."""
    response = error.response
    if response is None:
        is_transient = isinstance(error, _TRANSIENT_ERRORS)
        cause = str(error)
    else:
        is_transient = response.status_code in _TRANSIENT_STATUSES
        cause = f"HTTP {response.status_code} {response.reason}"
    if not is_transient:
        raise InputError(f"cannot fetch {url} ({cause}); check the URL, or pass another with --mirror")
    if failure_count >= MAX_ATTEMPTS:
        raise InputError(
            f"cannot fetch {url} in {MAX_ATTEMPTS} attempts ({cause}); run the command again to resume"
        )

    seconds: float = _FIRST_BACKOFF_SECONDS * 2**failure_count
    retry_after = "" if response is None else response.headers.get("Retry-After", "")
    with suppress(InvalidHeader):  # which includes an absent one
        seconds = Retry().parse_retry_after(retry_after)
    if seconds > MAX_RETRY_AFTER_SECONDS:
        raise InputError(
            f"{url} answers {cause} with Retry-After: {retry_after}, which is over the "
            f"limit of {MAX_RETRY_AFTER_SECONDS} s; run the command again then to resume"
        )
    logger.warning("retrying in %.0f s: %s", seconds, cause)
    time.sleep(seconds)


def _get_partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
