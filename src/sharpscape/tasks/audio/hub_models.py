"""Models from timm and Hugging Face, adapted to the contract of a study's model factories.

Hooks adapt them instead of a wrapper module, so that their parameters keep the published names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sharpscape.core.errors import InputError
from sharpscape.tasks.audio.features import compute_signal_mask
from sharpscape.tasks.hub_network import translate_loading_errors

_VARIANCE_EPSILON = 1e-7  # as in Wav2Vec2FeatureExtractor


@dataclass
class WaveformInputs:
    """The preprocessing that a Hugging Face feature extractor applies to a clip before padding it."""

    normalizes: bool
    passes_attention_mask: bool
    masks_padding: bool = True  # False for a run of release 0.1.0, which was trained on unmasked padding

    def prepare_keywords(self, waveforms: Tensor) -> dict[str, Tensor]:
        """Return the model's keyword arguments. Trailing zeros are padding, unless a clip is all zeros."""
        is_signal = compute_signal_mask(waveforms)
        is_signal |= ~is_signal[:, :1] | (not self.masks_padding)
        if self.normalizes:
            lengths = is_signal.sum(1, keepdim=True)
            centered = (waveforms - waveforms.sum(1, keepdim=True) / lengths) * is_signal
            variances = centered.square().sum(1, keepdim=True) / lengths
            waveforms = centered * torch.rsqrt(variances + _VARIANCE_EPSILON)
        if self.passes_attention_mask:
            return {"input_values": waveforms, "attention_mask": is_signal.long()}
        return {"input_values": waveforms}


def build_timm_model(
    name: str, /, classes: int, frames: int, bands: int, pretrained: bool = False, **options: Any
) -> nn.Module:
    """Build an image model that takes a spectrogram as a one-channel image."""
    with translate_loading_errors(name, "timm"):
        import timm

        model = timm.create_model(name, pretrained, num_classes=classes, in_chans=1, **options)
    # Decibels are far outside the range of normalized pixels. With `momentum=None` the running statistics
    # are a cumulative mean, which is valid from the first step.
    model.input_norm = nn.BatchNorm2d(1, momentum=None, affine=False)
    model.register_forward_pre_hook(_normalize_inputs)
    return model


def build_huggingface_model(
    name: str, /, classes: int, samples: int, rate: int, pretrained: bool = False, **options: Any
) -> nn.Module:
    """Build an audio model that takes waveforms. `options` override its configuration."""
    with translate_loading_errors(name, "transformers"):
        from transformers import AutoConfig, AutoFeatureExtractor
        from transformers import AutoModelForAudioClassification as Classifier

        extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        # The study configures augmentation, so the model's built-in masking is disabled.
        overrides = {"num_labels": classes, "mask_time_prob": 0.0, "mask_feature_prob": 0.0} | options
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **overrides)
    unknown_keys = [key for key in options if not hasattr(config, key)]
    if unknown_keys:
        raise InputError(f"the configuration of {name} has no option {unknown_keys[0]!r}")
    if getattr(extractor, "feature_size", None) != 1:
        raise InputError(f"{name} does not take waveforms; choose a model such as wav2vec2, HuBERT or WavLM")
    if extractor.sampling_rate != rate:
        raise InputError(f"{name} needs rate = {extractor.sampling_rate} under [features]")
    with translate_loading_errors(name, "transformers"):
        model: nn.Module = (
            Classifier.from_pretrained(name, config=config, ignore_mismatched_sizes=True)
            if pretrained
            else Classifier.from_config(config)
        )
    model.waveform_inputs = WaveformInputs(extractor.do_normalize, extractor.return_attention_mask)  # type: ignore[assignment]
    model.register_forward_pre_hook(_prepare_waveforms, with_kwargs=True)
    model.register_forward_hook(_get_logits)
    return model.float()


def _normalize_inputs(model: Any, inputs: tuple[Tensor]) -> Tensor:
    return model.input_norm(*inputs)


def _prepare_waveforms(model: Any, inputs: tuple[Tensor], keywords: dict[str, Any]) -> Any:
    return (), model.waveform_inputs.prepare_keywords(*inputs) | keywords


def _get_logits(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    return output.logits


# The keys are the prefixes of network names in a study file, as in timm/resnet18.
HUB_MODEL_FACTORIES = dict[str, Callable[..., nn.Module]](
    timm=build_timm_model, huggingface=build_huggingface_model
)
