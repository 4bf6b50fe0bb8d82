import math

import numpy as np
import pytest
from scipy import stats

from sharpscape.core.statistics import estimate_ratio, get_t_critical_value


def test_t_critical_value_matches_table():
    assert get_t_critical_value(4) == pytest.approx(2.776, abs=1e-3)


def test_estimate_ratio_gives_standard_error_of_mean_for_equal_weights():
    losses = np.array([1.0, 2.0, 6.0])
    assert estimate_ratio(2 * losses, np.full(3, 2.0)) == pytest.approx((3.0, stats.sem(losses)))


def test_estimate_ratio_has_no_standard_error_for_single_draw():
    assert estimate_ratio(np.array([3.0]), np.array([2.0])) == pytest.approx((1.5, math.nan), nan_ok=True)
