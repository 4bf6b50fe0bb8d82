"""Decoding of an audio file to mono waveforms of a given sample rate and length.

Each `InputError` of this module has a message that omits the path; the caller prefixes it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from sharpscape.core.errors import InputError
from sharpscape.tasks.audio.files.containers import (
    NoSamplesError,
    TruncatedError,
    require_complete_file,
    skip_id3_tags,
)
from sharpscape.tasks.audio.files.mp3 import has_frame_sync
from sharpscape.tasks.datasets.manifests.layouts import FileType

Waveform = NDArray[np.float32]

AUDIO_EXTENSIONS = frozenset(
    {".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".oga", ".ogg", ".opus", ".rf64", ".w64", ".wav"}
    | {".3g2", ".3gp", ".3gpp", ".m4a", ".m4b", ".mov", ".mp4"}
    | {".aac", ".amr", ".mka", ".mp2", ".mp3", ".webm", ".wma", ".wv"}
)
AUDIO_FILES = FileType("audio", AUDIO_EXTENSIONS)
_MAX_HOURS = 48  # of a recording that is cut into segments, which bounds the size of its features
# Hz. A lower sample rate represents nothing audible, and resampling would multiply its length by thousands.
_MIN_SAMPLE_RATE = 40

_BLOCK_SIZE = 1 << 18  # samples that are decoded at once, which bounds the memory for a long recording
_RESAMPLING_MARGIN = 0.1  # seconds decoded beyond those kept, which avoids the resampler's edge effects
_MAX_HEADER_COUNT = 300  # files that `sample_headers` opens, so that it takes under a second
# A shorter remainder gives no last segment, since that would mostly repeat the previous one. Empirical.
_MIN_REMAINDER_FRACTION = 0.25
_UNKNOWN_FRAME_COUNT = 2**63 - 1  # libsndfile's SF_COUNT_MAX


class Recording(Protocol):
    """An open audio file."""

    sample_rate: int
    seconds: float
    is_mp3: bool

    def read(self, sample_count: int | None = None) -> Waveform:
        """Return the next `sample_count` samples, or all, with channels averaged. The last read is short."""


class SoundFileDecoder:
    is_mp3 = False

    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file = file
        self.sample_rate = file.samplerate
        self.seconds = file.frames / file.samplerate

    def read(self, sample_count: int | None = None) -> Waveform:
        channels = self._file.read(-1 if sample_count is None else sample_count, "float32", always_2d=True)
        return channels[:, 0] if channels.shape[1] == 1 else channels.mean(axis=1)


class AudioHeader(NamedTuple):
    seconds: float
    sample_rate: int


@contextmanager
def open_recording(path: Path) -> Iterator[Recording]:
    """Open `path` with the decoder that suits its contents. Raise `TruncatedError` if it is truncated."""
    try:
        with path.open("rb") as file:
            require_complete_file(file)
            skip_id3_tags(file)
            is_mpeg_audio = has_frame_sync(file.read(2))
    except FileNotFoundError, NotADirectoryError:
        raise InputError("does not exist") from None
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot be read ({error.strerror})") from None
    sound_file = None if is_mpeg_audio else _open_sound_file(path)
    decoder = _decode_stream(path, is_mpeg_audio) if sound_file is None else _decode_sound_file(sound_file)
    with decoder as recording:
        if recording.sample_rate < _MIN_SAMPLE_RATE:
            raise InputError(
                f"has a sample rate of {recording.sample_rate} Hz, and the minimum is {_MIN_SAMPLE_RATE} Hz"
            )
        yield recording


def _open_sound_file(path: Path) -> soundfile.SoundFile | None:
    """Return None if libsndfile cannot decode the file, or would decode it wrongly.

    It guesses the length of an MP3 without a Xing header, corrupts one that is read in blocks, and fails at
    the end of a stream of unknown length.
    """
    try:
        file = soundfile.SoundFile(path)
    except soundfile.LibsndfileError:
        return None
    if file.subtype.startswith("MPEG") or file.frames == _UNKNOWN_FRAME_COUNT:
        file.close()
        return None
    return file


@contextmanager
def _decode_sound_file(file: soundfile.SoundFile) -> Iterator[Recording]:
    with file:
        try:
            yield SoundFileDecoder(file)
        except soundfile.LibsndfileError as error:
            raise InputError(f"cannot be read as audio ({error.error_string.rstrip('.')})") from None
        # FLAC declares its length in samples and not in bytes, so only its last frame shows truncation.
        if file.format == "FLAC" and file.tell() < file.frames:
            try:
                file.seek(file.frames - 1)
            except soundfile.LibsndfileError:
                raise TruncatedError from None


@contextmanager
def _decode_stream(path: Path, is_mpeg_audio: bool) -> Iterator[Recording]:
    try:
        from sharpscape.tasks.audio.files.streams import StreamDecoder, open_container
    except ImportError as error:
        raise InputError(f"cannot be read without PyAV ({error}); install the package av") from None
    with open_container(path, "mp3" if is_mpeg_audio else None) as container:
        yield StreamDecoder(path, container)


def sample_headers(paths: Sequence[Path]) -> list[AudioHeader]:
    """Return the headers of an evenly spaced sample of `paths`, skipping unreadable files."""
    sampled_headers = []
    for path in paths[:: 1 + len(paths) // _MAX_HEADER_COUNT]:
        with suppress(InputError), open_recording(path) as recording:
            sampled_headers.append(AudioHeader(recording.seconds, recording.sample_rate))
    return sampled_headers


def read_audio(path: Path) -> tuple[Waveform, int]:
    """Return all samples of a recording, and its sample rate."""
    with open_recording(path) as recording:
        return read_start(recording), recording.sample_rate


def read_audio_file(path: Path) -> tuple[Waveform, int]:
    """Like `read_audio`, but an `InputError` names `path`."""
    try:
        return read_audio(path)
    except InputError as error:
        raise InputError(f"{path} {error}") from None


def read_start(recording: Recording, seconds: float | None = None) -> Waveform:
    """Return the first `seconds` of a recording, or all of it, at its native sample rate."""
    sample_count = None if seconds is None else math.ceil(seconds * recording.sample_rate)
    samples = _read_finite_samples(recording, sample_count)
    if not len(samples):
        raise NoSamplesError
    return samples


def read_cropped(recording: Recording, sample_rate: int, sample_count: int) -> Waveform:
    """Return the first `sample_count` samples at `sample_rate`, padded with zeros if there are fewer."""
    samples = read_start(recording, sample_count / sample_rate + _RESAMPLING_MARGIN)
    if recording.sample_rate != sample_rate:
        samples = soxr.resample(samples, recording.sample_rate, sample_rate)
    return _pad_or_crop(samples, sample_count)


def read_segments(recording: Recording, sample_rate: int, sample_count: int) -> Iterator[Waveform]:
    """Yield consecutive segments of `sample_count` samples, decoding one block at a time.

    A remainder of at least `_MIN_REMAINDER_FRACTION` of a segment gives a last segment, which overlaps the
    previous one and ends with the recording.
    """
    if recording.seconds > 3600 * _MAX_HOURS:
        raise InputError(f"is longer than the limit of {_MAX_HOURS} hours")
    resampler = None
    if recording.sample_rate != sample_rate:
        resampler = soxr.ResampleStream(recording.sample_rate, sample_rate, 1)
    block = _read_finite_samples(recording, _BLOCK_SIZE)
    if not len(block):
        raise NoSamplesError
    segment = None
    remainder = np.empty(0, np.float32)
    while len(block):
        next_block = _read_finite_samples(recording, _BLOCK_SIZE) if len(block) == _BLOCK_SIZE else block[:0]
        resampled = resampler.resample_chunk(block, not len(next_block)) if resampler else block
        remainder = np.concatenate([remainder, resampled])
        while len(remainder) >= sample_count:
            segment = remainder[:sample_count].copy()
            remainder = remainder[sample_count:]
            yield segment
        block = next_block
    if segment is None:
        yield _pad_or_crop(remainder, sample_count)
    elif len(remainder) >= _MIN_REMAINDER_FRACTION * sample_count:
        yield np.concatenate([segment[len(remainder) :], remainder])


def _read_finite_samples(recording: Recording, sample_count: int | None) -> Waveform:
    samples = recording.read(sample_count)
    if not np.isfinite(samples).all():
        raise InputError("contains NaN or infinite samples")
    return samples


def _pad_or_crop(samples: Waveform, sample_count: int) -> Waveform:
    waveform = np.zeros(sample_count, np.float32)
    waveform[: len(samples)] = samples[:sample_count]
    return waveform
