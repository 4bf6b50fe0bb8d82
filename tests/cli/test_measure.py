import json

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from helpers import STUDY_TOML, run_command, write_study, write_tone

import sharpscape
from sharpscape.cli.main import app
from sharpscape.measures.hessian.config import HessianConfig
from sharpscape.measures.sharpness.config import SharpnessConfig
from sharpscape.study.runner import run_study
from sharpscape.tasks.audio.models import cnn10
from tests.reference.engine_calls import count_passes

MEASURE_SECTIONS = """
[[sharpness]]
planes = 2
radius = 0.1
[hessian]
trace = false
[[adaptive]]
steps = 2
[[adaptive]]
case = "average"
draws = 4
[keskar]
steps = 2
[landscape]
points = 3
"""
USER_MODULE = """
import torch

def build_task():
    torch.manual_seed(0)
    data = torch.randn(50, 3), torch.randn(50, 1)
    return {"model": torch.nn.Linear(3, 1), "train": data, "loss": torch.nn.MSELoss()}
"""


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    text = "keep_every = 1\n" + STUDY_TOML.replace("[sharpness]", "[[sharpness]]") + MEASURE_SECTIONS
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sharpscape.report.writer.FIGURES", [])  # drawing takes longer than the study
        run_study(write_study(directory, text), directory / "out")
    return directory / "out"


@pytest.fixture
def rows(study_directory):
    """The rows of results.csv, each with its run's directory."""
    table = pd.read_csv(study_directory / "results.csv", dtype={"run": str})
    return [row | {"directory": study_directory / "runs" / row["run"]} for row in table.to_dict("records")]


@pytest.mark.parametrize(
    ("command_name", "config_class"), [("sharpness", SharpnessConfig), ("hessian", HessianConfig)]
)
def test_command_options_have_defaults_of_config(command_name, config_class):
    defaults = {
        option.name: option.default for option in typer.main.get_command(app).commands[command_name].params
    }
    expected = {name: value for name, value in config_class() if name in defaults}
    if "radius" in expected:
        expected["radius"] = [expected["radius"]]
    assert len(expected) >= 6
    assert {name: defaults[name] for name in expected} == expected


def test_sharpness_command_matches_study_columns(rows):
    row = rows[1]
    large, small = run_command(
        "sharpness", row["directory"], "--planes", 2, "--radius", 0.25, "--radius", 0.1
    )
    assert (large["value"], small["value"]) == pytest.approx((row["sharpness"], row["sharpness_0.1"]))


def test_hessian_command_matches_study_column_and_resumes_from_out(rows, tmp_path):
    arguments = "hessian", rows[1]["directory"], "--no-trace", "--out", tmp_path / "hessian.safetensors"
    (eigenvalue,) = run_command(*arguments)["eigenvalues"]
    assert eigenvalue == pytest.approx(rows[1]["hessian_eigenvalue_1"])
    with count_passes() as counter:
        assert run_command(*arguments)["eigenvalues"] == [eigenvalue]
    assert counter.pass_count == 1  # the check of the inputs


def test_landscape_command_matches_study_surface(study_directory, rows, tmp_path):
    surface = run_command("landscape", rows[1]["directory"], "--points", 3, "--out", tmp_path / "new.json")
    stored_path = json.loads((study_directory / "results.json").read_text())["runs"][1]["landscape"]
    np.testing.assert_allclose(surface["loss"], sharpscape.Surface.load(study_directory / stored_path).loss)
    assert (tmp_path / "new.png").exists()


def test_study_reports_neighborhood_measures(study_directory, rows):
    for column in ("adaptive_worst_inf_0.002", "adaptive_average_0.1_stderr", "keskar_0.001"):
        assert rows[1][column] > 0
    assert "sharpness at ε = 0.001" in (study_directory / "report.html").read_text(encoding="utf-8")


def test_landscape_command_interpolates_between_runs(rows, tmp_path):
    first, second = (row["directory"] for row in rows)
    line = run_command("landscape", first, "--toward", second, "--points", 5, "--out", tmp_path / "line.json")
    assert line["loss"][1::2] == pytest.approx([row["center_loss"] for row in rows], rel=1e-4)


def test_landscape_command_follows_trajectory_of_run(rows, tmp_path):
    run_directory = rows[0]["directory"]
    options = "--trajectory", run_directory, "--points", 3, "--out", tmp_path / "surface.json"
    surface = run_command("landscape", run_directory, *options)
    assert len(surface["path"]) == 3
    assert sum(surface["explained"]) == pytest.approx(1)


