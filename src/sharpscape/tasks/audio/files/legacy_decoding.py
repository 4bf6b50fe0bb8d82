"""Decoding a truncated or corrupt file as release 0.1.0 did, for the studies that were trained on it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import soundfile

from sharpscape.core.errors import InputError
from sharpscape.tasks.audio.files.decoding import Recording, SoundFileDecoder

# The line in libsndfile's log by which that release detected a truncated WAV or AIFF file.
_TRUNCATION_REGEX = re.compile(r"^\s*(?:data|SSND)\s*: \d+ \(should be \d+\)", re.MULTILINE)


@contextmanager
def open_legacy_recording(path: Path) -> Iterator[Recording]:
    """Open `path` with libsndfile. Raise `InputError`, without the path, where release 0.1.0 did."""
    try:
        with soundfile.SoundFile(path) as file:
            if _TRUNCATION_REGEX.search(file.extra_info):
                raise InputError("is shorter than its header says")
            recording = SoundFileDecoder(file)
            if file.subtype.startswith("MPEG"):
                from sharpscape.tasks.audio.files.streams import sum_packet_seconds

                recording.is_mp3 = True
                recording.seconds = sum_packet_seconds(path)  # libsndfile's length may be a guess
            yield recording
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot be read as audio ({error.error_string.rstrip('.')})") from None
