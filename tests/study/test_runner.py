import html
import json
import re
import shutil
import sys

import pandas as pd
import pytest
import torch
from filelock import FileLock
from helpers import STUDY_TOML, read_figure_svg, run_command, run_study_file, write_study, write_tone
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sharpscape
from sharpscape.storage.records import read_record, write_record
from sharpscape.study.config import read_study
from sharpscape.tasks.audio.feature_cache import load_features
from sharpscape.tasks.audio.models import cnn10
from sharpscape.tasks.datasets.splits.dataset import read_dataset
from tests.reference.caches import read_cached_rows


def get_artifact_times(directory):
    paths = directory.glob("out/runs/*/*.*")
    return {path: path.stat().st_mtime_ns for path in paths if path.name != "origin.json"}


def list_new_artifact_kinds(directory, previous_times):
    """Also asserts that no previous artifact was rewritten."""
    times = get_artifact_times(directory)
    assert previous_times.items() <= times.items()
    return sorted(re.split(r"[-.]", path.name)[0] for path in times.keys() - previous_times.keys())


def get_cache_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("out/features/*/rows.f32"))


def test_run_study_results_match_stored_model(study_file, tmp_path):
    run_study_file(study_file)
    row = pd.read_csv(tmp_path / "out/results.csv", dtype={"run": str}).iloc[1]
    task = read_study(study_file).task
    dataset = read_dataset(tmp_path / "tones", task.data)
    model = cnn10(2, 19, 16, width=0.05).eval()
    model.load_state_dict(load_file(tmp_path / "out/runs" / row["run"] / "model.safetensors"))

    def load_clips(clips):
        paths = [clip.path for clip in clips]
        features = load_features(dataset.root, paths, task.features, tmp_path / "other_cache")
        targets = torch.tensor([dataset.classes.index(clip.label) for clip in clips])
        return read_cached_rows(features), targets

    def compute_accuracy(domain):
        inputs, targets = load_clips([clip for clip in dataset.test if clip.domain == domain])
        return (model(inputs).argmax(1) == targets).double().mean().item()

    assert row["learning_rate"] == 0.03
    assert row["ood_accuracy"] == pytest.approx(compute_accuracy("far"))
    assert row["id_accuracy"] == pytest.approx((compute_accuracy("near") + compute_accuracy("mid")) / 2)
    expected = sharpscape.sharpness(model, load_clips(dataset.train), planes=2, exhaustive=True)
    assert row["sharpness"] == pytest.approx(expected.value, rel=1e-3)
    assert row["sharpness_stderr"] == pytest.approx(expected.stderr, rel=1e-3)


def test_run_study_computes_only_missing_artifacts(study_file, tmp_path):
    run_study_file(study_file)
    times = get_artifact_times(tmp_path)
    cache_bytes = get_cache_bytes(tmp_path)

    shutil.copytree(tmp_path / "tones", tmp_path / "copy")
    run_study_file(study_file, STUDY_TOML.replace('"tones"', '"copy"'))
    assert get_cache_bytes(tmp_path) == cache_bytes
    explicit_defaults = STUDY_TOML.replace("hop = 128", "hop = 128\nfmax = 4000")
    run_study_file(study_file, explicit_defaults + 'network = "CNN10"\noptions.dropout = 0.2')
    assert list_new_artifact_kinds(tmp_path, times) == []

    run_study_file(study_file, STUDY_TOML.replace("0.03]", "0.03, 0.1]"))
    expected_kinds = ["baselines", "heard", "log", "model", "predictions", "sharpness", "test", "training"]
    assert list_new_artifact_kinds(tmp_path, times) == expected_kinds

    times = get_artifact_times(tmp_path)
    results = run_study_file(study_file, STUDY_TOML.replace("planes = 2", "tolerance = 0.9"))
    assert list_new_artifact_kinds(tmp_path, times) == ["sharpness", "sharpness"]
    assert results.table["planes"].min() >= 12


