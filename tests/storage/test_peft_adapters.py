import copy

import numpy as np
import peft
import pytest
import torch
from torch.utils.data import default_collate

import sharpscape
from sharpscape.cli.targets import find_checkpoints
from tests.reference.published_models import add_lora, build_gpt2, generate_text_items


@pytest.fixture
def base_model():
    return build_gpt2().eval()


def save_adapter(base_model, directory, **options):
    model = add_lora(copy.deepcopy(base_model), **options).eval()
    for parameter in model.parameters():
        parameter.data += 0.01 * parameter.requires_grad
    model.save_pretrained(directory, save_embedding_layers=False)
    return model


def assert_same_logits(model, expected_model):
    token_ids = torch.randint(30, (3, 8))
    torch.testing.assert_close(
        model(token_ids).logits, expected_model(token_ids).logits, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["ln_f"]}, {"use_dora": True}, {"bias": "all"}])
@pytest.mark.parametrize("has_adapter", [True, False])
def test_load_weights_reads_adapter_directory(base_model, tmp_path, options, has_adapter):
    expected = save_adapter(base_model, tmp_path, **options)
    model = add_lora(base_model, is_trained=False, **options).eval() if has_adapter else base_model
    assert_same_logits(sharpscape.load_weights(model, tmp_path), expected)


def test_load_weights_reads_adapter_file_into_adapter_of_transformers(base_model, tmp_path):
    expected = save_adapter(base_model, tmp_path)
    base_model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True), "other")
    assert_same_logits(
        sharpscape.load_weights(base_model.eval(), tmp_path / "adapter_model.safetensors"), expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lora_alpha": 3}, "lora_alpha=3"), ({"target_modules": ["c_attn", "c_fc"]}, "c_fc")],
)
def test_load_weights_rejects_other_adapter(base_model, tmp_path, options, message):
    save_adapter(base_model, tmp_path, **options)
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.load_weights(add_lora(base_model), tmp_path)


def test_landscape_passes_through_adapter_checkpoints(base_model, tmp_path):
    models = [save_adapter(base_model, tmp_path / f"checkpoint-{step}") for step in (5, 10)]
    checkpoints = find_checkpoints(tmp_path)
    assert [path.name for path in checkpoints] == ["checkpoint-5", "checkpoint-10"]
    items = generate_text_items(6)
    line = sharpscape.landscape(models[0], items, toward=checkpoints[1], alphas=[0, 1], trainable_only=True)
    np.testing.assert_allclose(
        line.loss, [model(**default_collate(items)).loss.item() for model in models], rtol=1e-5
    )


def test_second_adapter_replaces_merged_one(base_model, tmp_path):
    first = save_adapter(base_model, tmp_path / "first", target_modules=["c_attn", "c_fc"])
    second = save_adapter(base_model, tmp_path / "second")
    for name, expected in (("first", first), ("second", second), ("first", first)):
        assert_same_logits(sharpscape.load_weights(base_model, tmp_path / name), expected)
    items = generate_text_items(6)
    line = sharpscape.landscape(base_model, items, toward=tmp_path / "second", alphas=[0, 1])
    assert line.loss[1] == pytest.approx(second(**default_collate(items)).loss.item(), rel=1e-5)


@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_load_weights_reads_prompt(base_model, tmp_path, config_class):
    expected, model = (
        peft.get_peft_model(
            copy.deepcopy(base_model), config_class(task_type="CAUSAL_LM", num_virtual_tokens=2)
        )
        for _ in range(2)
    )
    expected.save_pretrained(tmp_path)
    torch.testing.assert_close(sharpscape.load_weights(model, tmp_path).state_dict(), expected.state_dict())
