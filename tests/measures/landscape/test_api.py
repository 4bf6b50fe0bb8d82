import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_small_cnn, capture_model_state, compute_reference_surface, train_briefly
from torch import nn

import sharpscape

pytestmark = pytest.mark.usefixtures("device")


@torch.no_grad()
def compute_loss(model, data):
    return F.cross_entropy(model.eval()(data[0]), data[1]).item()


def flatten_parameters(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double().numpy()


@pytest.fixture
def checkpoints(images):
    """Copies of a network along its training."""
    model = build_small_cnn()
    return [copy.deepcopy(train_briefly(model, images, 4)) for _ in range(6)]


def test_landscape_matches_reference_surface_and_plane_sharpness(cnn, images):
    initial_state = capture_model_state(cnn)
    (plane,) = sharpscape.sharpness(cnn, images, planes=1).planes
    surface = sharpscape.landscape(cnn, images, radius=0.25, points=11, seed=plane.seed)
    assert capture_model_state(cnn) == initial_state
    np.testing.assert_allclose(surface.loss, compute_reference_surface(cnn, images, plane.seed), rtol=1e-4)
    assert surface.accuracy[5, 5] == (cnn.eval()(images[0]).argmax(1) == images[1]).double().mean()
    assert (surface.status, surface.stderr, surface.execution.path) == ("complete", None, "fast")
    maximum = surface.sharpness()
    assert (maximum.value, maximum.alpha, maximum.beta) == pytest.approx(
        (plane.value, plane.alpha, plane.beta), rel=1e-4
    )
    authors_value = sharpscape.sharpness(cnn, images, planes=1, variant="authors").value
    assert surface.sharpness(variant="authors").value == pytest.approx(authors_value, rel=1e-4)
    line = sharpscape.landscape(cnn, images, radius=0.25, points=11, seed=plane.seed, line=True)
    np.testing.assert_allclose(line.loss, surface.loss[:, 5], rtol=1e-5)


def test_landscape_stderr_has_nominal_coverage(images):
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 4))
    options = {
        "directions": sharpscape.directions(model),
        "points": 2,
        "loss": nn.CrossEntropyLoss(torch.arange(1.0, 5)),
    }
    expected = sharpscape.landscape(model, images, **options).loss
    samples = [sharpscape.landscape(model, images, examples=300, seed=seed, **options) for seed in range(200)]
    coverage = np.mean([abs(sample.loss - expected) < 1.96 * sample.stderr for sample in samples])
    assert 0.92 <= coverage <= 0.98


def test_directions_scale_unnormalized_draw_by_layer_norm(cnn):
    by_layer = sharpscape.directions(cnn, normalization="layer")[0]
    raw = sharpscape.directions(cnn, normalization="none")[0]
    weight = cnn[4].weight.detach()
    torch.testing.assert_close(by_layer["4.weight"], raw["4.weight"] * weight.norm() / raw["4.weight"].norm())
    assert raw["4.weight"].std() == pytest.approx(1, abs=0.15)


def test_landscape_perturbs_only_selected_layers(cnn, images):
    layer_directions = sharpscape.directions(cnn, layers=["4"])
    assert [name for name, tensor in layer_directions[0].items() if tensor.any()] == ["4.weight"]
    assert torch.equal(layer_directions[0]["4.weight"], sharpscape.directions(cnn)[0]["4.weight"])
    surfaces = [
        sharpscape.landscape(cnn, images, points=3, **options)
        for options in ({"layers": "4"}, {"directions": layer_directions})
    ]
    np.testing.assert_array_equal(surfaces[0].loss, surfaces[1].loss)


def test_landscape_interpolates_batch_statistics_between_checkpoints(checkpoints, images, tmp_path):
    first = checkpoints[0]
    last = checkpoints[-1]
    torch.save({"model": last.state_dict()}, tmp_path / "last.pt")
    initial_state = capture_model_state(first)
    line = sharpscape.landscape(first, images, toward=tmp_path / "last.pt")
    assert capture_model_state(first) == initial_state
    midpoint = build_small_cnn()
    midpoint.load_state_dict(
        {name: (value + last.state_dict()[name]) / 2 for name, value in first.state_dict().items()}
    )
    assert line.alphas[[5, 10, 15]] == pytest.approx([0, 0.5, 1])
    assert line.loss[[5, 10, 15]] == pytest.approx(
        [compute_loss(model, images) for model in (first, midpoint, last)], rel=1e-4
    )


