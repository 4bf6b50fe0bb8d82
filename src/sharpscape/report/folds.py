"""Cross-validation: a configuration's test results, pooled over its folds."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np

from sharpscape.results.data_summary import DataSummary
from sharpscape.results.schema import FOLD_FACTOR, RunRecord, StudyRecord

type DomainValues = Mapping[str, float]


def get_fold_name(study: StudyRecord, run: RunRecord) -> str | None:
    """Return None unless the study is cross-validated."""
    return str(run.factors.get(FOLD_FACTOR)) if study.folds else None


def get_run_data(study: StudyRecord, run: RunRecord) -> DataSummary:
    """Return the splits that `run` was trained and tested on."""
    return study.folds.get(get_fold_name(study, run) or "", study.data)


def is_in_test_set(data: DataSummary, domain: str, is_unseen: bool) -> bool:
    """Return whether `domain` counts for the OOD or the ID result. A validation domain counts for neither."""
    if is_unseen or domain in data.unseen_domains:
        return is_unseen and domain in data.unseen_domains
    return domain in data.train_domain_sizes or not data.train_domain_sizes


def has_all_folds(study: StudyRecord, runs: Sequence[RunRecord]) -> bool:
    return not study.folds or {get_fold_name(study, run) for run in runs} >= study.folds.keys()


def compute_run_weights(study: StudyRecord, runs: Sequence[RunRecord]) -> list[float]:
    """Return weights that sum to 1 over the runs, or seeds, of each fold."""
    fold_names = [get_fold_name(study, run) for run in runs]
    return [1 / fold_names.count(name) for name in fold_names]


def pool_domains(
    study: StudyRecord,
    runs: Sequence[RunRecord],
    get_values: Callable[[RunRecord], DomainValues],
    is_unseen: bool | None = None,
) -> dict[str, float]:
    """Average each domain's value over `runs`, with each fold weighted by its number of test examples.

    `is_unseen` selects the OOD or the ID domains; None keeps all.
    """
    samples = defaultdict(list)
    for run, run_weight in zip(runs, compute_run_weights(study, runs), strict=True):
        data = get_run_data(study, run)
        for domain, value in get_values(run).items():
            if is_unseen is None or is_in_test_set(data, domain, is_unseen):
                example_count = data.test_domain_sizes.get(domain) or data.split_sizes["test"]
                samples[domain].append((value, run_weight * example_count))
    pooled = {}
    for domain, pairs in samples.items():
        values, weights = np.transpose(pairs)
        pooled[domain] = float(values @ weights / weights.sum())
    return pooled


def pool_test_set(
    study: StudyRecord,
    runs: Sequence[RunRecord],
    get_values: Callable[[RunRecord], DomainValues],
    is_unseen: bool,
) -> float:
    """Return the unweighted mean of the pooled OOD or ID domains, or NaN if there is none."""
    values = pool_domains(study, runs, get_values, is_unseen).values()
    return fmean(values) if values else math.nan
