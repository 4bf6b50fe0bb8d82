"""Six small tasks for the tuning benchmark."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.recordings import read_waveform
from benchmarks.workloads import load_characters, load_cifar, load_or_compute, shuffle_indices
from sharpscape.core.random_state import fork_random_state
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.models import cnn10
from tests.reference import networks

_build_small_cnn10 = partial(cnn10, 10, 32, 32, width=0.125)


class Fold(NamedTuple):
    """Each split is a pair of inputs and targets."""

    train: tuple
    valid: tuple
    test: tuple


class TuningTask(NamedTuple):
    model_factory: Callable
    folds: list[Fold]
    epoch_count: int = 16

    def build_model(self, seed):
        with fork_random_state(seed):
            return self.model_factory()


def _load_fsdd_task(data_directory):
    paths = sorted((data_directory / "fsdd").glob("*.wav"))
    inputs = _load_features("fsdd-small", paths, FeatureExtractor(8000, 256, 200, 32, duration=0.775))
    targets = torch.tensor([int(path.name[0]) for path in paths])
    return TuningTask(_build_small_cnn10, [_split_randomly(inputs, targets, [800, 200, 2000])])


def _load_cifar_task(data_directory):
    images, targets = load_cifar(data_directory)
    fold = _split_randomly(F.avg_pool2d(images, 2), targets, [1500, 400, 3000])
    return TuningTask(partial(networks.ResNet, 1), [fold])


def _load_esc10_task(data_directory):
    paths = sorted((data_directory / "esc10").glob("*/*.ogg"))
    features = _load_features("esc10-small", paths, FeatureExtractor(16000, 1024, 625, 32, duration=5.0))
    inputs = F.avg_pool2d(features, (4, 1))
    classes = sorted({path.parent.name for path in paths})
    targets = torch.tensor([classes.index(path.parent.name) for path in paths])
    official_folds = torch.tensor([int(path.name[0]) for path in paths])
    folds = []
    for test_fold in range(1, 6):
        offsets = (official_folds - test_fold) % 5  # the fold after the test fold is for validation
        folds.append(_select_fold(inputs, targets, [offsets > 1, offsets == 1, offsets == 0]))
    return TuningTask(_build_small_cnn10, folds)


def _load_digits_task(data_directory):
    images, labels = load_digits(return_X_y=True)
    fold = _split_randomly(torch.tensor(images / 16).float(), torch.tensor(labels), [900, 200, 697])
    return TuningTask(partial(networks.build_mlp, 64), [fold])


def _load_character_task(data_directory):
    inputs, targets = load_characters(sequence_count=7000, length=32)  # so that no two excerpts overlap
    fold = _split_randomly(inputs, targets, [4000, 400, 2000])
    model_factory = partial(networks.CharacterTransformer, length=32, width=64, layer_count=2)
    return TuningTask(model_factory, [fold], epoch_count=4)


def _load_fine_tuning_task(data_directory):
    import timm

    pretrained_model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    pretrained_model.layer4 = nn.Identity()  # its feature maps would be one pixel wide

    def build_model():
        model = copy.deepcopy(pretrained_model)
        model.fc = nn.Linear(256, 10)
        return model

    fold = _split_randomly(*load_cifar(data_directory), [600, 200, 2000])
    return TuningTask(build_model, [fold], epoch_count=6)


# The tuner's heuristics were set on the first four, and never on the last two.
TASK_LOADERS = {
    "FSDD": _load_fsdd_task,
    "CIFAR": _load_cifar_task,
    "ESC-10": _load_esc10_task,
    "digits": _load_digits_task,
    "characters": _load_character_task,
    "fine-tuning": _load_fine_tuning_task,
}
DEVELOPMENT_TASKS = list(TASK_LOADERS)[:4]


@cache
def load_task(name, data_directory):
    return TASK_LOADERS[name](data_directory)


def _split_randomly(inputs, targets, split_sizes):
    return _select_fold(inputs, targets, shuffle_indices(len(targets))[: sum(split_sizes)].split(split_sizes))


def _select_fold(inputs, targets, split_indices):
    return Fold(*((inputs[indices], targets[indices]) for indices in split_indices))


def _load_features(cache_name, paths, extractor):
    def compute():
        waveforms = np.stack([read_waveform(path, extractor.rate, extractor.samples) for path in paths])
        return extractor(torch.from_numpy(waveforms)).contiguous()

    return load_or_compute(cache_name, compute)