def test_landscape_preserves_distances_between_three_checkpoints(checkpoints, images):
    models = checkpoints[0], checkpoints[2], checkpoints[5]
    surface = sharpscape.landscape(models[0], images, toward=models[1:], points=4)
    alpha, beta = surface.path[2]
    unit = np.linalg.norm(flatten_parameters(models[1]) - flatten_parameters(models[0]))
    assert np.hypot(alpha - 1, beta) * unit == pytest.approx(
        np.linalg.norm(flatten_parameters(models[2]) - flatten_parameters(models[1]))
    )
    exact = sharpscape.landscape(models[0], images, toward=models[1:], alphas=[0, 1, alpha], betas=[0, beta])
    assert exact.loss[[0, 1, 2], [0, 0, 1]] == pytest.approx(
        [compute_loss(model, images) for model in models], rel=1e-4
    )


def test_landscape_clamps_running_variance_beyond_checkpoints(cnn, images):
    other = copy.deepcopy(cnn)
    other[1].running_var *= 10
    other[8].bias.data += 1e-3
    assert sharpscape.landscape(cnn, images, toward=other).status == "complete"


def test_landscape_trajectory_matches_singular_value_decomposition(checkpoints, images):
    surface = sharpscape.landscape(checkpoints[-1], images, trajectory=checkpoints, points=5)
    points = np.array([flatten_parameters(model) for model in checkpoints])
    _, singular_values, axes = np.linalg.svd(points - points.mean(0), full_matrices=False)
    assert surface.explained == pytest.approx(singular_values[:2] ** 2 / (singular_values**2).sum(), rel=1e-5)
    path = (points - points[-1]) @ axes[:2].T
    np.testing.assert_allclose(surface.path, path * np.sign(path[0]), atol=1e-4)
    assert surface.loss[surface.alphas == 0, surface.betas == 0] == pytest.approx(
        compute_loss(checkpoints[-1], images), rel=1e-5
    )


def test_landscape_curvature_equals_eigenvalues_along_hessian_directions():
    inputs = torch.randn(100, 3) * torch.tensor([1.0, 5, 3])
    model = nn.Linear(3, 1, bias=False)
    data = inputs, model(inputs).detach()
    surface = sharpscape.landscape(model, data, directions="hessian", points=3, loss=nn.MSELoss())
    second, first = torch.linalg.eigvalsh(inputs.T @ inputs / 50)[1:].tolist()
    alpha, beta = surface.coordinates()
    np.testing.assert_allclose(surface.loss, (first * alpha**2 + second * beta**2) / 2, rtol=1e-3, atol=1e-6)


def test_landscape_reports_overflow_in_status_plot_and_files(tmp_path):
    def compute_exponential(model, batch):
        return model(batch[0]).exp()

    data = torch.ones(4, 2), torch.zeros(4)
    surface = sharpscape.landscape(
        nn.Linear(2, 1), data, radius=1000, points=5, batch_loss=compute_exponential
    )
    is_infinite = np.isinf(surface.loss)
    assert (surface.status, is_infinite.any(), is_infinite.all()) == ("overflow", True, False)
    (markers,) = surface.plot().axes[0].lines
    assert len(markers.get_xdata()) == is_infinite.sum()
    for name in ("surface.json", "surface.h5"):
        surface.save(tmp_path / name)
        np.testing.assert_array_equal(sharpscape.Surface.load(tmp_path / name).loss, surface.loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points": 10_000}, "points must be .* 501, got 10000"),
        ({"radius": 0}, "radius must be greater than 0, got 0"),
        ({"alphas": [1, 0]}, "increasing order"),
        ({"layers": "40"}, "did you mean '4'"),
        ({"directions": "hesian"}, "did you mean 'hessian'"),
        ({"directions": [{"0.weight": torch.ones(3)}]}, "does not fit the model.*0.weight"),
        ({"directions": "hessian", "trajectory": []}, "in one way"),
        ({"directions": "hessian", "normalization": "layer"}, "only to random directions"),
        ({"toward": "absent.pt"}, "absent.pt does not exist"),
        ({"out": "surface.png"}, "out must be a .json file"),
    ],
)
def test_landscape_rejects_invalid_argument(cnn, images, options, message):
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.landscape(cnn, images, **options)


def test_line_toward_checkpoint_has_barrier_of_double_well(tmp_path):
    """The loss (w² − 1)² + 0.1 · w has the barrier 1 between w = −1 and 1, since a linear term has none."""

    def compute_loss(model, batch):
        return ((model.weight**2 - 1) ** 2 + 0.1 * model.weight).flatten().expand(len(batch[0]))

    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(-1)
    options = {
        "data": (torch.ones(4, 1), torch.ones(4)),
        "toward": {"weight": torch.ones(1, 1)},
        "batch_loss": compute_loss,
    }
    line = sharpscape.landscape(model, **options, out=tmp_path / "line.json")
    assert line.barrier == line.to_dict()["barrier"] == pytest.approx(1)
    assert "barrier between the model and the checkpoint is 1." in str(
        sharpscape.Surface.load(tmp_path / "line.json")
    )
    assert sharpscape.landscape(model, **options, alphas=[0, 0.4, 0.8]).barrier is None
