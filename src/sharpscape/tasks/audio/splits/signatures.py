"""A fixed signature of each clip's audio, by which copies are recognized. This module imports no torch.

The power spectrum of a whole clip does not change when silence is added at either end, as an encoder's delay
does, and its fine structure is random from one recording to the next, even of the same word or the same
noise. The signature has a bit for each step of that spectrum, which says whether it rises, so gain does not
matter either. Coarse envelopes over frequency and time tell apart clips that have the same noise under
different sounds, and a clip from its reversal.
"""

import hashlib
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from sharpscape.core.errors import InputError
from sharpscape.core.progress import show_progress
from sharpscape.storage.files import write_atomically
from sharpscape.tasks.audio.files.decoding import Waveform, open_recording, read_start
from sharpscape.tasks.datasets.stamps import is_writable_cache, read_stamps
from sharpscape.tasks.datasets.threads import choose_thread_count, estimate_file_size

# The version is incremented whenever a signature's definition changes.
CACHE_FILENAME = "signatures-2.npz"

BIT_COUNT = 1024  # of the fine structure, which then ends at 2,148 Hz; low bit rates keep little above that
BITS_PER_BAND = 50  # of the envelope, whose bands are then 100 Hz wide
UPPER_BAND_COUNT = 128  # of the upper envelope, which then reaches 145 kHz, for recordings of bats
ENVELOPE_SCALE = 255  # the stored value of a band that has all the energy
SILENT_DIGEST = 0

_EXCERPT_SECONDS = 60.0  # of each clip's start, which bounds the time for a long recording
_SAMPLE_RATE = 8000  # Hz, the lowest in common use, so that a downsampled copy has the same band
_LOWEST_FREQUENCY = 100  # Hz, above rumble and the fundamental of mains hum
_FREQUENCY_STEP = 2  # Hz between bits, which are then independent for sounds of 0.5 s or more
_BAND_WIDTH = BITS_PER_BAND * _FREQUENCY_STEP  # Hz
_BAND_COUNT = 32  # so that the envelope ends at 3,300 Hz, below the resampler's transition band
_HIGHEST_FREQUENCY = _LOWEST_FREQUENCY + _BAND_COUNT * _BAND_WIDTH  # Hz
_UPPER_BAND_RATIO = 1.03  # of each upper band's edges, so that the first is as wide as the bands below it
# Hz. The first band is that of the whole lower envelope.
_UPPER_BAND_EDGES = np.array(
    [_LOWEST_FREQUENCY, *(_HIGHEST_FREQUENCY * _UPPER_BAND_RATIO ** np.arange(UPPER_BAND_COUNT + 1))]
)
_MAX_UPPER_AMPLITUDE = float(np.finfo(np.float16).max)  # relative; the largest that the record holds
_INTERVAL_COUNT = 32  # of the temporal envelope; about 10 ms each for a spoken word
# Standard deviations of the energy's distribution in time, on each side of its centroid. A steady sound
# extends to 1.73 of them.
_TEMPORAL_EXTENT = 2.0
# In those standard deviations. Intervals overlap by half, so that an onset near an edge changes little.
_HALF_INTERVAL_EDGES = np.linspace(-_TEMPORAL_EXTENT, _TEMPORAL_EXTENT, _INTERVAL_COUNT + 2)
# Relative to the clip's power. Below it the spectrum is rounding error, which differs between machines.
_POWER_FLOOR = 1e-9
_CLIPS_PER_JOB = 16  # so that a thread pool's overhead is negligible for short clips
_FILE_SIZE_PER_THREAD = 32_000  # bytes; empirical
_SAVE_INTERVAL_SECONDS = 60.0  # the most work that a killed process loses

