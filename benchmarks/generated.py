"""Workloads that need no dataset: generated examples, and models that are trained on them."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import DCASE_TRAINING_CLIP_COUNT, Workload
from sharpscape.core.devices import has_bfloat16, resolve_device
from sharpscape.core.random_state import fork_random_state
from sharpscape.tasks.audio.models import cnn10, cnn14
from tests.reference import networks

CLASS_COUNT = 10
LABEL_NOISE = 0.1  # fraction of random labels, which keeps the training loss away from zero
TRAINING_STEP_COUNT = 300
TINY_EXAMPLE_COUNT = 64


class LanguageModel(nn.Module):
    """A randomly initialized GPT-2 that returns logits with the classes on axis 1."""

    def __init__(self, **config):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.gpt2 = GPT2LMHeadModel(GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **config))

    def forward(self, token_ids):
        return self.gpt2(token_ids).logits.movedim(-1, 1)


def generate_classification_data(example_count, example_shape, pattern_shape):
    """Generate Gaussian noise plus a weak pattern per class, which is broadcast to `example_shape`."""
    device = resolve_device()
    classes = torch.randint(CLASS_COUNT, (example_count,))
    patterns = 0.3 * torch.randn(CLASS_COUNT, *pattern_shape)
    inputs = torch.randn(example_count, *example_shape, device=device)
    inputs += patterns[classes].to(device)
    is_noisy = torch.rand(example_count) < LABEL_NOISE
    return inputs.cpu(), torch.where(is_noisy, torch.randint_like(classes, CLASS_COUNT), classes)


def generate_token_data(sequence_count, length, vocabulary_size):
    """Generate random walks over the vocabulary with steps from 1 to 4, and their next tokens."""
    steps = torch.randint(1, 5, (sequence_count, length + 1))
    steps[:, 0] = torch.randint(vocabulary_size, (sequence_count,))
    token_ids = steps.cumsum(1) % vocabulary_size
    return token_ids[:, :-1].contiguous(), token_ids[:, 1:].contiguous()


def train_model(model, data, batch_size, step_count):
    device = resolve_device()
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=step_count)
    for _ in range(step_count):
        indices = torch.randint(len(data[1]), (batch_size,))
        inputs, targets = (tensor[indices].to(device) for tensor in data)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            loss = F.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    model.zero_grad()
    return model.eval()


def build_workload(name, tiny):
    """`name` is CNN10, CNN14, ResNet-20 or GPT-2. A `tiny` workload takes seconds on a CPU."""
    with fork_random_state(0, resolve_device()):
        if name == "ResNet-20":
            shape = (3, 8, 8) if tiny else (3, 32, 32)
            data = generate_classification_data(
                TINY_EXAMPLE_COUNT if tiny else 10_000, shape, (3, 1, shape[-1])
            )
            model = networks.ResNet(1 if tiny else 3)
        elif name == "GPT-2":
            data = (
                generate_token_data(TINY_EXAMPLE_COUNT, 8, 20)
                if tiny
                else generate_token_data(10_000, 256, 500)
            )
            config = {"n_layer": 1, "n_embd": 12, "vocab_size": 20} if tiny else {}
            model = LanguageModel(**config)
        else:
            frame_count = 32 if tiny else 1001
            clip_count = TINY_EXAMPLE_COUNT if tiny else DCASE_TRAINING_CLIP_COUNT
            data = generate_classification_data(clip_count, (1, frame_count, 64), (1, 1, 64))
            network = {"CNN10": cnn10, "CNN14": cnn14}[name]
            model = network(CLASS_COUNT, frame_count, width=0.02 if tiny else 1)
        batch_size = 128 if name == "ResNet-20" else 16
        train_model(model, data, batch_size, 10 if tiny else TRAINING_STEP_COUNT)
    return Workload(name, model, data, batch_size)
