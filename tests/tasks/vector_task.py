"""A task outside the package: generated vectors, classified by the sign of one output under a hinge loss."""

from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import nn

from sharpscape.core.validation import Config, NonNegativeFloat, PositiveInteger
from sharpscape.data.examples import TensorExamples
from sharpscape.losses.adapters import LossSpec
from sharpscape.results.data_summary import DataSummary
from sharpscape.tasks.base import Task
from sharpscape.tasks.classification import evaluate_predictions
from sharpscape.tasks.data import DataSplit, TaskData

CLASSES = ("negative", "positive")


def build_mlp(dimension, hidden=8):
    return nn.Sequential(nn.Linear(dimension, hidden), nn.Tanh(), nn.Linear(hidden, 1), nn.Flatten(0))


def compute_hinge_losses(scores, signs):
    return (1 - scores * signs).clamp_min(0).square()


class VectorsConfig(Config):
    dimension: PositiveInteger = 4
    count: PositiveInteger = 64  # examples in each split


class VectorTask(Task):
    name = "vectors"
    default_network = "mlp"
    built_in_networks: ClassVar = {"mlp": build_mlp}
    provided_keywords = ("dimension",)
    network_axes: ClassVar = {"hidden": PositiveInteger}
    augmentation_axes: ClassVar = {"noise": NonNegativeFloat}

    vectors: VectorsConfig = VectorsConfig()

    def to_record(self):
        return {"vectors": {"dimension": self.vectors.dimension, "count": self.vectors.count}}

    def load_data(self, request):
        splits = {name: self._generate_split(seed) for seed, name in enumerate(("train", "valid", "test"))}
        sizes = dict.fromkeys(splits, self.vectors.count)
        return TaskData(splits=splits, summary=DataSummary(classes=CLASSES, split_sizes=sizes, leaks=()))

    def build_model(self, network, options, class_count, seed):
        return network.build_model({"dimension": self.vectors.dimension, **options}, seed)

    def build_loss(self):
        return LossSpec(loss=compute_hinge_losses)

    def build_augmentation(self, settings, data):
        return lambda batch: [batch[0] + settings["noise"] * torch.randn_like(batch[0]), batch[1]]

    @torch.no_grad()
    def evaluate_model(self, model, data, device, fixed_batch_size):
        split = data.splits["test"]
        is_positive = model.to(device)(split.examples.tensors[0].to(device)).cpu().numpy() > 0
        predicted = np.array(CLASSES)[is_positive.astype(int)]
        return evaluate_predictions(pd.DataFrame({"label": split.fields["label"], "predicted": predicted}))

    def _generate_split(self, seed):
        generator = torch.Generator().manual_seed(seed)
        targets = torch.arange(self.vectors.count) % 2
        signs = 2.0 * targets - 1
        inputs = torch.randn(self.vectors.count, self.vectors.dimension, generator=generator) + signs[:, None]
        examples = TensorExamples([inputs, signs])
        labels = [CLASSES[target] for target in targets]
        return DataSplit(examples=examples, digest=examples.compute_digest(), fields={"label": labels})
