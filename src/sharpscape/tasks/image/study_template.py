"""The image sections of the study file that `init` writes, chosen to suit the data and the device."""

from statistics import median_low

from sharpscape.core.errors import InputError
from sharpscape.tasks.datasets.splits.dataset import SplitDataset
from sharpscape.tasks.image.decoding import sample_image_sizes
from sharpscape.tasks.image.source import DEFAULT_SIZE, MIN_SIZE

_MAX_ACCELERATOR_SIZE = 224  # pixels, as for ImageNet

_TEMPLATE = """\
[images]  # The median image has {median_side} pixels on its shorter side
size = {size}  # the central square of each is resized to this

[grid]  # every combination of these lists is a run
network = "{network}"  # resnet8, resnet20, timm/resnet18.a1_in1k, or module:function
# weights = ["scratch", "pretrained"]  # to fine-tune a timm network
crop = 0.125  # the largest random shift, as a fraction of the side
# flip = 0.5  # the probability of a mirror image, if that keeps the class; also mixup
"""


def format_sections(dataset: SplitDataset, is_cpu: bool) -> str:
    """Return the sections from [images] to the networks of [grid]."""
    sizes = sample_image_sizes([dataset.root / item.path for item in dataset.train])
    if not sizes:
        raise InputError(f"no image can be decoded, such as {dataset.root / dataset.train[0].path}")
    median_side = median_low(map(min, sizes))
    size = max(MIN_SIZE, min(median_side, DEFAULT_SIZE if is_cpu else _MAX_ACCELERATOR_SIZE))
    return _TEMPLATE.format(median_side=median_side, size=size, network="resnet8" if is_cpu else "resnet20")
