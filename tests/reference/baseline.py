"""The published method without any optimization: every point, all examples, float32.

It is the tests' oracle and the benchmarks' baseline, so it imports nothing from sharpscape.
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F

POINT_COUNT = 121  # of the 11 × 11 grid


@torch.no_grad()
def compute_losses(
    model, data, directions, points, batch_size, criterion=F.cross_entropy, batch_norm="running"
):
    """Return the mean loss at each (α, β) in `points`, on consecutive batches."""
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        if batch_norm == "batch" and hasattr(module, "running_mean"):
            module.train()
    center = {name: weight.clone() for name, weight in model.named_parameters()}
    inputs, targets = data
    delta, eta = directions
    device = next(model.parameters()).device
    losses = []
    for alpha, beta in points:
        for name, weight in model.named_parameters():
            weight.copy_(center[name] + alpha * delta[name] + beta * eta[name])
        total = 0.0
        for x, y in zip(inputs.split(batch_size), targets.split(batch_size), strict=True):
            total += criterion(model(x.to(device)), y.to(device)).item() * len(y)
        losses.append(total / len(targets))
    return np.array(losses)


def compute_surface(
    model, data, directions, batch_size=128, radius=0.25, criterion=F.cross_entropy, batch_norm="running"
):
    """Return the mean losses on the 11 × 11 grid."""
    axis = np.linspace(-radius, radius, 11)
    points = [(alpha, beta) for alpha in axis for beta in axis]
    return compute_losses(model, data, directions, points, batch_size, criterion, batch_norm).reshape(11, 11)


def compute_sharpness(surface):
    """Return the ε-sharpness of an 11 × 11 surface, relative to the loss at its center."""
    steps = np.arange(-5, 6)
    is_in_disc = steps[:, None] ** 2 + steps**2 <= 25
    return 100 * (surface[is_in_disc].max() - surface[5, 5]) / (1 + surface[5, 5])


def compute_authors_sharpness(surface):
    """Return the ε-sharpness as in the code of Milling et al. (2024): relative to the lowest loss."""
    axis = np.linspace(-0.25, 0.25, 11)
    is_in_disc = axis[:, None] ** 2 + axis**2 <= 0.25**2
    return 100 * (surface[is_in_disc].max() - surface.min()) / (1 + surface.min())
