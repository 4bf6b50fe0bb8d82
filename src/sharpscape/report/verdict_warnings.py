"""The warnings on a report's first screen: whatever undermines its verdict."""

import math

import pandas as pd

from sharpscape.core.errors import format_truncated_list
from sharpscape.report.analysis import MIN_RELIABILITY
from sharpscape.report.correlation import Correlation
from sharpscape.report.ranking import Ranking
from sharpscape.report.run_table import list_test_sizes
from sharpscape.report.sharpness import SATURATION_MARK, find_saturated_runs, suggest_radius
from sharpscape.report.tables import Results
from sharpscape.report.variables import OOD_ACCURACY, Target
from sharpscape.results.run_labels import TUNED

# Empirical thresholds for a warning.
_MIN_INFLUENCE = 0.2  # the change in r when one configuration is left out
_MAX_ERROR_TO_SD_RATIO = 0.5  # the standard error of an accuracy over its SD between configurations

_FIRST_TUNER_VERSION = 1  # that of release 0.1.0, whose recipes store none

_MAX_LISTED_NAMES = 3  # in one sentence, to keep it short


def list_warnings(results: Results) -> list[str]:
    """Return the warnings, other than those on leakage."""
    sentences = [
        _describe_stopped_study(results),
        *_list_excluded_runs(results),
        _describe_mixed_tuners(results),
        _describe_saturation(results),
    ]
    if results.record and results.record.data.is_chosen_on_test:
        sentences.append(
            f"The test {results.example_noun} also served for validation, which favors the rivals that are "
            "computed on validation data."
        )
    if results.analysis.factors.columns.empty:
        sentences.append(
            "Without --factors every row counts as independent, which repeats of a model are not."
        )
    if results.rankings and results.rankings[0].primary_evidence:
        ranking = results.rankings[0]
        sentences += [
            _describe_influence(ranking),
            _describe_incomplete_rivals(ranking),
            *_list_unconfirmed_claims(results, ranking),
            _describe_dominant_noise(results),
            describe_test_noise(results, ranking.target),
        ]
    return [sentence for sentence in sentences if sentence]


def describe_runs(runs: pd.DataFrame, total_count: int, predicate: str) -> str:
    """Return "3 of 8 runs `predicate` (their names).", or "" if there are none."""
    if runs.empty:
        return ""
    names = f" ({_format_names(runs['name'].tolist())})" if len(runs) < total_count else ""
    return f"{len(runs)} of {total_count} runs {predicate}{names}."


def describe_test_noise(results: Results, target: Target) -> str:
    """Warn of an accuracy whose standard error is comparable to the differences between configurations."""
    means = results.analysis.average_by_configuration(target.column)[target.column]
    if results.record is None or not target.is_fraction or not target.test_set or len(means) < 2:
        return ""
    sizes = list_test_sizes(results.record.data, is_unseen=target.column == OOD_ACCURACY)
    if not sizes:
        return ""
    sample = f"{sum(sizes):,} {results.example_noun}"
    estimates = list(results.predictions.configuration_estimates.get(target.column, {}).values())
    if estimates:
        stderr = math.hypot(*(estimate.stderr for estimate in estimates)) / math.sqrt(len(estimates))
        qualifier = "about"
        if results.predictions.has_groups:
            sample += f" in {estimates[0].group_count:,} groups"
    else:
        mean = means.mean()
        stderr = math.sqrt(mean * (1 - mean) * sum(1 / size for size in sizes)) / len(sizes)
        qualifier = "at least"
    if stderr <= _MAX_ERROR_TO_SD_RATIO * means.std():
        return ""
    return (
        f"Accuracy on {target.test_set} rests on {sample}: its standard error is {qualifier} "
        f"{target.format_difference(stderr)}, and the configurations' SD is {100 * means.std():.1f}."
    )


def _describe_stopped_study(results: Results) -> str:
    if results.record is None or results.record.planned_run_count is None:
        return ""
    return (
        f"The study is unfinished: this report has {len(results.table):,} of its "
        f"{results.record.planned_run_count:,} runs, and those may not represent the grid."
    )


