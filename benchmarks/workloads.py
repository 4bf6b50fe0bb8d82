"""The models and data that the benchmarks measure. Each trained model is cached."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from scipy.signal import fftconvolve
from torch import nn

from benchmarks.recordings import read_waveform
from sharpscape import Recipe, train
from sharpscape.core.devices import resolve_device
from sharpscape.core.random_state import fork_random_state
from sharpscape.data.examples import TensorExamples
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.models import cnn10, cnn14
from tests.reference import networks

CACHE_DIRECTORY = Path(__file__).parent / "cache"
DCASE_TRAINING_CLIP_COUNT = 13_962


@dataclass(frozen=True)
class Workload:
    name: str  # also part of the names of its files in the cache
    model: nn.Module
    data: tuple[torch.Tensor, torch.Tensor]  # inputs and targets, in random order
    peer_batch_size: int

    @property
    def example_count(self):
        return len(self.data[1])

    def take_first(self, example_count):
        """Return the workload on its first examples. None keeps all of them."""
        return replace(self, data=tuple(tensor[:example_count] for tensor in self.data))

    def split_into_peer_batches(self):
        return list(zip(*(tensor.split(self.peer_batch_size) for tensor in self.data), strict=True))


def load_or_compute(name, compute):
    """Return the result of `compute`, which is called only if the cache has no file for `name`."""
    path = CACHE_DIRECTORY / f"{name}.pt"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        torch.save(compute(), path)
    return torch.load(path, weights_only=True)


def load_spoken_digits(data_directory):
    """Load FSDD as recorded and through four microphones, cut to the size of the DCASE training set."""

    def compute():
        extractor = FeatureExtractor(duration=1.0)
        paths = sorted((data_directory / "fsdd").glob("*.wav"))
        waveforms = np.stack([read_waveform(path, extractor.rate, extractor.samples) for path in paths])
        versions = [waveforms]
        for path in sorted((data_directory / "micirp").glob("*.wav"))[::17]:
            response = read_waveform(path, extractor.rate, 2048)
            convolved = fftconvolve(waveforms, response[None] / np.linalg.norm(response), axes=1)
            versions.append(convolved[:, : extractor.samples])
        inputs = torch.cat([extractor(torch.from_numpy(version)) for version in versions])
        targets = torch.tensor([int(path.name[0]) for path in paths] * len(versions))
        indices = shuffle_indices(len(targets))[:DCASE_TRAINING_CLIP_COUNT]
        return inputs[indices], targets[indices]

    return load_or_compute("digits", compute)


def load_cifar(data_directory):
    archive = np.load(data_directory / "cifar10" / "subset.npz")
    images = torch.from_numpy(archive["train_images"]).permute(0, 3, 1, 2).contiguous().float()
    images = (images - images.mean()) / images.std()
    labels = torch.from_numpy(archive["train_labels"]).long()
    indices = shuffle_indices(len(images))
    return images[indices], labels[indices]


def load_characters(sequence_count=10_000, length=64):
    """Load evenly spaced excerpts of Python's language reference, with the next characters as targets."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    characters = torch.tensor(list(text.encode("ascii", "ignore")))
    starts = torch.linspace(0, len(characters) - length - 1, sequence_count).long()
    sequences = characters[starts[shuffle_indices(sequence_count), None] + torch.arange(length + 1)]
    return sequences[:, :-1].contiguous(), sequences[:, 1:].contiguous()


def shuffle_indices(count):
    """Return the same permutation at every call."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def load_workload(name, data_directory):
    if name == "A":
        data = load_spoken_digits(data_directory)
        return _load_trained_workload(name, partial(cnn10, 10, 101, width=0.25), data, Recipe(epochs=5), 16)
    if name == "B":
        recipe = Recipe("sgd", 0.05, batch_size=128, epochs=15)
        return _load_trained_workload(name, networks.ResNet, load_cifar(data_directory), recipe, 128)
    if name == "C":  # measured on all the images, half of which it has not seen
        import timm

        build_model = partial(timm.create_model, "resnet18.a1_in1k", num_classes=10)
        images, labels = load_cifar(data_directory)
        recipe = Recipe("adamw", 0.002, batch_size=128, epochs=8, schedule="1cycle", weight_decay=0.05)
        training_data = (images[: len(labels) // 2], labels[: len(labels) // 2])
        workload = _load_trained_workload(name, build_model, training_data, recipe, 128, pretrained=True)
        indices = shuffle_indices(len(labels))  # so that the first examples are not all training examples
        return replace(workload, data=(images[indices], labels[indices]))
    if name == "D":
        recipe = Recipe("adamw", 0.003, epochs=3, schedule="1cycle", weight_decay=0.05)
        return _load_trained_workload(name, networks.CharacterTransformer, load_characters(), recipe, 128)
    if name == "barely trained":  # 20 steps, after which the rise is small beside its noise between examples
        inputs, targets = load_cifar(data_directory)
        data = (F.avg_pool2d(inputs[:640], 2), targets[:640])
        return _load_trained_workload(name, partial(networks.ResNet, 1), data, Recipe(epochs=1), 128)
    if name in ("memorised", "overfitted"):  # trained until the loss is nearly zero, which leaves heavy tails
        inputs, targets = load_cifar(data_directory)
        data = (F.avg_pool2d(inputs[:2000], 2), targets[:2000])
        build_model = partial(networks.build_mlp, 768) if name == "memorised" else partial(networks.ResNet, 1)
        return _load_trained_workload(name, build_model, data, Recipe(epochs=80), 128)
    with fork_random_state(0):
        return _build_untrained_workload(name)


def _load_trained_workload(name, build_model, data, recipe, peer_batch_size, **initial_options):
    """`initial_options` are passed to `build_model` only for the model that is trained."""

    def compute_weights():
        with fork_random_state(0):
            model = build_model(**initial_options)
        # Sharpness is a property of the training loss, so the epoch is chosen on training examples too.
        sample = TensorExamples(data, np.arange(min(1000, len(data[1]))))
        train(model, data, sample, recipe)
        return model.state_dict()

    weights = load_or_compute(name, compute_weights)
    model = build_model()  # a new one, in the memory format that the published code uses
    model.load_state_dict(weights)
    return Workload(name, model.eval().to(resolve_device()), data, peer_batch_size)


def _build_untrained_workload(name):
    """Use initial weights and generated inputs, labeled by the model itself, which is enough for timing."""
    if name == "CNN10":
        model = cnn10(10)
        inputs = torch.randn(48, 1, 1001, 64)
    elif name == "CNN14":
        model = cnn14(10, 101)
        inputs = torch.randn(200, 1, 101, 64)
    elif name == "MLP":
        model = networks.build_mlp(64)
        inputs = torch.randn(500, 64)
    elif name == "LSTM":
        model = networks.LstmClassifier()
        inputs = torch.randn(4000, 50, 64)
    else:
        import timm

        options = {"img_size": 96} if name.startswith("vit") else {}
        model = timm.create_model(name, num_classes=10, **options)
        inputs = torch.randn(1000, 3, 96, 96)
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([inputs[:16]], model)
        targets = torch.cat([model.eval()(batch).argmax(1) for batch in inputs.split(8)])
    peer_batch_size = 16 if name.startswith("CNN") else 128
    return Workload(name, model.to(resolve_device()), (inputs, targets), peer_batch_size)
