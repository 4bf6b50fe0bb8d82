"""Measures of a part of a model: `layers` and `trainable_only`."""

import copy

import numpy as np
import pytest
import torch
from helpers import STUDY_TOML, capture_model_state, run_command, run_study_file, train_briefly, write_study
from torch import nn
from torch.utils.data import default_collate

import sharpscape
from sharpscape.measures.landscape import api as landscape_api
from tests.reference import baseline
from tests.reference.published_models import add_lora, build_gpt2, generate_text_items

pytestmark = pytest.mark.usefixtures("device")

MEASURES = {
    "sharpness": lambda *arguments, **options: sharpscape.sharpness(*arguments, planes=2, **options),
    "landscape": lambda *arguments, **options: sharpscape.landscape(*arguments, points=3, **options),
    "hessian": lambda *arguments, **options: sharpscape.hessian(*arguments, trace=False, **options),
    "adaptive": lambda *arguments, **options: sharpscape.adaptive_sharpness(
        *arguments, steps=2, rho=0.1, **options
    ),
    "keskar": lambda *arguments, **options: sharpscape.keskar_sharpness(
        *arguments, steps=2, epsilon=0.05, **options
    ),
}


def get_values(result):
    return next(getattr(result, name) for name in ("value", "loss", "eigenvalues") if hasattr(result, name))


def test_sharpness_of_layers_matches_published_method(cnn, images):
    (plane,) = sharpscape.sharpness(cnn, images, planes=1, layers=["4", "8"]).planes
    directions = sharpscape.directions(cnn, plane.seed, layers=["4", "8"])
    assert not directions[0]["0.weight"].any()
    assert torch.equal(directions[1]["8.weight"], sharpscape.directions(cnn, plane.seed)[1]["8.weight"])
    expected = baseline.compute_sharpness(baseline.compute_surface(cnn, images, directions, 601))
    assert plane.value == pytest.approx(expected, rel=1e-4)


def test_sharpness_of_lora_matches_library_loss():
    model = add_lora(build_gpt2())
    items = generate_text_items(12)
    result = sharpscape.sharpness(model, items, planes=1, trainable_only=True)
    assert [name.split(".")[-3] for name in result.execution.moved] == ["lora_A", "lora_B"]
    (plane,) = result.planes
    delta, eta = sharpscape.directions(model, plane.seed, trainable_only=True)
    perturbed_model = copy.deepcopy(model).eval()
    for name, parameter in perturbed_model.named_parameters():
        parameter.data += plane.alpha * delta[name] + plane.beta * eta[name]
    assert plane.loss == pytest.approx(perturbed_model(**default_collate(items)).loss.item(), rel=1e-5)
    assert plane.loss > result.center_loss
    assert not result.notes


@pytest.mark.parametrize("name", MEASURES)
def test_measure_of_adapter_on_bfloat16_base_equals_that_on_float32_copy(name, device):
    model = add_lora(build_gpt2().bfloat16()).to(device)
    items = generate_text_items(12)
    expected = MEASURES[name](copy.deepcopy(model).float(), items, layers="*lora_*")
    base_weight = model.base_model.model.transformer.h[0].mlp.c_fc.weight
    addresses = {base_weight.data_ptr()}
    model.base_model.model.transformer.register_forward_pre_hook(
        lambda *_: addresses.add(base_weight.data_ptr())
    )
    state = capture_model_state(model)
    result = MEASURES[name](model, items, trainable_only=True)
    np.testing.assert_allclose(get_values(result), get_values(expected), rtol=1e-3)
    assert result.execution.precision == "float32"
    assert len(addresses) == 1
    assert capture_model_state(model) == state


def test_frozen_base_is_not_drawn(monkeypatch):
    model = add_lora(build_gpt2())
    shapes = set()
    draw_normal = torch.randn
    monkeypatch.setattr(
        torch, "randn", lambda shape, **options: shapes.add(shape) or draw_normal(shape, **options)
    )
    sharpscape.sharpness(model, generate_text_items(4), planes=1, layers="*lora_*")
    assert shapes == {(2, 16), (48, 2)}


def test_default_notes_that_most_weights_are_frozen():
    model = add_lora(build_gpt2())
    result = sharpscape.sharpness(model, generate_text_items(4), planes=1)
    trainable_count, total_count = model.get_nb_trainable_parameters()
    assert f"{1 - trainable_count / total_count:.1%} of the model's weights are frozen" in str(result)


def test_sharpness_reports_untrained_adapter_as_having_no_effect():
    model = add_lora(build_gpt2(), is_trained=False)
    result = sharpscape.sharpness(model, generate_text_items(200), trainable_only=True)
    assert (result.status, result.value, result.to_metrics()) == ("no_effect", 0, {})
    assert "B matrices are still zero" in str(result)
    assert result.evaluations < 2000


