"""Paired differences between Pearson correlations that share a variable, with the interval of Zou (2007)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sharpscape.core.arrays import Floats
from sharpscape.report.correlation import (
    TAIL_PROBABILITY,
    Correlation,
    PearsonFit,
    can_correlate,
    compute_coefficient,
    fit_pearson,
)
from sharpscape.storage.serialization import declare_keys

_MAX_MAGNITUDE = 1 - 1e-9  # a correlation beyond this is perfect up to rounding


@declare_keys("rival", "difference", "rival_count")
@dataclass(frozen=True)
class RivalComparison:
    """A measure's |r| with a target minus that of the best of `rival_count` rivals.

    Attributes:
        rival: The column of the rival with the largest |r|.
        difference: The difference, with an interval that holds whichever rival is truly the best.
        rival_count: The number of rivals that were compared.
    """

    rival: str
    difference: Correlation
    rival_count: int


@dataclass(frozen=True)
class _CorrelationPair:
    first: PearsonFit
    second: PearsonFit
    dependence: float  # the correlation between the two estimates

    def subtract(self, tail_probability: float = TAIL_PROBABILITY) -> Correlation:
        first = self.first.compute_interval(tail_probability)
        second = self.second.compute_interval(tail_probability)
        return _subtract_intervals(first, second, self.dependence)


def compute_correlation_difference(x: ArrayLike, y1: ArrayLike, y2: ArrayLike) -> Correlation | None:
    """Return Pearson's r of `x` and `y1` minus that of `x` and `y2`."""
    pair = _fit_pair(np.array([x, y1, y2], dtype=float))
    return pair.subtract() if pair else None


def compare_with_best_rival(samples: Mapping[str, Floats]) -> RivalComparison | None:
    """Compare a measure with the rival that correlates best with a target.

    The difference is the minimum over the rivals, so each bound is the minimum of their bounds. The lower
    one needs no correction: it lies below that of the truly best rival. The upper one has Bonferroni's.

    Args:
        samples: For each rival, the rows (target, measure, rival) over the points that have all three.

    Returns:
        None if no rival can be compared.
    """
    pairs = {}
    for rival, variables in samples.items():
        pair = _fit_pair(_orient_to_first_row(variables)) if can_correlate(variables) else None
        if pair is not None:
            pairs[rival] = pair
    if not pairs:
        return None
    differences = {rival: pair.subtract() for rival, pair in pairs.items()}
    best_rival = min(differences, key=lambda rival: differences[rival].value)
    best = differences[best_rival]
    low = min(difference.low for difference in differences.values())
    high = min(pair.subtract(TAIL_PROBABILITY / len(pairs)).high for pair in pairs.values())
    difference = Correlation(best.value, max(low, -1.0), min(high, 1.0), best.count)
    return RivalComparison(best_rival, difference, len(pairs))


def _orient_to_first_row(variables: Floats) -> Floats:
    """Negate the rows that correlate negatively with the first, so that each r equals its |r|."""
    return np.array([-row if compute_coefficient(variables[0], row) < 0 else row for row in variables])


def _fit_pair(variables: Floats) -> _CorrelationPair | None:
    """Correlate the first of three rows with each of the others."""
    first = fit_pearson(variables[0], variables[1])
    second = fit_pearson(variables[0], variables[2])
    if first is None or second is None:
        return None
    r1 = first.value
    r2 = second.value
    if max(abs(r1), abs(r2)) > _MAX_MAGNITUDE:
        return _CorrelationPair(first, second, 0.0)
    r12 = compute_coefficient(variables[1], variables[2])
    dependence = ((r12 - r1 * r2 / 2) * (1 - r1**2 - r2**2 - r12**2) + r12**3) / ((1 - r1**2) * (1 - r2**2))
    # That formula assumes normal data, and the jackknife does not. The lower value gives the wider interval.
    replicates = np.array([first.leave_one_out_z_values, second.leave_one_out_z_values])
    if can_correlate(replicates):
        dependence = min(dependence, compute_coefficient(*replicates))
    return _CorrelationPair(first, second, dependence)


def _subtract_intervals(first: Correlation, second: Correlation, dependence: float) -> Correlation:
    def combine_margins(margin1: float, margin2: float) -> float:
        return math.sqrt(max(margin1**2 + margin2**2 - 2 * dependence * margin1 * margin2, 0))

    difference = first.value - second.value
    low = difference - combine_margins(first.value - first.low, second.high - second.value)
    high = difference + combine_margins(first.high - first.value, second.value - second.low)
    return Correlation(difference, low, high, first.count)
