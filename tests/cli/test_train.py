"""The commands `tune` and `train`."""

import json
import sys
from pathlib import Path

import pytest
from helpers import run_command

from sharpscape import InputError

TARGET = "training_target:build_target"
TARGET_SOURCE = """
from helpers import build_mlp, generate_clusters

def build_target():
    return build_mlp(), *generate_clusters(600, 200)
"""
SETTINGS = {
    "epochs": 1,
    "optimizer": "muon",
    "schedule": "linear",
    "learning_rate": 0.02,
    "momentum": 0.0,
    "weight_decay": 0.001,
    "batch_size": 100,
    "seed": 3,
    "warmup_fraction": 0.2,
    "max_grad_norm": 2.0,
    "label_smoothing": 0.1,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-6,
    "choose_by": "last",
}


@pytest.fixture(autouse=True)
def _write_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("training_target.py").write_text(TARGET_SOURCE)
    yield
    sys.modules.pop("training_target", None)


def test_train_command_uses_tuned_recipe_and_writes_measurable_weights():
    recipe = run_command("tune", TARGET, "--epochs", 8, "--batch-size", 20)
    assert not Path("unfinished-recipe.json").exists()
    assert recipe["reasons"][0] in Path("recipe.html").read_text(encoding="utf-8")
    run = run_command("train", TARGET, "--recipe", "recipe.json", "--keep-every", 2)
    assert run["recipe"]["learning_rate"] == recipe["learning_rate"]
    assert len(run["history"]) == 8
    assert json.loads(Path("out/run/run.json").read_text())["history"] == run["history"]
    assert Path("out/run/curves.png").is_file()

    trained_target = TARGET, "--checkpoint", "out/run/model.safetensors"
    result = run_command("sharpness", *trained_target, "--on", "valid", "--planes", 1)
    assert result["center_loss"] == pytest.approx(run["history"][run["best_epoch"] - 1]["valid_loss"])
    surface = run_command("landscape", *trained_target, "--trajectory", "out/run", "--points", 3)
    assert len(surface["path"]) == 5


@pytest.mark.parametrize("command", ["tune", "train"])
def test_command_passes_every_recipe_option(command):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    result = run_command(command, TARGET, *options)
    recipe = result if command == "tune" else result["recipe"]
    assert {name: recipe[name] for name in SETTINGS} == SETTINGS


def test_train_command_rejects_model_without_checkpoint():
    run_command("train", TARGET, "--epochs", 1)
    Path("out/run/checkpoint.safetensors").unlink()
    with pytest.raises(InputError, match="contains a model already"):
        run_command("train", TARGET, "--epochs", 1)
