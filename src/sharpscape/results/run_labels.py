"""A run's name and outcome, in a few words."""

from collections.abc import Sequence

from sharpscape.results.data_summary import MetricSummary
from sharpscape.results.schema import FOLD_FACTOR, RunRecord
from sharpscape.storage.csv_reading import normalize_heading
from sharpscape.storage.serialization import Record

TUNED = "tuned"  # the value of a factor that the tuner chooses

# What precedes a factor's value in a run's name. Any other factor's prefix is its own name.
_FACTOR_PREFIXES = {
    "network": "",
    "model": "",
    "optimizer": "",
    "learning_rate": "lr ",
    "batch_size": "batch ",
    "schedule": "",
    "weights": "",
    "checkpoint": "",
    "weight_decay": "decay ",
}


def build_run_names(run_factors: Sequence[Record]) -> list[str]:
    """Name each run by the factors that vary between the runs, with the seed and the fold last."""
    all_keys = dict.fromkeys(key for factors in run_factors for key in factors)
    varying_keys = [key for key in all_keys if _count_levels(run_factors, key) > 1]
    keys = sorted(varying_keys, key=lambda key: (key == FOLD_FACTOR, key == "seed")) or ["network"]
    return [_format_run_name(factors, keys) for factors in run_factors]


def describe_run(run: RunRecord, metric: MetricSummary | None) -> str:
    """Describe the outcome of a run that did not fail."""
    if run.status != "trained":
        return f"diverged in epoch {run.diagnosis.since}" if run.diagnosis else "no learning rate was found"
    parts = []
    if run.sharpness is not None:
        parts.append(f"sharpness {run.sharpness.value:.4g}")
    if run.id_accuracy is not None:
        parts.append(f"ID {format_score(run.id_accuracy, metric)}")
    if run.ood_accuracy is not None:
        parts.append(f"OOD {format_score(run.ood_accuracy, metric)}")
    return ", ".join(parts)


def format_score(value: float, metric: MetricSummary | None) -> str:
    """Format an accuracy, or a value of the study's metric."""
    return f"{value:.1%}" if metric is None else f"{value:.4g}"


def _count_levels(run_factors: Sequence[Record], key: str) -> int:
    return len({repr(factors.get(key)) for factors in run_factors if not _is_implied(factors, key)})


def _format_run_name(factors: Record, keys: Sequence[str]) -> str:
    parts = []
    for key in keys:
        if key in factors and not _is_implied(factors, key):
            prefix = _FACTOR_PREFIXES.get(normalize_heading(key), f"{key} ")
            parts.append(f"{prefix}{factors[key]}")
    return ", ".join(filter(None, parts)) or "default"


def _is_implied(factors: Record, key: str) -> bool:
    """Whether the factor is tuned because the schedule is. Such a run is named by its schedule alone."""
    return key != "schedule" and factors.get("schedule") == TUNED and factors.get(key) == TUNED
