"""`estimate_cost` against the evaluations that the measures count."""

import pytest

import sharpscape
from sharpscape.measures import costs
from sharpscape.measures.hessian.measure import HessianMeasure
from sharpscape.measures.landscape.measure import LandscapeMeasure
from sharpscape.measures.neighborhood import measure as neighborhood_measures
from sharpscape.measures.neighborhood.measure import AdaptiveMeasure, KeskarMeasure
from sharpscape.measures.sharpness.measure import SharpnessMeasure


@pytest.mark.parametrize(
    ("measure", "function_name"),
    [
        (AdaptiveMeasure(steps=3), "adaptive_sharpness"),
        (AdaptiveMeasure(case="average", draws=5), "adaptive_sharpness"),
        (KeskarMeasure(steps=3, examples=300), "keskar_sharpness"),
        (SharpnessMeasure(planes=6, examples=64, batch_norm="batch"), "sharpness"),
    ],
)
def test_estimate_matches_evaluations_at_unit_costs(cnn, images, monkeypatch, measure, function_name):
    monkeypatch.setattr(neighborhood_measures, "GRADIENT_COST", 1)
    monkeypatch.setitem(costs.FORWARD_COSTS, "batch", 1)
    result = getattr(sharpscape, function_name)(cnn, images, **measure.get_options())
    assert 1 / 1.5 < measure.estimate_cost(len(images[1])) / result.evaluations < 1.5


def test_landscape_estimate_counts_points_and_sample():
    assert LandscapeMeasure(points=5).estimate_cost(100) == 25 * 100
    assert LandscapeMeasure(points=5, line=True, examples=40).estimate_cost(100) == 5 * 40


def test_hessian_estimate_counts_passes_of_density():
    difference = HessianMeasure(density=True).estimate_cost(10) - HessianMeasure().estimate_cost(10)
    assert difference == 2 * 50 * 10 * costs.HESSIAN_PRODUCT_COST
