import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, generate_clusters
from torch import nn

import sharpscape
from sharpscape import Recipe
from sharpscape.losses.adapters import LossSpec
from sharpscape.training.context import prepare_training
from sharpscape.training.loop import TrainingLoop
from tests.reference.synchronization import record_waits

MAX_NORM = 0.05  # below the norm of every gradient in these tests


def compute_gradients(model, data):
    model.zero_grad()
    F.cross_entropy(model(data[0]), data[1]).backward()


@pytest.mark.parametrize("name", ["sgd", "adam", "muon", "kfac", "gdtuo"])
@pytest.mark.parametrize("uses_closure", [False, True])
def test_built_optimizer_clips_like_clip_grad_norm(name, uses_closure):
    (data,) = generate_clusters(32)
    model = build_mlp()
    reference = copy.deepcopy(model)
    recipe = Recipe(name, 0.1, weight_decay=0.1, rate_factors={"2": 0.5})
    optimizer, _ = recipe.changed(max_grad_norm=MAX_NORM).build(model, 3)
    reference_optimizer = recipe.make_optimizer(reference)
    for _ in range(3):
        if uses_closure:
            optimizer.step(closure=lambda: compute_gradients(model, data))
        else:
            compute_gradients(model, data)
            optimizer.step()
        compute_gradients(reference, data)
        assert nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM) > MAX_NORM
        reference_optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def test_train_clips_second_gradient_of_sam_after_accumulation():
    (data,) = generate_clusters(32)
    model = build_mlp()
    initial = copy.deepcopy(model)
    perturbed = copy.deepcopy(model)
    recipe = Recipe("sam", 1, batch_size=12, accumulate=3, epochs=1, rho=0.5, max_grad_norm=MAX_NORM)
    sharpscape.train(model, data, data, recipe)

    compute_gradients(perturbed, data)
    norm = nn.utils.get_total_norm([weight.grad for weight in perturbed.parameters()])
    for weight in perturbed.parameters():
        weight.data += 0.5 * weight.grad / norm
    compute_gradients(perturbed, data)
    assert nn.utils.clip_grad_norm_(perturbed.parameters(), MAX_NORM) > MAX_NORM
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight, initial.get_parameter(name) - perturbed.get_parameter(name).grad)


def test_fused_optimizer_clips_unscaled_gradients_under_grad_scaler():
    (data,) = generate_clusters(32)
    model = build_mlp()
    reference = copy.deepcopy(model)
    recipe = Recipe("adamw", 0.1, adam_epsilon=0.01, max_grad_norm=MAX_NORM)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(F.cross_entropy(model(data[0]), data[1])).backward()
    scaler.step(recipe.make_optimizer(model))

    compute_gradients(reference, data)
    nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
    torch.optim.AdamW(reference.parameters(), 0.1, eps=0.01, weight_decay=0).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", ["muon", "sam"])
def test_clipping_and_smoothing_do_not_wait_between_steps(cnn, images, device, name):
    recipe = Recipe(name, batch_size=16, accumulate=2, max_grad_norm=MAX_NORM, label_smoothing=0.1)
    with prepare_training(cnn, images, images, LossSpec(), device) as context:
        loop = TrainingLoop(context, recipe)
        loop.run_steps(1)
        with record_waits(device) as waits:
            loop.run_steps(5)
    assert len(waits) == 1, waits
