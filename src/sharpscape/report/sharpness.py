"""What the report knows of ε-sharpness, its default primary measure, beyond a value and an error."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sharpscape.report.variables import MeasureColumn
from sharpscape.results.schema import RunRecord, SharpnessSummary, StudyRecord
from sharpscape.storage.serialization import Record, decode_float

SHARPNESS = MeasureColumn(
    column="sharpness",
    label="sharpness",
    axis_label="ε-sharpness",
    higher_models="sharper models",
    lower_models="flatter models",
    extreme_titles=("Flattest", "Sharpest"),
    noise_advice="lower the tolerance",
    is_higher_better=False,
)
SATURATION_MARK = "†"  # after the name of a run whose loss at the maxima is above chance level

_COLUMN_PATTERN = re.compile(r"sharpness_(\d.*)")  # of a further section: its radius, then its options
_BATCH_OPTION = "batch"
_RADIUS_MANTISSAS = (5, 2.5, 1)  # a suggested radius is one of these times a power of ten
_MAX_RADIUS_RATIO = 0.5  # of a suggested radius to the current one

# Column of results.csv and groups.csv → attribute of SharpnessSummary.
_FLOAT_COLUMNS = {
    SHARPNESS.column: "value",
    SHARPNESS.stderr_column: "stderr",
    "sharpness_low": "low",
    "sharpness_high": "high",
    "center_loss": "center_loss",
    "center_accuracy": "center_accuracy",
    "peak_loss": "peak_loss",
    "peak_accuracy": "peak_accuracy",
}
_OTHER_COLUMNS = {
    "planes": "plane_count",
    "sharpness_status": "status",
    "saturated": "saturated",
    "lower_point_found": "lower_point_found",
}


class SamplingSummary(NamedTuple):
    """How the maxima of a study's runs were sampled, for its methods paragraph."""

    run_counts: dict[str, int]  # by "sampled" and "raced"; a resumed run may count for both
    total_count: int
    uses_fragility: bool
    corrected_count: int  # runs whose scores were computed in low precision


def summarize_sampling(study: StudyRecord) -> SamplingSummary:
    settings = study.primary_settings
    # Release 0.1.0 stored no method, and had one for all samples.
    default_methods = ["all"] if settings.get("planes") and not settings.get("examples") else ["raced"]
    methods = [
        set(run.primary_result.get("sampling", default_methods)) for run in study.runs if run.primary_result
    ]
    run_counts = Counter(
        sampled=sum(bool(run_methods & {"uniform", "fragility"}) for run_methods in methods),
        raced=sum("raced" in run_methods for run_methods in methods),
    )
    return SamplingSummary(
        run_counts=+run_counts,
        total_count=len(methods),
        uses_fragility=any("fragility" in run_methods for run_methods in methods),
        corrected_count=sum("rounding_correction" in (run.primary_result or {}) for run in study.runs),
    )


def build_sharpness_columns(summary: SharpnessSummary | None) -> dict[str, Any]:
    """Return the cells of one row. They are all empty for a run that was not measured."""
    if summary is None:
        return dict.fromkeys(_FLOAT_COLUMNS, math.nan) | dict.fromkeys(_OTHER_COLUMNS)
    cells = {}
    for column, attribute in _FLOAT_COLUMNS.items():
        value = getattr(summary, attribute)
        cells[column] = math.nan if value is None else value
    return cells | {column: getattr(summary, attribute) for column, attribute in _OTHER_COLUMNS.items()}


def build_plane_sd_column(run: RunRecord) -> dict[str, float]:
    """Return the cell of the standard deviation between the planes of a run."""
    planes = (run.primary_result or {}).get("planes", ())
    values = np.array([decode_float(plane.get("value")) for plane in planes], float)
    is_defined = len(values) > 1 and np.isfinite(values).all()
    return {SHARPNESS.plane_sd_column: float(values.std(ddof=1)) if is_defined else math.nan}


def describe_primary_sharpness(settings: Record) -> MeasureColumn:
    if settings.get("batch_norm") != _BATCH_OPTION:
        return SHARPNESS
    suffix = " (batch statistics)"
    return replace(SHARPNESS, label=SHARPNESS.label + suffix, axis_label=SHARPNESS.axis_label + suffix)


def find_batch_norm_pair(primary_settings: Record, columns: Sequence[str]) -> tuple[str, str] | None:
    """Return the first two columns of sharpness that differ only in `batch_norm`: "running", then "batch"."""
    options_by_column = {}
    for column in columns:
        match = _COLUMN_PATTERN.fullmatch(column)
        if column == SHARPNESS.column:
            options_by_column[column] = _list_column_options(primary_settings)
        elif match:
            options_by_column[column] = set(match[1].split("_"))
    for (running_column, running_options), (batch_column, batch_options) in itertools.permutations(
        options_by_column.items(), 2
    ):
        if _BATCH_OPTION not in running_options and batch_options == running_options | {_BATCH_OPTION}:
            return running_column, batch_column
    return None


def _list_column_options(settings: Record) -> set[str]:
    """Return the parts of the name that a further section with `settings` would give its column."""
    is_set_by_option = {
        f"{settings.get('radius', math.nan):g}": True,
        "authors": settings.get("variant") == "authors",
        "partial": settings.get("layers") or settings.get("trainable_only"),
        _BATCH_OPTION: settings.get("batch_norm") == _BATCH_OPTION,
    }
    return {option for option, is_set in is_set_by_option.items() if is_set}


def find_saturated_runs(runs: pd.DataFrame) -> pd.Series:
    """Return, for each row, whether the loss at the maxima is above chance level."""
    return runs.reindex(columns=["saturated"])["saturated"].eq(True)


def suggest_radius(radius: float, saturated_runs: Sequence[RunRecord]) -> float | None:
    """Return a round radius at which a convex loss stays below chance level in all `saturated_runs`.

    Returns None if their losses are above chance level even at the trained weights.
    """
    ratios = []
    for run in saturated_runs:
        result = run.primary_result or {}
        center, chance, peak = (
            float(result.get(key) or 0) for key in ("center_loss", "chance_loss", "peak_loss")
        )
        if center < chance <= peak < math.inf:
            ratios.append((chance - center) / (peak - center))
    if not ratios:
        return None
    limit = radius * min(*ratios, _MAX_RADIUS_RATIO)
    power = 10 ** math.floor(math.log10(limit))
    return next((mantissa * power for mantissa in _RADIUS_MANTISSAS if mantissa * power <= limit), power)


def find_sharpness_caveats(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Map each caveat, which completes "3 of 8 runs ...", to the rows of `runs` that it applies to."""
    flags = runs.reindex(columns=list(_OTHER_COLUMNS))
    return {
        "have a lower point nearby, as is usual short of convergence; their values still hold": runs[
            flags["lower_point_found"].eq(True)
        ],
        "have a value of 0 only because the selected parameters do not affect the loss": runs[
            flags["sharpness_status"].eq("no_effect")
        ],
        "stopped short of the requested precision": runs[
            flags["sharpness_status"].isin(["out_of_time", "plane_limit"])
        ],
    }
