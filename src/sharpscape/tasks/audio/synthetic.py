"""Synthetic acoustic scenes, recorded through simulated devices and written in DCASE's layout.

A scene is background noise with a characteristic spectrum, plus events of two characteristic kinds. Each
location perturbs that spectrum, and each device filters the clip and adds noise. The spectrum is part of what
separates the classes and an unseen device changes it, so accuracy is lower on unseen devices.

All levels and shapes are empirical. Changing one changes the demo's data and results.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from sharpscape.storage.files import write_atomically
from sharpscape.tasks.audio.manifests.official_splits import TAU_LISTS

Signal = NDArray[np.float64]

_SAMPLE_RATE = 8000  # Hz
_CLIP_SECONDS = 1.0
_SEEN_DEVICES = ("a", "b", "c")
_UNSEEN_DEVICES = ("s4", "s5", "s6")

# Standard deviations of the random frequency responses, in dB. Unseen devices deviate the most.
_SEEN_DEVICE_STD = 3.0
_UNSEEN_DEVICE_STD = 7.0
_SCENE_STD = 2.5
_LOCATION_STD = 2.5
_BACKGROUND_SLOPE = 3  # dB of attenuation for each octave, as in pink noise
_DEVICE_NOISE_STD = 0.02  # relative to the background's
_OUTPUT_GAIN = 0.1  # before tanh, which keeps the samples within full scale
_CHARACTERISTIC_EVENT_PROBABILITY = 0.8  # otherwise the kind is drawn from all, so that classes overlap
_TEST_LOCATION_INTERVAL = 4  # every fourth location is a test location

_TIMES = np.arange(round(_SAMPLE_RATE * _CLIP_SECONDS)) / _SAMPLE_RATE
_OCTAVES = np.log2(
    np.fft.rfftfreq(len(_TIMES), 1 / _SAMPLE_RATE).clip(60) / 60
)  # of each frequency bin above 60 Hz: 0 to 6

# Each scene's kinds of event, and their typical frequency in Hz.
_SCENES = {
    "airport": (("chime", "voice"), 700),
    "bus": (("engine", "voice"), 250),
    "metro": (("engine", "clatter"), 500),
    "park": (("chirp", "voice"), 1500),
    "shopping_mall": (("chime", "clatter"), 1000),
    "street_traffic": (("engine", "chirp"), 800),
}
# Each event's waveform, as a function of the time in seconds and the frequency in Hz.
_EVENTS: dict[str, Callable[[Signal, float], Signal]] = {
    "chime": lambda t, frequency: np.sin(2 * np.pi * frequency * t) * np.exp(-8 * t),
    "chirp": lambda t, frequency: np.sin(2 * np.pi * frequency * t * (1 + 2 * t)) * (t < 0.15),
    "clatter": lambda t, frequency: (
        np.sin(2 * np.pi * frequency * t) * np.exp(-300 * (t % 0.11)) * 3 * (t < 0.5)
    ),
    "engine": lambda t, frequency: (frequency / 4 * t % 1 - 0.5) * (1 + np.sin(50 * t)),
    "voice": lambda t, frequency: np.sin(np.pi * frequency * t + 12 * np.sin(30 * t)) ** 3 * (t < 0.35),
}


def write_scenes(root: Path, location_count: int = 24, take_count: int = 8) -> None:
    """Write `location_count` locations of each scene, with `take_count` takes at each location."""
    generator = np.random.default_rng(0)
    device_stds = dict.fromkeys(_SEEN_DEVICES, _SEEN_DEVICE_STD) | dict.fromkeys(
        _UNSEEN_DEVICES, _UNSEEN_DEVICE_STD
    )
    responses = {device: _generate_frequency_response(generator, std) for device, std in device_stds.items()}
    split_lines: dict[str, list[str]] = {"train": [], "test": []}
    metadata_lines: list[str] = []
    (root / "audio").mkdir(parents=True, exist_ok=True)
    for scene, (event_kinds, frequency) in _SCENES.items():
        scene_response = _generate_frequency_response(generator, _SCENE_STD) - _BACKGROUND_SLOPE * _OCTAVES
        for location_index in range(location_count):
            split = "test" if location_index % _TEST_LOCATION_INTERVAL == 0 else "train"
            location = f"town-{len(metadata_lines)}"
            location_response = scene_response + _generate_frequency_response(generator, _LOCATION_STD)
            for take_index in range(take_count):
                samples = _generate_clip(generator, location_response, event_kinds, frequency)
                for device in _select_devices(split, take_index):
                    path = f"audio/{scene}-{location}-{take_index}-{device}.wav"
                    noise = _DEVICE_NOISE_STD * generator.standard_normal(len(samples))
                    recorded = _apply_frequency_response(samples, responses[device]) + noise
                    soundfile.write(root / path, np.tanh(_OUTPUT_GAIN * recorded), _SAMPLE_RATE)
                    split_lines[split].append(f"{path}\t{scene}")
                    metadata_lines.append(f"{path}\t{scene}\t{location}\t{device}")

    tables = {TAU_LISTS[split]: ["filename\tscene_label", *lines] for split, lines in split_lines.items()}
    # Written last, so that its presence marks the dataset as complete.
    tables["meta.csv"] = ["filename\tscene_label\tidentifier\tsource_label", *metadata_lines]
    for name, lines in tables.items():
        with write_atomically(root / name) as partial_path:
            partial_path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _select_devices(split: str, take_index: int) -> tuple[str, ...]:
    """Return all devices for a test take, and one seen device otherwise: the first for half of the takes."""
    if split == "test":
        return _SEEN_DEVICES + _UNSEEN_DEVICES
    return (_SEEN_DEVICES[max(0, take_index % 4 - 1)],)


def _generate_clip(
    generator: np.random.Generator,
    background_response: Signal,
    event_kinds: tuple[str, str],
    frequency: float,
) -> Signal:
    samples = _apply_frequency_response(generator.standard_normal(len(_TIMES)), background_response)
    samples /= samples.std()
    for _ in range(generator.integers(2, 5)):
        kind = generator.choice(
            event_kinds if generator.random() < _CHARACTERISTIC_EVENT_PROBABILITY else list(_EVENTS)
        )
        start = generator.integers(len(_TIMES) * 3 // 4)
        event = _EVENTS[kind](_TIMES[: len(_TIMES) - start], frequency * 2 ** generator.uniform(-0.6, 0.6))
        samples[start:] += generator.uniform(1, 3) * event
    return samples * 2 ** generator.uniform(-1, 0)


def _generate_frequency_response(generator: np.random.Generator, std_decibels: float) -> Signal:
    """Return a random piecewise linear gain in dB for each frequency bin."""
    return np.interp(_OCTAVES, np.linspace(0, 6, 10), generator.normal(0, std_decibels, 10))


def _apply_frequency_response(signal: Signal, response: Signal) -> Signal:
    return np.fft.irfft(np.fft.rfft(signal) * 10 ** (response / 20), len(signal))
