import copy
import itertools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from curvlinops import HessianLinearOperator
from helpers import SequenceModel, capture_model_state
from scipy.sparse.linalg import eigsh
from torch import nn

import sharpscape
from sharpscape.core.progress import ignore_progress
from sharpscape.data.sources import as_examples
from sharpscape.engine import autograd
from sharpscape.engine.factory import create_engine
from sharpscape.losses.adapters import LossSpec
from sharpscape.measures.hessian.trace import estimate_trace

pytestmark = pytest.mark.usefixtures("device")


def compute_dense_hessian(model, data, criterion=F.cross_entropy):
    """Return the Hessian in float64, and the parameter name of each row."""
    model = copy.deepcopy(model).double().eval()
    parameters = dict(model.named_parameters())
    sizes = [parameter.numel() for parameter in parameters.values()]

    def compute_loss(vector):
        parts = zip(parameters, vector.split(sizes), strict=True)
        weights = {name: part.view_as(parameters[name]) for name, part in parts}
        return criterion(torch.func.functional_call(model, weights, data[0].double()), data[1])

    center = nn.utils.parameters_to_vector(parameters.values()).detach()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        matrix = torch.autograd.functional.hessian(compute_loss, center).numpy()
    return matrix, np.repeat(list(parameters), sizes)


@pytest.fixture
def small_data(images):
    return images[0][:51], images[1][:51]


def test_hessian_matches_dense_matrix(cnn, small_data):
    class_weights = torch.tensor([1.0, 3, 0.5, 2])
    matrix, row_names = compute_dense_hessian(cnn, small_data, nn.CrossEntropyLoss(class_weights.double()))
    spectrum = np.linalg.eigvalsh(matrix)[::-1]
    loss = nn.CrossEntropyLoss(class_weights)
    result = sharpscape.hessian(cnn, small_data, top=3, density=True, loss=loss, batch_size=25)

    assert result.status == "converged"
    assert result.eigenvalues == pytest.approx(spectrum[:3], rel=1e-3)
    for value, residual, tensors in zip(
        result.eigenvalues, result.residuals, result.eigenvectors, strict=True
    ):
        vector = torch.cat([tensor.flatten() for tensor in tensors.values()]).numpy()
        assert residual == pytest.approx(np.linalg.norm(matrix @ vector - value * vector), abs=1e-4 * value)
        assert residual <= 0.01 * value

    assert abs(result.trace - np.trace(matrix)) < 3 * result.trace_stderr < 0.16 * result.trace
    assert sum(layer.value for layer in result.layers.values()) == pytest.approx(result.trace)
    for name, layer in result.layers.items():
        expected_trace = np.diag(matrix)[np.char.startswith(row_names, f"{name}.")].sum()
        assert abs(layer.value - expected_trace) < 4 * layer.stderr

    nodes = np.array(result.density.nodes)
    weights = np.array(result.density.weights)
    assert (nodes[0], nodes[-1], weights.sum()) == pytest.approx((spectrum[-1], spectrum[0], 1), rel=1e-2)
    for threshold in spectrum[0] * np.array([0.01, 0.1]):
        assert weights[nodes > threshold].sum() == pytest.approx((spectrum > threshold).mean(), abs=0.025)
    assert json.loads(json.dumps(result.to_dict()))["layers"]["0"]["value"] == result.layers["0"].value


def test_eigenvalues_match_curvlinops(cnn, images):
    parameters = list(cnn.eval().parameters())
    operator = HessianLinearOperator(cnn, nn.CrossEntropyLoss(), parameters, [images]).to_scipy()
    expected = eigsh(operator, 2, which="LA", tol=1e-4)[0][::-1]
    result = sharpscape.hessian(cnn, images, top=2, trace=False)
    assert result.eigenvalues == pytest.approx(expected, rel=1e-3)


