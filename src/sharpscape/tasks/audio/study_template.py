"""The audio sections of the study file that `init` writes, chosen to suit the data and the device."""

import math

import numpy as np

from sharpscape.core.errors import InputError
from sharpscape.tasks.audio.files.decoding import sample_headers
from sharpscape.tasks.datasets.splits.dataset import SplitDataset
from sharpscape.tasks.datasets.study_template_data import (
    format_toml,
)

_MAX_SAMPLE_RATE = 16_000  # Hz; the sample rate of the published networks
_DURATION_QUANTILE = 0.9  # the fraction of the clips that `duration` does not crop; empirical
_DURATION_LIMITS = (0.5, 10.0)  # seconds; enough frames for the networks' pooling, and DCASE's clip length
_DURATION_DECIMALS = 1  # `duration` is rounded up to a tenth of a second
_ROUNDING_TOLERANCE = 1e-6  # so that exactly 5 s is not rounded up to 5.1 s
_MIN_HOP_SECONDS = 0.01  # the usual hop of log-mel features
_MIN_WINDOW_SECONDS = 0.03  # the usual window, before it is rounded up to a power of two
_MAX_FRAMES_ON_CPU = 100  # for each clip, so that a first study takes minutes there
# If cropping would discard a larger fraction of the audio, clips are cut into segments. Empirical.
_MAX_CROPPED_FRACTION = 0.1

_BAND_COUNT = 64  # as in the published networks
_REDUCED_BAND_COUNT = 32  # on a CPU for speed, and at lower sample rates, which have fewer frequency bins

_CPU_WIDTH = 0.25  # of the published network, so that a study takes minutes on a CPU

_TEMPLATE = """\
[features]  # log-mel. The median recording lasts {median:.3g} s, and the longest found {longest:.3g} s
rate = {rate}
window = {window}  # in samples, as is the hop
hop = {hop}
bands = {bands}
duration = {duration}  # seconds; shorter clips are padded
segments = {segments}  # true cuts longer ones into several, and false crops them

[grid]  # every combination of these lists is a run
network = "cnn10"  # or cnn14, timm/resnet18.a1_in1k, or module:function
width = {width}  # 1 is the published network
# weights = ["scratch", "pretrained"]  # to fine-tune a timm network; remove width for that
# mixstyle = [0, 0.5]  # the usual remedy for unseen devices; also microphones, spec_augment and mixup
"""


def format_sections(dataset: SplitDataset, is_cpu: bool) -> str:
    """Return the sections from [features] to the networks of [grid]."""
    width = _CPU_WIDTH if is_cpu else 1
    return _TEMPLATE.format(width=width, **_choose_features(dataset, is_cpu))


def _choose_features(dataset: SplitDataset, is_cpu: bool) -> dict[str, float | str]:
    """Return the values of the [features] section, chosen from the headers of the training clips."""
    clip_headers = sample_headers([dataset.root / clip.path for clip in dataset.train])
    if not clip_headers:
        raise InputError(f"no clip can be decoded, such as {dataset.root / dataset.train[0].path}")
    seconds, sample_rates = np.array(clip_headers).T
    sample_rate = int(min(np.median(sample_rates), _MAX_SAMPLE_RATE))
    scale = 10**_DURATION_DECIMALS
    duration = math.ceil(scale * np.quantile(seconds, _DURATION_QUANTILE) - _ROUNDING_TOLERANCE) / scale
    duration = float(np.clip(duration, *_DURATION_LIMITS))
    hop = int(sample_rate * _MIN_HOP_SECONDS)
    if is_cpu:
        hop = max(hop, round(duration * sample_rate / _MAX_FRAMES_ON_CPU))
    cropped_seconds = (seconds - duration).clip(0).sum()
    return {
        "median": np.median(seconds),
        "longest": seconds.max(),
        "rate": sample_rate,
        "window": 2 ** math.ceil(math.log2(max(_MIN_WINDOW_SECONDS * sample_rate, hop))),
        "hop": hop,
        "bands": _REDUCED_BAND_COUNT if is_cpu or sample_rate < _MAX_SAMPLE_RATE else _BAND_COUNT,
        "duration": duration,
        "segments": format_toml(bool(cropped_seconds > _MAX_CROPPED_FRACTION * seconds.sum())),
    }
