"""Feature extraction: log-mel spectrograms equal to librosa's, or the waveform itself."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError
from sharpscape.core.validation import PositiveInteger, validate_value
from sharpscape.storage.serialization import Record
from sharpscape.tasks.audio.files.decoding import Recording, Waveform, read_cropped, read_segments

# These limits are far above common settings. They reject a typing error before it exhausts the memory.
_MAX_DURATION_SECONDS = 600.0
_MAX_INPUT_VALUES = 1 << 26  # 256 MiB for one input
_SampleRate = Annotated[PositiveInteger, Field(le=768_000)]  # Hz
_SampleCount = Annotated[PositiveInteger, Field(le=65_536)]
_BandCount = Annotated[PositiveInteger, Field(le=1024)]

MIN_POWER = 1e-10  # -100 dB, librosa's floor; avoids the logarithm of zero
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class FeatureExtractor:
    """Converts waveforms to model inputs. The fields are the keys of [features], with the paper's defaults.

    Attributes:
        rate: The sample rate in Hz.
        window: The STFT window length in samples.
        hop: The STFT hop length in samples.
        bands: The number of mel bands.
        fmin: The lower edge of the first mel band in Hz.
        fmax: The upper edge of the last mel band in Hz. None means the Nyquist frequency.
        duration: The length of one input in seconds.
        kind: Whether an input is a log-mel spectrogram or the waveform.
        segments: Whether a longer recording is cut into several inputs instead of being cropped.
    """

    rate: int = 16_000
    window: int = 512
    hop: int = 160
    bands: int = 64
    fmin: float = 50.0
    fmax: float | None = None
    duration: float = 10.0
    kind: Literal["log-mel", "waveform"] = "log-mel"
    segments: bool = False

    def __post_init__(self) -> None:
        validate_value("rate", self.rate, _SampleRate)
        validate_value("window", self.window, _SampleCount)
        validate_value("hop", self.hop, _SampleCount)
        validate_value("bands", self.bands, _BandCount)
        window_seconds = self.window / self.rate
        if not window_seconds <= self.duration <= _MAX_DURATION_SECONDS:
            raise InputError(
                f"duration must be at least one window ({window_seconds:g} s) and at most "
                f"{_MAX_DURATION_SECONDS:g} s, got {self.duration!r}"
            )
        if not 0 <= self.fmin < self.effective_fmax <= self.rate / 2:
            raise InputError(
                f"fmin must be from 0 to below fmax, and fmax at most half the rate ({self.rate / 2:g}), "
                f"got fmin = {self.fmin:g} and fmax = {self.effective_fmax:g}"
            )
        if math.prod(self.shape) > _MAX_INPUT_VALUES:
            raise InputError(
                f"an input of shape {self.shape} exceeds the limit of {_MAX_INPUT_VALUES:,} values; "
                "reduce duration"
            )
        if self.kind == "log-mel" and not self.mel_filters.any(dim=0).all():
            raise InputError(f"some of {self.bands} mel bands are empty; use fewer bands or a longer window")

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(
            rate=record["rate"],
            window=record["window"],
            hop=record["hop"],
            bands=record["bands"],
            fmin=record["fmin"],
            fmax=record["fmax"],
            duration=record["duration"],
            kind=record["kind"],
            segments=record["segments"],
        )

    def to_record(self) -> Record:
        """Return the stored settings. Their hash names the directory of the feature cache."""
        return {
            "rate": self.rate,
            "window": self.window,
            "hop": self.hop,
            "bands": self.bands,
            "fmin": self.fmin,
            "fmax": self.fmax,
            "duration": self.duration,
            "kind": self.kind,
            "segments": self.segments,
        }

    def to_identity(self) -> Record:
        """Return the settings that enter a run ID. Writing out the default `fmax` does not change them."""
        return self.to_record() | {"fmax": self.effective_fmax}

    @property
    def effective_fmax(self) -> float:
        return self.rate / 2 if self.fmax is None else self.fmax

    @property
    def samples(self) -> int:
        return round(self.duration * self.rate)

    @property
    def frames(self) -> int:
        return 1 + (self.samples - self.window % 2) // self.hop

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one model input."""
        if self.kind == "waveform":
            return (self.samples,)
        return (1, self.frames, self.bands)

    @property
    def input_bytes(self) -> int:
        return _FLOAT32_BYTES * math.prod(self.shape)

    @property
    def model_keywords(self) -> dict[str, int]:
        """The keyword arguments that describe the input to a model's factory function."""
        if self.kind == "waveform":
            return {"samples": self.samples, "rate": self.rate}
        return {"frames": self.frames, "bands": self.bands}

    @property
    def mel_filters(self) -> Tensor:
        return _compute_mel_filters(self)

    def read_waveforms(self, recording: Recording) -> Iterator[Waveform]:
        """Return the segments of `recording`, or only its cropped start, at the sample rate `rate`."""
        if self.segments:
            return read_segments(recording, self.rate, self.samples)
        return iter([read_cropped(recording, self.rate, self.samples)])

    def __call__(self, waveforms: Tensor) -> Tensor:
        """Map (clips, samples) to (clips, *shape). Log-mel features are in decibels."""
        if self.kind == "waveform":
            return waveforms
        window = torch.hann_window(self.window)
        spectrum = torch.stft(waveforms, self.window, self.hop, window=window, return_complex=True).mT
        power = spectrum.real.square() + spectrum.imag.square()
        return (power @ self.mel_filters).clamp_min_(MIN_POWER).log10_().mul_(10)[:, None]


def compute_signal_mask(waveforms: Tensor) -> Tensor:
    """For (clips, samples), return False at each clip's trailing zeros, which are its padding."""
    return waveforms.ne(0).flip(1).cumsum(1).flip(1) > 0


@cache
def _compute_mel_filters(extractor: FeatureExtractor) -> Tensor:
    """Return (frequencies, bands): triangular filters of equal area, evenly spaced on Slaney's mel scale."""
    min_mel, max_mel = _hertz_to_mel(np.array([extractor.fmin, extractor.effective_fmax]))
    edges = _mel_to_hertz(np.linspace(min_mel, max_mel, extractor.bands + 2))
    left = edges[:-2]
    peak = edges[1:-1]
    right = edges[2:]
    frequencies = np.fft.rfftfreq(extractor.window, 1 / extractor.rate)[:, None]
    triangles = np.minimum((frequencies - left) / (peak - left), (right - frequencies) / (right - peak))
    return torch.from_numpy(triangles.clip(0) * 2 / (right - left)).float()


# Slaney's scale is linear up to 1 kHz, which is 15 mel, and then rises by 27 mel for each factor of 6.4.
def _hertz_to_mel(hertz: Floats) -> Floats:
    return np.where(hertz < 1000, hertz * 0.015, 15 + 27 * np.emath.logn(6.4, hertz.clip(1000) / 1000))


def _mel_to_hertz(mel: Floats) -> Floats:
    return np.where(mel < 15, mel / 0.015, 1000 * 6.4 ** ((mel - 15) / 27))