# A stored format: the records of `CACHE_FILENAME`.
SIGNATURE_DTYPE = np.dtype(
    [
        ("key", "<u8"),  # a digest of the clip's path and stamp
        ("seconds", "<f8"),
        ("digest", "<u8"),  # of the excerpt's samples, and of the length of a longer recording
        ("bits", "u1", BIT_COUNT // 8),
        ("independent_bit_count", "<u2"),  # small for a click or a pure tone, whose bits repeat
        ("envelope", "u1", _BAND_COUNT),  # the square root of each band's fraction of the energy
        ("upper_envelope", "<f2", UPPER_BAND_COUNT),  # the same above those bands, relative to their energy
        ("temporal_envelope", "u1", _INTERVAL_COUNT),  # the same for each interval of time, in those bands
    ]
)


@dataclass(frozen=True)
class Signatures:
    paths: list[str]  # of the clips that could be read
    records: NDArray[np.void]  # one of `SIGNATURE_DTYPE` for each of `paths`
    errors: dict[str, str]  # for each other clip, a message that omits its path

    def get_field(self, name: str) -> dict[str, Any]:
        """Return a scalar field of the records, by path."""
        return dict(zip(self.paths, self.records[name].tolist(), strict=True))


def read_signatures(root: Path, paths: Sequence[str], cache_directory: Path | None = None) -> Signatures:
    """Return the signatures of `paths` under `root`, computing those that `cache_directory` lacks."""
    stamps = read_stamps(root, paths)
    keys = {path: _compute_digest(f"{path}\n{stamp}".encode()) for path, stamp in stamps.items()}
    errors = {path: "does not exist" for path in paths if path not in keys}
    records = _load_records(cache_directory)
    cached_keys = set(records["key"].tolist())
    pending_keys = {path: key for path, key in keys.items() if key not in cached_keys}
    if pending_keys:
        records = _extend_records(records, root, pending_keys, errors, cache_directory)
    indices = {key: index for index, key in enumerate(records["key"].tolist())}
    readable_paths = [path for path in paths if path not in errors]
    return Signatures(readable_paths, records[[indices[keys[path]] for path in readable_paths]], errors)


def _compute_signature(samples: Waveform, sample_rate: int, seconds: float) -> tuple[Any, ...]:
    """Return the fields of `SIGNATURE_DTYPE` from `digest` on. `seconds` is the whole recording's length."""
    peak = np.abs(samples).max()
    omitted_seconds = np.float64(max(seconds - _EXCERPT_SECONDS, 0))
    digest = _compute_digest(samples.tobytes() + omitted_seconds.tobytes()) if peak else SILENT_DIGEST
    centered = samples / (peak or 1)  # so that no float file overflows
    centered -= centered.mean(dtype=np.float64)
    upper_envelope = _compute_upper_envelope(centered, sample_rate)
    if sample_rate != _SAMPLE_RATE:
        centered = soxr.resample(centered, sample_rate, _SAMPLE_RATE)
    # Padding to a multiple of this period puts a bin on each multiple of `_FREQUENCY_STEP`.
    period = _SAMPLE_RATE // _FREQUENCY_STEP
    bins_per_step = max(-(-len(centered) // period), 1)
    spectrum = np.fft.rfft(centered.astype(np.float64), bins_per_step * period)
    first_bin = bins_per_step * _LOWEST_FREQUENCY // _FREQUENCY_STEP
    last_bin = bins_per_step * _HIGHEST_FREQUENCY // _FREQUENCY_STEP
    spectrum[:first_bin] = 0
    spectrum[last_bin:] = 0
    power = _compute_power(spectrum[first_bin:last_bin])

    sampled_power = power[::bins_per_step][: BIT_COUNT + 1]
    floor = _POWER_FLOOR * (power.sum() or 1.0) / bins_per_step
    slopes = np.sign(np.diff(np.maximum(sampled_power, floor)))
    return (
        digest,
        np.packbits(slopes > 0),
        _count_independent_bits(slopes),
        _quantize_envelope(power.reshape(_BAND_COUNT, -1).sum(axis=1)),
        upper_envelope,
        _quantize_envelope(_compute_interval_energies(np.fft.irfft(spectrum)[: len(centered)])),
    )


def _compute_power(spectrum: NDArray[np.complexfloating]) -> NDArray[np.floating]:
    return spectrum.real**2 + spectrum.imag**2


def _quantize_envelope(energies: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.rint(ENVELOPE_SCALE * np.sqrt(energies / (energies.sum() or 1.0)))


def _compute_upper_envelope(samples: Waveform, sample_rate: int) -> NDArray[np.floating]:
    """Return the upper bands' relative amplitudes at the native `sample_rate`; zero above half of it."""
    size = 1 << max(len(samples) - 1, 1).bit_length()
    power = _compute_power(np.fft.rfft(samples, size))
    edge_bins = _UPPER_BAND_EDGES * (size / sample_rate)
    energies = _sum_between(power, edge_bins + 0.5)  # bin i covers the positions i to i + 1
    return np.sqrt(energies[1:] / (energies[0] or 1.0)).clip(max=_MAX_UPPER_AMPLITUDE)


def _compute_interval_energies(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the energy in intervals around its centroid, which silence at either end does not move."""
    energy = samples**2
    weights = energy / (energy.sum() or 1.0)
    times = np.arange(len(samples)) + 0.5
    centroid = weights @ times
    deviation = np.sqrt(weights @ (times - centroid) ** 2)
    halves = _sum_between(energy, centroid + deviation * _HALF_INTERVAL_EDGES)
    return halves[:-1] + halves[1:]


def _sum_between(values: NDArray[np.floating], edges: NDArray[np.floating]) -> NDArray[np.float64]:
    """Sum `values` between consecutive `edges`, which are fractional indices and may be out of range."""
    sums = np.zeros(len(values) + 2)  # of the values before each index, and once more of all
    np.cumsum(values, dtype=np.float64, out=sums[1:-1])
    sums[-1] = sums[-2]
    clipped_edges = np.minimum(np.maximum(edges, 0), len(values))
    indices = clipped_edges.astype(np.int64)
    edge_sums = sums[indices] + (clipped_edges - indices) * (sums[indices + 1] - sums[indices])
    return np.maximum(edge_sums[1:] - edge_sums[:-1], 0)


def _count_independent_bits(slopes: NDArray[np.float64]) -> int:
    """Return Bartlett's effective sample size: the length over the sum of squared autocorrelations."""
    power = np.abs(np.fft.fft(slopes)) ** 2
    return min(round(power.sum() ** 2 / (power @ power or 1)), int(np.count_nonzero(slopes)))


def _compute_digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _extend_records(
    records: NDArray[np.void],
    root: Path,
    keys: dict[str, int],
    errors: dict[str, str],
    cache_directory: Path | None,
) -> NDArray[np.void]:
    """Return `records` plus those of the paths in `keys`. Update `errors`, and save even if interrupted."""
    items = list(keys.items())
    jobs = [items[start : start + _CLIPS_PER_JOB] for start in range(0, len(items), _CLIPS_PER_JOB)]
    record_arrays = [records]
    saved_time = time.monotonic()
    pool = ThreadPoolExecutor(
        choose_thread_count(estimate_file_size(root, list(keys)), _FILE_SIZE_PER_THREAD)
    )
    try:
        with show_progress("Reading clips") as report_progress:
            for job_records, job_errors in pool.map(partial(_compute_records, root), jobs):
                record_arrays.append(job_records)
                errors.update(job_errors)
                report_progress(len(record_arrays) - 1, len(jobs))
                if time.monotonic() - saved_time > _SAVE_INTERVAL_SECONDS:
                    _save_records(np.concatenate(record_arrays), cache_directory)
                    saved_time = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
        extended_records = np.concatenate(record_arrays)
        if len(extended_records) > len(records):
            _save_records(extended_records, cache_directory)
    return extended_records


def _compute_records(root: Path, items: list[tuple[str, int]]) -> tuple[NDArray[np.void], dict[str, str]]:
    records = []
    errors = {}
    for path, key in items:
        try:
            with open_recording(root / path) as recording:
                samples = read_start(recording, _EXCERPT_SECONDS)
        except InputError as error:
            errors[path] = str(error)
        else:
            signature = _compute_signature(samples, recording.sample_rate, recording.seconds)
            records.append((key, recording.seconds, *signature))
    return np.array(records, SIGNATURE_DTYPE), errors


def _load_records(cache_directory: Path | None) -> NDArray[np.void]:
    """Return the cached records, or none if the file is missing or fails the archive's CRC."""
    if cache_directory is not None:
        with (
            suppress(OSError, KeyError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile),
            (cache_directory / CACHE_FILENAME).open("rb") as file,
        ):
            return np.load(file)["records"].astype(SIGNATURE_DTYPE, copy=False)
    return np.empty(0, SIGNATURE_DTYPE)


def _save_records(records: NDArray[np.void], cache_directory: Path | None) -> None:
    if cache_directory is not None and is_writable_cache(cache_directory):
        with (
            write_atomically(cache_directory / CACHE_FILENAME) as partial_path,
            partial_path.open("wb") as file,
        ):
            np.savez(file, records=records)
