"""Reports on generated studies: the verdict, folds, other metrics and files of predictions."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import run_command

import sharpscape
from sharpscape.report.findings import build_findings
from sharpscape.report.measure_plots import draw_primary_measure
from sharpscape.report.plots import FIGURES
from sharpscape.report.sharpness import suggest_radius
from sharpscape.report.tables import Results
from sharpscape.report.verdict import build_verdict
from sharpscape.results.data_summary import MetricSummary
from sharpscape.results.schema import MeasureValue
from sharpscape.storage.csv_writing import write_csv
from tests.report.generated import BATCH_COLUMN, DATA, MEASURES, build_run, build_study, generate_study


@pytest.fixture(scope="module")
def study():
    return generate_study(24, 1)


def replace_runs(study, update_run):
    return replace(study, runs=tuple(map(update_run, study.runs)))


def test_first_screen_has_verdict_and_warnings(study, report_study, read_page):
    results = report_study(replace(study, planned_run_count=96))
    prediction, rival, selection = build_verdict(results)
    table = results.table
    assert prediction.startswith("Sharper models are more accurate on unseen domains (OOD): r is ")
    assert f"{table['sharpness'].corr(table['ood_accuracy']):+.2f}" in prediction
    assert rival.startswith("The best of 8 rivals, validation accuracy, predicts it")
    regret = table["ood_accuracy"].max() - table["ood_accuracy"][table["sharpness"].idxmin()]
    assert f"lowest sharpness loses {100 * regret:.1f} points" in selection

    first_screen = read_page(is_first_screen=True)
    assert f"{prediction} {rival} {selection}" in first_screen
    assert "has 24 of its 96 runs" in first_screen
    assert f"{table['saturated'].sum()} of 24 runs, marked †, have a loss above chance level" in first_screen
    assert len(re.findall(r"\d † \d", read_page())) == table["saturated"].sum() > 0
    assert "ATC (sees the unseen domains' inputs)" in read_page()


def test_first_screen_warns_if_batch_statistics_do_not_confirm_claim(study, report_study, read_page):
    def add_unrelated_measure(run):
        return replace(run, measures={BATCH_COLUMN: MeasureValue(run.factors["batch_size"] % 3)})

    report_study(replace_runs(study, add_unrelated_measure))
    assert "With batch statistics in batch norm r is" in read_page(is_first_screen=True)


def test_gap_is_not_predicted_by_its_own_term(study, report_study):
    results = report_study(study)
    table = results.table
    assert table["generalization_gap"].tolist() == (table["train_accuracy"] - table["id_accuracy"]).tolist()
    scores = {ranking.target.column: ranking.scores for ranking in results.rankings}
    assert list(scores) == [
        "ood_accuracy",
        "id_accuracy",
        "generalization_gap",
        "effective_robustness",
        "lead",
    ]
    assert scores["id_accuracy"].keys() - scores["generalization_gap"].keys() == {"train_accuracy"}


def test_regret_selects_in_fixed_direction(study, tmp_path):
    results = Results.from_record(study, tmp_path)
    table = results.table
    higher_is_better = {"train_accuracy", "valid_accuracy", "confidence", "margin", "atc"}
    for column in MEASURES:
        selected = table[column].idxmax() if column in higher_is_better else table[column].idxmin()
        expected = table["ood_accuracy"].max() - table["ood_accuracy"][selected]
        assert results.rankings[0].scores[column].regret == pytest.approx(expected)


def test_report_keeps_measure_without_values_as_blank_column(study, report_study, tmp_path):
    blank = {"distance_from_init": MeasureValue(None)}
    results = report_study(replace_runs(study, lambda run: replace(run, measures=run.measures | blank)))
    assert pd.read_csv(tmp_path / "results.csv")["distance_from_init"].isna().all()
    assert results.rankings[0].rival_comparison.rival_count == 7


def test_batch_statistics_pair_with_running_statistics_if_they_are_primary(study, report_study, read_page):
    study = replace_runs(
        study, lambda run: replace(run, measures={"sharpness_0.1": run.measures[BATCH_COLUMN]})
    )
    assert Results.from_record(study, None).batch_norm_analyses is None
    results = report_study(replace(study, primary_settings=study.primary_settings | {"batch_norm": "batch"}))
    assert [analysis.measure.column for analysis in results.batch_norm_analyses] == [
        "sharpness_0.1",
        "sharpness",
    ]
    ratio = (results.table["sharpness_0.1"] / results.table["sharpness"]).median()
    assert f"running statistics is {ratio:.3g} times that with batch statistics" in read_page()


@pytest.mark.parametrize(
    ("center_loss", "peak_loss", "expected"), [(0, 2.1, 0.1), (1, 8, 0.025), (3, 4, None)]
)
def test_suggested_radius_keeps_linear_loss_below_chance_level(study, center_loss, peak_loss, expected):
    losses = {"center_loss": center_loss, "peak_loss": peak_loss, "chance_loss": 2}
    assert suggest_radius(0.25, [replace(study.runs[0], primary_result=losses)]) == pytest.approx(expected)


FOLD_SIZES = {"1": {"a": 10, "b": 30, "c": 20, "d": 20}, "2": {"a": 90, "b": 10, "c": 60, "d": 20}}


def generate_cross_validation(directory):
    """Return a study with 6 configurations, 2 seeds and 2 unequal folds, and all of its predictions."""
    generator = np.random.default_rng(0)
    runs = []
    tables = []
    for width, seed, fold in np.ndindex(6, 2, 2):
        sizes = FOLD_SIZES[str(fold + 1)]
        domains = np.repeat(list(sizes), list(sizes.values()))
        is_correct = generator.random(len(domains)) < 0.4 + 0.05 * width + 0.3 * fold
        table = pd.DataFrame(
            {"label": "bus", "domain": domains, "predicted": np.where(is_correct, "bus", "tram")}
        )
        accuracies = pd.Series(is_correct).groupby(domains).mean().to_dict()
        values = dict(zip(MEASURES, generator.random(len(MEASURES)), strict=True))
        run = build_run({"width": width, "seed": seed, "fold": fold + 1}, values, accuracies)
        runs.append(replace(run, predictions_path=f"{run.run_id}.csv"))
        write_csv(table, directory / runs[-1].predictions_path)
        tables.append(table.assign(width=width, is_correct=is_correct))
    folds = {name: replace(DATA, test_domain_sizes=sizes) for name, sizes in FOLD_SIZES.items()}
    return build_study(runs, folds=folds), pd.concat(tables)


def test_configuration_accuracy_is_pooled_over_folds(report_study, tmp_path):
    study, predictions = generate_cross_validation(tmp_path)
    results = report_study(study)
    expected = predictions.groupby(["width", "domain"])["is_correct"].mean().unstack()
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert summary["runs"].tolist() == [4] * 6
    assert summary["accuracy_a_mean"].tolist() == pytest.approx(expected["a"].tolist())
    for column, domains in (("id_accuracy", ["a", "b"]), ("ood_accuracy", ["c", "d"])):
        accuracies = expected[domains].mean(axis=1).tolist()
        assert summary[f"{column}_mean"].tolist() == pytest.approx(accuracies)
        assert results.analysis.configuration_means[column].tolist() == pytest.approx(accuracies)
        estimates = results.predictions.configuration_estimates[column].values()
        assert [estimate.value for estimate in estimates] == pytest.approx(accuracies)

    analysis = sharpscape.analyze(
        tmp_path / "results.csv", measures="sharpness", target="id_accuracy", factors="width"
    )
    assert analysis.scores["sharpness"].pearson.value == pytest.approx(
        results.analysis.correlate("id_accuracy").value
    )
    options = (
        "--sharpness",
        "sharpness",
        "--id",
        "id_accuracy",
        "--factors",
        "width",
        "--out",
        tmp_path / "table",
    )
    (ranking,) = run_command("report", tmp_path / "results.csv", *options)["rankings"]
    assert ranking["scores"]["sharpness"]["pearson"]["value"] == pytest.approx(
        analysis.scores["sharpness"].pearson.value
    )


def test_folds_without_domains_are_weighted_by_test_size(tmp_path):
    data = replace(DATA, unseen_domains=(), train_domain_sizes={}, test_domain_sizes={})
    run = replace(generate_study(1, 1).runs[0], ood_accuracy=None, log_loss={})
    runs = [
        replace(run, factors={"fold": fold}, accuracy={"domain": {"all": accuracy}}, id_accuracy=accuracy)
        for fold, accuracy in ((1, 0.5), (2, 0.9))
    ]
    folds = {name: replace(data, split_sizes={"test": size}) for name, size in (("1", 10), ("2", 30))}
    results = Results.from_record(build_study(runs, data=data, folds=folds), tmp_path)
    assert results.analysis.configuration_means["id_accuracy"].tolist() == pytest.approx([0.8])


@pytest.mark.parametrize("incomplete_count", [1, 6])
def test_configuration_that_lacks_fold_is_left_out(report_study, read_page, tmp_path, incomplete_count):
    study, _ = generate_cross_validation(tmp_path)
    runs = [run for run in study.runs if run.factors["width"] >= incomplete_count or run.factors["fold"] == 1]
    results = report_study(replace(study, runs=tuple(runs)))
    assert len(results.analysis.configuration_means) == 6 - incomplete_count
    assert f"{incomplete_count} of 6 configurations lack a fold" in read_page(is_first_screen=True)


def test_factor_named_fold_is_ordinary_without_folds(tmp_path):
    study, _ = generate_cross_validation(tmp_path)
    assert len(Results.from_record(replace(study, folds={}), tmp_path).analysis.configuration_means) == 12


def convert_to_error(run):
    """Replace each accuracy by a metric of which lower values are better."""

    def compute_error(accuracy):
        return 50 * (1 - accuracy)

    return replace(
        run,
        accuracy={
            "domain": {domain: compute_error(value) for domain, value in run.accuracy["domain"].items()}
        },
        id_accuracy=compute_error(run.id_accuracy),
        ood_accuracy=compute_error(run.ood_accuracy),
        train_accuracy=compute_error(run.train_accuracy),
        history=tuple(replace(epoch, valid_accuracy=None) for epoch in run.history),
        log_loss={},
        measures={},
        predictions_path="predictions.csv",
    )


@pytest.mark.parametrize(("name", "key"), [("RMSE", "rmse"), ("loss", "metric_loss")])
def test_report_uses_name_unit_and_direction_of_metric(study, report_study, read_page, tmp_path, name, key):
    (tmp_path / "predictions.csv").write_text("index,target,output\n0,1.5,1.4\n")
    data = replace(DATA, classes=(), metric=MetricSummary(name, higher_is_better=False))
    results = report_study(replace(replace_runs(study, convert_to_error), data=data))
    with_accuracy = Results.from_record(study, tmp_path)

    table = pd.read_csv(tmp_path / "results.csv")
    assert {f"id_{key}", f"ood_{key}", f"train_{key}", f"{key}_a", "train_loss"} <= set(table)
    for column in ("generalization_gap", "lead"):
        assert table[column].tolist() == pytest.approx((50 * with_accuracy.table[column]).tolist())
    for column, accuracy_column in (("sharpness", "sharpness"), (f"train_{key}", "train_accuracy")):
        expected = 50 * with_accuracy.rankings[0].scores[accuracy_column].regret
        assert results.rankings[0].scores[column].regret == pytest.approx(expected)
    assert build_findings(results)[0].startswith(f"Sharper models have a lower {name} on unseen domains")
    assert f"Mean {name} is {table[f'id_{key}'].mean():.4g} on seen domains" in read_page()
    assert not re.search(r"accura|\d points", read_page().partition("† The mean loss")[0], re.IGNORECASE)
    assert "%)" not in (tmp_path / "summary.tex").read_text(encoding="utf-8")

    figures = filter(None, (spec.draw(results) for spec in FIGURES))
    labels = [axes.get_ylabel() for figure in figures for axes in figure.axes]
    assert not re.search("ccuracy|%|points", " ".join(labels))
    assert draw_primary_measure(results).axes[0].dataLim.ymax > 10


def test_accuracy_error_is_clustered_by_group(report_study, read_page, tmp_path):
    results = report_study(generate_study(4, 1, tmp_path))
    run = results.table.iloc[0]
    predictions = pd.read_csv(tmp_path / run["predictions"]).query("domain in ['c', 'd']")
    # With equal groups and domains, the jackknife gives the standard error of the groups' mean.
    group_accuracies = predictions["label"].eq(predictions["predicted"]).groupby(predictions["group"]).mean()
    assert run["ood_accuracy_stderr"] == pytest.approx(group_accuracies.sem())
    assert run["ood_accuracy_low"] < run["ood_accuracy"] < run["ood_accuracy_high"]
    assert (
        f"{100 * run['ood_accuracy']:.1f} ({100 * group_accuracies.sem():.1f})"
        in (tmp_path / "summary.tex").read_text()
    )
    log_loss = results.run_records[0].log_loss
    assert run["ood_log_loss"] == pytest.approx((log_loss["c"] + log_loss["d"]) / 2)
    assert "OOD log loss" in read_page()


def test_report_omits_predictions_that_are_missing_or_modified(report_study, tmp_path):
    study = generate_study(4, 1, tmp_path)
    missing, modified, empty, intact = study.runs
    (tmp_path / missing.predictions_path).unlink()
    (tmp_path / empty.predictions_path).write_text("")
    results = report_study(
        replace(study, runs=(missing, replace(modified, predictions_digest="0"), empty, intact))
    )
    assert results.table["id_accuracy_stderr"].notna().tolist() == [False, False, False, True]
    assert "predictions of 3 runs are missing or modified" in " ".join(build_findings(results))


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ([2, 2, 2, 2], None),
        ([None, 1, 1, None], None),
        ([None, None, 2, 2], "versions 1 and 2 of the tuner, which are mixed between configurations"),
        ([None, 2, 2, 2], "versions 1 and 2 of the tuner, which are mixed within one configuration"),
    ],
)
def test_report_warns_of_mixed_tuner_versions(tmp_path, versions, expected):
    study = generate_study(2, 2)
    runs = [
        replace(
            run,
            factors=run.factors | {"learning_rate": "tuned"},
            recipe={"learning_rate": 0.01} | ({"tuner_version": version} if version else {}),
        )
        for run, version in zip(study.runs, versions, strict=True)
    ]
    findings = " ".join(build_findings(Results.from_record(replace(study, runs=tuple(runs)), tmp_path)))
    assert expected in findings if expected else "tuner" not in findings