def test_eigenvalues_match_dense_matrix_for_any_convolution_and_layers():
    model = nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 0), groups=2),
        nn.BatchNorm2d(4, affine=False),
        nn.Tanh(),
        nn.Conv2d(4, 2, 2, dilation=2, bias=False),
        nn.Tanh(),
        nn.Conv2d(2, 2, 3, padding="same"),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    model[1].running_mean.normal_()
    data = torch.randn(9, 2, 7, 4), torch.randint(3, (9,))
    matrix, row_names = compute_dense_hessian(model, data)
    for layers, prefix in ((None, ""), ("3", "3."), ([3], "3."), ("0.*", "0.")):
        rows = np.char.startswith(row_names, prefix)
        expected = np.linalg.eigvalsh(matrix[rows][:, rows])[::-1][:2]
        result = sharpscape.hessian(model, data, top=2, trace=False, layers=layers, tolerance=1e-4)
        assert result.eigenvalues == pytest.approx(expected, rel=1e-4)


def test_eigenvalue_matches_finite_differences_for_sequence_model():
    """The model has an LSTM, attention and weight norm, and tied, frozen and unused weights."""
    model = SequenceModel().requires_grad_(False)
    data = torch.randn(5, 3, 6), torch.randint(3, (5,))
    result = sharpscape.hessian(model, data, trace=False)

    def compute_loss(step):
        perturbed_model = copy.deepcopy(model).double().eval()
        for name, parameter in perturbed_model.named_parameters():
            parameter += step * result.eigenvectors[0][name].double()
        return F.cross_entropy(perturbed_model(data[0].double()), data[1]).item()

    curvature = (compute_loss(1e-5) - 2 * compute_loss(0) + compute_loss(-1e-5)) / 1e-10
    assert result.eigenvalues[0] == pytest.approx(curvature, rel=1e-4)
    # The tolerance is wide because autograd's Hessian of weight norm is wrong.
    matrix, _ = compute_dense_hessian(model, data)
    assert result.eigenvalues[0] == pytest.approx(np.linalg.eigvalsh(matrix)[-1], rel=0.05)


def test_hessian_finds_each_copy_of_repeated_eigenvalue():
    inputs = torch.randn(200, 12) * torch.arange(1, 13)
    spectrum = torch.linalg.eigvalsh(2 * inputs.T @ inputs / 200 / 2).flip(0)
    model = nn.Linear(12, 2, bias=False)
    result = sharpscape.hessian(model, (inputs, torch.randn(200, 2)), top=4, loss=nn.MSELoss())
    assert result.eigenvalues == pytest.approx(spectrum[[0, 0, 1, 1]].tolist(), rel=1e-3)


@pytest.mark.parametrize("graph_count", [0, 2, 9])
def test_hessian_is_independent_of_cached_graph_count(cnn, images, monkeypatch, graph_count):
    options = {"examples": 70, "batch_size": 16, "trace": False}
    expected = sharpscape.hessian(cnn, images, **options)
    used_bytes = itertools.count()  # so that each batch's graph takes one byte
    monkeypatch.setattr(autograd, "get_used_bytes", lambda device: next(used_bytes))
    monkeypatch.setattr(autograd, "get_spare_bytes", lambda device: graph_count + 1)
    result = sharpscape.hessian(cnn, images, **options)
    assert result.eigenvalues == pytest.approx(expected.eigenvalues, rel=1e-5)
    assert result.evaluations == expected.evaluations


def test_trace_interval_has_nominal_coverage():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    data = torch.randn(24, 4), torch.arange(24) % 3
    matrix, _ = compute_dense_hessian(model, data)
    is_covered = []
    # One session for all seeds, since inspecting the model and finding an eigenvalue are not under test.
    with create_engine(model, as_examples(data), LossSpec(), "cpu", "float32", batch_size=8) as session:
        engine = autograd.AutogradEngine(session)
        for seed in range(120):
            generator = torch.Generator().manual_seed(seed)
            trace, _ = estimate_trace(engine, np.arange(24), generator, 0.2, ignore_progress)
            is_covered.append(trace.interval[0] <= np.trace(matrix) <= trace.interval[1])
    assert 0.89 <= np.mean(is_covered) < 0.995


def test_hessian_reports_sample_size(cnn, images):
    result = sharpscape.hessian(cnn, images, examples=40, trace=False)
    assert (result.examples, result.of_examples, result.trace) == (40, 601, None)
    assert "a sample of 40 of 601" in str(result)


