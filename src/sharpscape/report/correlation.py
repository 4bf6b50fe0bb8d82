"""Correlation coefficients with their 95% confidence intervals."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import linalg, optimize, stats
from scipy.special import ndtri

from sharpscape.core.arrays import Floats, Indices
from sharpscape.storage.serialization import declare_keys

type CorrelationMethod = Literal["pearson", "spearman", "kendall"]

METHODS: tuple[CorrelationMethod, ...] = ("pearson", "spearman", "kendall")
MIN_POINT_COUNT = 4  # the variance of Fisher's z is 1 / (n − 3)
TAIL_PROBABILITY = 0.025  # on each side of a 95% confidence interval

_KENDALL_VARIANCE_FACTOR = 0.437  # of Bonett and Wright (2000), in the variance of Fisher's z for tau
# Relative differences below these are rounding errors: in the inputs, and after a least-squares fit.
_INPUT_TOLERANCE = 1e-12
_FIT_TOLERANCE = 1e-9
_MAX_PEARSON_MAGNITUDE = 1 - _INPUT_TOLERANCE  # keeps Fisher's z finite


@declare_keys("value", "low", "high", "count")
@dataclass(frozen=True)
class Correlation:
    """A coefficient over `count` points, with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float
    count: int

    @property
    def is_significant(self) -> bool:
        return not self.low <= 0 <= self.high

    def confirms_sign(self, value: float) -> bool:
        """Return whether the whole interval has the sign of `value`."""
        return self.is_significant and self.value * value > 0

    def __str__(self) -> str:
        return f"{self.value:+z.2f} (95% CI {self.low:+z.2f} to {self.high:+z.2f})"


class _Residuals(NamedTuple):
    """Two variables after a least-squares fit on what is held fixed."""

    values: Floats  # (2, points)
    leverages: Floats
    effective_count: int  # the number of points less that of the fitted slopes


@dataclass(frozen=True)
class PearsonFit:
    """Pearson's r, with its value when each point in turn is left out."""

    value: float
    leave_one_out_values: Floats
    effective_count: int
    nonnormality: float  # the sum of both variables' squared skewness and positive excess kurtosis

    def compute_interval(self, tail_probability: float = TAIL_PROBABILITY) -> Correlation:
        """Return the values ρ that a test on Fisher's z accepts, with a variance that allows for skew.

        The variance is (1 + ρ² · `nonnormality`) / (n − 3). It is Fisher's for normal data, and at ρ = 0,
        where that holds for any distribution. If y is linear in x, the asymptotic factor of ρ² is a quarter
        of the excess kurtosis of x; the larger one here is empirical, since samples understate kurtosis.
        """
        fisher_margin = _compute_normal_margin(1 / (self.effective_count - 3), tail_probability)
        z = math.atanh(min(abs(self.value), _MAX_PEARSON_MAGNITUDE))

        def compute_excess_distance(bound: float) -> float:
            return abs(z - bound) - fisher_margin * math.sqrt(1 + self.nonnormality * math.tanh(bound) ** 2)

        max_distance = 2 * fisher_margin * math.sqrt(1 + self.nonnormality)
        low_bracket = (0, z) if z > fisher_margin else (-max_distance, 0)
        bounds = [
            math.tanh(optimize.brentq(compute_excess_distance, *bracket))
            for bracket in (low_bracket, (z, z + max_distance))
        ]
        low, high = bounds if self.value >= 0 else (-bounds[1], -bounds[0])
        count = len(self.leave_one_out_values)
        return Correlation(self.value, min(low, self.value), max(high, self.value), count)

    @property
    def leave_one_out_z_values(self) -> Floats:
        return np.arctanh(self.leave_one_out_values.clip(-_MAX_PEARSON_MAGNITUDE, _MAX_PEARSON_MAGNITUDE))


