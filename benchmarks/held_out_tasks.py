"""Two tasks that nothing was tuned on, with generated data. The commands take them as module:function."""

import torch
from torch import nn

from sharpscape.core.random_state import fork_random_state


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(200, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.out = nn.Linear(32, 5)

    def forward(self, token_ids):
        return self.out(self.layer(self.embedding(token_ids)).mean(1))


def build_small_task():
    """A one-layer transformer on 800 sequences of 16 tokens, 15% of which equal the class index."""
    with fork_random_state(0):
        targets = torch.randint(5, (1000,))
        random_tokens = torch.randint(200, (1000, 16))
        model = TokenClassifier()
        tokens = random_tokens.where(torch.rand(1000, 16) > 0.15, targets[:, None])
    return model, *_split_data(tokens, targets)


def build_large_task():
    """A small MobileNet on 40,000 images of 32 × 32: a pattern for each class, in noise."""
    with fork_random_state(0):
        targets = torch.randint(10, (50_000,))
        stem = nn.Conv2d(3, 16, 3, 2, 1)
        images = torch.randn(50_000, 3, 32, 32).add_(torch.randn(10, 3, 32, 32)[targets], alpha=0.15)
        blocks = [_build_separable_block(16, 32), _build_separable_block(32, 64)]
        model = nn.Sequential(stem, *blocks, nn.Flatten(), nn.Linear(1024, 10))
    return model, *_split_data(images, targets)


def _build_separable_block(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2d(in_channels, in_channels, 3, 2, 1, groups=in_channels, bias=False),
        nn.BatchNorm2d(in_channels),
        nn.ReLU6(),
        nn.Conv2d(in_channels, out_channels, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU6(),
    )


def _split_data(inputs, targets):
    """Return the training data and the validation data, which is the first fifth."""
    valid_count = len(targets) // 5
    return (inputs[valid_count:], targets[valid_count:]), (inputs[:valid_count], targets[:valid_count])
