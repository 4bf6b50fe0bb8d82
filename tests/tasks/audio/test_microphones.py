import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import STUDY_TOML, run_command, run_study_file, write_study
from scipy.signal import convolve

from sharpscape import InputError
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.microphones import MicrophoneAugmentation, list_training_responses
from tests.tasks.audio.generated import SAMPLE_RATE, write_audio


def write_response(path, seed):
    """Write decaying noise whose peak is at sample 5, and return its samples."""
    samples = 0.3 * np.random.default_rng(seed).uniform(-1, 1, 40) * np.exp(-np.arange(40) / 8)
    samples[5] = 0.5
    write_audio(path, samples, subtype="FLOAT")
    return samples


def filter_waveform(waveform, response):
    convolved = convolve(waveform, response)[5 : 5 + len(waveform)]
    return torch.from_numpy(convolved * np.linalg.norm(waveform) / np.linalg.norm(convolved)).float()


@pytest.mark.parametrize(("kind", "max_mean_error"), [("waveform", 1e-6), ("log-mel", 0.2)])
def test_augmentation_matches_convolution(tmp_path, device, kind, max_mean_error):
    response = write_response(tmp_path / "a.wav", 0)
    features = FeatureExtractor(SAMPLE_RATE, 256, 128, 16, duration=8.0, kind=kind)
    waveform = 0.1 * torch.randn(features.samples)
    inputs = features(waveform[None])
    expected = features(filter_waveform(waveform.numpy(), response)[None])
    actual = MicrophoneAugmentation({"": tmp_path / "a.wav"}, features, 1.0)(inputs.to(device)).cpu()
    if kind == "log-mel":  # the fine structure of one frame differs
        actual, expected, inputs = (values.mean(2) for values in (actual, expected, inputs))
        level_error = (actual - expected).mean()  # the bands do not cover all of the clip's energy
        assert abs(level_error) < 0.5
        actual -= level_error
    assert (actual - expected).abs().mean() < max_mean_error < (inputs - expected).abs().mean() / 5


def test_augmentation_changes_stated_fraction_and_keeps_padding(tmp_path):
    write_response(tmp_path / "a.wav", 0)
    features = FeatureExtractor(SAMPLE_RATE, 256, 128, 16, duration=0.5)
    inputs = features(torch.cat([torch.randn(400, 2000), torch.zeros(400, 2000)], 1))
    is_changed = MicrophoneAugmentation({"": tmp_path / "a.wav"}, features, 0.25)(inputs) != inputs
    assert is_changed.flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.07)
    assert not is_changed[:, :, -5:].any()


def test_responses_of_unseen_devices_are_never_drawn(tmp_path):
    for seed, name in enumerate(["Far", "near", "other"]):
        write_response(tmp_path / f"{name}.wav", seed)
    shutil.copy(tmp_path / "Far.wav", tmp_path / "renamed.wav")
    assert {path.stem for path in list_training_responses(tmp_path, tmp_path, ("far",)).values()} == {
        "near",
        "other",
    }
    with pytest.raises(InputError, match="every impulse response .* unseen"):
        list_training_responses(tmp_path, tmp_path, ("far", "near", "other"))


def test_simulated_folds_serve_study_with_microphones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])
    study_file = write_study(tmp_path, domains=["near"])
    for seed, name in enumerate(["seen", "far"]):
        write_response(Path(f"{name}.wav"), seed)
    options = "--pattern", "{label}_near_{index}.wav", "--seen", "seen.wav", "--unseen", "far.wav"
    run_command("data", "simulate", "tones", "--folds", 2, "--out", "devices", *options)
    table = pd.read_csv("devices/clips.csv")
    assert table.groupby(["fold", "domain"]).size().tolist() == [10] * 6

    write_response(Path("responses/new.wav"), 2)
    data_section = 'table = "clips.csv"\nfolds = 2\nfold = 1\nimpulse_responses = "responses"'
    text = STUDY_TOML.replace('"tones"', '"devices"').replace(
        "learning_rate = [0.01, 0.03]", "microphones = [0, 1]"
    )
    text = text.replace('unseen = ["far"]', "")  # the simulation has recorded it
    text = text.replace('pattern = "{label}_{domain}_{index}.wav"', data_section)

    def list_run_ids():
        runs = run_study_file(study_file, text).record.runs
        assert runs[0].train_loss != runs[1].train_loss
        return [run.run_id for run in runs]

    first_ids = list_run_ids()
    shutil.copy("far.wav", "responses/renamed.wav")
    assert list_run_ids() == first_ids
    write_response(Path("responses/newer.wav"), 3)
    assert [new == old for new, old in zip(list_run_ids(), first_ids, strict=True)] == [True, False]