def compute_correlation(
    x: ArrayLike,
    y: ArrayLike,
    method: CorrelationMethod = "pearson",
    fixed_factors: pd.DataFrame | None = None,
) -> Correlation | None:
    """Correlate `x` with `y`. The interval is Fisher's, with Bonett and Wright's (2000) variances for ranks.

    Args:
        x: A value for each point.
        y: A value for each point.
        method: The coefficient.
        fixed_factors: A row of categorical factors for each point. The result is then the partial
            correlation: that of the least-squares residuals on the factors' levels or, for Kendall's tau,
            over the pairs of points that agree in all factors.

    Returns:
        None if there are too few points, or if a variable is constant.
    """
    variables = np.array([x, y], dtype=float)
    if not can_correlate(variables):
        return None
    if method == "kendall":
        return _compute_kendall_tau(variables, fixed_factors)
    if method == "spearman":
        variables = stats.rankdata(variables, axis=1)
    residuals = _compute_residuals(variables, encode_factors(fixed_factors))
    if residuals is None:
        return None

    value = compute_coefficient(*residuals.values)
    effective_count = residuals.effective_count
    if method == "spearman":
        variance = (1 + value**2 / 2) / (effective_count - 3)
        # A few points are often in perfect order by chance, so use the nearest imperfect order.
        max_magnitude = 1 - 12 / (effective_count**3 - effective_count)
    else:
        variance = 1 / (effective_count - 3)
        max_magnitude = _MAX_PEARSON_MAGNITUDE
    return _add_interval(value, _compute_normal_margin(variance), max_magnitude, variables.shape[1])


def fit_pearson(x: ArrayLike, y: ArrayLike, covariates: Floats | None = None) -> PearsonFit | None:
    """Correlate `x` with `y`, with the columns of `covariates` held fixed.

    Returns None if there are too few points, or if a variable is constant.
    """
    variables = np.array([x, y], dtype=float)
    residuals = _compute_residuals(variables, covariates) if can_correlate(variables) else None
    if residuals is None:
        return None
    first, second = residuals.values
    products = np.array([first * second, first**2, second**2])
    totals = products.sum(axis=1, keepdims=True)
    # Refitting without a point lowers each sum of products by the point's product over 1 − its leverage.
    remaining = totals - products / np.maximum(1 - residuals.leverages, _FIT_TOLERANCE)
    # A variable that is constant without one point leaves no correlation.
    has_variance = (remaining[1:] > _INPUT_TOLERANCE * totals[1:]).all(axis=0)
    leave_one_out_values = np.divide(
        remaining[0],
        np.sqrt(np.abs(remaining[1] * remaining[2])),
        out=np.zeros(len(first)),
        where=has_variance,
    )
    value = compute_coefficient(*residuals.values)
    nonnormality = _compute_nonnormality(residuals.values)
    return PearsonFit(value, leave_one_out_values.clip(-1, 1), residuals.effective_count, nonnormality)


def _compute_nonnormality(centered: Floats) -> float:
    """Sum the rows' bias-corrected moments. SciPy's functions take longer than the rest of the fit."""
    count = centered.shape[1]
    standardized = centered / centered.std(axis=1, keepdims=True)
    squared_skewness = (standardized**3).mean(axis=1) ** 2 * count * (count - 1) / (count - 2) ** 2
    kurtosis = ((count + 1) * (standardized**4).mean(axis=1) - 3 * (count - 1)) * (count - 1)
    return float((squared_skewness + kurtosis.clip(0) / ((count - 2) * (count - 3))).sum())


def compute_coefficient(x: Floats, y: Floats) -> float:
    """Return Pearson's r of two variables that are not constant."""
    return float(np.corrcoef(x, y).flat[1])


def can_correlate(variables: Floats) -> bool:
    """Return whether the rows of `variables` have enough points, and none is constant up to rounding."""
    if variables.shape[1] < MIN_POINT_COUNT:
        return False
    return bool((np.ptp(variables, axis=1) > _INPUT_TOLERANCE * np.abs(variables).max(axis=1)).all())


def encode_factors(factors: pd.DataFrame | None) -> Floats | None:
    """Return a dummy variable for each level of each factor, or None if there is no factor."""
    if factors is None or factors.columns.empty:
        return None
    codes = [pd.factorize(levels, use_na_sentinel=False)[0] for _, levels in factors.items()]
    return np.column_stack([np.eye(levels.max(initial=0) + 1)[levels] for levels in codes])


