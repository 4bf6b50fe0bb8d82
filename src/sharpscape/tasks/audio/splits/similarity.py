"""Comparison of two signatures: whether they are one recording, up to encoding, sample rate and gain."""

import numpy as np
from numpy.typing import NDArray

from sharpscape.core.arrays import Floats
from sharpscape.tasks.audio.splits.signatures import (
    BIT_COUNT,
    BITS_PER_BAND,
    ENVELOPE_SCALE,
    UPPER_BAND_COUNT,
)

# Standard deviations by which the bits' agreement must exceed chance: about one unrelated pair in 10 ** 12.
MIN_Z_SCORE = 7.0

# The fraction of differing bits: 0.5 for unrelated clips. Of 16 kbit/s MP3s of FSDD, 97% are within it,
# and the closest two recordings in FSDD are 0.32 apart.
_MAX_BIT_DISTANCE = 0.25
# Seconds. AAC's delay and padding add up to 0.4 s at 8 kHz.
_MAX_LENGTH_DIFFERENCE = 0.5

# The distances below are between envelopes of unit length. Of re-encoded copies 98% are within 0.11.
_MAX_ENVELOPE_DISTANCE = 0.15
# Most copies are within this. Beyond it, the bits must agree in the bands whose energies differ: a codec
# changes a band's level and keeps its fine structure, whereas another sound over the same noise replaces it.
_CLOSE_ENVELOPE_DISTANCE = 0.05
_MAX_CHANGED_BAND_BIT_DISTANCE = 0.24  # words at -5 dB over one noise excerpt give more
# A codec keeps the fine structure of the loudest bands best. Two sounds over one noise give more there.
_MAX_LOUD_BAND_BIT_DISTANCE = 0.3
# The distortion of a copy shows in its bits, so the limits of the other envelopes grow with the bit distance.
_UNDISTORTED_DISTANCE = 0.03  # the limit at equal bits, which allows for rounding and resampling
_UPPER_DISTANCE_PER_BIT_DISTANCE = 1.5
_TEMPORAL_DISTANCE_PER_BIT_DISTANCE = 6.0  # clipping moves the centroid of an impulsive sound

# Relative to the amplitude below 3,300 Hz, so -50 dB. A band below it may have been removed by a filter.
_MIN_UPPER_AMPLITUDE = 0.003
_TRANSITION_BAND_COUNT = 4  # upper bands below a low-pass filter's cutoff that it may attenuate
_UPPER_BAND_NUMBERS = np.arange(1, UPPER_BAND_COUNT + 1)

SignatureRecords = NDArray[np.void]


def are_similar(first: SignatureRecords, second: SignatureRecords) -> NDArray[np.bool_]:
    """Return, for each pair of records of `SIGNATURE_DTYPE`, whether the two clips are copies."""
    # Relative to the ones and not to all bits, since a band that both clips lack has only zeros.
    one_count = np.maximum(_count_ones(first["bits"]) + _count_ones(second["bits"]), 1)
    bit_distance = _count_ones(first["bits"] ^ second["bits"]) / one_count
    independent_bit_count = np.minimum(first["independent_bit_count"], second["independent_bit_count"])
    z_score = (1 - 2 * bit_distance) * np.sqrt(independent_bit_count, dtype=np.float64)
    is_similar = (
        (bit_distance <= _MAX_BIT_DISTANCE)
        & (z_score >= MIN_Z_SCORE)
        & (np.abs(first["seconds"] - second["seconds"]) <= _MAX_LENGTH_DIFFERENCE)
    )
    is_similar[is_similar] = _have_similar_envelopes(
        first[is_similar], second[is_similar], bit_distance[is_similar]
    )
    return is_similar


