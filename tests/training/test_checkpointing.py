import pytest
import torch
from helpers import build_mlp, build_small_cnn, generate_clusters
from torch import nn
from training.runs import build_seeded_cnn, get_history_without_timings

import sharpscape
from sharpscape import InputError, Recipe
from sharpscape.storage.tensor_files import load_tensors
from sharpscape.training.directory import TrainingDirectory

pytestmark = pytest.mark.usefixtures("device")


def interrupt_after_second_epoch(history):
    if len(history) == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon", "kfac", "gdtuo", "asam"])
def test_resumed_training_equals_uninterrupted_training(splits, tmp_path, optimizer):
    recipe = Recipe(optimizer, 0.02, epochs=5, schedule="constant" if optimizer == "gdtuo" else "1cycle")
    expected_model = build_seeded_cnn()
    expected = sharpscape.train(expected_model, *splits, recipe)
    options = {"recipe": recipe, "out": tmp_path, "keep_every": 2}
    with pytest.raises(KeyboardInterrupt):
        sharpscape.train(build_seeded_cnn(), *splits, after_epoch=interrupt_after_second_epoch, **options)

    model = build_seeded_cnn()
    histories = []
    run = sharpscape.train(model, *splits, after_epoch=histories.append, **options)
    assert [len(history) for history in histories] == [3, 4, 5]
    assert not any(module._forward_hooks for module in model.modules())
    assert len({epoch.learning_rate for epoch in run.history}) > 2
    assert get_history_without_timings(run) == get_history_without_timings(expected)
    assert run.diagnosis == expected.diagnosis
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=0)
    assert sorted(path.stem for path in (tmp_path / "epochs").iterdir()) == ["0000", "0002", "0004", "0005"]


@pytest.fixture
def finished_run(splits, tmp_path):
    """The options of a finished training, whose checkpoint accepts the trained model too."""
    options = {"epochs": 1, "out": tmp_path}
    model = build_seeded_cnn()
    sharpscape.train(model, *splits, **options)
    assert sharpscape.train(model, *splits, **options).best_epoch == 1
    return options


def test_resume_rejects_other_setting(splits, finished_run):
    with pytest.raises(InputError, match=r"in its epochs \(stored 1, now 2\)"):
        sharpscape.train(build_seeded_cnn(), *splits, **finished_run | {"epochs": 2})


@pytest.mark.parametrize(
    ("stored", "current", "message"),
    [
        ({}, {"max_grad_norm": 1}, "max_grad_norm .stored None, now 1.0"),
        ({"adam_beta2": 0.95}, {}, "adam_beta2 .stored 0.95, now 0.999"),
    ],
)
def test_resume_rejects_added_or_removed_optional_setting(splits, tmp_path, stored, current, message):
    sharpscape.train(build_seeded_cnn(), *splits, epochs=1, out=tmp_path, **stored)
    with pytest.raises(InputError, match=message):
        sharpscape.train(build_seeded_cnn(), *splits, epochs=1, out=tmp_path, **current)


def test_resume_rejects_other_model(splits, finished_run):
    model = build_seeded_cnn()
    model[3].p = 0.8
    with pytest.raises(InputError, match="in its model "):
        sharpscape.train(model, *splits, **finished_run)


def test_resume_rejects_other_shape_that_repr_omits(splits, finished_run):
    model = build_seeded_cnn()
    model.register_buffer("offset", torch.zeros(3))
    with pytest.raises(InputError, match=r"shape of offset \(stored None, now \(3,\)\)"):
        sharpscape.train(model, *splits, **finished_run)


@pytest.mark.parametrize(("split_index", "message"), [(0, "in its data"), (1, "in its validation data")])
def test_resume_rejects_other_labels(splits, finished_run, split_index, message):
    splits = list(splits)
    inputs, targets = splits[split_index]
    splits[split_index] = inputs, targets.roll(1)
    with pytest.raises(InputError, match=message):
        sharpscape.train(build_seeded_cnn(), *splits, **finished_run)


def test_resume_rejects_other_loss_and_keeps_weights(splits, finished_run):
    model = build_seeded_cnn()
    with pytest.raises(InputError, match="in its validation data or loss"):
        sharpscape.train(model, *splits, loss=nn.MultiMarginLoss(), **finished_run)
    torch.testing.assert_close(model.state_dict(), build_seeded_cnn().state_dict(), rtol=0, atol=0)


def test_resume_accepts_other_initial_weights_only_on_request(splits, finished_run):
    torch.manual_seed(1)
    model = build_small_cnn()
    with pytest.raises(InputError, match="other weights"):
        sharpscape.train(model, *splits, **finished_run)
    assert sharpscape.train(model, *splits, resume=True, **finished_run).best_epoch == 1


def test_checkpoint_has_keys_and_identity_of_release_0_1(tmp_path):
    data = torch.arange(600.0).view(300, 2) / 512, torch.arange(300) % 2
    sharpscape.train(nn.Linear(2, 2, bias=False), data, data, optimizer="sgd", epochs=1, out=tmp_path)
    tensors, record = load_tensors(tmp_path / "checkpoint.safetensors")
    assert tensors.keys() == {"model/weight", "best/weight", "stepper/0.momentum_buffer"}
    assert list(record) == ["identity", "history", "first_loss", "groups", "start"]
    assert record["identity"] == Recipe("sgd", epochs=1).get_stored_settings() | {
        "model": "c6545d2beb4a3c54",
        "augmentation": "f2953d2931e36d0c",
        "data": "502ce6a99e13afa3",
        "training data": "f449b35f29453fa9",
        "validation data": "f449b35f29453fa9",
        "undecayed": [],
    }


@pytest.mark.expects_fallback("cholesky")
def test_run_keeps_fallback_from_before_interruption(tmp_path, monkeypatch, fallbacks):
    data = generate_clusters(20, 20)
    options = {"optimizer": "kfac", "epochs": 3, "out": tmp_path, "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, "cholesky_ex", lambda factor: (factor, torch.ones(1)))
        with pytest.raises(KeyboardInterrupt):
            sharpscape.train(build_mlp(), *data, after_epoch=interrupt_after_second_epoch, **options)
    run = sharpscape.train(build_mlp(), *data, **options)
    assert run.fallbacks == tuple(fallbacks)
    assert [fallback["kind"] for fallback in run.to_dict()["fallbacks"]] == ["cholesky"]


def test_train_preserves_foreign_file_in_snapshot_directory(tmp_path):
    foreign_file = tmp_path / "epochs/0001.safetensors"
    foreign_file.parent.mkdir()
    foreign_file.write_text("user content")
    with pytest.raises(InputError, match="would replace"):
        sharpscape.train(build_mlp(), *generate_clusters(20, 20), epochs=1, out=tmp_path, keep_every=1)
    assert foreign_file.read_text() == "user content"


def test_find_snapshots_sorts_by_epoch_and_ignores_other_files(tmp_path):
    directory = TrainingDirectory(tmp_path)
    assert directory.find_snapshots() == {}
    directory.snapshot_directory.mkdir()
    for name in ("10000.safetensors", "9999.safetensors", "0003.txt", "best.safetensors"):
        (directory.snapshot_directory / name).touch()
    assert list(directory.find_snapshots()) == [9999, 10000]