def test_sharpness_measures_layer_that_probe_examples_do_not_use():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.common = nn.Linear(4, 3)
            self.rare = nn.Linear(4, 3)

        def forward(self, inputs):
            return torch.where(inputs[:, :1] > 0, self.rare(inputs), self.common(inputs))

    inputs = torch.randn(100, 4)
    inputs[[0, 33, 66, 99], 0] = -1
    result = sharpscape.sharpness(Experts(), (inputs, torch.randint(3, (100,))), planes=2, layers="rare")
    assert result.status == "complete"
    assert result.value > 0.1
    assert not result.notes


def test_trainable_only_rejects_frozen_model(cnn, images):
    with pytest.raises(sharpscape.InputError, match="requires_grad=False"):
        sharpscape.sharpness(cnn.requires_grad_(False), images, trainable_only=True)


def test_resume_file_rejects_other_selection(cnn, images, tmp_path):
    sharpscape.sharpness(cnn, images, planes=1, layers="8", out=tmp_path / "out.json")
    with pytest.raises(sharpscape.InputError, match="another model, data or settings"):
        sharpscape.sharpness(cnn, images, planes=1, layers="4", out=tmp_path / "out.json")


def test_landscape_of_release_resumes_on_directions_that_depend_on_frozen_layers(
    cnn, images, tmp_path, monkeypatch
):
    """Release 0.1.0 drew every layer, as for a model without frozen ones, and stored only `layers`."""
    options = {"points": 3, "layers": "8", "out": tmp_path / "out.json"}
    build_settings = landscape_api._build_settings
    with monkeypatch.context() as patch:
        patch.setattr(
            landscape_api, "_build_settings", lambda *arguments: build_settings(*arguments[:-1], True)
        )
        expected = sharpscape.landscape(cnn, images, **options)
    cnn[0].requires_grad_(False)
    for _ in range(2):
        np.testing.assert_array_equal(sharpscape.landscape(cnn, images, **options).loss, expected.loss)


def test_study_and_command_perturb_only_layers_that_were_trained(tmp_path):
    study_file = write_study(tmp_path)
    first_run = run_study_file(study_file, out="first").record.runs[0]
    (weights,) = (tmp_path / "first").rglob(f"{first_run.run_id}/model.safetensors")
    text = STUDY_TOML.replace("planes = 2", "planes = 2\ntrainable_only = true").replace(
        "[0.01, 0.03]", "0.01"
    )
    results = run_study_file(study_file, f"{text}weights = '{weights}'\nfreeze = ['conv_block*']\n")
    (run,) = results.record.runs
    moved = run.primary_result["execution"]["moved"]
    assert moved
    assert not any(name.startswith("conv_block") for name in moved)
    assert "only the trained parameters" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    (directory,) = (tmp_path / "out").rglob(run.run_id)
    printed = run_command("sharpness", directory, "--planes", 2, "--trainable-only")
    assert printed["execution"]["moved"] == list(moved)


def test_line_of_trainable_parameters_moves_batch_norm_statistics(cnn, images):
    cnn[0].bias.requires_grad_(False)
    checkpoint = train_briefly(copy.deepcopy(cnn), images, steps=5).eval()
    line = sharpscape.landscape(cnn, images, toward=checkpoint, alphas=[0, 1], trainable_only=True)
    assert line.loss[1] == pytest.approx(
        nn.functional.cross_entropy(checkpoint(images[0]), images[1]).item(), rel=1e-4
    )


class MergingAdapter(nn.Linear):
    """Adds its adapter to its weight in eval mode, as loralib's layers do."""

    def __init__(self, merge_weights):
        super().__init__(16, 4)
        self.requires_grad_(False)
        self.adapter = nn.Parameter(torch.randn(4, 16))
        self.merge_weights = merge_weights
        self.merged = False

    def train(self, mode=True):
        if self.merge_weights and self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.merged else inputs @ self.adapter.T)


@pytest.mark.parametrize("is_training", [True, False])
def test_sharpness_perturbs_adapter_that_merges_in_eval_mode(data, is_training):
    values = []
    for merge_weights in (True, False):
        torch.manual_seed(0)
        model = MergingAdapter(merge_weights).train(is_training)
        state = capture_model_state(model)
        values.append(sharpscape.sharpness(model, data, planes=1, trainable_only=True).value)
        assert (capture_model_state(model), model.merge_weights) == (state, merge_weights)
    assert values[0] == pytest.approx(values[1], rel=1e-4)
    assert values[0] > 1
