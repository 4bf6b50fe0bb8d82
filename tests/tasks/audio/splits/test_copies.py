import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr
from helpers import run_command
from scipy.signal import butter, lfilter, sosfilt
from tasks.audio.generated import SAMPLE_RATE, encode_audio, generate_melody, write_audio

from sharpscape import InputError
from sharpscape.results.leakage import describe_leakage
from sharpscape.tasks.audio.files.decoding import AUDIO_FILES
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.audio.splits import copies, signatures
from sharpscape.tasks.audio.splits.copies import find_copies
from sharpscape.tasks.audio.splits.signatures import (
    CACHE_FILENAME,
    SIGNATURE_DTYPE,
    Signatures,
    read_signatures,
)
from sharpscape.tasks.audio.synthetic import write_scenes
from sharpscape.tasks.datasets.split_summary import summarize_dataset
from sharpscape.tasks.datasets.splits.dataset import read_dataset, separate_copies
from tests.reference.encoding import COPY_WRITERS

TIME = np.arange(2400) / SAMPLE_RATE
# Each gives a different clip for each seed, as similar as such clips can be.
SIMILAR_CLIP_GENERATORS = {
    "silence": lambda seed, noise: np.zeros(2400),
    "dither": lambda seed, noise: np.rint(noise) / 32768,
    "tone in noise": lambda seed, noise: 0.3 * np.sin(2 * np.pi * 440 * TIME) + 0.003 * noise,
    "pure tone": lambda seed, noise: 0.3 * np.sin(2 * np.pi * (400 + 5 * seed) * TIME),
    "click": lambda seed, noise: np.pad(0.2 * noise[:80], 1000),
    "rumble": lambda seed, noise: 1e-4 * lfilter([1], [1, -1.99, 0.995**2], noise),
    "same noise under another tone": lambda seed, noise: (
        0.3 * np.sin(2 * np.pi * (150 + 100 * seed) * TIME) + 0.2 * generate_melody(0)
    ),
}


def find_copies_in(root, cache_directory=None):
    return find_copies(read_signatures(root, AUDIO_FILES.list_paths(root), cache_directory))


@pytest.mark.parametrize("kind", COPY_WRITERS)
def test_find_copies_pairs_each_copy_with_its_source(tmp_path, kind):
    pytest.importorskip("av")
    expected = []
    for seed in range(5):
        samples = generate_melody(seed, 0.5, sample_rate=22_050)
        write_audio(tmp_path / f"{seed}.wav", samples, 22_050)
        copy_path = COPY_WRITERS[kind](tmp_path / f"{seed}_copy", samples, 22_050)
        expected.append([f"{seed}.wav", copy_path.name])
    assert find_copies_in(tmp_path) == expected


def test_find_copies_joins_exact_and_encoded_copies_in_one_set(tmp_path):
    samples = generate_melody(0)
    write_audio(tmp_path / "x.wav", samples)
    write_audio(tmp_path / "y.aiff", soundfile.read(tmp_path / "x.wav", dtype="int16")[0])
    encode_audio(tmp_path / "x.mp3", np.stack([samples, samples]), bit_rate=48_000, write_xing="0")
    for name in ("click.wav", "click.flac"):
        write_audio(tmp_path / name, np.array([0, 9000, 0], np.int16))
    write_audio(tmp_path / "other.wav", generate_melody(1))
    assert find_copies_in(tmp_path) == [["click.flac", "click.wav"], ["x.mp3", "x.wav", "y.aiff"]]


@pytest.mark.parametrize("kind", SIMILAR_CLIP_GENERATORS)
def test_find_copies_reports_nothing_for_similar_distinct_clips(tmp_path, kind):
    for seed in range(30):
        noise = np.random.default_rng(seed + 1).standard_normal(2400)
        write_audio(tmp_path / f"{seed}.wav", SIMILAR_CLIP_GENERATORS[kind](seed, noise))
    assert find_copies_in(tmp_path) == []


