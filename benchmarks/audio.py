"""The tables that start from audio files."""

import tempfile
from pathlib import Path

import librosa
import numpy as np
import pandas as pd
import soundfile

import sharpscape
from benchmarks.recordings import write_noise_clips
from benchmarks.small_study import write_study_file
from benchmarks.speed import build_protocol_row
from benchmarks.workloads import CACHE_DIRECTORY, Workload, load_or_compute
from sharpscape.core.devices import resolve_device
from sharpscape.core.random_state import derive_seed
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.study.config import read_study
from sharpscape.study.plan import create_plan
from sharpscape.study.runner import run_study
from sharpscape.tasks.audio.feature_cache import load_features
from sharpscape.tasks.audio.features import FeatureExtractor
from tests.reference import baseline
from tests.reference.caches import read_cached_rows
from tests.reference.profiling import profile_call, run_in_new_process, time_call

_FSDD_STUDY_FILE = Path(__file__).parents[1] / "examples" / "fsdd.toml"
_FSDD_BATCH_SIZE = 16


def benchmark_study(data_directory):
    """The paper's protocol on the best network of examples/fsdd.toml, checked against the baseline itself"""
    output_directory = CACHE_DIRECTORY / "fsdd"
    table = run_study(_FSDD_STUDY_FILE, output_directory, data_directory / "fsdd").table
    run_id = table["run"][table["id_accuracy"].idxmax()]
    model = sharpscape.load_model(output_directory / "runs" / run_id)
    examples = _load_training_examples(_FSDD_STUDY_FILE, data_directory / "fsdd", output_directory)
    (data,) = examples.read_batches(np.arange(len(examples)), len(examples))
    workload = Workload("FSDD", model.to(resolve_device()), tuple(data), _FSDD_BATCH_SIZE)

    def compute_baseline_values():
        values = []
        for plane_index in range(3):
            directions = sharpscape.directions(model, derive_seed(0, plane_index))
            surface = baseline.compute_surface(model, data, directions, _FSDD_BATCH_SIZE)
            values.append(float(baseline.compute_sharpness(surface)))
        return values

    yield build_protocol_row(workload, np.array(load_or_compute(f"fsdd-{run_id}", compute_baseline_values)))


def _load_training_examples(study_file, data_directory, output_directory):
    """Do what a study does before its first run. `data_directory` overrides the study file's, if given."""
    plan = create_plan(read_study(study_file, data_directory), StudyDirectory(output_directory))
    return plan.load_data().splits["train"].examples


def benchmark_features(data_directory):
    """Features from a directory of audio, written to the cache, against a librosa loop"""
    for dataset, pattern, duration in (("esc10", "*/*.ogg", 5.0), ("fsdd", "*.wav", 1.0)):
        extractor = FeatureExtractor(duration=duration)
        paths = sorted((data_directory / dataset).glob(pattern))
        relative_paths = [path.relative_to(data_directory).as_posix() for path in paths]
        _extract_with_librosa(paths[:5], extractor)  # a warm-up
        librosa_seconds, expected = time_call(_extract_with_librosa, paths, extractor)
        with tempfile.TemporaryDirectory() as name:
            seconds, features = time_call(
                load_features, data_directory, relative_paths, extractor, Path(name)
            )
            error = np.abs(read_cached_rows(features)[:, 0].numpy() - expected).max()
        yield {
            "clips": f"{len(paths):,} of {duration:g} s ({dataset})",
            "librosa": f"{librosa_seconds:.2f} s",
            "sharpscape": f"{seconds:.2f} s",
            "ratio": f"{librosa_seconds / seconds:.1f}×",
            "largest difference": f"{error:.2g} dB",
        }


def _extract_with_librosa(paths, extractor):
    spectrograms = []
    for path in paths:
        waveform, _ = librosa.load(path, sr=extractor.rate)
        power = librosa.feature.melspectrogram(
            y=librosa.util.fix_length(waveform, size=extractor.samples),
            sr=extractor.rate,
            n_fft=extractor.window,
            hop_length=extractor.hop,
            n_mels=extractor.bands,
            fmin=extractor.fmin,
            pad_mode="reflect",
        )
        spectrograms.append(librosa.power_to_db(power, top_db=None).T)
    return np.stack(spectrograms)


def benchmark_many_clips(data_directory):
    """Starting a study on generated clips of 0.1 s: manifest, search for copies, splits and features"""
    for clip_count in (23_000, 230_000):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            paths = write_noise_clips(directory, clip_count)
            rows = [(path, index // 20 % 10, index % 7, index // 20) for index, path in enumerate(paths)]
            manifest = pd.DataFrame(rows, columns=["path", "label", "domain", "group"])
            manifest.to_csv(directory / "clips.csv", index=False)
            study_file = write_study_file(directory, data='table = "clips.csv"', duration=0.1, hop=50)
            arguments = (profile_call, _load_training_examples, study_file, None, directory)
            uncached_profile = run_in_new_process(*arguments)
            cached_profile = run_in_new_process(*arguments)
        yield {
            "clips": f"{clip_count:,}",
            "first time": "{:.1f} s, {:.0f} MB".format(*uncached_profile),
            "again": "{:.1f} s, {:.0f} MB".format(*cached_profile),
        }


def benchmark_long_recording(data_directory):
    """The paper's features from every segment of one generated stereo recording at 44.1 kHz"""
    generator = np.random.default_rng(0)
    extractor = FeatureExtractor(segments=True)
    for minutes in (6, 60):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            with soundfile.SoundFile(directory / "long.wav", "w", 44100, 2) as file:
                for _ in range(minutes):
                    file.write(generator.integers(-9999, 9999, (60 * 44100, 2), np.int16))
            seconds, megabytes = run_in_new_process(
                profile_call, load_features, directory, ["long.wav"], extractor, directory / "cache"
            )
        yield {"minutes": minutes, "time": f"{seconds:.1f} s", "memory": f"{megabytes:.0f} MB"}
