"""The search for copies: what it finds, what it wrongly reports, and how its time grows."""

import tempfile
from pathlib import Path

import numpy as np
from scipy.signal import chirp

from benchmarks.recordings import read_waveform, write_noise_clips
from sharpscape.tasks.audio.files.decoding import AUDIO_FILES, read_audio
from sharpscape.tasks.audio.splits.copies import find_copies
from sharpscape.tasks.audio.splits.signatures import read_signatures
from sharpscape.tasks.audio.synthetic import write_scenes
from tests.reference.encoding import COPY_WRITERS, make_encoder, make_writer
from tests.reference.profiling import time_call

_COPY_STRIDES = {"fsdd": 10, "esc10": 4}  # one clip in this many gets each kind of copy
_TIMED_COPY_STRIDE = 100  # one generated clip in this many gets a copy
_MIXTURE_SAMPLE_RATE = 16_000  # Hz; a mixture lasts one second
_MIXTURE_COUNT = 40  # of each kind
_WORD_LEVELS = (0, -5, -10)  # dB, relative to the noise
_CALL_FREQUENCIES = (4200, 7000)  # Hz; above the fine structure and the lower envelope of a signature


# At the lowest bit rates of MP3, which leave little of the spectrum's fine structure.
_LOW_BIT_RATE_WRITERS = {
    "MP3, 8 or 32 kbit/s, delayed": make_encoder(".mp3", "libmp3lame", (8000, 32_000), write_xing="0")
}


def _find_copies(directory, paths):
    return find_copies(read_signatures(directory, [str(path) for path in paths]))


def benchmark_copy_detection(data_directory):
    """Copies that are found among all of a dataset's clips, and clips that are wrongly reported"""
    writers = COPY_WRITERS | _LOW_BIT_RATE_WRITERS
    rows = {name: {"": name} for name in (*writers, "false alarms, with the copies")}
    for dataset, stride in _COPY_STRIDES.items():
        paths = [
            (data_directory / dataset / path).resolve()
            for path in AUDIO_FILES.list_paths(data_directory / dataset)
        ]
        with tempfile.TemporaryDirectory() as name:
            sources = {str(path): str(path) for path in paths}
            copies_by_kind = {kind: [] for kind in writers}
            for path in paths[::stride]:
                for kind, write_copy in writers.items():
                    copy_path = str(write_copy(Path(name, str(len(sources))), *read_audio(path)))
                    sources[copy_path] = str(path)
                    copies_by_kind[kind].append(copy_path)
            path_sets = _find_copies(Path(name), sources)
        detected_paths = {path for path_set in path_sets for path in path_set if sources[path] in path_set}
        for kind, copy_paths in copies_by_kind.items():
            rows[kind][dataset] = f"{len(detected_paths.intersection(copy_paths))} of {len(copy_paths)}"
        false_count = sum(len({sources[path] for path in path_set}) - 1 for path_set in path_sets)
        rows["false alarms, with the copies"][dataset] = f"{false_count} in {len(sources):,} clips"
    yield from rows.values()


def _generate_mixtures(data_directory, generator):
    """Generate different clips that share most of their spectrum, by kind."""

    def read_one_second(path):
        samples = read_waveform(path, _MIXTURE_SAMPLE_RATE, _MIXTURE_SAMPLE_RATE)
        return samples / samples.std()

    rain = read_one_second(min((data_directory / "esc10").glob("*Rain/*.ogg")))
    word_paths = AUDIO_FILES.list_paths(data_directory / "fsdd")
    words = [
        read_one_second(data_directory / "fsdd" / path)
        for path in word_paths[:: len(word_paths) // _MIXTURE_COUNT]
    ]
    time = np.arange(_MIXTURE_SAMPLE_RATE) / _MIXTURE_SAMPLE_RATE
    sweeps = generator.uniform(*_CALL_FREQUENCIES, (_MIXTURE_COUNT, 2))
    calls = [chirp(time, start, 1, end) * np.hanning(len(time)) for start, end in sweeps]
    mixtures = {
        "words and their reversals": [word[::step] for word in words[::2] for step in (1, -1)],
        "calls above 4 kHz at 0 dB over one excerpt of rain": [rain + call / call.std() for call in calls],
    }
    for level in _WORD_LEVELS:
        kind = f"words at {level} dB over one excerpt of rain"
        mixtures[kind] = [rain + 10 ** (level / 20) * word for word in words]
    return mixtures


def benchmark_false_copies(data_directory):
    """Clips that are reported as copies of another, though they are different recordings"""
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        silence_directory = Path(name, "silence")
        silence_directory.mkdir()
        for index in range(1000):
            dither_level = index % 2  # every other clip is digital silence
            samples = np.rint(dither_level * generator.standard_normal(8000)) / 32768
            make_writer((".wav", ".flac", ".mp3")[index % 3])(silence_directory / str(index), samples, 8000)
        write_scenes(Path(name, "scenes"))
        directories = {
            "FSDD": data_directory / "fsdd",
            "ESC-10": data_directory / "esc10",
            "generated silence, digital and dithered": silence_directory,
            "the demo's generated scenes": Path(name, "scenes"),
        }
        for index, (kind, clips) in enumerate(_generate_mixtures(data_directory, generator).items()):
            directories[kind] = Path(name, str(index))
            directories[kind].mkdir()
            for clip_index, samples in enumerate(clips):
                scaled = samples / np.abs(samples).max()
                make_writer(".wav")(directories[kind] / str(clip_index), scaled, _MIXTURE_SAMPLE_RATE)
        for dataset, directory in directories.items():
            paths = AUDIO_FILES.list_paths(directory)
            path_sets = _find_copies(directory, paths)
            # The scenes have each test take on six devices, and its name ends with the device.
            if directory.name == "scenes":
                recording_sets = [{path.rpartition("-")[0] for path in path_set} for path_set in path_sets]
                take_count = sum(len(names) == 1 for names in recording_sets)
            else:
                recording_sets = path_sets
                take_count = 0
            yield {
                "clips": f"{len(paths):,} ({dataset})",
                "false alarms": sum(len(names) - 1 for names in recording_sets),
                "one take on several devices": take_count,
            }


def benchmark_copy_search(data_directory):
    """The search for copies among generated clips of 0.1 s, of which one in a hundred has a copy"""
    for clip_count in (23_000, 230_000):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            paths = write_noise_clips(directory, clip_count - clip_count // _TIMED_COPY_STRIDE)
            write_copy = COPY_WRITERS["resampled to 11,025 Hz"]
            for index, path in enumerate(paths[: clip_count // _TIMED_COPY_STRIDE]):
                paths.append(write_copy(directory / f"copy{index}", *read_audio(directory / path)).name)
            yield _time_search(directory, paths)


def _time_search(directory, paths):
    first_seconds, _ = time_call(read_signatures, directory, paths, directory / "cache")
    cached_seconds, signatures = time_call(read_signatures, directory, paths, directory / "cache")
    search_seconds, path_sets = time_call(find_copies, signatures)
    return {
        "clips": f"{len(paths):,}",
        "signatures": f"{first_seconds:.1f} s",
        "signatures, cached": f"{cached_seconds:.1f} s",
        "search": f"{search_seconds:.1f} s",
        "sets found": f"{len(path_sets):,} of {len(paths) // _TIMED_COPY_STRIDE:,}",
    }
