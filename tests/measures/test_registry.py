"""A measure that is only listed in the registry works as a section of a study file."""

import pandas as pd
import pytest
from helpers import STUDY_TOML, write_study

from sharpscape import InputError
from sharpscape.measures import registry
from sharpscape.measures.base import Column
from sharpscape.study.config import read_study
from sharpscape.study.runner import run_study
from tests.measures.toy_measure import DistanceMeasure

TOY_MEASURE = "tests.measures.toy_measure:DistanceMeasure"


@pytest.fixture(autouse=True)
def _register_toy_measure(monkeypatch):
    monkeypatch.setattr(registry, "MEASURES", [*registry.MEASURES, TOY_MEASURE])


def get_cache_times(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.glob("runs/*/distance-*.json")}


def test_study_computes_caches_and_reports_registered_measure(tmp_path, monkeypatch):
    monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])  # drawing takes longer than the study
    study_path = write_study(tmp_path, STUDY_TOML + "[[distance]]\n")
    output_directory = tmp_path / "out"
    run_study(study_path, output_directory)
    first_times = get_cache_times(output_directory)
    assert len(first_times) == 2

    study_path.write_text(STUDY_TOML + "[[distance]]\n[[distance]]\norder = 1\n")
    run_study(study_path, output_directory)
    second_times = get_cache_times(output_directory)
    assert len(second_times) == 4
    assert first_times.items() <= second_times.items()

    table = pd.read_csv(output_directory / "results.csv").sort_values("learning_rate")
    assert 0 < table["distance_l2"].iloc[0] < table["distance_l2"].iloc[1]
    assert (table["distance_l1"] > table["distance_l2"]).all()
    assert "L1 distance per epoch" in (output_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("[distance]\norder = 0", "distance.order"),
        ("[distance]\noder = 1", "did you mean 'order'"),
        ("[distance]\nby = 'label'", "distance does not measure groups"),
    ],
)
def test_read_study_validates_section_of_registered_measure(tmp_path, section, message):
    (tmp_path / "study.toml").write_text(STUDY_TOML + section)
    with pytest.raises(InputError, match=message):
        read_study(tmp_path / "study.toml")


def test_get_measure_classes_rejects_duplicate_name():
    registry.MEASURES.append(TOY_MEASURE)
    with pytest.raises(TypeError, match="'distance', which another measure has"):
        registry.get_measure_classes()


def test_study_keeps_measure_column_named_like_built_in_column(tmp_path, monkeypatch):
    monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])
    monkeypatch.setattr(DistanceMeasure, "get_columns", lambda *_: [Column("train_loss", "constant", -7.0)])
    table = run_study(write_study(tmp_path, STUDY_TOML + "[distance]\n"), tmp_path / "out").table
    assert table["measure_train_loss"].tolist() == [-7.0, -7.0]
    assert (table["train_loss"] > 0).all()


def test_study_fails_run_when_measure_returns_reserved_key(tmp_path, monkeypatch):
    monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])
    monkeypatch.setattr(DistanceMeasure, "compute", lambda *_: {"value": 1.0, "seconds": 2.0})
    table = run_study(write_study(tmp_path, STUDY_TOML + "[distance]\n"), tmp_path / "out").table
    assert table["cause"].str.contains("reserved keys ['seconds']", regex=False).tolist() == [True, True]
