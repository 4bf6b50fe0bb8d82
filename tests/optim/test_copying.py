"""Optimizers that are copied, pickled or restored from a state dict."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, generate_clusters
from torch import nn

import sharpscape

OPTIMIZERS = {
    "sam": lambda model: sharpscape.SAM(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)),
    "kfac": lambda model: sharpscape.KFAC(model, 0.1, refresh=1, invert=2),
    "muon": lambda model: sharpscape.Recipe("muon", 0.01).make_optimizer(model),
    "gdtuo": lambda model: sharpscape.GDTUO(model.parameters(), 0.01, hyper_lr=1e-3),
}
COPY_FUNCTIONS = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}


def take_steps(model, optimizer, data, step_count, decay=0.9):
    def compute_loss():
        optimizer.zero_grad()
        F.cross_entropy(model(data[0]), data[1]).backward()

    for _ in range(step_count):
        optimizer.param_groups[0]["lr"] *= decay  # as a scheduler does
        optimizer.step(compute_loss)


@pytest.mark.parametrize("step_count", [0, 3])
@pytest.mark.parametrize("method", COPY_FUNCTIONS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_copied_optimizer_continues_like_original(name, method, step_count):
    (data,) = generate_clusters(32)
    model = build_mlp(8)
    optimizer = OPTIMIZERS[name](model)
    take_steps(model, optimizer, data, step_count)
    copied_model, copied_optimizer = COPY_FUNCTIONS[method]((model, optimizer))
    take_steps(copied_model, copied_optimizer, data, 4)
    assert not torch.equal(copied_model[0].weight, model[0].weight)
    take_steps(model, optimizer, data, 4)
    torch.testing.assert_close(copied_model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_resumes_exactly_from_state_dict(name, images):
    def create_model_and_optimizer():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(128, 8), nn.ReLU(), nn.Linear(8, 4))
        return model, sharpscape.Recipe(name, 0.01).make_optimizer(model)

    model, optimizer = create_model_and_optimizer()
    take_steps(model, optimizer, images, 15, decay=1)
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    model_state, optimizer_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed_model, resumed_optimizer = create_model_and_optimizer()
    resumed_model.load_state_dict(model_state)
    resumed_optimizer.load_state_dict(optimizer_state)
    take_steps(model, optimizer, images, 95, decay=1)  # past K-FAC's inversion at step 100
    take_steps(resumed_model, resumed_optimizer, images, 95, decay=1)
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict(), rtol=0, atol=0)
