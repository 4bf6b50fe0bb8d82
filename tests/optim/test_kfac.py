import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from curvlinops import KFACLinearOperator
from torch import nn

import sharpscape
from sharpscape import KFAC, InputError
from sharpscape.optim import kfac_factors
from sharpscape.tasks.audio.models import cnn10


def take_step(model, inputs, targets, optimizer, criterion=F.cross_entropy):
    optimizer.zero_grad()
    criterion(model(inputs), targets).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("likelihood", "criterion"),
    [
        ("categorical", nn.CrossEntropyLoss()),
        ("gaussian", nn.MSELoss()),
        ("bernoulli", nn.BCEWithLogitsLoss()),
    ],
)
def test_kfac_factors_match_curvlinops(likelihood, criterion):
    model = nn.Sequential(nn.Conv2d(2, 3, 2, stride=2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 3))
    inputs = torch.randn(16, 2, 4, 4)
    targets = torch.randint(3, (16,)) if likelihood == "categorical" else torch.zeros(16, 3)
    optimizer = KFAC(model, 0, likelihood=likelihood)
    # Many copies of the batch reduce the noise of the sampled labels.
    take_step(model, inputs.repeat(500, 1, 1, 1), torch.cat([targets] * 500), optimizer, criterion)
    optimizer.close()
    model[1].inplace = False
    options = {"fisher_type": "type-2", "separate_weight_and_bias": False}
    for layer in (model[0], model[3]):
        reference = KFACLinearOperator(
            model.eval(), criterion, [layer.weight, layer.bias], [(inputs, targets)], **options
        )
        weight_count = layer.weight.numel()
        weight_indices = torch.arange(weight_count).view(3, -1)
        bias_indices = weight_count + torch.arange(3)[:, None]
        order = torch.cat([weight_indices, bias_indices], 1).flatten()
        expected = (reference @ torch.eye(weight_count + 3))[order][:, order]
        state = optimizer.state[layer.weight]
        assert (torch.kron(state["g"][0], state["a"][0]) - expected).norm() < 0.07 * expected.norm()


