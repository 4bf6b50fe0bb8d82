import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, generate_clusters

import sharpscape


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_step_matches_closed_form_on_quadratic(adaptive):
    initial = torch.tensor([2.0, -0.5, 0])
    curvature = torch.tensor([1.0, 4, 3])
    model = torch.nn.ParameterList([initial.clone()])
    optimizer = sharpscape.SAM(model, torch.optim.SGD(model.parameters(), 0.1), 0.3, adaptive)
    optimizer.step(lambda: (curvature @ (model[0] - 1) ** 2 / 2).backward())
    scale = initial.abs() + 0.01 if adaptive else 1
    gradient = curvature * (initial - 1)
    perturbed = initial + 0.3 * scale**2 * gradient / (scale * gradient).norm()
    torch.testing.assert_close(model[0].data, initial - 0.1 * curvature * (perturbed - 1))


def test_sam_updates_batch_statistics_once_per_step(cnn, images):
    inputs, targets = images
    reference = copy.deepcopy(cnn)
    reference(inputs)
    optimizer = sharpscape.SAM(cnn, torch.optim.SGD(cnn.parameters(), 0.1), 1.0)
    optimizer.step(lambda: F.cross_entropy(cnn(inputs), targets).backward())
    torch.testing.assert_close(list(cnn[1].buffers()), list(reference[1].buffers()), rtol=0, atol=0)


def test_sam_reaches_lower_top_eigenvalue_than_sgd():
    (data,) = generate_clusters(200)

    def compute_top_eigenvalue(optimizer):
        torch.manual_seed(0)
        model = build_mlp()
        sharpscape.train(model, data, data, sharpscape.Recipe(optimizer, 0.05, epochs=40, rho=0.3))
        return sharpscape.hessian(model, data, trace=False).eigenvalues[0]

    assert compute_top_eigenvalue("sam") < 0.7 * compute_top_eigenvalue("sgd")
