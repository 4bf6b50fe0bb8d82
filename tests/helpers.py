"""Models, data and assertions that the tests of several packages share."""

import base64
import json
import random
import re

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import sharpscape
from sharpscape.cli.main import app
from sharpscape.study.runner import run_study
from tests.reference import baseline


def build_small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Conv2d(6, 6, 3, stride=2, bias=False), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(54, 4)),
    )


class SequenceModel(nn.Module):
    """Has an LSTM, attention, tied weights, weight norm and an unused layer, and calls `squeeze()`."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, batch_first=True)
        self.unused = nn.Linear(2, 2)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.first = nn.Linear(8, 8)
        self.tied = nn.Linear(8, 8)
        self.tied.weight = self.first.weight
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))

    def forward(self, x):
        features = self.attention(self.lstm(x)[0]).mean(1)
        return self.normed(self.tied(self.first(features))).squeeze()


def capture_model_state(model, versions=True):
    """Return all state that a measurement must leave unchanged. `versions` adds autograd's write counters."""
    return {
        "tensors": [
            (tensor.data_ptr(), tensor.dtype, tensor.stride(), tensor.requires_grad, tensor.tolist())
            for tensor in [*model.parameters(), *model.buffers()]
        ],
        "versions": [tensor._version for tensor in [*model.parameters(), *model.buffers()] if versions],
        "gradients": [None if weight.grad is None else weight.grad.tolist() for weight in model.parameters()],
        "modules": [
            (module.training, len(module._forward_hooks), len(module._forward_pre_hooks), set(vars(module)))
            for module in model.modules()
        ],
        "torch_random_state": torch.get_rng_state().tolist(),
        "numpy_random_state": np.random.get_state()[1].tolist(),  # noqa: NPY002
        "python_random_state": random.getstate(),
        "is_grad_enabled": torch.is_grad_enabled(),
        "thread_count": torch.get_num_threads(),
    }


def find_unexpected_fallbacks(test_item, fallbacks):
    """Return the fallbacks whose kind no `expects_fallback` marker of the test names."""
    expected_kinds = {kind for marker in test_item.iter_markers("expects_fallback") for kind in marker.args}
    return [fallback for fallback in fallbacks if fallback.kind not in expected_kinds]


def build_mlp(hidden_size=32):
    return nn.Sequential(nn.Linear(16, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 4))


def generate_clusters(*example_counts):
    """Return an (inputs, targets) pair of each size: four Gaussian classes with a Bayes error near 20%."""
    centers = 1.9 * torch.eye(4, 16)
    labels = [torch.randint(4, (count,)) for count in example_counts]
    return [(centers[targets] + torch.randn(len(targets), 16), targets) for targets in labels]


def run_command(*arguments):
    """Run a command with --json in this process, and return its parsed output."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.stdout, result.output
    return json.loads(result.stdout)


def run_study_file(study_file, text=None, out="out"):
    """Run a study into the sibling directory `out`. `text`, if given, first replaces the file's content."""
    if text is not None:
        study_file.write_text(text, encoding="utf-8")
    return run_study(study_file, study_file.parent / out)


def read_results_without_timings(study_directory):
    """Return a study's table without the columns that differ between executions."""
    return pd.read_csv(study_directory / "results.csv").drop(columns=["seconds_per_epoch", "peak_memory_mb"])


def read_figure_svg(page):
    """Return the concatenated SVG source of all figures that an HTML page embeds."""
    encoded_figures = re.findall(r"base64,([^\"]+)", page.read_text(encoding="utf-8"))
    return "".join(base64.b64decode(data).decode() for data in encoded_figures)


def train_briefly(model, data, steps=60):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()
    return model


def compute_center_loss(model, data, **options):
    """Return the loss at the model's weights, as the measures compute it."""
    return sharpscape.landscape(model, data, line=True, alphas=[0, 1], **options).loss[0]


def compute_reference_surface(model, data, seed, criterion=F.cross_entropy, radius=0.25):
    """Return a plane's 11 × 11 losses by the published method, with all the data in one batch."""
    return baseline.compute_surface(
        model, data, sharpscape.directions(model, seed), len(data[1]), radius, criterion
    )


def assert_matches_reference(result, model, data, criterion=F.cross_entropy):
    for plane in result.planes:
        losses = compute_reference_surface(model, data, plane.seed, criterion, result.radius)
        assert result.center_loss == pytest.approx(losses[5, 5], rel=1e-4)
        assert plane.value == pytest.approx(baseline.compute_sharpness(losses), rel=1e-4, abs=1e-4)


def write_tone(path, frequency=440.0, seconds=0.3, sample_rate=8000, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    noise = np.random.default_rng(seed).standard_normal(len(time))
    soundfile.write(path, 0.3 * np.sin(2 * np.pi * frequency * time) + 0.05 * noise, sample_rate, **options)


STUDY_TOML = """
title = "Tones"
[data]
path = "tones"
pattern = "{label}_{domain}_{index}.wav"
unseen = ["far"]
parallel = false
[features]
rate = 8000
window = 128
hop = 128
bands = 16
duration = 0.3
[sharpness]
planes = 2
[grid]
width = 0.05
epochs = 2
batch_size = 8
learning_rate = [0.01, 0.03]
"""


def write_study(directory, text=STUDY_TOML, labels=("low", "high"), domains=("near", "mid", "far")):
    """Write ten tones for each label and domain, and a study file. Return the path of that file."""
    for label_index, label in enumerate(labels):
        for domain_index, domain in enumerate(domains):
            for index in range(10):
                path = directory / "tones" / f"{label}_{domain}_{index}.wav"
                write_tone(path, 400 + 900 * label_index + 10 * index, seed=100 * domain_index + index)
    (directory / "study.toml").write_text(text, encoding="utf-8")
    return directory / "study.toml"
