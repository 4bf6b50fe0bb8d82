"""The folds of a cross-validation: those that the data lists, or else new ones of whole groups."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.tasks.datasets.manifests.tables import ManifestRow

_NO_FOLD = 0  # of an item of a seen domain whose `fold` is empty, which is never tested on


def list_fold_names(rows: Sequence[ManifestRow]) -> list[str]:
    """Return the values of the field `fold`, with numbers in their order."""
    names = {row.get("fold", "") for row in rows} - {""}
    return sorted(names, key=lambda name: (len(name), name))


def assign_folds(
    rows: Sequence[ManifestRow], units: Mapping[str, str], fold_count: int, unseen_domains: set[str]
) -> dict[str, int]:
    """Map each path to its fold, counted from 1. `units` names the sets of paths that must share a fold."""
    names = list_fold_names(rows)
    if not names:
        return _cut_folds(rows, units, fold_count)
    if len(names) != fold_count:
        raise InputError(
            f"data.folds is {fold_count}, but the data has {len(names)} folds of its own "
            f"({format_truncated_list(names)}); set folds = {len(names)}"
        )
    numbers = {name: number for number, name in enumerate(names, 1)}
    folds = {row["path"]: numbers.get(row.get("fold", ""), _NO_FOLD) for row in rows}
    unlisted_rows = [row for row in rows if row.get("domain") in unseen_domains and not row.get("fold")]
    return folds | (_cut_folds(unlisted_rows, units, fold_count) if unlisted_rows else {})


def _cut_folds(rows: Sequence[ManifestRow], units: Mapping[str, str], fold_count: int) -> dict[str, int]:
    """Give each unit, the largest first, to the fold that has the fewest items of its classes and domains.

    Ties follow a hash of the units' names, so the result depends on no seed or machine.
    """
    strata_by_unit: dict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
    for row in rows:
        strata_by_unit[units[row["path"]]][row["label"], row.get("domain")] += 1
    if len(strata_by_unit) < fold_count:
        raise InputError(
            f"data.folds is {fold_count}, but the data has only {len(strata_by_unit)} groups; use fewer folds"
        )
    stratum_counts: list[Counter[tuple[str, str | None]]] = [Counter() for _ in range(fold_count)]
    fold_sizes = [0] * fold_count
    unit_folds = {}
    ordered_units = sorted(
        strata_by_unit, key=lambda unit: (-strata_by_unit[unit].total(), compute_fingerprint(["fold", unit]))
    )
    for unit in ordered_units:
        strata = strata_by_unit[unit]
        overlaps = [sum(counts[key] * count for key, count in strata.items()) for counts in stratum_counts]
        _, _, index = min(zip(overlaps, fold_sizes, range(fold_count), strict=True))
        stratum_counts[index].update(strata)
        fold_sizes[index] += strata.total()
        unit_folds[unit] = index + 1
    return {row["path"]: unit_folds[units[row["path"]]] for row in rows}
