from dataclasses import replace

import pytest

from sharpscape import Epoch, InputError
from sharpscape.results.data_summary import DataSummary
from sharpscape.results.run_artifacts import RunIdentity
from sharpscape.results.schema import MeasureValue, RunRecord, StudyRecord
from sharpscape.storage.records import read_record

UNTRAINED_KEYS = "id factors status best_epoch parameters diagnosis recipe peak_memory history"
RESULT_KEYS = (
    "accuracy balanced_accuracy digest train_loss train_accuracy predictions id_accuracy ood_accuracy "
    "id_balanced_accuracy ood_balanced_accuracy sharpness over_epochs measures landscape"
)
DATA_KEYS = (
    "classes unseen has_groups clips train_clips test_clips test_classes left_out left_out_by_group "
    "left_out_copies legacy_split trained_official_test_clips trained_held_out_clips held_out_by "
    "non_example_clips near_duplicates notes leaks untested chosen_on_test discarded damaged_clips"
)

IDENTITY = RunIdentity(
    network="cnn10",
    network_digest=None,
    options={"width": 1.0},
    weights="scratch",
    training={"epochs": 2},
    augmentation={},
    classes=["a", "b"],
    split_digests={"train": "0", "valid": "1"},
    keep_every=None,
    task="audio",
    task_identity={"features": {"rate": 8000}},
)


def create_run(run_id, accuracy=0.5, loss=1.0, balanced_accuracy=None, status="trained"):
    epoch = Epoch(1.0, loss, 0.5, accuracy, 0.01, 0.9, 1.0, balanced_accuracy)
    return RunRecord(run_id=run_id, factors={"seed": 0}, status=status, best_epoch=1, history=(epoch,))


def create_study(*runs):
    data = DataSummary(split_sizes={"train": 2, "valid": 1, "test": 1})
    return StudyRecord(title="Title", data=data, features={"rate": 8000}, primary_settings={}, runs=runs)


def test_study_record_round_trips_under_pinned_keys(tmp_path):
    study = create_study(
        replace(create_run("a"), measures={"trace": MeasureValue(float("inf"), None, "Trace")}),
        create_run("b", status="diverged"),
        RunRecord(run_id="c", factors={}, status="failed", cause="RuntimeError"),
    )
    study.write(tmp_path)

    assert StudyRecord.read(tmp_path) == study
    stored = read_record(tmp_path / "results.json")
    assert " ".join(stored) == "title version data features sharpness checkpoints runs"
    assert " ".join(stored["data"]) == DATA_KEYS
    expected_run_keys = [f"{UNTRAINED_KEYS} {RESULT_KEYS}", UNTRAINED_KEYS, f"{UNTRAINED_KEYS} cause"]
    assert [" ".join(run) for run in stored["runs"]] == expected_run_keys


def test_study_record_rejects_later_format(tmp_path):
    (tmp_path / "results.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        StudyRecord.read(tmp_path)


@pytest.mark.parametrize(
    ("runs", "expected_id"),
    [
        ([create_run("a", 0.7, loss=0.1), create_run("b", 0.8)], "b"),
        ([create_run("a", 0.8), create_run("b", 0.8, loss=0.5), create_run("c", 0.8, loss=0.5)], "b"),
        ([create_run("a", 0.7, balanced_accuracy=0.7), create_run("b", 0.8, balanced_accuracy=0.6)], "a"),
        ([create_run("a", 0.7, balanced_accuracy=0.9), create_run("b", 0.8)], "b"),
        ([create_run("a", 0.7), create_run("b", 0.8, status="diverged")], "a"),
    ],
    ids=["accuracy", "tie", "balanced", "partly_balanced", "diverged"],
)
def test_select_best_run_ranks_by_validation(runs, expected_id):
    assert create_study(*runs).select_best_run().run_id == expected_id


def test_select_best_run_needs_validation_but_no_accuracy():
    checkpoint = RunRecord(run_id="a", factors={}, status="trained")
    assert create_study(checkpoint).select_best_run() is None
    assert create_study(checkpoint, create_run("b", accuracy=None)).select_best_run().run_id == "b"


def test_run_identity_has_pinned_id_and_names_only_other_tasks():
    assert IDENTITY.compute_run_id() == "8dd11b43c59fbdc8"
    assert "task" not in IDENTITY.to_record()
    other = replace(IDENTITY, task="vectors")
    assert other.compute_run_id() != IDENTITY.compute_run_id()
    for identity in (IDENTITY, other):
        assert RunIdentity.from_record(identity.to_record()) == identity


def test_run_identity_rejects_task_key_that_hides_another():
    with pytest.raises(ValueError, match="reserved keys .*'data'"):
        replace(IDENTITY, task_identity={"data": 1}).to_record()
