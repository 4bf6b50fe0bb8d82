from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import sharpscape


def build_result(values, first_seed=0):
    """Return a result with these plane values, and only the fields that `compare` reads."""
    mean = values.mean()
    planes = [
        SimpleNamespace(seed=seed, deviation=value - mean) for seed, value in enumerate(values, first_seed)
    ]
    arguments = dict.fromkeys(field.name for field in fields(sharpscape.Sharpness))
    arguments |= {
        "value": mean,
        "planes": planes,
        "interval": (0, 1),
        "variant": "standard",
        "choice_error": 0.0,
    }
    return sharpscape.Sharpness(**arguments)


@pytest.fixture
def correlated_values():
    first, noise = np.random.default_rng(0).normal(50, 10, (2, 15))
    return first, first + noise / 10


def test_compare_gives_paired_t_interval_for_shared_planes(correlated_values):
    first, second = correlated_values
    difference = sharpscape.compare(build_result(first), build_result(second))
    assert difference.interval == pytest.approx(stats.ttest_rel(first, second).confidence_interval())
    assert (difference.shared_planes, difference.significant) == (15, True)
    assert difference.verdict() == "The second is sharper"


def test_compare_gives_welch_interval_without_shared_planes(correlated_values):
    first, second = correlated_values
    difference = sharpscape.compare(build_result(first), build_result(second[:9], first_seed=100))
    expected = stats.ttest_ind(first, second[:9], equal_var=False).confidence_interval()
    assert difference.interval == pytest.approx(expected)


@pytest.mark.parametrize(("first_count", "second_count"), [(12, 40), (30, 33), (3, 20)])
def test_compare_has_nominal_coverage_with_partly_shared_planes(first_count, second_count):
    generator = np.random.default_rng(0)
    is_covered = []
    for _ in range(1000):
        shared, first_noise, second_noise = generator.standard_normal((3, max(first_count, second_count)))
        first = 50 + 10 * shared + 3 * first_noise
        second = 45 + 8 * shared + 3 * second_noise
        difference = sharpscape.compare(
            build_result(first[:first_count]), build_result(second[:second_count])
        )
        is_covered.append(difference.interval[0] <= 5 <= difference.interval[1])
    assert 0.93 <= np.mean(is_covered) <= 0.985


def test_compare_gives_zero_for_identical_results(cnn, images):
    result = sharpscape.sharpness(cnn, images, planes=3)
    assert sharpscape.compare(result, result).interval == (0, 0)


def test_compare_rejects_result_without_interval(cnn, images):
    result = sharpscape.sharpness(cnn, images, planes=1, examples=16)
    with pytest.raises(sharpscape.InputError, match="at least two planes"):
        sharpscape.compare(build_result(np.arange(3.0)), result)
