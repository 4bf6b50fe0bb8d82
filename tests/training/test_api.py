import gc
import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, build_small_cnn, generate_clusters
from torch import nn
from training.runs import build_seeded_cnn, get_history_without_timings

import sharpscape
from sharpscape import Recipe

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": 5}, "epochs=5"),
        ({"epoch": 5}, "did you mean 'epochs'"),
        ({"keep_every": 2}, "keep_every=2 needs out"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "reduction='mean'"),
        ({"optimizer": "gdtuo", "schedule": "1cycle"}, "constant schedule"),
        ({"valid_data": (torch.zeros(2, 2, 8, 8), torch.tensor([0, 4]))}, "none of the model's 4 classes"),
    ],
)
def test_train_rejects_invalid_argument(splits, options, message):
    with pytest.raises(sharpscape.InputError, match=message):
        sharpscape.train(build_seeded_cnn(), splits[0], **{"valid_data": splits[1]} | options)


def test_train_depends_on_seed_and_preserves_random_state_and_strides(splits):
    models = build_seeded_cnn(), build_seeded_cnn()
    random_state = torch.get_rng_state()
    runs = [sharpscape.train(model, *splits, epochs=1, seed=seed) for seed, model in enumerate(models)]
    assert get_history_without_timings(runs[0]) != get_history_without_timings(runs[1])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.is_contiguous() for parameter in models[0].parameters())


def test_train_restores_best_epoch(splits):
    model = build_seeded_cnn()
    train_data, (valid_inputs, valid_targets) = splits
    wrong_targets = (valid_targets + 1) % 4
    run = sharpscape.train(model, train_data, (valid_inputs, wrong_targets), learning_rate=0.003, epochs=6)
    best = run.history[run.best_epoch - 1]
    assert run.best_epoch < 6
    assert best.valid_accuracy == max(epoch.valid_accuracy for epoch in run.history)
    assert F.cross_entropy(model(valid_inputs), wrong_targets).item() == pytest.approx(
        best.valid_loss, rel=1e-4
    )


def test_train_validates_half_precision_model_with_latest_statistics(splits):
    model = build_seeded_cnn().half()
    inputs, targets = splits[1]
    run = sharpscape.train(model, *splits, learning_rate=0.01, epochs=3)
    expected = F.cross_entropy(model(inputs), targets).item()
    assert run.history[run.best_epoch - 1].valid_loss == pytest.approx(expected, rel=1e-4)


def test_train_returns_divergence_as_status(splits):
    run = sharpscape.train(build_seeded_cnn(), *splits, Recipe("sgd", 1e30, epochs=9))
    assert (run.status, len(run.history), run.best_epoch) == ("diverged", 1, None)
    assert json.loads(json.dumps(run.to_dict(), allow_nan=False))["diagnosis"]["state"] == "diverged"
    assert "diverged in epoch 1" in run.plot().get_suptitle()


def test_run_record_has_keys_of_release_0_1():
    record = sharpscape.train(build_mlp(), *generate_clusters(20, 20), epochs=1).to_dict()
    assert list(record) == ["format_version", "status", "best_epoch", "history", "diagnosis", "recipe"]
    assert list(record["diagnosis"]) == ["state", "since", "gap", "finding", "advice"]
    assert " ".join(record["history"][0]) == (
        "train_loss valid_loss train_accuracy valid_accuracy learning_rate momentum seconds "
        "valid_balanced_accuracy"
    )


@pytest.mark.expects_fallback("batch_size")
def test_train_records_smaller_validation_batch(fallbacks):
    def compute_losses(model, batch):
        if len(batch[1]) > 150:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    run = sharpscape.train(build_mlp(), *generate_clusters(20, 200), epochs=2, batch_loss=compute_losses)
    assert run.status == "trained"
    assert {fallback.kind for fallback in run.fallbacks} == {"batch_size"}
    assert run.fallbacks == tuple(fallbacks)


@pytest.mark.parametrize("optimizer", ["adam", "kfac", "sam"])
def test_train_releases_model_without_garbage_collection(images, optimizer):
    def train_and_measure():
        model = build_small_cnn()
        sharpscape.train(model, images, images, epochs=1, optimizer=optimizer)
        sharpscape.sharpness(model, images, planes=1)
        return weakref.ref(model[0].weight)

    train_and_measure()  # torch's first imports keep references to their frames
    gc.disable()
    try:
        weight_reference = train_and_measure()
        assert weight_reference() is None
    finally:
        gc.enable()