def test_surface_command_gives_same_sharpness_for_exported_file(rows, tmp_path):
    options = "--radius", 0.25, "--points", 5, "--out", tmp_path / "a.json", "--export", tmp_path / "a.h5"
    run_command("landscape", rows[0]["directory"], *options)
    from_json, from_hdf5 = run_command("surface", tmp_path / "a.json", tmp_path / "a.h5")
    assert from_json == from_hdf5
    assert from_json["points"] == 13


def test_sharpness_command_measures_built_in_network_on_all_clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(8):
        write_tone(tmp_path / "clips" / "ab"[index % 2] / f"{index}.wav", 300 + 100 * index)
    torch.save(cnn10(2, width=0.05).state_dict(), "state.pth.tar")
    arguments = "sharpness", "cnn10", "--data", "clips", "--duration", 0.3, "--checkpoint", "state.pth.tar"
    assert run_command(*arguments, "--width", 0.05, "--planes", 1)["examples"] == 8
    with pytest.raises(sharpscape.InputError, match="shapes differ"):
        run_command(*arguments)


def test_hessian_command_measures_user_function(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "user_task.py").write_text(USER_MODULE)
    torch.manual_seed(0)
    inputs = torch.cat([torch.randn(50, 3), torch.ones(50, 1)], 1)
    expected = torch.linalg.eigvalsh(inputs.T @ inputs / 25)[-1].item()
    result = run_command("hessian", f"{tmp_path}/user_task.py:build_task")
    assert result["eigenvalues"] == pytest.approx([expected], rel=1e-3)


def test_sharpness_command_rejects_other_data_for_run(rows, tmp_path):
    write_study(tmp_path, labels=("high", "low"))
    with pytest.raises(sharpscape.InputError, match="not those that .* was trained on"):
        run_command("sharpness", rows[0]["directory"], "--data", tmp_path / "tones")


def test_commands_resolve_study_directory_to_best_run(study_directory, rows):
    best_row = max(rows, key=lambda row: (row["valid_accuracy"], -row["valid_loss"]))
    result = run_command("sharpness", study_directory, "--planes", 2)
    assert result["value"] == pytest.approx(best_row["sharpness"])
    for options in ([], ["--model", study_directory]):
        difference = run_command(
            "compare", study_directory, best_row["directory"], "--tolerance", 0.9, *options
        )
        assert difference["value"] == 0


def test_compare_command_reads_stored_results(rows, tmp_path):
    paths = [tmp_path / "first.json", tmp_path / "second.json"]
    for row, path in zip(rows, paths, strict=True):
        run_command("sharpness", row["directory"], "--planes", 2, "--out", path)
    difference = run_command("compare", *paths, "--figure", tmp_path / "a.svg")
    assert difference["value"] == pytest.approx(rows[0]["sharpness"] - rows[1]["sharpness"])
    assert "Left minus right" in (tmp_path / "a.svg").read_text()
    with pytest.raises(sharpscape.InputError, match="compared as they are"):
        run_command("compare", *paths, "--radius", 0.1)


def test_commands_take_batch_norm(rows, tmp_path):
    run = rows[0]["directory"]
    options = "--batch-norm", "batch"
    surface = run_command("landscape", run, "--points", 2, "--out", tmp_path / "surface.json", *options)
    assert surface["settings"]["batch_norm"] == "batch"
    difference = run_command("compare", run, run, "--tolerance", 0.9, *options)
    assert [result["batch_norm"] for result in difference["results"]] == ["batch"] * 2
    paths = [tmp_path / "running.json", tmp_path / "batch.json"]
    for path in paths:
        run_command("sharpness", run, "--planes", 2, "--out", path, "--batch-norm", path.stem)
    with pytest.raises(sharpscape.InputError, match="with the same batch_norm"):
        run_command("compare", *paths)


def test_compare_command_measures_two_checkpoints_of_one_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pair_task.py").write_text(USER_MODULE)
    for name, value in (("small.pt", 0.1), ("large.pt", 1.0)):
        torch.save({"weight": torch.full((1, 3), value), "bias": torch.zeros(1)}, name)
    target = "pair_task:build_task"
    difference = run_command("compare", "small.pt", "large.pt", "--model", target, "--tolerance", 0.3)
    expected = run_command("sharpness", target, "--checkpoint", "large.pt", "--tolerance", 0.3)
    assert difference["results"][1]["value"] == pytest.approx(expected["value"])
    assert difference["interval"][1] < 0
    with pytest.raises(sharpscape.InputError, match="add --model"):
        run_command("compare", "small.pt", "large.pt")
    with pytest.raises(sharpscape.InputError, match="compare takes two"):
        run_command("sharpness", target, "--checkpoint", "small.pt", "--checkpoint", "large.pt")
