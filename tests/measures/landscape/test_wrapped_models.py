"""Checkpoints and directions move every parameter, whichever wrappers rename it."""

import copy

import numpy as np
import pytest
import torch
from helpers import SequenceModel, build_small_cnn
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import sharpscape

pytestmark = pytest.mark.usefixtures("device")


def wrap_layers(model, wrap):
    return nn.Sequential(*(wrap(layer) if list(layer.parameters()) else layer for layer in model))


WRAPPERS = {
    "checkpointed_layers": lambda model: wrap_layers(model, checkpoint_wrapper),
    "checkpointed_model": checkpoint_wrapper,
    "parallel_layers": lambda model: wrap_layers(model, nn.DataParallel),
    "nested": lambda model: torch.compile(
        nn.DataParallel(wrap_layers(model, lambda layer: checkpoint_wrapper(checkpoint_wrapper(layer)))),
        backend="eager",
    ),
}


@pytest.fixture
def data(images):
    return images[0][:40], images[1][:40]


@pytest.fixture(params=WRAPPERS)
def wrapped_model(request, cnn):
    return WRAPPERS[request.param](copy.deepcopy(cnn))


def compute_losses(model, data, **options):
    return sharpscape.landscape(model, data, alphas=[0, 1], line=True, progress=False, **options).loss


@pytest.mark.parametrize("argument", ["toward", "trajectory", "directions"])
def test_landscape_matches_unwrapped_model(cnn, wrapped_model, data, argument):
    state = build_small_cnn().state_dict()
    options = {argument: [state, build_small_cnn().state_dict()] if argument == "trajectory" else state}
    expected = compute_losses(cnn, data, **options)
    np.testing.assert_allclose(compute_losses(wrapped_model, data, **options), expected, rtol=1e-4)


def test_landscape_accepts_directions_named_by_wrapped_model(cnn, wrapped_model, data):
    losses = compute_losses(wrapped_model, data, directions=sharpscape.directions(wrapped_model, 3))
    np.testing.assert_allclose(losses, compute_losses(cnn, data, seed=3), rtol=1e-4)


def test_direction_file_round_trips_with_wrapped_model(cnn, wrapped_model, data, tmp_path):
    other_model = build_small_cnn()
    expected = compute_losses(cnn, data, toward=other_model)
    compute_losses(wrapped_model, data, toward=other_model, directions_file=tmp_path / "directions.h5")
    for model in (cnn, wrapped_model):
        losses = compute_losses(model, data, directions=tmp_path / "directions.h5")
        np.testing.assert_allclose(losses, expected, rtol=1e-4)


def test_direction_moves_tied_parameter_under_either_name():
    model = SequenceModel()
    data = torch.randn(8, 3, 6), torch.arange(8) % 3
    step = torch.randn(8, 8)
    expected = compute_losses(model, data, directions={"first.weight": step})
    np.testing.assert_allclose(compute_losses(model, data, directions={"tied.weight": step}), expected)
    with pytest.raises(sharpscape.InputError, match="which are tied"):
        compute_losses(model, data, directions={"first.weight": step, "tied.weight": -step})


def test_landscape_rejects_checkpoint_without_parameter_that_state_dict_omits(cnn, data):
    def omit_first_weight(module, state, *_):
        del state["0.weight"]

    other_model = build_small_cnn()
    for model in (cnn, other_model):
        model.register_state_dict_post_hook(omit_first_weight)
    with pytest.raises(sharpscape.InputError, match=r"lacks the parameters 0\.weight"):
        compute_losses(cnn, data, toward=other_model)
    assert np.ptp(compute_losses(cnn, data, toward=other_model, layers="8")) > 0.1
