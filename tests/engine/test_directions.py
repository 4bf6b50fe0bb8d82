import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sharpscape


class Conv1D(nn.Module):
    """GPT-2's linear layer, whose weight is stored transposed."""

    def __init__(self):
        super().__init__()
        self.nf, self.weight = 5, nn.Parameter(torch.randn(3, 5))


@pytest.mark.parametrize(
    ("build_layer", "get_filters"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=2), list),
        (lambda: nn.Linear(3, 5), list),
        (lambda: nn.Embedding(7, 3), list),
        (Conv1D, lambda weight: list(weight.T)),
        (
            lambda: nn.ConvTranspose2d(4, 6, 3, groups=2),
            lambda weight: [
                weight[2 * group : 2 * group + 2, unit] for group in range(2) for unit in range(3)
            ],
        ),
    ],
)
def test_directions_have_filter_norms_of_model(build_layer, get_filters):
    layer = build_layer()
    expected = [weight_filter.norm().item() for weight_filter in get_filters(layer.weight)]
    for direction in sharpscape.directions(layer, seed=1):
        norms = [direction_filter.norm().item() for direction_filter in get_filters(direction["weight"])]
        assert norms == pytest.approx(expected, rel=1e-5)


def test_directions_are_zero_for_biases_norms_and_zero_filters(cnn):
    cnn[0].weight.data[2] = 0
    delta, _ = sharpscape.directions(cnn)
    assert delta.keys() == dict(cnn.named_parameters()).keys()
    assert {name for name, part in delta.items() if part.any()} == {"0.weight", "4.weight", "8.weight"}
    assert not delta["0.weight"][2].any()


@given(st.integers(0, 2**32 - 1))
def test_directions_depend_only_on_seed(seed):
    layer = nn.Conv2d(3, 4, 3)
    random_state = torch.get_rng_state()
    delta, eta = sharpscape.directions(layer, seed)
    assert torch.equal(torch.get_rng_state(), random_state)
    converted_delta, _ = sharpscape.directions(layer.double().to(memory_format=torch.channels_last), seed)
    torch.testing.assert_close(converted_delta["weight"].float(), delta["weight"])
    assert not torch.allclose(delta["weight"], eta["weight"])


def test_directions_rejects_model_without_weight_matrices():
    with pytest.raises(sharpscape.InputError, match="no weight would move"):
        sharpscape.directions(nn.BatchNorm1d(3))


def test_directions_matches_layers_inside_checkpoint_wrapper():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(checkpoint_wrapper(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))))
    delta, _ = sharpscape.directions(model, layers="0.1")
    assert [bool(part.any()) for part in delta.values()] == [False, False, True, False]
