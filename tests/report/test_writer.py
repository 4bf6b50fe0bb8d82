"""Reports on generated records of a toy task with a toy measure, which the report's code never names."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sharpscape.report import plots, writer
from sharpscape.report.findings import build_findings
from sharpscape.report.tables import Results
from sharpscape.results.data_summary import DataSummary
from sharpscape.results.schema import MeasureValue, RunRecord, StudyRecord

DOCUMENTED_FIGURE_NAMES = [
    "accuracy_against_sharpness",
    "sharpness_per_model",
    "effects",
    "landscapes",
    "accuracy_by_group",
    "hypothesis",
    "convergence",
]
SHARPNESS_SETTINGS = {"on": "train", "radius": 0.25, "variant": "standard", "planes": 1, "tolerance": None}


def generate_run(index, has_sharpness, has_margin):
    """Generate a run whose accuracy rises with its margin, and is independent of its sharpness."""
    generator = np.random.default_rng(index)
    margin = index // 2 + generator.uniform()
    id_accuracy, ood_accuracy = 0.05 * margin + generator.uniform(0.3, 0.35, 2)
    sharpness_result = {"value": generator.uniform(1, 9), "stderr": 0.1, "planes": [{}], "status": "fixed"}
    return RunRecord(
        run_id=f"run{index}",
        factors={"optimizer": ("sgd", "adam")[index // 2 % 2], "width": index // 4, "seed": index % 2},
        status="trained",
        accuracy={
            "domain": {"news": id_accuracy, "forum": ood_accuracy},
            "language": {"en": id_accuracy, "de": ood_accuracy},
        },
        train_loss=0.1,
        train_accuracy=1.0,
        id_accuracy=id_accuracy,
        ood_accuracy=ood_accuracy,
        primary_result=sharpness_result if has_sharpness else None,
        measures={"toy_margin": MeasureValue(margin, 0.5, "toy margin")} if has_margin else {},
    )


def write_toy_report(directory, has_sharpness=True, has_margin=True):
    data = DataSummary(
        classes=("yes", "no"),
        unseen_domains=("forum",),
        split_sizes={"train": 900, "valid": 100, "test": 40},
        train_domain_sizes={"news": 900},
        test_domain_sizes={"news": 20, "forum": 20},
        leaks=(),
    )
    runs = tuple(generate_run(index, has_sharpness, has_margin) for index in range(16))
    directory.mkdir(exist_ok=True)
    StudyRecord(title="Toy", task="toy", data=data, primary_settings=SHARPNESS_SETTINGS, runs=runs).write(
        directory
    )
    results = Results.read(directory)
    writer.write_report(results, directory)
    return results


def read_page_text(directory):
    return re.sub(r"base64,[^\"]+", "", (directory / "report.html").read_text(encoding="utf-8"))


def test_report_describes_estimator_of_each_run(tmp_path, without_figures):
    record = write_toy_report(tmp_path).record
    assert "maxima were" not in read_page_text(tmp_path)  # one plane on all the data

    runs = list(record.runs)  # without "sampling", as release 0.1.0 stored them
    for index in range(3):
        runs[index] = replace(
            runs[index],
            primary_result=runs[index].primary_result
            | {"sampling": ["fragility"], "rounding_correction": 0.0},
        )
    replace(record, runs=tuple(runs), primary_settings=SHARPNESS_SETTINGS | {"planes": None}).write(tmp_path)
    writer.write_report(Results.read(tmp_path), tmp_path)

    text = " ".join(read_page_text(tmp_path).split())
    assert re.search(r"For 3 of the 16 runs, [^.]* independent one four times as large", text)
    assert re.search(r"For 13 of the 16 runs, [^.]* method of sharpscape 0\.1\.0", text)
    assert "probabilities that rise with their loss" in text
    assert "For 3 of the 16 runs, the scores were computed in bfloat16 or TF32" in text


def test_figures_keep_documented_file_names():
    names = [figure.name for figure in writer.FIGURES]
    assert [name for name in names if name in DOCUMENTED_FIGURE_NAMES] == DOCUMENTED_FIGURE_NAMES


def test_report_gives_other_measure_same_statistics_as_primary_measure(tmp_path, without_figures):
    as_other = write_toy_report(tmp_path / "other")
    as_primary = write_toy_report(tmp_path / "primary", has_sharpness=False)
    statistics = as_other.to_dict()["measures"]["toy_margin"]
    assert statistics == as_primary.analysis.to_dict()
    assert 0.9 < statistics["reliability"] < 1

    correlations = pd.read_csv(tmp_path / "other/measure_correlations.csv")
    rows = (
        correlations[correlations["measure"] == "toy_margin"].drop(columns="measure").reset_index(drop=True)
    )
    pd.testing.assert_frame_equal(rows, pd.read_csv(tmp_path / "primary/correlations.csv"))
    assert "optimizer" in rows["held_fixed"].tolist()
    means = as_other.table.groupby("configuration")[["toy_margin", "id_accuracy"]].mean()
    assert rows["value"][0] == pytest.approx(
        stats.pearsonr(means["toy_margin"], means["id_accuracy"]).statistic
    )
    assert "toy margin, predicts it" in read_page_text(tmp_path / "other")


def test_report_keeps_rows_and_columns_of_sharpness_beside_other_measure(tmp_path, without_figures):
    write_toy_report(tmp_path / "alone", has_margin=False)
    write_toy_report(tmp_path / "both")
    new_columns = {
        "results.csv": ["toy_margin", "toy_margin_stderr"],
        "summary.csv": ["toy_margin_mean", "toy_margin_sd"],
        "correlations.csv": [],
    }
    for filename, columns in new_columns.items():
        expected = pd.read_csv(tmp_path / "alone" / filename)
        actual = pd.read_csv(tmp_path / "both" / filename).drop(columns=columns)
        pd.testing.assert_frame_equal(actual, expected)
    assert (tmp_path / "both/summary.tex").read_bytes() == (tmp_path / "alone/summary.tex").read_bytes()


def test_report_draws_other_measures_only_while_study_has_them(tmp_path, monkeypatch):
    name = "accuracy_against_other_measures"
    monkeypatch.setattr(writer, "FIGURES", [figure for figure in writer.FIGURES if figure.name == name])
    results = write_toy_report(tmp_path)
    assert (tmp_path / f"figures/{name}.pdf").exists()
    assert [axes.get_xlabel() for axes in writer.FIGURES[0].draw(results).axes] == ["Toy margin"] * 2
    write_toy_report(tmp_path, has_margin=False)
    assert not (tmp_path / f"figures/{name}.pdf").exists()


def test_report_uses_first_measure_as_primary_without_sharpness(tmp_path):
    results = write_toy_report(tmp_path, has_sharpness=False)
    assert build_findings(results)[0].startswith("Models with higher toy margin are more accurate on unseen")
    page = read_page_text(tmp_path)
    assert page.count("<img") == 7  # the study has no landscapes, predictions or further measures
    assert not re.search("sharp|flat", page, re.IGNORECASE)
    assert "Toy margin" in (tmp_path / "summary.tex").read_text(encoding="utf-8")


def test_report_replaces_own_outputs_without_sharpness(tmp_path, without_figures):
    write_toy_report(tmp_path, has_sharpness=False)
    write_toy_report(tmp_path)
    assert "sharpness_mean" in pd.read_csv(tmp_path / "summary.csv")


def test_report_assumes_no_audio_for_other_task(tmp_path, without_figures):
    results = write_toy_report(tmp_path)
    assert list(results.accuracy_by_field) == ["domain", "language"]
    page = read_page_text(tmp_path)
    assert "40 test examples" in page
    assert not re.search(r"clip|recording|audio(?! domain)", page)  # the paper's title has "audio domain"


def test_legends_show_no_automatic_label_without_control_factors(tmp_path, without_figures):
    record = write_toy_report(tmp_path).record
    runs = tuple(replace(run, factors={"width": index // 2}) for index, run in enumerate(record.runs))
    results = Results.from_record(replace(record, runs=runs), tmp_path)
    figures = filter(None, (spec.draw(results) for spec in plots.FIGURES))
    labels = [
        text.get_text() for figure in figures for legend in figure.legends for text in legend.get_texts()
    ]
    assert labels
    assert [label for label in labels if label.startswith("_")] == []
