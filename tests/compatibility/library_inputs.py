"""The model and losses behind the `library` directory of the stored fixtures."""

import torch
import torch.nn.functional as F
from torch import nn


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))


def wrap_in_autocast(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model


def compute_contrastive_losses(model, batch):
    """InfoNCE between each input and its scaled copy, with the rest of the batch as negatives."""
    logits = model(batch[0]) @ model(0.9 * batch[0]).T
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="none")
