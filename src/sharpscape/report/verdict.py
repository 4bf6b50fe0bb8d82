"""The three sentences with which a report opens. They claim no more than the statistics support."""

from sharpscape.report.correlation import MIN_POINT_COUNT
from sharpscape.report.ranking import Evidence, Ranking
from sharpscape.report.tables import Results
from sharpscape.report.variables import MeasureColumn, capitalize_first


def build_verdict(results: Results) -> list[str]:
    """Say whether the primary measure predicts the main target, beats its rivals and selects well."""
    if not results.rankings:
        return ["No run has a test result, so there is nothing to predict."]
    ranking = results.rankings[0]
    if ranking.primary_evidence is None:
        return [describe_prediction(ranking)]
    return [describe_prediction(ranking), _describe_best_rival(ranking), _describe_selection(ranking)]


def describe_prediction(ranking: Ranking) -> str:
    """Say whether the primary measure predicts the target of `ranking`."""
    measure = ranking.analysis.measure
    target = ranking.target
    evidence = ranking.primary_evidence
    if evidence is None:
        if len(ranking.analysis.average_by_configuration(target.column)) < MIN_POINT_COUNT:
            reason = f"that needs at least {MIN_POINT_COUNT} configurations"
        else:
            reason = "one of the two does not vary"
        return f"{measure.heading} cannot be correlated with {target.label}: {reason}."
    correlation = f"r is {evidence.pearson} over {evidence.pearson.count} configurations"
    if evidence.is_predictor:
        predicate = target.format_predicate(is_higher=evidence.pearson.value > 0)
        return f"{capitalize_first(measure.higher_models)} {predicate}: {correlation}."
    if measure.column == target.component:
        return f"{measure.heading} is a term of {target.label}, so it cannot predict it: {correlation}."
    if evidence.pearson.is_significant:
        correlation += ", which an outlier or chance could give among this report's tests"
    return f"The study cannot tell whether {measure.label} predicts {target.label}: {correlation}."


def _describe_best_rival(ranking: Ranking) -> str:
    comparison = ranking.rival_comparison
    primary = ranking.primary_evidence
    rival = _get_best_rival(ranking)
    if comparison is None or primary is None or rival is None:
        return f"There is no rival measure to compare {ranking.analysis.measure.label} with."
    label = primary.measure.label
    difference = comparison.difference
    if difference.low > 0 and primary.is_predictor:
        outcome = f"{label} does better"
    elif difference.high < 0 and rival.is_predictor:
        outcome = f"{label} does worse"
    else:
        outcome = f"{label} is not shown to do better or worse"
    subject = (
        f"The best of {comparison.rival_count} rivals" if comparison.rival_count > 1 else "Its one rival"
    )
    predicate = "predicts it with" if rival.is_predictor else "has"
    return (
        f"{subject}, {rival.measure.qualified_label}, {predicate} r = {rival.pearson.value:+z.2f}, "
        f"and {outcome}: the difference in |r| is {difference}."
    )


def _describe_selection(ranking: Ranking) -> str:
    measure = ranking.analysis.measure
    target = ranking.target
    regret = ranking.scores[measure.column].regret
    if regret is None or ranking.random_regret is None:
        label = measure.label if measure.is_higher_better is None else target.label
        return (
            f"The regret of selecting by it is unknown without a direction for {label}; "
            "a table gives one with --higher-is-better or --lower-is-better."
        )
    clauses = [
        f"Selecting the configuration with {_describe_choice(measure)} loses "
        f"{target.format_difference(regret)} against the best one"
    ]
    rival = _get_best_rival(ranking)
    rival_regret = ranking.scores[rival.measure.column].regret if rival else None
    if rival is not None and rival_regret is not None:
        clauses.append(f"{_describe_choice(rival.measure)} loses {target.format_difference(rival_regret)}")
    return f"{', '.join(clauses)}, and a random choice {target.format_difference(ranking.random_regret)}."


def _describe_choice(measure: MeasureColumn) -> str:
    return f"the {'highest' if measure.is_higher_better else 'lowest'} {measure.label}"


def _get_best_rival(ranking: Ranking) -> Evidence | None:
    return ranking.evidence.get(ranking.rival_comparison.rival) if ranking.rival_comparison else None
