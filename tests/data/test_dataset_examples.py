import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, compute_center_loss, generate_clusters
from torch.utils.data import (
    DataLoader,
    Dataset,
    TensorDataset,
    default_collate,
)

import sharpscape
from sharpscape.data import dataset_examples
from sharpscape.data.sources import as_examples


@pytest.fixture
def data():
    return generate_clusters(42)[0]


def test_collate_fn_may_write_to_its_items(data):
    def collate(items):
        for inputs, _ in items:
            inputs *= 2
        return default_collate(items)

    model = build_mlp()
    loader = DataLoader(TensorDataset(*data), 8, collate_fn=collate)
    expected = F.cross_entropy(model(2 * data[0]), data[1]).item()
    assert compute_center_loss(model, loader) == pytest.approx(expected, rel=1e-5)


def test_default_collation_rejects_examples_of_different_lengths():
    items = [(torch.zeros(length), 0) for length in (2, 3, 4)]
    with pytest.raises(sharpscape.InputError, match="differ in length"):
        sharpscape.sharpness(torch.nn.Linear(2, 2), items)


class ItemLists(Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data[1])

    def __getitems__(self, indices):
        return [(self.data[0][index], self.data[1][index]) for index in indices]


class WholeBatches(ItemLists):
    def __getitems__(self, indices):
        return self.data[0][indices], self.data[1][indices]


@pytest.mark.parametrize(
    "wrap",
    [ItemLists, WholeBatches, lambda data: DataLoader(WholeBatches(data), 8, collate_fn=lambda batch: batch)],
)
def test_dataset_gives_same_loss_with_only_getitems(data, wrap):
    model = build_mlp()
    run = sharpscape.train(model, wrap(data), wrap(data), epochs=1)
    expected = F.cross_entropy(model(data[0]), data[1]).item()
    assert run.history[0].valid_loss == pytest.approx(expected, rel=1e-5)
    assert compute_center_loss(model, wrap(data)) == pytest.approx(expected, rel=1e-5)


class AugmentedDataset(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.rand(256) + random.random() + np.random.rand(), index  # noqa: NPY002


def test_read_batches_repeats_augmentation_after_cache_eviction(monkeypatch):
    monkeypatch.setattr(dataset_examples, "MAX_CACHE_BYTES", 10_000)
    data = as_examples(AugmentedDataset())
    ((forward, _),) = data.read_batches(np.arange(100), 100)
    ((backward, _),) = data.read_batches(np.arange(100)[::-1], 100)
    assert torch.equal(forward, backward.flip(0))
    assert len(forward.unique(dim=0)) == 100
    assert 0 < len(data._cache) < 10


class UnseededNoise(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.from_numpy(np.random.default_rng().standard_normal(16)), index % 4


def test_unseeded_augmentation_is_rejected_unless_cached(monkeypatch):
    assert sharpscape.sharpness(build_mlp(), UnseededNoise(), planes=1, radius=1e-5).value < 1e-3
    monkeypatch.setattr(dataset_examples, "MAX_CACHE_BYTES", 5000)
    with pytest.raises(sharpscape.InputError, match="different items for the same index"):
        sharpscape.sharpness(build_mlp(), UnseededNoise(), planes=1)


@pytest.mark.parametrize("wrap", [lambda x, y: (x, y), lambda x, y: list(zip(x, y.tolist(), strict=True))])
@pytest.mark.parametrize("call", ["train", "valid", "sharpness", "landscape"])
def test_resume_is_rejected_after_one_label_changed(tmp_path, wrap, call):
    inputs, targets = generate_clusters(3000)[0]
    unchanged_data = inputs[:50], targets[:50].clone()

    def run_call():
        torch.manual_seed(0)
        data = wrap(inputs, targets)
        if call == "sharpness":
            return sharpscape.sharpness(
                build_mlp(), data, planes=2, examples=16, out=tmp_path / "planes.json"
            )
        if call == "landscape":
            return sharpscape.landscape(
                build_mlp(), data, points=2, examples=16, out=tmp_path / "surface.json"
            )
        splits = (data, unchanged_data) if call == "train" else (unchanged_data, data)
        return sharpscape.train(build_mlp(), *splits, epochs=1, batch_size=1000, out=tmp_path)

    assert str(run_call()) == str(run_call())
    targets[1234] = (targets[1234] + 1) % 4
    with pytest.raises(
        sharpscape.InputError, match=r"another model, data|(?i:cannot resume)|(training|validation) data"
    ):
        run_call()