def _have_similar_envelopes(
    first: SignatureRecords, second: SignatureRecords, bit_distance: Floats
) -> NDArray[np.bool_]:
    distance = _compute_distance(first["envelope"], second["envelope"])
    temporal_distance = _compute_distance(first["temporal_envelope"], second["temporal_envelope"])
    upper_distance = _compute_upper_distance(first["upper_envelope"], second["upper_envelope"])
    energies = np.stack([first["envelope"], second["envelope"]]).astype(np.float64) ** 2
    differing_bits = first["bits"] ^ second["bits"]
    changed_distance = _compute_weighted_bit_distance(differing_bits, np.abs(energies[0] - energies[1]))
    loud_distance = _compute_weighted_bit_distance(differing_bits, energies.max(axis=0) ** 2)
    return (
        (distance <= _MAX_ENVELOPE_DISTANCE)
        & ((distance <= _CLOSE_ENVELOPE_DISTANCE) | (changed_distance <= _MAX_CHANGED_BAND_BIT_DISTANCE))
        & (loud_distance <= _MAX_LOUD_BAND_BIT_DISTANCE)
        & (temporal_distance <= _UNDISTORTED_DISTANCE + _TEMPORAL_DISTANCE_PER_BIT_DISTANCE * bit_distance)
        & (upper_distance <= _UNDISTORTED_DISTANCE + _UPPER_DISTANCE_PER_BIT_DISTANCE * bit_distance)
    )


def _count_ones(bits: NDArray[np.uint8]) -> NDArray[np.int64]:
    return np.bitwise_count(np.ascontiguousarray(bits).view(np.uint64)).sum(axis=1, dtype=np.int64)


def _compute_distance(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> Floats:
    return np.linalg.norm(first.astype(np.float64) - second, axis=1) / ENVELOPE_SCALE


def _compute_weighted_bit_distance(differing_bits: NDArray[np.uint8], band_weights: Floats) -> Floats:
    """Return the fraction of differing bits, as a weighted mean over the envelope's bands that have bits."""
    band_count = BIT_COUNT // BITS_PER_BAND
    bits = np.unpackbits(differing_bits, axis=1, count=band_count * BITS_PER_BAND)
    band_distances = bits.reshape(len(bits), band_count, BITS_PER_BAND).mean(axis=2)
    weights = band_weights[:, :band_count]
    return (weights * band_distances).sum(axis=1) / np.maximum(weights.sum(axis=1), 1)


def _compute_upper_distance(first: NDArray[np.float16], second: NDArray[np.float16]) -> Floats:
    """Compare the upper envelopes within the common bandwidth, since a copy may be low-pass filtered."""
    amplitudes = np.stack([first, second]).astype(np.float64)  # (2, pairs, bands)
    # Resampling attenuates the bands below the lower Nyquist frequency, in the clip of either sample rate.
    is_resampled = _mark_top_bands(_count_bands(amplitudes, 0).min(axis=0))
    bandwidths = _count_bands(amplitudes, _MIN_UPPER_AMPLITUDE)
    common_bandwidth = bandwidths.min(axis=0)
    is_filtered = is_resampled | (bandwidths > common_bandwidth) & _mark_top_bands(common_bandwidth)
    amplitudes = np.where(is_filtered, amplitudes.min(axis=0), amplitudes)
    envelopes = np.insert(amplitudes, 0, 1.0, axis=2)  # the bands below 3,300 Hz, as one
    envelopes /= np.linalg.norm(envelopes, axis=2, keepdims=True)
    return np.linalg.norm(envelopes[0] - envelopes[1], axis=1)


def _count_bands(amplitudes: Floats, threshold: float) -> NDArray[np.int64]:
    """Return the number of upper bands up to the last one above `threshold`, in an axis of size 1."""
    return np.where(amplitudes > threshold, _UPPER_BAND_NUMBERS, 0).max(axis=-1, keepdims=True)


def _mark_top_bands(band_count: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return a mask of the upper bands that a low-pass filter affects if it keeps `band_count` of them."""
    return band_count - _TRANSITION_BAND_COUNT < _UPPER_BAND_NUMBERS