def generate_call(frequency, sample_rate=16_000):
    time = np.arange(sample_rate // 2) / sample_rate
    return 0.3 * np.sin(2 * np.pi * frequency * time * (1 + 0.02 * time)) * np.hanning(len(time))


def test_find_copies_distinguishes_calls_above_3300_hz_over_one_background(tmp_path):
    background = 0.05 * generate_melody(0, 0.5, sample_rate=16_000)
    for frequency in (4500, 4900, 6500):
        write_audio(tmp_path / f"{frequency}.wav", background + generate_call(frequency), 16_000)
    assert find_copies_in(tmp_path) == []


@pytest.mark.parametrize("sample_rate", [8000, 16_000])
def test_find_copies_finds_copy_that_lost_call_to_low_pass_filter(tmp_path, sample_rate):
    samples = generate_melody(0, 0.5, sample_rate=16_000) + generate_call(6500)
    write_audio(tmp_path / "a.wav", samples, 16_000)
    filtered = soxr.resample(soxr.resample(samples, 16_000, 8000), 8000, sample_rate)
    write_audio(tmp_path / "b.wav", filtered, sample_rate)
    assert find_copies_in(tmp_path) == [["a.wav", "b.wav"]]


def test_find_copies_finds_upsampled_and_clipped_copy_of_white_noise(tmp_path):
    samples = np.random.default_rng(0).uniform(-1, 1, 800)
    write_audio(tmp_path / "a.wav", samples)
    COPY_WRITERS["resampled to 11,025 Hz"](tmp_path / "b", samples, SAMPLE_RATE)
    assert find_copies_in(tmp_path) == [["a.wav", "b.wav"]]


def test_find_copies_distinguishes_clip_from_its_reversal(tmp_path):
    samples = generate_melody(0) * np.linspace(1, 0.5, len(TIME))
    write_audio(tmp_path / "forward.wav", samples)
    write_audio(tmp_path / "backward.wav", samples[::-1])
    assert find_copies_in(tmp_path) == []


def test_find_copies_distinguishes_quiet_sounds_over_one_noise_excerpt(tmp_path):
    noise = np.random.default_rng(0).standard_normal(8000)
    for seed in range(1, 21):
        excitation = np.random.default_rng(seed).standard_normal(8000)
        sound = sosfilt(butter(4, (300, 700), "bandpass", fs=SAMPLE_RATE, output="sos"), excitation)
        write_audio(tmp_path / f"{seed}.wav", 0.05 * (noise + 10 ** (-5 / 20) * sound / sound.std()))
    assert find_copies_in(tmp_path) == []


def test_find_copies_compares_lengths_given_same_first_minute(tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.1, 7000)
    for name, sample_count in (("a.wav", 7000), ("b.flac", 7000), ("c.wav", 6500)):
        write_audio(tmp_path / name, (32768 * samples[:sample_count]).astype(np.int16), 100)
    signatures = read_signatures(tmp_path, AUDIO_FILES.list_paths(tmp_path))
    assert find_copies(signatures, near_duplicates=False) == [["a.wav", "b.flac"]]


def test_find_copies_links_generated_scenes_only_within_take(tmp_path):
    write_scenes(tmp_path, location_count=2, take_count=4)
    assert all(len({path.rpartition("-")[0] for path in paths}) == 1 for paths in find_copies_in(tmp_path))


def test_find_copies_reports_nothing_for_repeated_spoken_digits(real_data):
    root = real_data("fsdd")
    paths = [path.name for path in root.glob("[179]_[jn]*.wav")]  # among them are the closest pairs
    assert len(paths) == 300
    assert find_copies(read_signatures(root, paths)) == []


@pytest.mark.parametrize("shares_bits", [False, True])
def test_find_copies_compares_linear_number_of_pairs(monkeypatch, shares_bits):
    generator = np.random.default_rng(0)
    records = np.zeros(500, SIGNATURE_DTYPE)
    records["digest"] = 1 + np.arange(500)
    records["seconds"] = np.arange(500)  # so that no two are copies
    records["independent_bit_count"] = 500
    records["bits"] = generator.integers(256, size=records["bits"].shape)
    if shares_bits:
        records["bits"][:, :64] = records["bits"][0, :64]
    pairs = set()
    are_similar = copies.are_similar

    def record_pairs(first, second):
        pairs.update(zip(first["digest"].tolist(), second["digest"].tolist(), strict=True))
        return are_similar(first, second)

    monkeypatch.setattr(copies, "are_similar", record_pairs)
    assert find_copies(Signatures([f"{index:03}" for index in range(500)], records, {})) == []
    assert len(pairs) < 4 * 500


def test_read_signatures_decodes_only_changed_clips_and_repairs_cache(tmp_path, monkeypatch):
    decoded_names = []
    open_recording = signatures.open_recording

    def record_and_open(path):
        decoded_names.append(path.name)
        return open_recording(path)

    monkeypatch.setattr(signatures, "open_recording", record_and_open)
    for seed, name in enumerate(("a.wav", "b.wav")):
        write_audio(tmp_path / name, generate_melody(seed))
    assert find_copies_in(tmp_path, tmp_path / "cache") == []
    write_audio(tmp_path / "b.wav", 2 * generate_melody(0))
    for _ in range(2):
        assert find_copies_in(tmp_path, tmp_path / "cache") == [["a.wav", "b.wav"]]
    assert decoded_names == ["a.wav", "b.wav", "b.wav"]

    cache_file = tmp_path / "cache" / CACHE_FILENAME
    contents = np.fromfile(cache_file, np.uint8)
    expected = read_signatures(tmp_path, ["a.wav", "b.wav"]).records
    for offset in range(0, len(contents), 23):
        corrupt_contents = contents.copy()
        corrupt_contents[offset] ^= 0x11
        corrupt_contents.tofile(cache_file)
        assert (read_signatures(tmp_path, ["a.wav", "b.wav"], tmp_path / "cache").records == expected).all()


def test_inspection_imports_no_torch():
    code = "import sys, sharpscape.tasks.datasets.inspection; assert not {'torch', 'av'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def write_clips_with_copies(root, directories=("", ""), copy_count=10):
    """Write ten clips per class, and louder, resampled copies of the first `copy_count`. Return the pairs."""
    pairs = []
    for seed, (label, index) in enumerate(itertools.product(("bus", "tram"), range(10))):
        samples = generate_melody(seed)
        paths = [write_audio(root / directories[0] / label / f"{index}.wav", samples)]
        if index < copy_count:
            copy = 2 * soxr.resample(samples, SAMPLE_RATE, 11_025)
            paths.append(write_audio(root / directories[1] / label / f"{100 + 7 * index}.flac", copy, 11_025))
            pairs.append([path.relative_to(root).as_posix() for path in paths])
    return pairs


def test_separate_copies_keeps_copies_in_one_split(tmp_path):
    pairs = write_clips_with_copies(tmp_path)
    provisional_dataset = read_dataset(tmp_path, AudioSource())
    splits = separate_copies(provisional_dataset).splits_by_path
    assert any(len({provisional_dataset.splits_by_path[path] for path in pair}) > 1 for pair in pairs)
    assert [splits[first] for first, _ in pairs] == [splits[second] for _, second in pairs]
    assert len(splits) == 40


def test_info_names_each_copy_and_counts_other_files(tmp_path):
    pairs = write_clips_with_copies(tmp_path, ("train", "test"), copy_count=3)
    (tmp_path / "train/bus/photo.jpg").touch()
    inventory = run_command("data", "info", tmp_path)
    assert inventory["problems"] == [
        f"{source} (left out) is a near-duplicate of {copy} (test)" for source, copy in pairs
    ]
    assert inventory["amounts"]["split"]["test"]["clips"] == 6
    assert (inventory["left_out"], inventory["other_files"]) == ({"copy": 6}, {".jpg": 1})


@pytest.mark.parametrize(
    ("gain", "split", "text"), [(1, "left out", "same audio"), (2, "valid", "not linked")]
)
def test_info_links_copy_with_another_label_only_if_identical(tmp_path, gain, split, text):
    write_clips_with_copies(tmp_path, ("train", "test"), copy_count=0)
    write_audio(tmp_path / "test/tram/a.wav", gain * generate_melody(1))
    write_audio(tmp_path / "test/bus/b.wav", generate_melody(50))
    (problem,) = run_command("data", "info", tmp_path)["problems"]
    assert problem.startswith(f"train/bus/1.wav ({split})")
    assert text in problem
    splits = separate_copies(read_dataset(tmp_path, AudioSource())).splits_by_path
    assert splits.get("train/bus/1.wav", "left out") == split


def test_separate_copies_names_override_when_copies_leave_split_empty(tmp_path):
    for (seed, label), index in itertools.product(enumerate(("bus", "tram")), range(5)):
        write_audio(tmp_path / label / f"{index}.wav", (1 + index / 10) * generate_melody(seed))
    with pytest.raises(
        InputError, match="no clips are left.* 10 files that are copies.* near_duplicates = false"
    ):
        separate_copies(read_dataset(tmp_path, AudioSource()))
    data = summarize_dataset(separate_copies(read_dataset(tmp_path, AudioSource(near_duplicates=False))))
    assert data.split_sizes == {"train": 6, "valid": 2, "test": 2}
    assert "near_duplicates = false" in describe_leakage(data)[0]


def test_summarize_dataset_names_copy_in_unseen_domain(tmp_path):
    write_clips_with_copies(tmp_path, ("near", "far"), copy_count=3)
    source = AudioSource(
        pattern="{domain}/{label}/{index}.wav", test={"index": [0]}, unseen="far", parallel=False
    )
    data = summarize_dataset(separate_copies(read_dataset(tmp_path, source)))
    assert len(data.excluded_copies) == 4
    assert "far/bus/107.flac of near/bus/1.wav" in describe_leakage(data)[0]


def test_info_names_format_variant_whose_audio_differs(tmp_path):
    write_clips_with_copies(tmp_path, copy_count=0)
    write_audio(tmp_path / "bus/3.flac", generate_melody(50))
    (problem,) = run_command("data", "info", tmp_path)["problems"]
    assert re.fullmatch(r"bus/3.wav (\(\w+\)) is another format of bus/3.flac \1", problem)


def test_info_reports_labels_that_look_like_several(tmp_path):
    write_clips_with_copies(tmp_path, copy_count=0)
    (tmp_path / "bus").rename(tmp_path / "bus;rain")
    (problem,) = run_command("data", "info", tmp_path)["problems"]
    assert "look like several labels" in problem


def test_simulate_keeps_copies_in_one_split_and_makes_no_leak(tmp_path):
    pairs = write_clips_with_copies(tmp_path / "clips", copy_count=4)
    devices = {"flat": [1, 0.01], "dull": [0.5, 0.4], "tinny": [0.5, -0.4]}
    for name, taps in devices.items():
        write_audio(tmp_path / f"{name}.wav", np.array(taps), subtype="FLOAT")
    options = [
        "--seen",
        tmp_path / "dull.wav",
        "--seen",
        tmp_path / "tinny.wav",
        "--unseen",
        tmp_path / "flat.wav",
    ]
    run_command("data", "simulate", tmp_path / "clips", *options, "--out", tmp_path / "out")

    provisional_dataset = read_dataset(tmp_path / "out", AudioSource(table="clips.csv"))
    assert separate_copies(provisional_dataset) == provisional_dataset
    splits = provisional_dataset.splits_by_path
    assert all(len({splits[f"original/{path}.flac"] for path in pair}) == 1 for pair in pairs)
    assert provisional_dataset.unseen_domains == ["flat"]