def test_run_study_training_depends_on_training_clips_only(study_file, tmp_path):
    run_ids = run_study_file(study_file).table["run"]
    times = get_artifact_times(tmp_path)
    dataset = read_dataset(tmp_path / "tones", read_study(study_file).task.data)
    for index, clip in enumerate(dataset.test):
        write_tone(dataset.root / clip.path, frequency=3000, seed=1000 + index)
    run_study_file(study_file)
    assert list_new_artifact_kinds(tmp_path, times) == sorted(["baselines", "log", "predictions", "test"] * 2)
    run_study_file(study_file, out="new")
    for run_id in run_ids:
        expected = load_file(tmp_path / "out/runs" / run_id / "model.safetensors")
        actual = load_file(tmp_path / "new/runs" / run_id / "model.safetensors")
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    write_tone(dataset.root / dataset.train[0].path, frequency=3100, seed=999)
    assert set(run_study_file(study_file).table["run"]).isdisjoint(run_ids)


def test_run_study_adds_tensorboard_logs_to_moved_study_without_work(finished_directory, caplog):
    study_file = finished_directory / "study.toml"
    results = run_study_file(study_file, "tensorboard = true\n" + study_file.read_text())
    assert caplog.text.count("already done") == 2
    run_directory = finished_directory / "out/runs" / results.table["run"][0]
    assert json.loads((run_directory / "origin.json").read_text())["folder"] == str(finished_directory)
    training = json.loads((run_directory / "training.json").read_text())
    assert {"python", "torch", "sharpscape"} < training["machine"]["versions"].keys()
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars("valid_loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    expected_losses = [epoch["valid_loss"] for epoch in training["history"]]
    assert [event.value for event in events] == pytest.approx(expected_losses)


USER_NETWORK = """
from torch import nn
from user_layers import Activation

def build(classes, frames, bands, hidden):
    hidden_layer = nn.Linear(frames * bands, hidden)
    return nn.Sequential(nn.Flatten(), hidden_layer, Activation(), nn.Linear(hidden, classes))

def build_wrong_shape(classes, frames, bands, hidden):
    return nn.Linear(bands, classes)
"""
USER_NETWORK_STUDY = STUDY_TOML.replace("width = 0.05", 'network = "user_network:build"\noptions.hidden = 3')


@pytest.fixture
def _user_network(tmp_path):
    (tmp_path / "user_network.py").write_text(USER_NETWORK)
    (tmp_path / "user_layers.py").write_text("from torch.nn import Tanh as Activation")
    yield
    for name in ("user_network", "user_layers"):
        sys.modules.pop(name, None)


@pytest.mark.usefixtures("_user_network")
def test_run_study_trains_user_network_again_after_edit(study_file, tmp_path):
    table = run_study_file(study_file, USER_NETWORK_STUDY.replace("[0.01, 0.03]", "0.01")).table
    assert table["parameters"][0] == 19 * 16 * 3 + 3 + 3 * 2 + 2
    edits = {
        "user_layers.py": "from torch.nn import Sigmoid as Activation",
        "user_network.py": USER_NETWORK.replace("Activation(),", "nn.Softsign(),"),
    }
    for filename, code in edits.items():
        (tmp_path / filename).write_text(code)
        previous_table = table
        table = run_study_file(study_file).table
        assert table["run"][0] != previous_table["run"][0]
        assert table["sharpness"][0] != previous_table["sharpness"][0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (":build", ":biuld", "did you mean 'build'"),
        (":build", ":build_wrong_shape", "must map an input"),
        ("user_network:", "other/json.py:", "name of another module"),
        ("hidden = 3", "hidden = -3", "raises RuntimeError"),
        ("hidden", "hiden", "did you mean 'hidden'"),
        ("options.hidden = 3", "", "must take the keywords"),
        ("user_network:", ".user_network:", "cannot import"),
        ("user_network:", "absent:", "cannot import"),
        ("user_network:build", "cnn41", "did you mean 'cnn1"),
    ],
)
@pytest.mark.usefixtures("_user_network")
def test_run_study_rejects_invalid_network_before_writing(study_file, tmp_path, old, new, message):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/json.py").write_text(USER_NETWORK)
    with pytest.raises(sharpscape.InputError, match=message):
        run_study_file(study_file, USER_NETWORK_STUDY.replace(old, new))
    assert not (tmp_path / "out").exists()


