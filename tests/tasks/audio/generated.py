"""Generated audio that, unlike a tone, differs from seed to seed as recordings do."""

import numpy as np
import pytest
import soundfile

from tests.reference import encoding

SAMPLE_RATE = 8000


def generate_melody(seed, seconds=0.3, pitch=700, sample_rate=SAMPLE_RATE):
    """Return notes of 50 ms around `pitch`, over noise."""
    generator = np.random.default_rng(seed)
    sample_count = round(seconds * sample_rate)
    note_size = sample_rate // 20
    notes = pitch * 2 ** generator.uniform(-0.7, 0.7, sample_count // note_size + 1)
    phase = 2 * np.pi * np.cumsum(notes.repeat(note_size)[:sample_count]) / sample_rate
    return 0.2 * np.sin(phase) + 0.02 * generator.standard_normal(sample_count)


def write_audio(path, samples, sample_rate=SAMPLE_RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:  # soundfile would sync a file that it opens itself
        soundfile.write(file, samples, sample_rate, **{"format": path.suffix[1:]} | options)
    return path


def encode_audio(path, samples, sample_rate=SAMPLE_RATE, *arguments, **options):
    pytest.importorskip("av")
    encoding.encode_audio(path, samples, sample_rate, *arguments, **options)
    return path
