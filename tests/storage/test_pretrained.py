"""Directories of `save_pretrained`, in which transformers renames and splits tensors."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import sharpscape

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
IMAGE = {"image_size": 8, "patch_size": 4}
ARCHITECTURES = {
    "ViTForImageClassification": SIZES | IMAGE,
    "ASTForAudioClassification": SIZES | {"max_length": 16, "num_mel_bins": 16},
    "SwinForImageClassification": IMAGE | {"embed_dim": 4, "depths": [1, 1], "num_heads": [1, 2]},
    "Dinov2ForImageClassification": SIZES | IMAGE,
    "GPTNeoXForCausalLM": SIZES | {"vocab_size": 11},
    # Expert 10 sorts before expert 2 as a string.
    "MixtralForCausalLM": SIZES | {"vocab_size": 11, "num_key_value_heads": 2, "num_local_experts": 11},
}


def build_model(name):
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**ARCHITECTURES[name]))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)  # so that no two tensors are equal
    return model.eval()


@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_load_weights_reads_converted_directory(tmp_path, name, shard_size):
    saved = build_model(name)
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)
    loaded = sharpscape.load_weights(nn.DataParallel(build_model(name)), tmp_path)
    torch.testing.assert_close(loaded.module.cpu().state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_load_weights_converts_keys_inside_wrapper_module(tmp_path):
    saved = build_model("ViTForImageClassification")
    saved.save_pretrained(tmp_path)
    loaded = nn.ModuleDict({"backbone": build_model("ViTForImageClassification")})
    sharpscape.load_weights(loaded, {"state_dict": {"backbone": load_file(tmp_path / "model.safetensors")}})
    torch.testing.assert_close(loaded["backbone"].state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_load_weights_keeps_new_head_with_converted_directory(tmp_path):
    saved = build_model("ViTForImageClassification")
    saved.save_pretrained(tmp_path)
    loaded = build_model("ViTForImageClassification")
    loaded.classifier = nn.Linear(8, 5)
    sharpscape.load_weights(loaded, tmp_path, new_head="classifier")
    torch.testing.assert_close(loaded.vit.state_dict(), saved.vit.state_dict(), rtol=0, atol=0)


def test_load_weights_rejects_directory_with_missing_expert(tmp_path):
    model = build_model("MixtralForCausalLM")
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    del stored[next(key for key in stored if ".experts.3.w1." in key)]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(sharpscape.InputError, match="does not fit the model.*experts"):
        sharpscape.load_weights(model, tmp_path)


def test_landscape_reaches_converted_directory(tmp_path):
    saved = build_model("ViTForImageClassification")
    saved.save_pretrained(tmp_path)
    images = torch.randn(6, 3, 8, 8)
    labels = torch.arange(6) % 2
    model = build_model("ViTForImageClassification")
    line = sharpscape.landscape(model, (images, labels), toward=tmp_path, alphas=[0, 1], progress=False)
    assert line.loss[1] == pytest.approx(saved(images, labels=labels).loss.item(), rel=1e-3)