def _compute_residuals(variables: Floats, covariates: Floats | None) -> _Residuals | None:
    point_count = variables.shape[1]
    centered = variables - variables.mean(axis=1, keepdims=True)
    if covariates is None:
        return _Residuals(centered, np.full(point_count, 1 / point_count), point_count)
    basis = linalg.orth(covariates - covariates.mean(axis=0), rcond=_FIT_TOLERANCE)
    values = centered - centered @ basis @ basis.T
    effective_count = point_count - basis.shape[1]
    if effective_count < MIN_POINT_COUNT or (values.std(1) <= _FIT_TOLERANCE * variables.std(1)).any():
        return None
    return _Residuals(values, 1 / point_count + (basis**2).sum(axis=1), effective_count)


def _compute_kendall_tau(variables: Floats, factors: pd.DataFrame | None) -> Correlation | None:
    """Compute tau-b over the pairs of points within each stratum, a combination of the factors' levels."""
    point_count = variables.shape[1]
    strata = find_strata(pd.DataFrame(index=range(point_count)) if factors is None else factors)
    is_same_stratum = strata[:, None] == strata
    signs = [np.sign(values[:, None] - values).astype(np.int8) * is_same_stratum for values in variables]
    untied_count_product = math.prod(int(np.count_nonzero(variable_signs)) for variable_signs in signs)
    stratum_sizes = np.bincount(strata)
    degrees_of_freedom = point_count - len(stratum_sizes)
    if degrees_of_freedom < MIN_POINT_COUNT or not untied_count_product:
        return None

    value = float((signs[0] * signs[1]).sum()) / math.sqrt(untied_count_product)
    # Small strata make tau noisier than their total suggests. Its variance under independence includes that.
    pair_count = (stratum_sizes * (stratum_sizes - 1)).sum() / 2
    null_variance = (stratum_sizes * (stratum_sizes - 1) * (2 * stratum_sizes + 5)).sum() / 18 / pair_count**2
    variance = max(_KENDALL_VARIANCE_FACTOR / (degrees_of_freedom - 3), null_variance)
    return _add_interval(value, _compute_normal_margin(variance), 1 - 2 / pair_count, point_count)


def find_strata(factors: pd.DataFrame) -> Indices:
    """Number the distinct rows of `factors` from 0. Without columns, all rows are equal."""
    strata = np.zeros(len(factors), np.intp)
    for _, levels in factors.items():
        strata = pd.factorize(strata * len(factors) + pd.factorize(levels, use_na_sentinel=False)[0])[0]
    return strata


def _compute_normal_margin(variance: float, tail_probability: float = TAIL_PROBABILITY) -> float:
    return float(ndtri(1 - tail_probability)) * math.sqrt(variance)


def _add_interval(value: float, margin: float, max_magnitude: float, count: int) -> Correlation:
    """`margin` is that of Fisher's z. `value` is clipped to ±`max_magnitude`, so that z is finite."""
    z = math.atanh(max(-max_magnitude, min(value, max_magnitude)))
    return Correlation(value, min(math.tanh(z - margin), value), max(math.tanh(z + margin), value), count)


def compute_reliability(values: ArrayLike, standard_errors: ArrayLike) -> float | None:
    """Return the fraction of the variance between `values` that is not measurement noise.

    Noise multiplies a correlation by about the square root of this fraction.
    """
    observed = np.asarray(values, float)
    noise_variances = np.asarray(standard_errors, float) ** 2
    if len(observed) < MIN_POINT_COUNT or np.isnan(noise_variances).any() or not observed.var():
        return None
    return max(1 - float(noise_variances.mean() / observed.var(ddof=1)), 0.0)


def compute_cramers_v(first: pd.Series, second: pd.Series) -> float:
    """Return 0 if two factors are fully crossed, and 1 if one determines the other."""
    contingency_table = pd.crosstab(first.astype(str), second.astype(str))
    return float(stats.contingency.association(contingency_table.to_numpy()))
