"""What the results show beyond the verdict, in sentences that claim no more than the statistics support."""

import math

from sharpscape.core.errors import format_truncated_list
from sharpscape.report.analysis import MIN_RELIABILITY, Analysis
from sharpscape.report.ranking import Ranking
from sharpscape.report.sharpness import find_sharpness_caveats
from sharpscape.report.tables import Results
from sharpscape.report.variables import BALANCED_ACCURACIES
from sharpscape.report.verdict import build_verdict, describe_prediction
from sharpscape.report.verdict_warnings import describe_runs, describe_test_noise, list_warnings
from sharpscape.results.data_description import list_data_warnings
from sharpscape.results.leakage import describe_leakage

# Empirical thresholds for mentioning something in the findings.
_MIN_FITTED_ACCURACY = 0.95  # training accuracy below which a run has not fitted its data
_MAX_CLASS_SIZE_RATIO = 1.5  # test examples of the largest class over those of the smallest

_MAX_LISTED_FACTOR_PAIRS = 4  # in one sentence, to keep it short


def build_findings(results: Results) -> list[str]:
    """Return all of the report's sentences. Leakage comes first, since it makes every accuracy too high."""
    return [*list_leaks(results), *build_verdict(results), *list_warnings(results), *list_details(results)]


def list_leaks(results: Results) -> list[str]:
    return describe_leakage(results.record.data) if results.record else []


def list_details(results: Results) -> list[str]:
    """Return the sentences on the other targets, the data and the runs."""
    analysis = results.analysis
    sentences = [_describe_predictors(results)]
    other_rankings = [ranking for ranking in results.rankings[1:] if ranking.primary_evidence]
    sentences += map(_describe_other_target, other_rankings)
    sentences += [_describe_target_difference(results), _describe_noise(analysis)]
    sentences += [describe_test_noise(results, ranking.target) for ranking in other_rankings]
    sentences += [
        _describe_confounding(analysis),
        _describe_means(results),
        _describe_class_imbalance(results),
    ]
    if results.record:
        sentences += list_data_warnings(results.record)
        sentences += _list_run_caveats(results)
    return [sentence for sentence in sentences if sentence]


def _describe_predictors(results: Results) -> str:
    """Name the other measures that predict the main target."""
    if not results.rankings:
        return ""
    ranking = results.rankings[0]
    predictors = [
        f"{evidence.measure.qualified_label}, r = {evidence.pearson.value:+z.2f}"
        for evidence in ranking.evidence.values()
        if evidence.is_predictor and evidence is not ranking.primary_evidence
    ]
    if not predictors:
        return ""
    return f"Of the other measures, these predict {ranking.target.label}: {'; '.join(predictors)}."


def _describe_other_target(ranking: Ranking) -> str:
    analysis = ranking.analysis
    evidence = ranking.primary_evidence
    text = describe_prediction(ranking)
    if evidence is None or not evidence.is_predictor or not analysis.control_factors:
        return text
    partial = analysis.correlate(ranking.target.column, is_partial=True)
    if partial is None:
        return f"{text} The grid is too small to say the same {analysis.control_condition}."
    doubt = "" if partial.confirms_sign(evidence.pearson.value) else ", so it may only reflect those choices"
    return f"{text} {analysis.control_condition.capitalize()} it is {partial}{doubt}."


def _describe_target_difference(results: Results) -> str:
    difference = results.analysis.target_difference
    if difference is None:
        return ""
    first, second = results.analysis.targets
    evidence = [ranking.primary_evidence for ranking in results.rankings if ranking.target in (first, second)]
    if difference.is_significant and any(item and item.is_predictor for item in evidence):
        comparison = "higher" if difference.value > 0 else "lower"
        verdict = f"The correlation is {comparison} on {second.test_set} than on {first.test_set}"
    else:
        verdict = "The study cannot tell the correlations on seen and unseen domains apart"
    return f"{verdict}: OOD minus ID is {difference}."


def _describe_noise(analysis: Analysis) -> str:
    if analysis.reliability is None or analysis.reliability < MIN_RELIABILITY:
        return ""
    if not any(map(analysis.correlate, analysis.target_columns)):
        return ""
    attenuation = 1 - math.sqrt(analysis.reliability)
    amount = f"about {attenuation:.0%}" if attenuation >= 0.01 else "less than 1%"
    return f"Measurement noise in {analysis.measure.label} weakens the correlations by {amount}."


def _describe_confounding(analysis: Analysis) -> str:
    if not analysis.confounded_pairs:
        return ""
    pairs = [f"{first} with {second}".replace("_", " ") for first, second, _ in analysis.confounded_pairs]
    pair_list = format_truncated_list(pairs, _MAX_LISTED_FACTOR_PAIRS)
    return f"The grid confounds {pair_list}, so their effects cannot be fully told apart."


def _describe_means(results: Results) -> str:
    analysis = results.analysis
    if analysis.usable_runs.empty or not analysis.targets:
        return ""
    means = [format(analysis.get_mean(target.column), target.format_spec) for target in analysis.targets]
    if len(means) == 1:
        return f"Mean {analysis.targets[0].label} is {means[0]}."
    return f"Mean {results.metric.label} is {means[0]} on seen domains and {means[1]} on unseen ones."


def _describe_class_imbalance(results: Results) -> str:
    analysis = results.analysis
    if results.record is None or not results.metric.is_accuracy or analysis.usable_runs.empty:
        return ""
    class_sizes = results.record.data.test_class_sizes.values()
    if max(class_sizes, default=0) <= _MAX_CLASS_SIZE_RATIO * min(class_sizes, default=0):
        return ""
    clauses = []
    for target in analysis.targets:
        column = BALANCED_ACCURACIES[target.column]
        clause = f"{analysis.get_mean(column):.1%} on {target.test_set}"
        pearson = analysis.correlate(column)
        if pearson is not None:
            clause += f", where r with {analysis.measure.label} is {pearson}"
        clauses.append(clause)
    return f"The classes are unequal. Balanced accuracy is {'; and '.join(clauses)}." if clauses else ""


def _list_run_caveats(results: Results) -> list[str]:
    runs = results.analysis.usable_runs
    runs_by_caveat = find_sharpness_caveats(runs)
    if results.metric.is_accuracy:
        caveat = (
            f"classify under {_MIN_FITTED_ACCURACY:.0%} of their training {results.example_noun} correctly, "
            "so they have not fitted them"
        )
        runs_by_caveat[caveat] = runs[runs[results.metric.train_column] < _MIN_FITTED_ACCURACY]
    sentences = [describe_runs(rows, len(results.table), caveat) for caveat, rows in runs_by_caveat.items()]
    if results.predictions.unreadable_count:
        sentences.append(
            f"The predictions of {results.predictions.unreadable_count} runs are missing or modified, so "
            "they have no accuracy interval and no part in the confusion matrix."
        )
    return sentences