def test_hessian_is_zero_for_linear_loss(small_data):
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 1))
    result = sharpscape.hessian(
        model, small_data, density=True, batch_loss=lambda model, batch: model(batch[0])
    )
    assert (result.status, result.eigenvalues, result.trace) == ("converged", (0,), 0)
    assert set(result.density.nodes) == {0}


def test_hessian_reports_divergence_as_status(small_data):
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 4))
    model[1].weight.data[0, 0] = torch.nan
    assert sharpscape.hessian(model, small_data).status == "diverged"


@pytest.mark.parametrize("function_name", ["hessian", "adaptive_sharpness", "keskar_sharpness"])
def test_measure_restores_model_in_inference_mode(cnn, small_data, function_name):
    F.cross_entropy(cnn(small_data[0]), small_data[1]).backward()
    cnn[0].requires_grad_(False)
    expected_state = capture_model_state(cnn)
    with torch.inference_mode():
        getattr(sharpscape, function_name)(cnn, small_data)
    assert capture_model_state(cnn) == expected_state


@pytest.mark.expects_fallback("batch_size")
def test_hessian_halves_batch_size_when_out_of_memory(cnn, images):
    def compute_losses(model, batch):
        if len(batch[1]) > 100 and torch.is_grad_enabled():
            raise RuntimeError("CUDA out of memory")
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    result = sharpscape.hessian(cnn, images, trace=False, batch_loss=compute_losses)
    assert result.execution.batch_size == 64
    assert {fallback.kind for fallback in result.execution.fallbacks} == {"batch_size"}
    expected = sharpscape.hessian(cnn, images, trace=False)
    assert result.eigenvalues == pytest.approx(expected.eigenvalues, rel=1e-4)


def test_hessian_names_operator_without_second_derivative():
    model = nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, 2))
    with pytest.raises(sharpscape.InputError, match="cannot differentiate.*embedding_bag"):
        sharpscape.hessian(model, (torch.randint(9, (8, 3)), torch.randint(2, (8,))))


def test_hessian_plot_shows_eigenvalues_and_layer_traces(cnn, small_data, tmp_path):
    result = sharpscape.hessian(cnn, small_data, top=2, trace_tolerance=0.5)
    spectrum_axes, layer_axes = result.plot(tmp_path / "hessian.pdf").axes
    assert [bar.get_height() for bar in spectrum_axes.patches] == list(result.eigenvalues)
    assert [bar.get_width() for bar in layer_axes.patches] == [
        layer.value for layer in result.layers.values()
    ]
    assert "<img" in result._repr_html_()


class OnceDifferentiableSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        ctx.save_for_backward(inputs)
        return inputs.square()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad_output):
        return 2 * ctx.saved_tensors[0] * grad_output


@pytest.fixture
def mlp_and_data():
    model = nn.Sequential(nn.Linear(3, 3), nn.Hardsigmoid(), nn.Linear(3, 2))
    return model, (torch.randn(9, 3), torch.arange(9) % 2)


@pytest.mark.parametrize(
    ("transform", "message"),
    [(torch.detach, "no gradient.*0.weight"), (OnceDifferentiableSquare.apply, "once_differentiable")],
)
def test_hessian_rejects_derivatives_hidden_from_autograd(mlp_and_data, transform, message):
    model, data = mlp_and_data
    model[1].register_forward_hook(lambda module, inputs, output: transform(output))
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.hessian(model, data)


def test_hessian_accepts_detached_layer_outside_layers(mlp_and_data):
    model, data = mlp_and_data
    full_eigenvalue = sharpscape.hessian(model, data, trace=False).eigenvalues[0]
    model[1].register_forward_hook(lambda module, inputs, output: output.detach())
    assert 0 < sharpscape.hessian(model, data, layers="2").eigenvalues[0] < full_eigenvalue


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 101}, "top must be .* 100, got 101"),
        ({"top": 30}, "30 eigenvalues were requested, but there are 20 parameters"),
        ({"trace_tolerance": 10}, "trace_tolerance must be a fraction from 0.001"),
        ({"examples": 1}, "examples must be .* 2, got 1"),
    ],
)
def test_hessian_rejects_invalid_option(mlp_and_data, options, message):
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.hessian(*mlp_and_data, **options)
