"""On the quadratic loss (w − m)ᵀ A (w − m) / 2, every measure has a closed form."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import sharpscape

pytestmark = pytest.mark.usefixtures("device")

WEIGHTS = torch.tensor([2.0, -0.5, 1.0, 3.0], dtype=torch.float64)
DIAGONAL = torch.diag(torch.tensor([1.0, 8, 2, 0.1], dtype=torch.float64))
COUPLED = DIAGONAL + 0.5 * torch.outer(WEIGHTS.sign(), WEIGHTS.sign())
RISE_AT_UNIT_RHO = float(WEIGHTS @ DIAGONAL @ WEIGHTS) / 2


def build_quadratic_problem(matrix, minimum=WEIGHTS, scales=None):
    """Return the model, data and loss as keywords. Each example's loss is the quadratic times its scale."""
    model = nn.ParameterList([WEIGHTS.clone()])
    if scales is None:
        scales = torch.ones(8)

    def compute_losses(model, batch):
        offset = model[0] - minimum.to(model[0].device)
        return batch[0] * (offset @ matrix.to(offset.device) @ offset) / 2

    return {"model": model, "data": (scales, scales), "batch_loss": compute_losses}


def test_adaptive_sharpness_finds_corner_of_box():
    result = sharpscape.adaptive_sharpness(**build_quadratic_problem(DIAGONAL), rho=0.1)
    assert result.value == pytest.approx(0.1**2 * RISE_AT_UNIT_RHO)


def test_adaptive_sharpness_finds_top_eigenvector_in_l2_ball():
    top_eigenvalue = torch.linalg.eigvalsh(WEIGHTS.abs()[:, None] * COUPLED * WEIGHTS.abs())[-1].item()
    result = sharpscape.adaptive_sharpness(**build_quadratic_problem(COUPLED), rho=0.3, norm="l2")
    assert result.value == pytest.approx(0.3**2 * top_eigenvalue / 2, rel=1e-4)


def test_adaptive_sharpness_finds_maximum_inside_box():
    result = sharpscape.adaptive_sharpness(**build_quadratic_problem(-DIAGONAL, WEIGHTS * 1.03), rho=0.1)
    assert result.value == pytest.approx(0.03**2 * RISE_AT_UNIT_RHO, rel=1e-3)


def test_keskar_sharpness_matches_closed_form():
    center_loss = float(DIAGONAL.sum()) / 2
    max_loss = float(DIAGONAL.diag() @ (1 + 0.01 * (WEIGHTS.abs() + 1)) ** 2) / 2
    result = sharpscape.keskar_sharpness(**build_quadratic_problem(DIAGONAL, WEIGHTS - 1), epsilon=0.01)
    assert result.center_loss == pytest.approx(center_loss)
    assert result.value == pytest.approx(100 * (max_loss - center_loss) / (1 + center_loss))


@pytest.mark.parametrize(
    ("minimum", "options"),
    [(WEIGHTS - 1, {"case": "average", "draws": 40}), (WEIGHTS, {"steps": 1, "examples": 256})],
    ids=["average", "worst"],
)
def test_adaptive_sharpness_interval_has_nominal_coverage(minimum, options):
    scales = torch.randn(20_000).exp()
    problem = build_quadratic_problem(DIAGONAL, minimum, scales)
    expected = 0.1**2 * RISE_AT_UNIT_RHO * scales.mean().item()
    results = [
        sharpscape.adaptive_sharpness(**problem, rho=0.1, group_size=32, seed=seed, **options)
        for seed in range(150)
    ]
    assert np.mean([result.value for result in results]) == pytest.approx(expected, rel=0.04)
    assert (
        0.89 <= np.mean([result.interval[0] <= expected <= result.interval[1] for result in results]) < 0.995
    )


def rescale_layers(cnn):
    """Return a copy that computes the same function: ReLU and batch norm commute with a positive scale."""
    rescaled = copy.deepcopy(cnn)
    for parameter in rescaled[5].parameters():
        parameter.data *= 8
    rescaled[8].weight.data /= 8
    for tensor in (rescaled[0].weight, rescaled[0].bias, rescaled[1].running_mean):
        tensor.data *= 4
    rescaled[1].running_var.data *= 16
    rescaled[1].eps *= 16
    return rescaled


@pytest.mark.parametrize(
    ("function_name", "options", "is_invariant"),
    [
        ("sharpness", {"planes": 2}, True),
        ("adaptive_sharpness", {"steps": 3}, True),
        ("adaptive_sharpness", {"steps": 3, "norm": "l2"}, True),
        ("adaptive_sharpness", {"case": "average", "draws": 5}, True),
        ("keskar_sharpness", {"steps": 3}, False),
    ],
)
def test_measure_has_documented_invariance_to_layer_scale(cnn, images, function_name, options, is_invariant):
    rescaled = rescale_layers(cnn)
    torch.testing.assert_close(rescaled.eval()(images[0]), cnn.eval()(images[0]))
    compute_measure = getattr(sharpscape, function_name)
    original_value = compute_measure(cnn, images, **options).value
    rescaled_value = compute_measure(rescaled, images, **options).value
    assert original_value > 0
    assert (original_value == pytest.approx(rescaled_value, rel=1e-3)) == is_invariant


@pytest.mark.parametrize("normalize_logits", [True, False])
def test_adaptive_sharpness_is_invariant_to_logit_scale_only_if_normalized(cnn, images, normalize_logits):
    rescaled = copy.deepcopy(cnn)
    for parameter in rescaled[8].parameters():
        parameter.data *= 4
    original_value, rescaled_value = (
        sharpscape.adaptive_sharpness(model, images, steps=2, normalize_logits=normalize_logits).value
        for model in (cnn, rescaled)
    )
    assert (original_value == pytest.approx(rescaled_value, rel=1e-3)) == normalize_logits


def test_adaptive_sharpness_reports_overflow_as_status():
    problem = build_quadratic_problem(DIAGONAL)
    problem["batch_loss"] = lambda model, batch: batch[0] * model[0].sum().exp()
    result = sharpscape.adaptive_sharpness(**problem, rho=1000)
    assert (result.status, result.value) == ("overflow", np.inf)


def test_adaptive_sharpness_divides_centered_logits_by_their_l2_norm(cnn, images):
    def compute_normalized_loss(logits, targets):
        centered = logits - logits.mean(1, keepdim=True)
        return nn.functional.cross_entropy(
            centered / centered.norm(dim=1, keepdim=True), targets, reduction="none"
        )

    options = {"steps": 3, "rho": 0.02}
    expected = sharpscape.adaptive_sharpness(cnn, images, loss=compute_normalized_loss, **options)
    result = sharpscape.adaptive_sharpness(cnn, images, normalize_logits="l2", **options)
    assert (result.value, result.center_loss) == pytest.approx(
        (expected.value, expected.center_loss), rel=1e-3
    )
