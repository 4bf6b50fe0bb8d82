import copy

import pytest
import torch
import torch.nn.functional as F
from gradient_descent_the_ultimate_optimizer import gdtuo
from helpers import build_mlp, generate_clusters

import sharpscape


@pytest.mark.parametrize("loss_scale", [1, 30])  # at 30 the gradients are clamped
def test_gdtuo_matches_reference_package_at_every_step(loss_scale):
    torch.set_default_dtype(torch.float64)
    try:
        model = build_mlp(8)
        ((inputs, targets),) = generate_clusters(64)
        reference = gdtuo.ModuleWrapper(copy.deepcopy(model), gdtuo.Adam(0.01, optimizer=gdtuo.Adam(1e-3)))
    finally:
        torch.set_default_dtype(torch.float32)
    optimizer = sharpscape.GDTUO(model.parameters(), 0.01, hyper_lr=1e-3)
    hyperparameters = reference.optimizer.parameters
    for step in range(30):
        batch = slice(step % 4, None, 4)
        reference.begin()
        reference.zero_grad()
        (loss_scale * F.cross_entropy(reference.forward(inputs[batch]), targets[batch])).backward()
        for tensor in (*reference.parameters.values(), *hyperparameters.values()):
            tensor.grad.clamp_(-1, 1)
        reference.step()
        optimizer.zero_grad()
        (loss_scale * F.cross_entropy(model(inputs[batch]), targets[batch])).backward()
        optimizer.step()

        (group,) = optimizer.param_groups
        expected_betas = [gdtuo.Adam.clamp(hyperparameters[name]).item() for name in ("beta1", "beta2")]
        assert group["lr"] == pytest.approx(hyperparameters["alpha"].item(), rel=1e-8)
        assert group["betas"] == pytest.approx(expected_betas, rel=1e-8)
        torch.testing.assert_close(dict(model.named_parameters()), reference.parameters, rtol=1e-6, atol=1e-8)
    assert abs(group["lr"] - 0.01) > 1e-4
    assert abs(group["betas"][0] - 0.9) > 1e-4
    for parameter in model.parameters():
        state = optimizer.state[parameter]
        assert state.keys() == {"m", "v", "g"}
        assert not any(tensor.grad_fn for tensor in state.values())


@pytest.mark.parametrize("betas", [(0, 0.999), (0.9, 1)])
def test_gdtuo_rejects_beta_at_limit(betas):
    with pytest.raises(sharpscape.InputError, match="betas must be"):
        sharpscape.GDTUO(build_mlp().parameters(), betas=betas)
