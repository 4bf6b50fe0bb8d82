"""The networks of an image study.

A factory is called with the keywords `classes` and `size`, and its model maps RGB values from 0 to 1, of
shape (batch, 3, size, size), to logits of shape (batch, classes).
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sharpscape.tasks.hub_network import HubNetwork, translate_loading_errors
from sharpscape.tasks.image.decoding import CHANNEL_COUNT
from sharpscape.tasks.model_factory import ModelFactory

_STAGE_CHANNELS = (16, 32, 64)
_STEM_OUTPUT_SIZE = 32  # the stem reduces a larger image to about this side, which the stages are made for
# Roughly those of photos, for values from 0 to 1.
_PIXEL_MEAN = 0.5
_PIXEL_STD = 0.25


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.first = _build_convolution(in_channels, out_channels, 3, stride)
        self.second = _build_convolution(out_channels, out_channels, 3, 1)
        keeps_shape = stride == 1 and in_channels == out_channels
        self.shortcut = (
            nn.Identity() if keeps_shape else _build_convolution(in_channels, out_channels, 1, stride)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.second(self.first(inputs).relu()) + self.shortcut(inputs)).relu()


class ResNet(nn.Module):
    """The CIFAR network of He et al. (2016) with projection shortcuts, of 6 · blocks_per_stage + 2 layers."""

    def __init__(
        self, blocks_per_stage: int, /, classes: int, size: int, width: float = 1.0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        stage_channels = [max(1, round(width * channels)) for channels in _STAGE_CHANNELS]
        stem_stride = max(1, size // _STEM_OUTPUT_SIZE)
        in_channels = stage_channels[0]
        self.stem = _build_convolution(CHANNEL_COUNT, in_channels, 2 * stem_stride + 1, stem_stride)
        self.blocks = nn.Sequential()
        for stage_index, out_channels in enumerate(stage_channels):
            for block_index in range(blocks_per_stage):
                stride = 2 if stage_index and not block_index else 1
                self.blocks.append(ResidualBlock(in_channels, out_channels, stride))
                in_channels = out_channels
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(in_channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.stem((images - _PIXEL_MEAN) / _PIXEL_STD).relu())
        return self.head(self.dropout(features.mean((2, 3))))


def build_timm_model(
    name: str, /, classes: int, size: int, pretrained: bool = False, **options: Any
) -> nn.Module:
    """A hook normalizes the pixels as the model expects, so that its parameters keep the published names."""
    with translate_loading_errors(name, "timm"):
        import timm

        model = timm.create_model(name, pretrained, num_classes=classes, **options)
    config: Any = model.pretrained_cfg
    for statistic in ("mean", "std"):
        values = torch.tensor(config[statistic], dtype=torch.float32).view(-1, 1, 1)
        model.register_buffer(f"pixel_{statistic}", values, persistent=False)
    model.register_forward_pre_hook(_normalize_pixels)
    return model


def _normalize_pixels(model: Any, inputs: tuple[Tensor]) -> Tensor:
    return (inputs[0] - model.pixel_mean) / model.pixel_std


BUILT_IN_MODELS = dict[str, ModelFactory](resnet8=partial(ResNet, 1), resnet20=partial(ResNet, 3))
_HUB_MODEL_FACTORIES = dict[str, ModelFactory](timm=build_timm_model)


@dataclass(frozen=True)
class ImageNetwork(HubNetwork):
    hub_factories = _HUB_MODEL_FACTORIES
    other_name_forms = "timm/NAME or module:function"