def test_run_study_reports_diverged_run_and_excludes_it(study_file, tmp_path):
    results = run_study_file(
        study_file, STUDY_TOML.replace("[0.01, 0.03]", '[0.01, 1e30]\noptimizer = "sgd"')
    )
    assert results.table["status"].tolist() == ["trained", "diverged"]
    assert len(results.analysis.usable_runs) == 1
    assert "1 of 2 runs diverged" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_run_study_correlates_means_over_seeds(study_file):
    results = run_study_file(study_file, STUDY_TOML.replace("0.03]", "0.03, 0.003, 0.001]\nseed = [1, 2]"))
    means = results.table.groupby("learning_rate")[["sharpness", "ood_accuracy"]].mean()
    correlation = results.analysis.correlate("ood_accuracy")
    assert correlation.count == 4
    assert correlation.value == pytest.approx(means["sharpness"].corr(means["ood_accuracy"]))


@pytest.mark.figures
def test_run_study_escapes_user_text_in_self_contained_report(tmp_path):
    text = STUDY_TOML.replace("Tones", "<script>&")
    text = text.replace("planes = 2", 'planes = 2\nby = "domain"\non = "test"')
    run_study_file(write_study(tmp_path, text, domains=("=1+1", "$a&b$", "far")))
    assert pd.read_csv(tmp_path / "out/groups.csv")["group"].tolist() == ["$a&b$", "'=1+1", "far"] * 2

    record = read_record(tmp_path / "out/results.json")
    record["runs"][0]["factors"]["network"] = r"_$\nonsense$<b>"
    write_record(tmp_path / "out/results.json", record)
    run_command("report", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;&amp;" in page
    assert "$a&amp;b$" in page
    assert not re.search(r"<script>&|<b>|(src|href)=\"(?!data:|#)", page)
    assert r"_$\nonsense$&lt;b&gt;" in read_figure_svg(tmp_path / "out/report.html")


NO_DOMAIN_STUDY = STUDY_TOML.replace("{domain}", "{room}").replace('unseen = ["far"]', "")


def test_run_study_has_no_ood_target_without_domains(study_file):
    results = run_study_file(study_file, NO_DOMAIN_STUDY)
    assert list(results.analysis.target_columns) == ["id_accuracy"]


def test_run_study_rejects_grouping_by_absent_domain(study_file):
    with pytest.raises(sharpscape.InputError, match="sharpness.by is 'domain' but the clips have no domain"):
        run_study_file(study_file, NO_DOMAIN_STUDY.replace("planes = 2", 'by = "domain"'))


def test_run_study_excludes_validation_only_domain_from_accuracies(study_file):
    text = STUDY_TOML.replace('unseen = ["far"]', 'unseen = "far"\nvalidation = { domain = ["mid"] }')
    table = run_study_file(study_file, text).table
    assert table["id_accuracy"].equals(table["accuracy_near"])
    assert table["ood_accuracy"].equals(table["accuracy_far"])


def test_run_study_rejects_locked_output_directory(study_file, tmp_path):
    (tmp_path / "out").mkdir()
    with FileLock(tmp_path / "out/lock"), pytest.raises(sharpscape.InputError, match="another command"):
        run_study_file(study_file)


def test_run_study_measures_over_epochs_and_with_other_measures(study_file, tmp_path):
    text = "keep_every = 1\n" + STUDY_TOML.replace("planes = 2", "planes = 2\nover_epochs = true")
    results = run_study_file(study_file, text + "[[keskar]]\nsteps = 1\n[[keskar]]\nsteps = 2")
    assert len(results.record.runs) == 2
    for run in results.record.runs:
        values_by_epoch = dict(run.over_epochs)
        assert list(values_by_epoch) == [0, 1, 2]
        assert values_by_epoch[run.best_epoch] == run.sharpness.value
    assert results.table[["keskar_0.001", "keskar_0.001_2"]].notna().all(axis=None)
    *_, first, second = results.record.runs[0].measures.values()
    assert second.label == f"{first.label} (2)"
    assert second.label in html.unescape((tmp_path / "out/report.html").read_text(encoding="utf-8"))
