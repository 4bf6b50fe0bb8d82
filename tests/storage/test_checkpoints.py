import argparse
import collections
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from helpers import SequenceModel, build_small_cnn
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import sharpscape


class Settings(dict):
    """A dict subclass, like Lightning's hyperparameters."""


class FileCreator:
    """Creates the file `path` if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def add_prefix(state, prefix):
    return {prefix + name: value for name, value in state.items()}


TRAINING_METADATA = {
    "epoch": np.int64(3),
    "sampler": {"order": np.arange(5), "state": np.random.default_rng(0)},
    "args": argparse.Namespace(path=pathlib.Path("x"), lr=np.float32(0.1)),
    "hyper_parameters": Settings(lr=0.1, names=frozenset("a")),
    "log": collections.defaultdict(list, loss=collections.deque([1.0]), lr=collections.deque([1.0, 2.0])),
    "best": torch.tensor(0.9),
}
LAYOUTS = {
    "plain": lambda state: state,
    "parallel": lambda state: {"model": add_prefix(state, "module."), **TRAINING_METADATA},
    "compiled": lambda state: {"state_dict": add_prefix(state, "module._orig_mod.")},
    "lightning": lambda state: {
        "state_dict": add_prefix(state, "model.") | {"criterion.weight": torch.ones(4)}
    },
    "custom_key": lambda state: {"classifier": state, "optimizer": {"state": {0: {"step": torch.tensor(1)}}}},
    "moving_average": lambda state: {"ema": build_small_cnn().state_dict(), "model": state},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_weights_finds_state_dict_in_any_layout(cnn_weights, tmp_path, layout):
    torch.save(LAYOUTS[layout](cnn_weights), tmp_path / "state.pth.tar")
    model = sharpscape.load_weights(build_small_cnn(), tmp_path / "state.pth.tar")
    torch.testing.assert_close(model.state_dict(), cnn_weights, rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_weights_reads_legacy_format(cnn_weights, tmp_path, layout):
    torch.save(LAYOUTS[layout](cnn_weights), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    model = sharpscape.load_weights(build_small_cnn(), tmp_path / "old.pth")
    torch.testing.assert_close(model.state_dict(), cnn_weights, rtol=0, atol=0)


def test_load_weights_reads_gpu_file_into_wrapped_model(cnn_weights, tmp_path):
    torch.save(cnn_weights, tmp_path / "cpu.pt")
    with zipfile.ZipFile(tmp_path / "cpu.pt") as source, zipfile.ZipFile(tmp_path / "gpu.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    assert b"cuda:7" in (tmp_path / "gpu.pt").read_bytes()
    model = sharpscape.load_weights(nn.DataParallel(build_small_cnn()), tmp_path / "gpu.pt")
    torch.testing.assert_close(model.module.cpu().state_dict(), cnn_weights)


def test_load_weights_restores_tied_weights_stored_once(tmp_path):
    trained = SequenceModel()
    save_model(trained, tmp_path / "model.safetensors")
    loaded = sharpscape.load_weights(SequenceModel(), tmp_path / "model.safetensors")
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())


def test_load_weights_runs_no_pickled_code(cnn_weights, tmp_path):
    torch.save({"model": cnn_weights, "object": FileCreator(tmp_path / "marker")}, tmp_path / "file.pt")
    assert torch.equal(
        sharpscape.load_weights(build_small_cnn(), tmp_path / "file.pt")[0].bias, cnn_weights["0.bias"]
    )
    assert not (tmp_path / "marker").exists()


def test_load_weights_lists_mismatches_without_changing_model(cnn_weights, tmp_path):
    state = cnn_weights | {"8.bias": torch.ones(9), "9.weight": torch.ones(1)}
    del state["0.bias"]
    save_file(state, tmp_path / "other.safetensors")
    model = build_small_cnn()
    initial_weight = model[4].weight.clone()
    with pytest.raises(
        sharpscape.InputError, match=r"lacks 0\.bias; the model lacks 9\.weight; .* 8\.bias \(\[9\] in"
    ):
        sharpscape.load_weights(model, tmp_path / "other.safetensors")
    assert torch.equal(model[4].weight, initial_weight)


def test_load_weights_rejects_pickled_model(cnn, tmp_path):
    torch.save(cnn, tmp_path / "whole.pt")
    with pytest.raises(sharpscape.InputError, match=r"save model\.state_dict\(\) and not"):
        sharpscape.load_weights(cnn, tmp_path / "whole.pt")


@pytest.mark.parametrize("byte_count", [0, 10, 3000])
def test_load_weights_rejects_truncated_file(cnn, tmp_path, byte_count):
    path = tmp_path / "truncated.pt"
    torch.save(cnn, path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(sharpscape.InputError, match=r"truncated\.pt is corrupt"):
        sharpscape.load_weights(cnn, path)


def test_load_weights_rejects_different_copies_under_conventional_keys(cnn_weights):
    with pytest.raises(sharpscape.InputError, match="more than once"):
        sharpscape.load_weights(
            build_small_cnn(), {"state_dict": cnn_weights, "model": build_small_cnn().state_dict()}
        )


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_load_weights_reads_save_pretrained_directory(tmp_path, shard_size):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    trained = transformers.GPT2LMHeadModel(config)
    trained.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_size == "2KB")
    loaded = sharpscape.load_weights(transformers.GPT2LMHeadModel(config), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    next(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(sharpscape.InputError, match="shard .* does not exist|has no model.safetensors"):
        sharpscape.load_weights(loaded, tmp_path)


def test_load_weights_ignores_settings_that_contain_themselves(cnn_weights, tmp_path):
    settings = Settings()
    settings["parent"] = settings
    torch.save({"model": cnn_weights, "settings": settings}, tmp_path / "state.pt")
    model = sharpscape.load_weights(build_small_cnn(), tmp_path / "state.pt")
    torch.testing.assert_close(model.state_dict(), cnn_weights)


@pytest.mark.parametrize("wrap", [nn.DataParallel, checkpoint_wrapper])
@pytest.mark.parametrize("wrapped_side", ["saved", "loaded"])
def test_load_weights_matches_layers_with_nested_wrapper(wrap, wrapped_side):
    models = {"saved": nn.Sequential(build_small_cnn()), "loaded": nn.Sequential(build_small_cnn())}
    models[wrapped_side][0] = wrap(models[wrapped_side][0])
    sharpscape.load_weights(models["loaded"], {"epoch": 3, "state_dict": models["saved"].state_dict()})
    torch.testing.assert_close(*(list(model.cpu().parameters()) for model in models.values()))


def test_load_weights_keeps_layers_apart_when_one_is_named_module():
    def build_model():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    saved = build_model()
    loaded = sharpscape.load_weights(build_model(), nn.DataParallel(saved))
    torch.testing.assert_close(loaded.state_dict(), saved.cpu().state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("order", [1, -1], ids=["old_file", "old_model"])
def test_load_weights_matches_both_forms_of_weight_norm(order):
    forms = [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm][::order]
    saved, loaded = (nn.Sequential(apply(nn.Conv1d(2, 3, 2))) for apply in forms)
    sharpscape.load_weights(loaded, {"model": saved.state_dict()})
    inputs = torch.randn(4, 2, 5)
    torch.testing.assert_close(loaded(inputs), saved(inputs))


def test_load_weights_changes_model_when_state_dict_hook_copies_tensors(cnn_weights):
    model = build_small_cnn()
    model.register_state_dict_post_hook(
        lambda _, state, *__: state.update({name: tensor.clone() for name, tensor in state.items()})
    )
    torch.testing.assert_close(sharpscape.load_weights(model, cnn_weights).state_dict(), cnn_weights)


def test_load_weights_rejects_parameter_encoded_by_state_dict_hook():
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(kernel=state.pop("weight").T))
    with pytest.raises(sharpscape.InputError, match="it lacks weight"):
        sharpscape.load_weights(model, model.state_dict())


def test_load_weights_ignores_stored_buffer_that_model_does_not_persist(cnn_weights):
    model = build_small_cnn()
    model[0].register_buffer("positions", torch.arange(3), persistent=False)
    sharpscape.load_weights(model, cnn_weights | {"0.positions": torch.zeros(3)})
    assert model[0].positions.tolist() == [0, 1, 2]


def test_load_weights_reports_deeply_nested_shard_index(cnn, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text("[" * 200_000)
    with pytest.raises(sharpscape.InputError, match="index.json is corrupt"):
        sharpscape.load_weights(cnn, tmp_path)


def test_load_weights_does_not_advise_deleting_corrupt_safetensors_file(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(sharpscape.InputError, match=r"model\.safetensors is corrupt .*; copy it again$"):
        sharpscape.load_weights(nn.Linear(2, 2), tmp_path / "model.safetensors")