# A function that builds the layer, and the shape of its input.
LAYERS = {
    "sequence": (lambda: nn.Linear(3, 4), (5, 2, 3)),
    "grouped": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), groups=2), (3, 4, 5, 4)),
    "dilated": (
        lambda: nn.Conv1d(2, 3, 3, dilation=2, padding="same", padding_mode="reflect", bias=False),
        (3, 2, 7),
    ),
    "even_kernel": (lambda: nn.Conv2d(2, 2, (2, 3), padding="same", padding_mode="replicate"), (3, 2, 3, 3)),
    "volume": (lambda: nn.Conv3d(2, 2, 2, padding="valid", groups=2), (2, 2, 3, 3, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("learning_rate", [1e-4, 1.0])
def test_kfac_step_matches_dense_kronecker_solve(name, learning_rate):
    build_layer, input_shape = LAYERS[name]
    layer = build_layer().double()
    inputs = torch.randn(input_shape).double()
    targets = torch.randn_like(layer(inputs))
    group_count = getattr(layer, "groups", 1)
    parameters = list(layer.parameters())

    def join_columns(tensors):
        return torch.cat([tensor.reshape(len(layer.weight), -1) for tensor in tensors], 1)

    # A row of inputs is the gradient of one output with respect to its filter.
    outputs = layer(inputs).movedim(-1 if name == "sequence" else 1, 0).flatten(1)
    rows_by_group = []
    for filter_index in range(0, len(outputs), len(outputs) // group_count):
        gradients = [torch.autograd.grad(y, parameters, retain_graph=True) for y in outputs[filter_index]]
        rows_by_group.append(torch.stack([join_columns(gradient)[filter_index] for gradient in gradients]))
    initial_weights = join_columns(parameters).detach()
    optimizer = KFAC(layer, learning_rate, likelihood="gaussian")
    take_step(layer, inputs, targets, optimizer, F.mse_loss)

    gradient = join_columns([parameter.grad for parameter in parameters])
    output_factors = optimizer.state[layer.weight]["g"]
    natural_gradients = []
    for rows, g, group_gradient in zip(
        rows_by_group, output_factors, gradient.chunk(group_count), strict=True
    ):
        a = rows.T @ rows / len(rows)
        pi = (a.diag().mean() / g.diag().mean()).sqrt()
        fisher = torch.kron(g + 1e-3**0.5 / pi * torch.eye(len(g)), a + 1e-3**0.5 * pi * torch.eye(len(a)))
        natural_gradients.append(torch.linalg.solve(fisher, group_gradient.flatten()).view_as(group_gradient))
    step = learning_rate * torch.cat(natural_gradients)
    kl_scale = min(1, (1e-3 / (learning_rate * (step * gradient).sum()).item()) ** 0.5)
    assert (kl_scale < 1) == (learning_rate == 1)
    torch.testing.assert_close(
        initial_weights - join_columns(parameters), kl_scale * step, rtol=1e-5, atol=1e-12
    )


def test_kfac_factors_from_sampled_rows_approximate_exact_factors(monkeypatch):
    layer = nn.Conv2d(2, 3, 3, padding=1)
    inputs = torch.randn(4, 2, 100, 50).cumsum(3)

    def compute_factors():
        generator = torch.Generator()
        input_factor = kfac_factors.compute_input_factor(layer, inputs, True, generator)
        return input_factor, kfac_factors.compute_output_factor(layer, layer(inputs), generator)

    sampled_factors = compute_factors()
    monkeypatch.setattr(kfac_factors, "_MAX_ROW_COUNT", 10**6)
    for sampled, exact in zip(sampled_factors, compute_factors(), strict=True):
        assert 0 < (sampled - exact).norm() < 0.05 * exact.norm()


def test_kfac_leaves_weights_unchanged_at_zero_gradient(cnn, images):
    initial = copy.deepcopy(cnn)
    take_step(cnn, *images, KFAC(cnn, 0.1), lambda output, target: 0 * output.sum())
    torch.testing.assert_close(list(cnn.parameters()), list(initial.parameters()), rtol=0, atol=0)


def test_kfac_skips_frozen_layer_and_applies_sgd_to_batch_norm(cnn, images):
    cnn[0].requires_grad_(False)
    initial = copy.deepcopy(cnn)
    take_step(cnn, *images, KFAC(cnn, 0.1))
    assert torch.equal(cnn[0].weight, initial[0].weight)
    torch.testing.assert_close(cnn[1].weight, initial[1].weight - 0.1 * cnn[1].weight.grad)


def test_kfac_removes_hooks_when_garbage_collected(cnn):
    optimizer = KFAC(cnn)
    assert cnn[0]._forward_hooks
    del optimizer
    gc.collect()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in cnn.modules())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_kfac_trains_cnn10_faster_than_sgd(precision):
    targets = torch.arange(96) % 4
    data = torch.randn(96, 1, 16, 16) + torch.randn(4, 1, 1, 16)[targets], targets

    def compute_final_loss(optimizer):
        torch.manual_seed(0)
        recipe = sharpscape.Recipe(optimizer, 1e-3, batch_size=16, epochs=5, precision=precision)
        return sharpscape.train(cnn10(4, 16, 16, width=0.1), data, data, recipe).history[-1].train_loss

    assert compute_final_loss("kfac") < 0.7 * compute_final_loss("sgd")


def test_kfac_ignores_factors_of_step_skipped_for_overflow():
    model = nn.Linear(3, 2)
    inputs = torch.randn(8, 3)
    optimizer = KFAC(model, damping=0.1)
    for scale in (torch.inf, 1):
        optimizer.zero_grad()
        model(scale * inputs).square().sum().backward()
    optimizer.step()
    assert model.weight.isfinite().all()


def test_kfac_hooks_allow_pickling_the_model():
    model = nn.Linear(3, 2)
    inputs = torch.randn(8, 3)
    optimizer = KFAC(model)
    pickled_model = pickle.dumps(model)
    optimizer.close()
    assert b"_Hook" in pickled_model  # the name that models pickled with release 0.1.0 refer to
    assert pickle.loads(pickled_model)(inputs).equal(model(inputs))


def test_kfac_state_dict_restores_settings():
    model = nn.Linear(3, 2)
    optimizer = KFAC(model)
    optimizer.load_state_dict(KFAC(model, damping=0.1).state_dict())
    assert optimizer.param_groups[0]["damping"] == 0.1


@pytest.mark.expects_fallback("cholesky")
def test_kfac_reports_indefinite_factor_once(fallbacks):
    model = nn.Linear(3, 2)
    data = torch.randn(8, 3), torch.randint(2, (8,))
    optimizer = KFAC(model, invert=1)
    take_step(model, *data, optimizer)
    assert optimizer.fallbacks == ()
    optimizer.state[model.weight]["a"][0, 0, 0] = -1
    for _ in range(2):
        take_step(model, *data, optimizer)
    assert [fallback.kind for fallback in fallbacks] == ["cholesky"]
    assert optimizer.fallbacks == tuple(fallbacks)
    assert model.weight.isfinite().all()


def test_kfac_rejects_categorical_likelihood_for_one_output():
    model = nn.Linear(3, 1)
    optimizer = KFAC(model)
    with pytest.raises(InputError, match="bernoulli"):
        optimizer.step(lambda: model(torch.randn(8, 3)))


@pytest.mark.parametrize(("name", "value"), [("damping", 0), ("refresh", 0.5), ("likelihood", "poisson")])
def test_kfac_rejects_invalid_setting(name, value):
    with pytest.raises(InputError, match=f"^{name} must be .*, got {value!r}"):
        KFAC(nn.Linear(3, 2), **{name: value})
