"""Random microphone responses as a training augmentation."""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from sharpscape.core.devices import copy_to_device
from sharpscape.core.errors import InputError
from sharpscape.tasks.audio.features import MIN_POWER, FeatureExtractor, compute_signal_mask
from sharpscape.tasks.audio.files.decoding import AUDIO_FILES
from sharpscape.tasks.audio.impulse_responses import (
    MIN_NORM,
    compute_response_digest,
    read_impulse_response,
    read_simulation_record,
    resample_response,
)

_FLOOR_DECIBELS = 10 * math.log10(MIN_POWER)  # of log-mel features; padding has this value
_FLOOR_TOLERANCE = 1e-3  # dB; covers float32 rounding
_NEPERS_PER_DECIBEL = math.log(10) / 10  # of power


def list_training_responses(
    directory: Path, data_directory: Path, unseen_domains: tuple[str, ...]
) -> dict[str, Path]:
    """Return the impulse responses in `directory` by their digests, without those of `unseen_domains`.

    A response is unseen if it has the name of such a domain, or the same samples as one that has. If `data
    simulate` made `data_directory`, the samples of the responses that it used count too.
    """
    if not directory.is_dir():
        raise InputError(f"the directory {directory} does not exist; correct data.impulse_responses")
    paths = AUDIO_FILES.expand_directories([directory])
    digests = {path: _read_digest(path, path.stat().st_ctime_ns) for path in paths}
    named_digests = [(path.stem, digest) for path, digest in digests.items()]
    named_digests += read_simulation_record(data_directory).get("responses", {}).items()
    unseen_names = {domain.casefold() for domain in unseen_domains}
    unseen_digests = {digest for name, digest in named_digests if name.casefold() in unseen_names}
    responses = {digest: path for path, digest in digests.items() if digest not in unseen_digests}
    if not responses:
        raise InputError(f"every impulse response in {directory} is that of an unseen device; add others")
    return dict(sorted(responses.items()))


@cache
def _read_digest(path: Path, change_time: int) -> str:
    """Cached, since each run of a study needs it. `change_time` invalidates the cache."""
    return compute_response_digest(read_impulse_response(path))


class MicrophoneAugmentation:
    """With `probability`, filters a clip by a random response. The clip keeps its energy.

    A waveform is convolved. Log-mel features get the response's mean gain in each band, which equals the
    convolution for a clip whose spectrum is flat within the band.
    """

    def __init__(self, paths: Mapping[str, Path], features: FeatureExtractor, probability: float) -> None:
        self.probability = probability
        self._is_waveform = features.kind == "waveform"
        responses = [resample_response(read_impulse_response(path), features.rate) for path in paths.values()]
        max_length = max(map(len, responses))
        if self._is_waveform:
            self._fft_size = next_fast_len(features.samples + max_length, real=True)
            padded = [np.pad(response, (0, self._fft_size - len(response))) for response in responses]
            # Each peak is moved to time 0, so that a clip is not delayed.
            aligned = np.stack([np.roll(response, -np.abs(response).argmax()) for response in padded])
            self._filters = torch.fft.rfft(torch.from_numpy(aligned))
        else:
            self._filters = _compute_band_gains(responses, features, max_length)
            self._log_band_widths = -features.mel_filters.amax(0).log()  # the filters have equal areas

    def __call__(self, inputs: Tensor) -> Tensor:
        is_selected = copy_to_device(torch.rand(len(inputs)) < self.probability, inputs.device)
        self._filters = self._filters.to(inputs.device)
        indices = copy_to_device(torch.randint(len(self._filters), (len(inputs),)), inputs.device)
        apply_filters = self._convolve_waveforms if self._is_waveform else self._add_band_gains
        filtered = apply_filters(inputs, self._filters[indices]).to(inputs.dtype)
        return torch.where(is_selected.view(-1, *[1] * (inputs.ndim - 1)), filtered, inputs)

    def _convolve_waveforms(self, waveforms: Tensor, spectra: Tensor) -> Tensor:
        product = torch.fft.rfft(waveforms, self._fft_size) * spectra
        is_signal = compute_signal_mask(waveforms)  # trailing zeros stay padding
        convolved = torch.fft.irfft(product, self._fft_size)[:, : waveforms.shape[1]] * is_signal
        return convolved * (waveforms.norm(dim=1) / convolved.norm(dim=1).clamp_min(MIN_NORM))[:, None]

    def _add_band_gains(self, decibels: Tensor, gains: Tensor) -> Tensor:
        self._log_band_widths = self._log_band_widths.to(decibels.device)

        def compute_energy(values: Tensor) -> Tensor:
            log_powers = values * _NEPERS_PER_DECIBEL + self._log_band_widths
            return log_powers.logsumexp((2, 3), keepdim=True) / _NEPERS_PER_DECIBEL

        filtered = decibels + gains[:, None, None, :]
        filtered += compute_energy(decibels) - compute_energy(filtered)
        is_signal = decibels > _FLOOR_DECIBELS + _FLOOR_TOLERANCE
        return torch.where(is_signal, filtered.clamp_min(_FLOOR_DECIBELS), decibels)


def _compute_band_gains(responses: list[np.ndarray], features: FeatureExtractor, max_length: int) -> Tensor:
    """Return each response's gain in each band, in decibels: its features of white noise, in expectation."""
    oversampling = math.ceil(max_length / features.window) + 1
    fft_size = oversampling * features.window
    powers = torch.from_numpy(
        np.stack([np.abs(np.fft.rfft(response, fft_size)) ** 2 for response in responses])
    )
    # The window smooths a power spectrum, which is a product of their autocorrelations.
    window_power = torch.fft.rfft(torch.hann_window(features.window).double(), fft_size).abs().square()
    autocorrelations = torch.fft.irfft(powers.double(), fft_size) * torch.fft.irfft(window_power, fft_size)
    smoothed_powers = torch.fft.rfft(autocorrelations).real[:, ::oversampling].float()
    filters = features.mel_filters
    gains = smoothed_powers[:, : len(filters)] @ filters / filters.sum(0)
    return 10 * (gains / gains.amax(1, keepdim=True)).clamp_min(MIN_POWER).log10()
