"""A task that is defined outside the package runs a whole study once it is registered."""

import re

import pandas as pd
import pytest
from helpers import run_command, run_study_file
from tasks.vector_task import VectorTask, compute_hinge_losses

import sharpscape
from sharpscape import InputError
from sharpscape.tasks import registry

REFERENCE = "tasks.vector_task:VectorTask"
STUDY = """
task = "vectors"
[vectors]
dimension = 3
[grid]
hidden = [4, 8]
noise = [0, 0.5]
epochs = 3
batch_size = 16
learning_rate = 0.05
[sharpness]
planes = 2
by = "label"
[hessian]
trace = false
"""


@pytest.fixture
def study_file(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.TASKS, "vectors", REFERENCE)
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


def get_artifact_times(output_directory):
    paths = output_directory.glob("runs/*/*.*")
    return {path: path.stat().st_mtime_ns for path in paths if path.name != "origin.json"}


def test_registered_task_runs_study_to_report_and_reruns_without_work(study_file, monkeypatch, caplog):
    output_directory = study_file.parent / "out"
    table = run_study_file(study_file).table

    assert table["status"].tolist() == ["trained"] * 4
    assert table["name"][3] == "hidden 8, noise 0.5"
    assert pd.read_csv(output_directory / "results.csv")["noise"].tolist() == [0, 0.5, 0, 0.5]
    assert table["train_loss"].nunique() == 4
    assert table["id_accuracy"].min() > 0.8
    assert table["hessian_eigenvalue_1"].min() > 0
    page = (output_directory / "report.html").read_text(encoding="utf-8")
    assert "hidden 8, noise 0.5" in page
    assert not re.search(r"log-mel|\bHz\b|of the audio", page)

    # The task's loss is the one that is evaluated and measured, by the study and by a command on its run.
    run_directory = output_directory / "runs" / table["run"][0]
    model = sharpscape.load_model(run_directory)
    inputs, signs = VectorTask(vectors={"dimension": 3}).load_data(None).splits["train"].examples.tensors
    expected_loss = compute_hinge_losses(model(inputs), signs).mean().item()
    assert [table["train_loss"][0], table["center_loss"][0]] == pytest.approx([expected_loss] * 2, rel=1e-5)

    artifact_times = get_artifact_times(output_directory)
    monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])
    assert run_study_file(study_file).table["run"].equals(table["run"])
    assert get_artifact_times(output_directory) == artifact_times
    assert caplog.text.count("already done") == 4

    measured = run_command("sharpness", run_directory, "--planes", 2)
    assert measured["value"] == pytest.approx(table["sharpness"][0], rel=1e-3)
    with pytest.raises(InputError, match="task 'vectors' cannot classify files"):
        sharpscape.predict(run_directory, study_file)


def test_registered_task_has_dry_run(study_file):
    estimate = run_command("study", study_file, "--dry-run")
    assert min(run["training_seconds"] for run in estimate["runs"]) > 0
    assert "does not count" not in estimate["remark"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dimension", "dimensoin", "'vectors.dimensoin'; did you mean 'dimension'"),
        ("[vectors]", "[features]", "unknown key 'features'"),
        ("noise", "mixstyle", "unknown key 'grid.mixstyle'"),
        ("[4, 8]", "[4, 0]", "grid.hidden is 0"),
        ('"label"', '"domain"', "the examples have no domain"),
    ],
)
def test_registered_task_owns_its_study_keys(study_file, old, new, message):
    with pytest.raises(InputError, match=message):
        run_study_file(study_file, STUDY.replace(old, new))


def test_load_task_class_finds_entry_point(tmp_path, monkeypatch):
    metadata_directory = tmp_path / "plugin-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(f"[sharpscape.tasks]\nvectors = {REFERENCE}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.load_task_class("vectors") is VectorTask
