import itertools
import re

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import run_command, write_study, write_tone
from tasks.audio.generated_layouts import LAYOUTS, write_clips
from typer.testing import CliRunner

from sharpscape import InputError
from sharpscape.cli.main import app
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.datasets.splits.dataset import read_dataset


def test_info_counts_clips_and_hours(tmp_path):
    inventory = run_command("data", "info", write_study(tmp_path))
    assert {name: total["clips"] for name, total in inventory["amounts"]["split"].items()} == {
        "train": 28,
        "valid": 4,
        "test": 28,
    }
    assert inventory["amounts"]["class"]["low"] == {"clips": 30, "hours": pytest.approx(30 * 0.3 / 3600)}
    assert list(inventory) == ["format_version", "amounts", "unseen", "left_out", "other_files", "problems"]
    assert (inventory["unseen"], inventory["problems"]) == (["far"], [])


def write_device_directories(root):
    fields = itertools.product(("mic1", "phone"), ("bus", "park", "tram"), range(5))
    write_clips(root, itertools.starmap("{0}/{1}/{1}{0}{2}.wav".format, fields), with_audio=True)
    return root


def test_info_lists_patterns_given_two_directory_levels(tmp_path):
    message = CliRunner().invoke(app, ["data", "info", str(write_device_directories(tmp_path))]).stderr
    pattern = re.search('--pattern "([^"]*)" for the classes bus', message)[1]
    amounts = run_command("data", "info", tmp_path, "--pattern", pattern)["amounts"]
    assert (list(amounts["class"]), list(amounts["domain"])) == (["bus", "park", "tram"], ["mic1", "phone"])


def test_info_names_recognized_dataset(tmp_path):
    root = LAYOUTS["urbansound8k"].write(tmp_path, with_audio=True)
    result = CliRunner().invoke(app, ["data", "info", str(root)])
    assert "Recognized UrbanSound8K" in result.stderr
    assert "street_music" in result.stdout


def test_info_gives_pattern_for_flat_directory(tmp_path):
    write_clips(tmp_path, [f"{label}_{index}.wav" for label in ("bus", "tram") for index in range(5)])
    with pytest.raises(InputError, match='pass --pattern "{label}_{part2}.wav"'):
        run_command("data", "info", tmp_path)


def test_simulate_rejects_directory_with_two_class_candidates(tmp_path):
    root = write_device_directories(tmp_path / "clips")
    with pytest.raises(InputError, match="--pattern .* for the classes mic1, phone; or --pattern"):
        run_command(
            "data", "simulate", root, "--seen", root / "mic1/bus/busmic10.wav", "--out", tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_info_lists_every_problem_at_once(tmp_path):
    study = write_study(tmp_path)
    clip_directory = tmp_path / "tones"
    (clip_directory / "low_near_0.wav").write_bytes(b"")
    (clip_directory / "low_near_1.wav").write_bytes((clip_directory / "low_near_1.wav").read_bytes()[:999])
    (clip_directory / "low_near_2.wav").write_bytes((clip_directory / "high_mid_2.wav").read_bytes())
    soundfile.write(clip_directory / "low_near_3.wav", np.zeros(800), 8000)
    write_tone(clip_directory / "other_far_0.wav", 3000)
    problems = "\n".join(run_command("data", "info", study)["problems"])
    for expected in (
        "0.wav cannot be read",
        "1.wav is shorter",
        "same audio as high_mid_2",
        "3.wav is silent",
        "lacks: other",
    ):
        assert expected in problems


@pytest.fixture
def simulate_arguments(tmp_path):
    for name, taps in {"echo": [0, 0, 0.8, 0, 0.4], "dull": [0.5, 0.4], "a&b": [0.5, -0.4]}.items():
        soundfile.write(tmp_path / f"{name}.wav", np.array(taps, float), 8000, "FLOAT")
    devices = [
        "--seen",
        tmp_path / "echo.wav",
        "--seen",
        tmp_path / "dull.wav",
        "--unseen",
        tmp_path / "a&b.wav",
    ]
    return ["data", "simulate", write_study(tmp_path), *devices]


def test_simulate_convolves_clips_within_their_splits(simulate_arguments, tmp_path):
    output_directory = tmp_path / "out"
    assert run_command(*simulate_arguments, "--out", output_directory)["clips"] == {
        "original": 40,
        "far": 20,
        "echo": 24,
        "dull": 24,
        "a&b": 8,
    }
    dataset = read_dataset(output_directory, AudioSource(table="clips.csv"))
    assert dataset.unseen_domains == ["a&b", "far"]
    assert pd.read_csv(output_directory / "clips.csv").groupby("group")["split"].nunique().eq(1).all()

    name = next(clip.group for clip in dataset.test if clip.domain == "echo")
    original, simulated = (
        soundfile.read(file)[0]
        for file in (tmp_path / "tones" / name, output_directory / f"echo/{name}.flac")
    )
    expected = original + 0.5 * np.pad(original, (2, 0))[:-2]
    np.testing.assert_allclose(
        simulated, expected * np.linalg.norm(original) / np.linalg.norm(expected), atol=1e-5
    )


def test_simulate_keeps_versions_equally_loud_near_full_scale(simulate_arguments, tmp_path):
    for seed, path in enumerate(sorted(tmp_path.glob("tones/*"))):
        soundfile.write(path, np.random.default_rng(seed).choice([-0.99, 0.99], 800), 8000)
    output_directory = tmp_path / "out"
    run_command(*simulate_arguments, "--out", output_directory)
    table = pd.read_csv(output_directory / "clips.csv")
    levels = table["path"].map(lambda path: soundfile.read(output_directory / path)[0].std())
    assert levels.groupby(table["group"]).std().max() < 0.01
    assert levels.min() < 0.89  # so the common gain was needed


def test_simulate_rejects_occupied_output_directory(simulate_arguments, tmp_path):
    for output_directory, message in {
        tmp_path: "contains other files",
        tmp_path / "tones/new": "inside the recordings",
    }.items():
        with pytest.raises(InputError, match=message):
            run_command(*simulate_arguments, "--out", output_directory)
    with pytest.raises(InputError, match="absent.wav does not exist"):
        run_command(*simulate_arguments, "--seen", "absent.wav", "--out", tmp_path / "out")


def test_simulate_rejects_more_copies_than_seen_devices(simulate_arguments, tmp_path):
    with pytest.raises(InputError, match="--copies must be less than or equal to 2, got 3"):
        run_command(*simulate_arguments, "--copies", 3, "--out", tmp_path / "out")
