"""Small networks trained on losses that depend on their batch, and their recorded planes."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import sharpscape
from benchmarks.loss_cache import build_pool
from benchmarks.workloads import load_cifar, load_or_compute
from sharpscape.core.random_state import fork_random_state
from tests.reference import networks
from tests.reference.disc_losses import compute_disc_losses

_PLANE_COUNT = 30

# The names are part of the cache's keys. The longest training memorizes its data, which leaves heavy tails.
EPOCHS_BY_LOSS = {
    "contrastive": 10,
    "batch Dice": 10,
    "masking collate_fn": 10,
    "batch statistics, memorized": 80,
}


def compute_infonce(model, batch):
    """Return the InfoNCE loss of each image against its mirror image."""
    embeddings = [F.normalize(model(view), dim=1) for view in (batch[0], batch[0].flip(3))]
    logits = embeddings[0] @ embeddings[1].T / 0.1
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="none")


def compute_batch_dice(output, target):
    probabilities = output.softmax(1)
    one_hot = F.one_hot(target, output.shape[1])
    return 1 - ((2 * (probabilities * one_hot).sum(0) + 1) / ((probabilities + one_hot).sum(0) + 1)).mean()


def collate_masked(items):
    inputs, targets = default_collate(items)
    return inputs * (torch.rand_like(inputs) > 0.15), targets


_LOSS_OPTIONS = {"contrastive": {"batch_loss": compute_infonce}, "batch Dice": {"loss": compute_batch_dice}}


def load_batch_loss_pool(name, data_directory, batch_size):
    """Return the losses on CIFAR-10 at 8 × 8 pixels, with the shape (planes, 81, batches)."""

    def compute():
        images, targets = load_cifar(data_directory)
        data = TensorDataset(F.avg_pool2d(images, 4), targets)
        if name == "masking collate_fn":
            data = DataLoader(data, collate_fn=collate_masked)
        loss_options = _LOSS_OPTIONS.get(name, {})
        with fork_random_state(0):
            model = networks.build_mlp(192)
        if name.startswith("batch statistics"):
            model.insert(2, nn.BatchNorm1d(256, track_running_stats=False))
        sharpscape.train(
            model, data, data, epochs=EPOCHS_BY_LOSS[name], batch_size=128, choose_by="loss", **loss_options
        )

        def record_plane(plane_index, points):
            return compute_disc_losses(model, data, plane_index, batch_size, points, **loss_options)

        return torch.from_numpy(build_pool(record_plane, _PLANE_COUNT))

    return load_or_compute(f"coupled-{name}-{batch_size}", compute).numpy()
