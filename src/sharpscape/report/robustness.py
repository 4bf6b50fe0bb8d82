"""Effective robustness (Taori et al. 2020): OOD accuracy beyond what ID accuracy predicts."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import special, stats

from sharpscape.core.arrays import Floats
from sharpscape.report.correlation import can_correlate


@dataclass(frozen=True)
class ProbitLine:
    """The least-squares line of probit OOD accuracy on probit ID accuracy.

    `id_count` is the number of ID test examples, or None if it is not known.
    """

    slope: float
    intercept: float
    r_squared: float
    id_count: int | None

    @classmethod
    def fit(
        cls, id_accuracy: pd.Series, ood_accuracy: pd.Series, id_count: int | None, ood_count: int | None
    ) -> Self | None:
        """Fit the models whose probits are finite. Returns None if they are too few, or all equal."""
        probits = np.array(
            [_compute_probits(id_accuracy, id_count), _compute_probits(ood_accuracy, ood_count)]
        )
        probits = probits[:, np.isfinite(probits).all(axis=0)]
        if not can_correlate(probits):
            return None
        line = stats.linregress(*probits)
        return cls(float(line.slope), float(line.intercept), float(line.rvalue**2), id_count)

    def compute_robustness(self, id_accuracy: pd.Series, ood_accuracy: pd.Series) -> pd.Series:
        probits = _compute_probits(id_accuracy, self.id_count)
        return ood_accuracy - special.ndtr(self.intercept + self.slope * probits)


def _compute_probits(accuracy: pd.Series, example_count: int | None) -> Floats:
    """Keep each accuracy half an example away from 0 and 1. Without `example_count` those give infinity."""
    margin = 0.5 / example_count if example_count else 0
    return special.ndtri(accuracy.to_numpy(float).clip(margin, 1 - margin))
