"""The values of the page's template, which only formats them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from sharpscape.report.correlation import Correlation, compute_correlation
from sharpscape.report.findings import list_details, list_leaks
from sharpscape.report.measure_plots import MAX_PLOTTED_MEASURE_COUNT
from sharpscape.report.ranking import MAIN_TARGET_LEVEL, OTHER_TARGETS_LEVEL
from sharpscape.report.sharpness import SHARPNESS, find_saturated_runs, summarize_sampling
from sharpscape.report.sparklines import build_sparkline
from sharpscape.report.summary import format_summary_table, list_log_losses
from sharpscape.report.tables import Results
from sharpscape.report.variables import has_values
from sharpscape.report.verdict import build_verdict
from sharpscape.report.verdict_warnings import list_warnings
from sharpscape.results.data_description import describe_data

_MAX_MEASURES_PER_TABLE = 8  # columns that fit the page beside the names of runs


class BatchNormComparison(NamedTuple):
    """How sharpness with running statistics relates to sharpness with batch statistics."""

    median_ratio: float  # over runs, of the former to the latter
    spearman: Correlation | None  # over configurations


def build_page_values(results: Results, figure_uris: Mapping[str, str]) -> dict[str, Any]:
    study = results.record
    analysis = results.analysis
    is_sharpness = analysis.measure.column == SHARPNESS.column
    return {
        "title": results.title,
        "study": study,
        "analysis": analysis,
        "measure": analysis.measure,
        "metric": results.metric,
        "is_sharpness": is_sharpness,
        "sampling": summarize_sampling(study) if study and is_sharpness else None,
        "unseen_domains": results.unseen_domains,
        "example_noun": results.example_noun,
        "configuration_count": results.table["configuration"].nunique(),
        "verdict": build_verdict(results),
        "warnings": list_leaks(results) + list_warnings(results),
        "details": list_details(results),
        "rankings": [ranking for ranking in results.rankings if ranking.scores],
        "main_target_level": MAIN_TARGET_LEVEL,
        "other_targets_level": OTHER_TARGETS_LEVEL,
        "batch_norm_analyses": results.batch_norm_analyses,
        "batch_norm_comparison": _compare_batch_norm(results),
        "figures": figure_uris,
        "has_unplotted_measures": len(results.requested_analyses) > MAX_PLOTTED_MEASURE_COUNT,
        "max_plotted_measure_count": MAX_PLOTTED_MEASURE_COUNT,
        "has_plane_sd": has_values(analysis.usable_runs, analysis.measure.plane_sd_column),
        "has_saturated_runs": find_saturated_runs(results.table).any(),
        "has_groups": results.predictions.has_groups,
        "summary": format_summary_table(results),
        "log_losses": list_log_losses(results),
        "measure_batches": list(
            itertools.batched(results.other_measures, _MAX_MEASURES_PER_TABLE, strict=False)
        ),
        "runs": results.table.to_dict("records"),
        "groups": results.groups.to_dict("records"),
        "sparklines": [
            build_sparkline(results.table["name"][row_index], run.history, run.diagnosis)
            for row_index, run in enumerate(results.run_records)
            if run.history and run.diagnosis
        ],
        "data_description": describe_data(study) if study else [],
    }


def _compare_batch_norm(results: Results) -> BatchNormComparison | None:
    if results.batch_norm_analyses is None:
        return None
    running, batch = (analysis.measure.column for analysis in results.batch_norm_analyses)
    runs = results.analysis.usable_runs
    means = results.analysis.average_by_configuration(running, batch)
    return BatchNormComparison(
        (runs[running] / runs[batch]).median(), compute_correlation(means[running], means[batch], "spearman")
    )
