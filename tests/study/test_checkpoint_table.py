"""Studies that measure a table of existing checkpoints."""

import pandas as pd
import pytest
import torch
from helpers import STUDY_TOML, read_results_without_timings, run_study_file

from sharpscape import InputError
from sharpscape.study.config import read_study
from sharpscape.tasks.audio.models import cnn10

CHECKPOINT_STUDY = STUDY_TOML.partition("[grid]")[0] + '[checkpoints]\ntable = "models.csv"\n'
EXTERNAL_STUDY = CHECKPOINT_STUDY.replace("[features]", "test = { index = [0, 1] }\n[features]")


def list_table_runs(directory, table):
    (directory / "models.csv").write_text(table)
    (directory / "study.toml").write_text('[checkpoints]\ntable = "models.csv"\nnetwork = "cnn10"')
    return read_study(directory / "study.toml").list_runs()


@pytest.mark.parametrize("table", ["file;width\na;1,250\nb;2,500", "file;steps\na;1,250\nb;800"])
def test_checkpoint_table_rejects_possible_thousands_separator(tmp_path, table):
    with pytest.raises(InputError, match="line 2 of .* is '1,250', which is ambiguous"):
        list_table_runs(tmp_path, table)


def test_checkpoint_table_reads_confirmed_decimal_comma(tmp_path):
    runs = list_table_runs(tmp_path, "file;width\na;1,250\nb;0,5")
    assert [run.options["width"] for run in runs] == [1.25, 0.5]


def test_checkpoint_table_rejects_factor_with_two_spellings(tmp_path):
    with pytest.raises(InputError, match="spelled both 'SGD' and 'sgd'"):
        list_table_runs(tmp_path, "file,optimizer,seed\na,sgd,1\nb,SGD,2")


def write_run_table(directory):
    """List the runs in `out` as a spreadsheet on Windows would, and return that study's results."""
    results = read_results_without_timings(directory / "out")
    table = results[["network", "width", "learning_rate", "seed"]].assign(
        Checkpoint="out\\runs\\" + results["run"]
    )
    table.to_csv(directory / "models.csv", sep=";", decimal=",", encoding="utf-8-sig", index=False)
    return results


def test_checkpoint_study_reproduces_results_of_source_study(finished_directory):
    expected = write_run_table(finished_directory)
    run_study_file(finished_directory / "study.toml", CHECKPOINT_STUDY, "again")
    actual = (
        read_results_without_timings(finished_directory / "again")
        .dropna(axis=1, how="all")
        .drop(columns=["run", "configuration", "predictions"])
    )
    assert {"name", "sharpness", "sharpness_high", "ood_accuracy", "train_loss", "learning_rate"} < {*actual}
    pd.testing.assert_frame_equal(actual, expected[actual.columns])


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"far"', '"mid"', "other clips"), ("hop = 128", "hop = 64", "hop = 128")]
)
def test_checkpoint_study_rejects_runs_with_other_inputs(finished_directory, old, new, message):
    write_run_table(finished_directory)
    with pytest.raises(InputError, match=message):
        run_study_file(finished_directory / "study.toml", CHECKPOINT_STUDY.replace(old, new), "again")


@pytest.fixture
def run_external_study(study_file):
    """A function that runs a study of weights from elsewhere, given a seed for each listed file."""
    directory = study_file.parent
    for name in "ab":
        torch.save({"state_dict": cnn10(2, 19, 16, 0.05).state_dict()}, directory / f"{name}.pth")
    torch.save(cnn10(3, 19, 16, 0.05).state_dict(), directory / "three_classes.pth")

    def run_table(entries, text=EXTERNAL_STUDY):
        rows = [f"{filename},cnn10,0.05,{seed}" for filename, seed in entries]
        (directory / "models.csv").write_text("\n".join(["checkpoint,network,width,Random Seed", *rows]))
        return run_study_file(study_file, text)

    return run_table


def test_checkpoint_study_uses_listed_splits_for_external_weights(run_external_study):
    results = run_external_study([("three_classes.pth", 3), ("a.pth", 1), ("b.pth", 2)])
    assert results.record.data.split_sizes == {"train": 32, "valid": 0, "test": 28}
    assert results.table["configuration"].nunique() == 1
    assert results.table["status"].tolist() == ["failed", "trained", "trained"]
    assert "shapes differ for out.bias" in results.table["cause"][0]


def test_checkpoint_study_rejects_random_test_split_for_external_weights(run_external_study):
    with pytest.raises(InputError, match="which clips the checkpoints were not trained on"):
        run_external_study([("a.pth", 1)], CHECKPOINT_STUDY.replace('unseen = ["far"]', "test = 0.2"))


@pytest.mark.parametrize(
    ("second_entry", "message"),
    [
        (("c.pth", 2), "1 files of weights do not exist"),
        (("a.pth", 2), "the same file"),
        (("b.pth", 1), "same factors"),
    ],
)
def test_checkpoint_study_rejects_invalid_table(run_external_study, second_entry, message):
    with pytest.raises(InputError, match=message):
        run_external_study([("a.pth", 1), second_entry])
