import copy

import pytest
import torch
from torch import nn

from sharpscape import InputError, Recipe
from sharpscape.optim.muon import orthogonalize_matrix


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_muon_matches_torch_muon_on_flattened_weights_and_adamw_on_others(memory_format, device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(6, 40), nn.Embedding(7, 5))
    model.to(device, memory_format=memory_format)
    initial = copy.deepcopy(model.state_dict())
    recipe = Recipe("muon", 0.02, 0.8, weight_decay=0.5, adam_beta2=0.9, adam_epsilon=0.1)
    optimizer = recipe.make_optimizer(model)

    references = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    matrices = {name: references.pop(name).flatten(1) for name in ("0.weight", "2.weight")}
    reference_optimizers = [
        torch.optim.Muon(matrices.values(), 0.02, 0.5, 0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(references.values(), 0.02, (0.8, 0.9), 0.1, 0.5),
    ]
    references |= matrices
    for _ in range(6):
        for name, weight in model.named_parameters():
            weight.grad = torch.randn_like(weight)
            references[name].grad = weight.grad.reshape(references[name].shape).clone()
        for each_optimizer in (optimizer, *reference_optimizers):
            each_optimizer.step()

    for name, weight in model.named_parameters():
        expected = references[name].reshape(weight.shape)
        relative_error = (weight - expected).norm() / (expected - initial[name]).norm()
        assert relative_error < (0.02 if name in matrices else 1e-4), name  # torch iterates in bfloat16


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalize_matrix_applies_polynomial_to_singular_values(shape):
    matrix = torch.randn(shape)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(
        orthogonalize_matrix(matrix), (left * values @ right).float(), atol=1e-4, rtol=0
    )
    assert not orthogonalize_matrix(torch.zeros(shape)).any()


def test_muon_orthogonalizes_only_weight_matrices():
    model = nn.Sequential(
        nn.Embedding(4, 4), nn.Linear(4, 4), nn.LayerNorm((4, 4)), nn.Linear(4, 1), nn.Conv1d(4, 4, 1)
    )
    model[1].weight = model[0].weight
    model.class_token = nn.Parameter(torch.zeros(1, 1, 4))
    groups = Recipe("muon").make_optimizer(model).param_groups
    assert [weight for group in groups if group["orthogonalize"] for weight in group["params"]] == [
        model[4].weight
    ]
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))


def test_muon_rejects_sparse_gradient():
    model = nn.Embedding(4, 4, sparse=True)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(InputError, match="needs dense, real gradients"):
        Recipe("muon").make_optimizer(model).step()