def _list_excluded_runs(results: Results) -> list[str]:
    table = results.table
    analysis = results.analysis
    failed_runs = table[table["status"].eq("failed")] if results.record else table[:0]
    unmeasured_runs = table.drop([*analysis.measured_runs.index, *failed_runs.index])
    sentences = [
        describe_runs(failed_runs, len(table), "failed, and are tried again when the study is next run"),
        describe_runs(
            unmeasured_runs,
            len(table),
            "diverged or lack a finite result, and are left out of figures and correlations",
        ),
    ]
    incomplete_runs = analysis.measured_runs.drop(analysis.usable_runs.index).drop_duplicates("configuration")
    if not incomplete_runs.empty:
        names = _format_names(incomplete_runs["name"].tolist())
        sentences.append(
            f"{len(incomplete_runs)} of {table['configuration'].nunique()} configurations lack a fold, "
            f"and are left out of figures and correlations (those of {names})."
        )
    return sentences


def _describe_mixed_tuners(results: Results) -> str:
    if results.record is None:
        return ""
    versions_by_run = {
        run.run_id: run.recipe.get("tuner_version", _FIRST_TUNER_VERSION)
        for run in results.record.runs
        if run.recipe and TUNED in run.factors.values()
    }
    versions = sorted(set(versions_by_run.values()))
    if len(versions) < 2:
        return ""
    table = results.table.assign(tuner_version=results.table["run"].map(versions_by_run))
    is_mixed = table.groupby("configuration")["tuner_version"].transform("nunique") > 1
    names = table[is_mixed].drop_duplicates("configuration")["name"].tolist()
    scope = (
        f"within one configuration (those of {_format_names(names)})" if names else "between configurations"
    )
    return (
        f"The recipes are from versions {' and '.join(map(str, versions))} of the tuner, which are mixed "
        f"{scope}. Run the study with a new --out to tune all runs alike."
    )


def _describe_saturation(results: Results) -> str:
    runs = results.analysis.usable_runs
    saturated_runs = runs[find_saturated_runs(runs)]
    if results.record is None or saturated_runs.empty:
        return ""
    radius = suggest_radius(
        results.record.primary_settings["radius"],
        [results.run_records[row_index] for row_index in saturated_runs.index],
    )
    advice = f"try radius = {radius:g}" if radius else "train them further"
    return (
        f"{len(saturated_runs)} of {len(results.table)} runs, marked {SATURATION_MARK}, have a loss above "
        f"chance level at the maxima, where sharpness no longer describes curvature; {advice}."
    )


def _describe_influence(ranking: Ranking) -> str:
    score = ranking.scores[ranking.analysis.measure.column]
    value = max(score.leave_one_out, key=lambda value: abs(value - score.pearson.value))
    if abs(value - score.pearson.value) < _MIN_INFLUENCE:
        return ""
    return f"One configuration strongly affects r: without “{score.most_influential}” r is {value:+z.2f}."


def _describe_incomplete_rivals(ranking: Ranking) -> str:
    labels = [measure.label for measure in ranking.incomplete_measures if measure.is_rival]
    if not labels:
        return ""
    return f"Rivals that some configurations lack are not compared: {format_truncated_list(labels)}."


def _list_unconfirmed_claims(results: Results, ranking: Ranking) -> list[str]:
    """Describe each check that does not confirm that the primary measure predicts the main target."""
    analysis = ranking.analysis
    score = ranking.scores[analysis.measure.column]
    if not score.is_predictor:
        return []
    column = ranking.target.column
    checks: list[tuple[str, Correlation | None, str]] = [
        ("By rank", score.spearman, "it may be due to a few outliers"),
        ("With training loss held fixed", score.with_train_loss_fixed, "it may only reflect the fit"),
    ]
    sentences = []
    if analysis.control_factors:
        condition = analysis.control_condition
        partial = analysis.correlate(column, is_partial=True)
        checks.append((condition.capitalize(), partial, "it may only reflect those choices"))
        if partial is None:
            sentences.append(f"The grid is too small to say the same {condition}.")
    if results.batch_norm_analyses:
        running, batch = results.batch_norm_analyses
        for first, second, name in ((running, batch, "batch"), (batch, running, "running")):
            if first is analysis:
                condition = f"With {name} statistics in batch norm"
                checks.append((condition, second.correlate(column), "it may depend on that choice"))
    return sentences + [
        f"{condition} r is {correlation}, so {consequence}."
        for condition, correlation, consequence in checks
        if correlation is not None and not correlation.confirms_sign(score.pearson.value)
    ]


def _describe_dominant_noise(results: Results) -> str:
    analysis = results.analysis
    if analysis.reliability is None or analysis.reliability >= MIN_RELIABILITY:
        return ""
    measure = analysis.measure
    return f"Most of the variation in {measure.label} is measurement noise; {measure.noise_advice}."


def _format_names(names: list[str]) -> str:
    return format_truncated_list((f"“{name}”" for name in names), _MAX_LISTED_NAMES)
