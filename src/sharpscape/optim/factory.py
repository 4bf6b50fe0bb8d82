"""The names of a recipe's optimizers, and construction of those that need only gradients."""

from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer

from sharpscape.optim.groups import ParameterGroup
from sharpscape.optim.muon import Muon, split_matrix_groups

BaseOptimizerName = Literal["sgd", "adam", "adamw", "muon"]
OptimizerName = Literal[BaseOptimizerName, "kfac", "gdtuo", "sam", "asam"]


def create_base_optimizer(
    name: BaseOptimizerName,
    model: nn.Module,
    groups: list[ParameterGroup],
    betas: tuple[float, float],
    epsilon: float,
) -> Optimizer:
    """Create the optimizer. Each group has its `lr` and `weight_decay`, and `betas[0]` is the momentum."""
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=betas[0], foreach=True)
    if name == "muon":
        return Muon(split_matrix_groups(model, groups), betas=betas, eps=epsilon)
    optimizer_class = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return optimizer_class(groups, betas=betas, eps=epsilon, fused=True)
