import pytest
import torch
import transformers
from helpers import capture_model_state, train_briefly
from torch.utils.data import DataLoader

import sharpscape
from sharpscape.engine import factory
from tests.reference.published_models import add_lora, build_gpt2, generate_text_items

pytestmark = pytest.mark.usefixtures("device")


def test_monitor_equals_sharpness_as_weights_change_and_probes_once(cnn, images, monkeypatch):
    options = {"planes": 5, "examples": 32}
    monitor = sharpscape.SharpnessMonitor(images, **options)
    first = monitor.measure(cnn)
    train_briefly(cnn, images, steps=5)
    expected = sharpscape.sharpness(cnn, images, **options)
    monkeypatch.setattr(factory, "probe_model", None)
    state = capture_model_state(cnn)
    result = monitor.measure(cnn)
    assert capture_model_state(cnn) == state
    assert result.value != pytest.approx(first.value, rel=1e-3)
    assert result.execution.path == "fast"
    assert [plane.seed for plane in result.planes] == [plane.seed for plane in first.planes]
    low, high = expected.interval
    assert result.to_metrics() == pytest.approx(
        {"sharpness": expected.value, "sharpness_low": low, "sharpness_high": high}, rel=1e-5
    )


def test_monitor_probes_again_when_model_has_other_tensors(cnn, images):
    monitor = sharpscape.SharpnessMonitor(images, planes=2, examples=16)
    monitor.measure(cnn)
    cnn[1].running_mean = torch.ones(6)
    assert monitor.measure(cnn).value == pytest.approx(
        sharpscape.sharpness(cnn, images, planes=2, examples=16).value
    )


def test_monitor_finds_top_eigenvalue_of_its_sample(cnn, images):
    monitor = sharpscape.SharpnessMonitor(images, planes=2, examples=64, hessian=True)
    (expected,) = sharpscape.hessian(cnn, images, examples=64, trace=False).eigenvalues
    assert monitor.measure(cnn).to_metrics("s")["s_top_eigenvalue"] == pytest.approx(expected, rel=0.01)


def test_monitor_keeps_probe_of_untrained_adapter_and_skips_check_of_stacking_collator(monkeypatch):
    model = add_lora(build_gpt2(), is_trained=False)
    loader = DataLoader(generate_text_items(300), 8, collate_fn=transformers.default_data_collator)
    monitor = sharpscape.SharpnessMonitor(loader, planes=2, examples=16, trainable_only=True)
    first = monitor.measure(model)
    assert first.status == "no_effect"
    assert first.evaluations < 550  # checking the collator on the model would add 512
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    expected = sharpscape.sharpness(model, loader, planes=2, examples=16, trainable_only=True)
    monkeypatch.setattr(factory, "probe_model", None)
    result = monitor.measure(model)
    assert (result.status, result.notes) == ("complete", expected.notes)
    assert result.value == pytest.approx(expected.value, rel=1e-4)
