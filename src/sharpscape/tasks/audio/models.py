"""CNN10 and CNN14 of PANNs (Kong et al. 2020), with the published parameter names.

`cnn10` and `cnn14` follow the contract of a study's model factories: they take `classes`, `frames`, `bands`
and the study file's options as keywords, and return a module that maps (batch, 1, frames, bands) to logits.
"""

from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from sharpscape.core.errors import InputError
from sharpscape.core.validation import NonNegativeFloat, PositiveFloat, validate_value

_FIRST_BLOCK_CHANNELS = 64  # as published; each later block doubles them
_Width = Annotated[PositiveFloat, Field(le=8)]  # the limit rejects a channel count given as `width`
_Dropout = Annotated[NonNegativeFloat, Field(lt=1)]


class ConvBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, pool: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.pool = pool

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu_(self.bn1(self.conv1(x)))
        x = F.relu_(self.bn2(self.conv2(x)))
        return F.avg_pool2d(x, 2) if self.pool else x

    def __repr__(self) -> str:
        return _replace_class_name(super().__repr__(), "ConvBlock")


class Pann(nn.Module):
    def __init__(
        self, channel_counts: list[int], pool_count: int, class_count: int, band_count: int, dropout: float
    ) -> None:
        super().__init__()
        self.bn0 = nn.BatchNorm2d(band_count)
        for index, (in_channels, out_channels) in enumerate(
            zip([1, *channel_counts], channel_counts, strict=False)
        ):
            self.add_module(
                f"conv_block{index + 1}", ConvBlock(in_channels, out_channels, pool=index < pool_count)
            )
        self.fc1 = nn.Linear(channel_counts[-1], channel_counts[-1])
        self.out = nn.Linear(channel_counts[-1], class_count)
        self.dropout = dropout
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn0(x.transpose(1, 3)).transpose(1, 3)
        for block in self.children():
            if isinstance(block, ConvBlock):
                x = F.dropout(block(x), self.dropout, self.training)
        x = x.mean(3)
        x = x.amax(2) + x.mean(2)
        return self.out(F.relu_(self.fc1(x)))

    def __repr__(self) -> str:
        return _replace_class_name(super().__repr__(), "Pann")


def cnn10(classes: int, frames: int = 1001, bands: int = 64, width: float = 1, dropout: float = 0.2) -> Pann:
    """Build CNN10. `width` scales the number of channels in every layer."""
    return _build_pann("cnn10", classes, frames, bands, width, dropout, block_count=4, pool_count=4)


def cnn14(classes: int, frames: int = 1001, bands: int = 64, width: float = 1, dropout: float = 0.2) -> Pann:
    """Build CNN14. `width` scales the number of channels in every layer."""
    return _build_pann("cnn14", classes, frames, bands, width, dropout, block_count=6, pool_count=5)


def _build_pann(
    name: str,
    class_count: int,
    frame_count: int,
    band_count: int,
    width: float,
    dropout: float,
    *,
    block_count: int,
    pool_count: int,
) -> Pann:
    min_size = 2**pool_count
    if min(frame_count, band_count) < min_size:
        raise InputError(
            f"{name} needs at least {min_size} frames and bands but the features have {frame_count} and "
            f"{band_count}; increase duration or bands, or reduce hop"
        )
    validate_value(f"the width of {name}", width, _Width)
    validate_value(f"the dropout of {name}", dropout, _Dropout)
    channel_counts = [max(1, round(_FIRST_BLOCK_CHANNELS * 2**index * width)) for index in range(block_count)]
    return Pann(channel_counts, pool_count, class_count, band_count, dropout)


def _replace_class_name(module_repr: str, stored_name: str) -> str:
    """Make a module's `repr` independent of its class name: it is hashed into a training checkpoint."""
    return stored_name + module_repr[module_repr.index("(") :]


BUILT_IN_MODELS = {"cnn10": cnn10, "cnn14": cnn14}
