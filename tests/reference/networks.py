"""Networks written as users write them, with no regard for kernel fusion.

The benchmarks' cached weights are stored under these attribute names.
"""

from itertools import pairwise

import torch.nn.functional as F
from torch import nn


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.shortcut = nn.Sequential()
        if stride != 1:
            self.shortcut.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(out_channels))

    def forward(self, x):
        out = F.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += self.shortcut(x)
        return F.relu(out)


class ResNet(nn.Module):
    """The CIFAR ResNet of He et al. (2016), with 6 · blocks_per_stage + 2 layers."""

    def __init__(self, blocks_per_stage=3):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn = nn.BatchNorm2d(16)
        widths = [16] * (blocks_per_stage + 1) + [32] * blocks_per_stage + [64] * blocks_per_stage
        self.blocks = nn.Sequential()
        for in_channels, out_channels in pairwise(widths):
            self.blocks.append(ResidualBlock(in_channels, out_channels, stride=out_channels // in_channels))
        self.out = nn.Linear(64, 10)

    def forward(self, x):
        x = self.blocks(F.relu(self.bn(self.conv(x))))
        x = F.avg_pool2d(x, x.size(3))
        return self.out(x.view(x.size(0), -1))


class LstmClassifier(nn.Module):
    def __init__(self, input_size=64, hidden_size=128):
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.out = nn.Linear(hidden_size, 10)

    def forward(self, x):
        return self.out(self.lstm(x)[0].mean(1))


def build_mlp(input_size, hidden_size=256):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(input_size, hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, 10),
    )


class CharacterTransformer(nn.Module):
    """A causal language model of about a million parameters. Its logits are (batch, vocabulary, position)."""

    def __init__(self, vocabulary_size=128, length=64, width=128, layer_count=5):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(layer_count)
        )
        self.norm = nn.LayerNorm(width)
        self.out = nn.Linear(width, vocabulary_size)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1), tokens.device)
        x = self.tokens(tokens) + self.positions.weight[: tokens.size(1)]
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.out(self.norm(x)).transpose(1, 2)
