"""How a study splits its clips, and how commands on a run find those splits again."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import STUDY_TOML, run_command, run_study_file
from tasks.audio.generated import generate_melody, write_audio

import sharpscape
from sharpscape import InputError
from sharpscape.report.findings import build_findings
from sharpscape.results.data_summary import CopyRecord

ONE_RUN_STUDY = STUDY_TOML.replace("[0.01, 0.03]", "0.01").replace("planes = 2", "planes = 1")
GIVEN_TEST_STUDY = ONE_RUN_STUDY.replace("[features]", "test = { index = [0, 1] }\n[features]")


def write_louder_copy(source, destination):
    write_audio(destination, 1.5 * soundfile.read(source)[0])


def write_table_study(study_file, extra_rows):
    """List the tones of one domain in a table, with a fold and a group for each."""
    rows = [
        f"{label}_near_{index}.wav,{label},{label}{index},{index // 2}"
        for label in ("low", "high")
        for index in range(10)
    ]
    (study_file.parent / "tones/clips.csv").write_text(
        "\n".join(["path,label,group,fold", *rows, *extra_rows])
    )
    data = '[data]\npath = "tones"\ntable = "clips.csv"\ntest = { fold = [0] }\n'
    study_file.write_text(data + ONE_RUN_STUDY[ONE_RUN_STUDY.index("[features]") :])


def get_file_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_study_excludes_and_names_training_copies_of_given_test_clips(study_file, caplog):
    tones_directory = study_file.parent / "tones"
    write_louder_copy(tones_directory / "low_near_0.wav", tones_directory / "low_near_20.flac")
    shutil.copy(tones_directory / "high_mid_1.wav", tones_directory / "high_mid_21.wav")
    results = run_study_file(study_file, GIVEN_TEST_STUDY)
    assert results.record.data.split_sizes["test"] == 28
    assert results.record.data.excluded_copies == (
        CopyRecord("high_mid_21.wav", "high_mid_1.wav"),
        CopyRecord("low_near_20.flac", "low_near_0.wav"),
    )
    assert "Left out: 2 clips that are copies" in caplog.text
    assert "low_near_20.flac of low_near_0.wav" in build_findings(results)[0]
    page = (study_file.parent / "out/report.html").read_text(encoding="utf-8")
    assert "<td>high_mid_21.wav</td><td>high_mid_1.wav</td>" in page
    measured = run_command(
        "sharpness", study_file.parent / "out/runs" / results.table["run"][0], "--planes", 1
    )
    assert measured["value"] == pytest.approx(results.table["sharpness"][0], rel=1e-3)


def test_study_counts_training_clips_that_share_group_with_test_fold(study_file, caplog):
    write_table_study(study_file, ["low_mid_5.wav,low,low0,3"])
    data = run_study_file(study_file).record.data
    assert (data.split_sizes["test"], data.group_exclusion_count, data.unseen_exclusion_count) == (4, 1, 0)
    assert "Left out: 1 clips that share a group" in caplog.text
    page = (study_file.parent / "out/report.html").read_text(encoding="utf-8")
    assert "1 clips were left out because they share a group with the given test" in page
    inventory = run_command("data", "info", study_file)
    assert (inventory["left_out"], inventory["problems"]) == ({"group": 1}, [])


def test_study_rejects_segment_that_two_splits_share(study_file):
    tones_directory = study_file.parent / "tones"
    samples = soundfile.read(tones_directory / "low_near_0.wav", dtype="int16")[0]
    write_audio(tones_directory / "low_near_20.wav", np.pad(samples, (0, 8000)))
    with pytest.raises(InputError, match="same audio as a clip in another split"):
        run_study_file(study_file, GIVEN_TEST_STUDY)


def test_dry_run_reports_missing_clips_as_study_does(study_file):
    write_table_study(study_file, ["gone.wav,low,other,3"])
    messages = []
    for options in ([], ["--dry-run"]):
        with pytest.raises(InputError, match="1 listed files are missing .*: gone.wav") as error:
            run_command("study", study_file, "--out", study_file.parent / "out", *options)
        messages.append(str(error.value))
    assert messages[0] == messages[1]
    assert not (study_file.parent / "out").exists()


@pytest.mark.parametrize("has_features", [True, False])
def test_run_commands_write_nothing_to_read_only_study(finished_directory, monkeypatch, has_features):
    output_directory = finished_directory / "out"
    # Run again, so that the run and the cache know the copied clips.
    table = run_study_file(finished_directory / "study.toml").table
    run_directory = output_directory / "runs" / table["run"][0]
    if has_features:
        # Computing any feature would now fail.
        monkeypatch.delattr("sharpscape.tasks.audio.feature_cache.open_recording")
    else:
        shutil.rmtree(output_directory / "features")
    file_times = get_file_times(output_directory)
    check_access = os.access

    def deny_writing(path, mode):
        is_denied = mode & os.W_OK and Path(path).is_relative_to(output_directory)
        return check_access(path, mode) and not is_denied

    monkeypatch.setattr(os, "access", deny_writing)

    measured = run_command("sharpness", run_directory, "--planes", 2)
    predictions = sharpscape.predict(run_directory, finished_directory / "tones/low_near_0.wav")

    assert measured["value"] == pytest.approx(table["sharpness"][0], rel=1e-3)
    assert predictions.recordings[0].predicted
    assert get_file_times(output_directory) == file_times


def test_run_commands_find_training_clips_among_added_clips(finished_directory):
    tones_directory = finished_directory / "tones"
    stored_run = run_command("report", finished_directory / "out")["runs"][0]
    run_directory = finished_directory / "out/runs" / stored_run["run"]
    arguments = ["sharpness", run_directory, "--data", tones_directory, "--planes", 2]
    for index in range(20, 26):
        write_audio(tones_directory / f"low_near_{index}.wav", generate_melody(index))
    assert run_command(*arguments)["value"] == pytest.approx(stored_run["sharpness"], rel=1e-3)
    with pytest.raises(InputError, match="no test data"):
        run_command(*arguments, "--on", "test")
    for path in tones_directory.glob("low_near_?.wav"):
        path.unlink()
    with pytest.raises(InputError, match="are not those that .* was trained on"):
        run_command(*arguments)
