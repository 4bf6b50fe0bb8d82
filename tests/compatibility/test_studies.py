"""Studies that release 0.1.0 stored open, keep their IDs and repeat no finished work."""

import pandas as pd
import pytest
import torch
from compatibility.stored_studies import get_artifact_times, read_results_table, rerun_study
from helpers import run_command

import sharpscape
from sharpscape.storage.records import read_record, write_record
from sharpscape.storage.tensor_files import load_tensors
from sharpscape.study.config import read_study
from sharpscape.tasks.audio.feature_cache import load_features
from tests.reference.caches import read_cached_rows


@pytest.mark.parametrize("name", ["finished", "mp3", "leaky"])
def test_finished_study_keeps_results_without_recomputation(release_directory, name):
    stored_table = read_results_table(release_directory / name).drop(columns="lower_point_found")
    stored_times = get_artifact_times(release_directory / name)
    table = rerun_study(release_directory / name)
    assert get_artifact_times(release_directory / name) == stored_times
    pd.testing.assert_frame_equal(table[stored_table.columns], stored_table)
    assert table[["id_log_loss", "margin", "confidence", "distance_from_init"]].notna().all(axis=None)


@pytest.mark.parametrize("name", ["finished", "networks", "leaky", "mp3", "misdecoded_mp3"])
def test_report_opens_stored_study(release_directory, name):
    stored_table = read_results_table(release_directory / name)
    runs = run_command("report", release_directory / name / "out")["runs"]
    assert [run["run"] for run in runs] == stored_table["run"].tolist()
    assert [run["sharpness"] for run in runs] == pytest.approx(stored_table["sharpness"].tolist())


def test_predict_reproduces_stored_predictions(release_directory):
    run = read_results_table(release_directory / "finished").iloc[0]
    expected = pd.read_csv(release_directory / "finished/out" / run["predictions"])
    paths = [release_directory / "tones" / path for path in expected["path"]]
    predictions = sharpscape.predict(release_directory / "finished/out/runs" / run["run"], paths).table()
    assert predictions["p_high"].tolist() == pytest.approx(expected["p_high"].tolist(), abs=1e-4)


def test_measurement_of_stored_run_reproduces_stored_sharpness(release_directory):
    run = read_results_table(release_directory / "finished").iloc[0]
    run_directory = release_directory / "finished/out/runs" / run["run"]
    result = run_command("sharpness", run_directory, "--data", release_directory / "tones", "--planes", 2)
    assert result["value"] == pytest.approx(run["sharpness"], rel=1e-3)


def test_status_opens_interrupted_study(release_directory):
    states = [run["state"] for run in run_command("status", release_directory / "interrupted/out")["runs"]]
    assert states == ["stopped", "waiting"]


def test_interrupted_study_resumes_training_and_measurement(release_directory):
    runs_directory = release_directory / "interrupted/out/runs"
    (checkpoint,) = runs_directory.glob("*/checkpoint.safetensors")
    stored_history = load_tensors(checkpoint)[1]["history"]
    (resume_file,) = runs_directory.glob("*/unfinished-*.json")
    stored_record = read_record(resume_file)

    table = rerun_study(release_directory / "interrupted")

    expected = pd.read_csv(release_directory / "interrupted/expected_results.csv", dtype={"run": str})
    assert table["run"].tolist() == expected["run"].tolist()
    # Another processor rounds the remaining epochs differently.
    assert table["sharpness"].tolist() == pytest.approx(expected["sharpness"].tolist(), rel=0.05)
    # An epoch that was trained again would have other seconds.
    history = read_record(checkpoint.with_name("training.json"))["history"]
    assert history[: len(stored_history)] == stored_history
    result = read_record(resume_file.with_name(resume_file.name.removeprefix("unfinished-")))
    stored_losses = [peak["top"] for peak in stored_record["peaks"][0]]
    assert [plane["loss"] for plane in result["planes"][:2]] == stored_losses
    assert result["evaluations"] > stored_record["evaluations"]


def restore_cache_stamps(study_directory):
    """Make the feature cache's stamps match the unpacked clips, as they do in a study that never moved."""
    (index_file,) = study_directory.glob("out/features/*/index.json")
    index = read_record(index_file)
    for path, entry in index["clips"].items():
        status = (study_directory / "clips" / path).stat()
        entry[0] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    write_record(index_file, index, with_checksum=True)


def test_study_of_misdecoded_mp3_trains_new_run_and_keeps_old_one(release_directory):
    study_directory = release_directory / "misdecoded_mp3"
    restore_cache_stamps(study_directory)
    (stored_id,) = read_results_table(study_directory)["run"]
    stored_times = get_artifact_times(study_directory)

    (new_id,) = rerun_study(study_directory)["run"]

    assert new_id != stored_id
    assert stored_times.items() < get_artifact_times(study_directory).items()
    stored_run = study_directory / "out/runs" / stored_id
    assert sharpscape.load_model(stored_run).classes == ["high", "low"]
    assert (
        sharpscape.predict(stored_run, study_directory / "clips/train/low/long.mp3").recordings[0].predicted
    )


def test_cached_features_replaces_rows_of_misdecoded_mp3(release_directory, tmp_path):
    study_directory = release_directory / "misdecoded_mp3"
    restore_cache_stamps(study_directory)
    extractor = read_study(study_directory / "study.toml").task.features
    reused, fresh = (
        load_features(study_directory / "clips", ["train/low/long.mp3"], extractor, cache_directory)
        for cache_directory in (study_directory / "out/features", tmp_path / "empty")
    )
    torch.testing.assert_close(read_cached_rows(reused), read_cached_rows(fresh), rtol=0, atol=0)
