"""Reading and generating the audio files of the benchmarks."""

import numpy as np
import soundfile

from sharpscape.tasks.audio.files.decoding import open_recording, read_cropped

_SUBDIRECTORY_COUNT = 100


def read_waveform(path, sample_rate, sample_count):
    """Read a mono waveform, cropped or padded to `sample_count`."""
    with open_recording(path) as recording:
        return read_cropped(recording, sample_rate, sample_count)


def write_noise_clips(directory, clip_count):
    """Write generated clips of 0.1 s into subdirectories, and return their relative paths."""
    generator = np.random.default_rng(0)
    for index in range(_SUBDIRECTORY_COUNT):
        (directory / str(index)).mkdir()
    paths = [f"{index % _SUBDIRECTORY_COUNT}/{index}.wav" for index in range(clip_count)]
    for path in paths:
        with (directory / path).open("wb") as file:  # soundfile would sync a file that it opens itself
            soundfile.write(file, generator.uniform(-1, 1, 800), 8000, format="WAV")
    return paths
