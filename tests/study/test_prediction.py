import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from helpers import STUDY_TOML, run_command, run_study_file, write_study, write_tone

import sharpscape
from sharpscape.report.findings import build_findings


def test_predict_reproduces_best_runs_test_predictions_without_its_data(finished_directory):
    directory = finished_directory
    table = pd.read_csv(directory / "out/results.csv", dtype={"run": str})
    best_run = table.sort_values(["valid_accuracy", "valid_loss"], ascending=[False, True]).iloc[0]
    expected = pd.read_csv(directory / "out" / best_run["predictions"])
    shutil.rmtree(directory / "out/features")
    (directory / "tones").rename(directory / "new")
    (directory / "empty.wav").touch()
    paths = [directory / "empty.wav", *(directory / "new" / name for name in expected["path"])]

    output = run_command("predict", directory / "out", *paths, "--out", directory / "new.csv")

    assert output["run"].endswith(best_run["run"])
    assert "cannot be read" in output["recordings"][0]["remark"]
    columns = ["predicted", "p_high", "p_low"]
    pd.testing.assert_frame_equal(pd.read_csv(directory / "new.csv")[columns], expected[columns], atol=1e-5)
    assert len(sharpscape.predict(directory / "out", directory / "new").recordings) == 60


def test_predict_fails_without_readable_file(finished_directory):
    (finished_directory / "empty.wav").touch()
    with pytest.raises(sharpscape.InputError, match="nothing to classify: .*empty.wav cannot be read"):
        sharpscape.predict(finished_directory / "out", finished_directory / "empty.wav")


@pytest.fixture
def long_clip_study(study_file):
    """The text of a study with one run, whose clips are three times as long as its `duration`."""
    for index, path in enumerate(sorted(study_file.parent.glob("tones/*"))):
        write_tone(path, 400 if "low" in path.name else 1300, 0.9, seed=index)
    return STUDY_TOML.replace("[0.01, 0.03]", "0.01")


def test_study_reports_cropped_fraction(study_file, long_clip_study, caplog):
    results = run_study_file(study_file, long_clip_study)
    assert "Cropping the clips discarded 67% of the audio." in build_findings(results)
    assert "discards 67%" in caplog.text


def test_study_averages_segment_predictions_by_clip(study_file, long_clip_study):
    output_directory = study_file.parent / "out"
    text = long_clip_study.replace("duration = 0.3", "duration = 0.3\nsegments = true")
    record = run_study_file(study_file, text).record
    assert record.runs[0].primary_result["examples"] == 3 * record.data.split_sizes["train"]
    predictions = pd.read_csv(output_directory / record.runs[0].predictions_path)
    assert len(predictions) == record.data.split_sizes["test"]

    model = sharpscape.load_model(output_directory)
    path = study_file.parent / "tones" / predictions["path"][5]
    segments = torch.from_numpy(soundfile.read(path, dtype="float32")[0]).view(3, -1)
    expected = model(model.front_end(segments)).softmax(1).mean(0).tolist()
    assert predictions.loc[5, ["p_high", "p_low"]].tolist() == pytest.approx(expected, abs=1e-5)
    (prediction,) = sharpscape.predict(output_directory, path).recordings
    assert prediction.probabilities["low"] == pytest.approx(expected[1], abs=1e-5)


@pytest.mark.figures
def test_study_reports_balanced_accuracy_for_unequal_classes_without_domains(tmp_path):
    text = STUDY_TOML.replace("{domain}", "{room}").replace('unseen = ["far"]', "")
    study_file = write_study(tmp_path, text.replace("[0.01, 0.03]", "1e-5"))
    for path in tmp_path.glob("tones/low_[nm]*"):
        path.unlink()

    table = run_study_file(study_file).table

    predictions = pd.read_csv(tmp_path / "out" / table["predictions"][0])
    recalls = [np.mean(group["predicted"] == label) for label, group in predictions.groupby("label")]
    assert table["id_balanced_accuracy"][0] == pytest.approx(np.mean(recalls))
    assert table["id_accuracy"][0] != pytest.approx(np.mean(recalls))
    assert table["ood_accuracy"].isna().all()
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "The classes are unequal" in page
    assert ">OOD" not in page
    assert "(ID)" not in page
