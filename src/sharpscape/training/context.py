"""A model with its data and loss, prepared for training."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from sharpscape.core.arrays import Indices
from sharpscape.core.batches import (
    Batch,
    compute_tensors_digest,
    iterate_leaves,
    make_batch_slices,
    move_batch_to_device,
)
from sharpscape.core.devices import resolve_device
from sharpscape.core.errors import InputError
from sharpscape.core.fallbacks import Fallback
from sharpscape.core.models import require_local_weights, require_model
from sharpscape.core.random_state import fork_random_state
from sharpscape.core.torch_internals import BatchNormBase
from sharpscape.data.device_cache import add_device_cache
from sharpscape.data.sampling import sample_indices
from sharpscape.data.sources import as_examples
from sharpscape.engine.base import Losses
from sharpscape.engine.cpu.onednn import breaks_channels_last
from sharpscape.engine.validator import create_validator
from sharpscape.losses.adapters import LossSpec
from sharpscape.losses.model_calls import get_class_labels
from sharpscape.storage.hashing import compute_fingerprint

logger = logging.getLogger(__name__)

Augment = Callable[[Batch], Batch]

# The sample of the training data that is hashed. Stored checkpoints depend on these values.
_IDENTITY_EXAMPLE_COUNT = 256
_IDENTITY_BATCH_SIZE = 16
_IDENTITY_SEED = 0

_LABEL_BATCH_SIZE = 64  # examples that are in memory at once while their labels are read
_LAYOUT_PROBE_SIZE = 2  # examples; the smallest batch that every model accepts


class TrainingContext:
    """The model, data and loss of a training. `prepare_training` creates it."""

    def __init__(
        self,
        model: nn.Module,
        train_data: Any,
        valid_data: Any,
        loss_spec: LossSpec,
        device: torch.device,
        augment: Augment | None,
    ) -> None:
        self.model = model
        self.device = device
        self.augment = augment
        self.batch_norms = [module for module in model.modules() if isinstance(module, BatchNormBase)]
        train_examples = as_examples(train_data)
        self.train_examples = add_device_cache(train_examples, device)
        self.valid_examples = as_examples(valid_data)
        # Created once, since its checks take longer than validating a small model.
        self._validator = create_validator(model, self.valid_examples, loss_spec, device)
        self.dtype = self._validator.profile.dtype
        self.loss_adapter = self._validator.profile.loss_adapter
        self.has_fixed_batches = self._validator.profile.has_fixed_batches
        if self.loss_adapter.is_summed:
            raise InputError(
                "the loss is a sum over the batch, but training minimizes the mean loss and its learning "
                "rates assume that; use reduction='mean'"
            )

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        """The fallbacks of validation so far."""
        return self._validator.fallbacks

    @cached_property
    def valid_labels(self) -> np.ndarray:
        indices = np.arange(len(self.valid_examples))
        labels = [
            get_class_labels(self.valid_examples.read_batches(indices[span], len(indices[span]))[0])
            for span in make_batch_slices(len(indices), _LABEL_BATCH_SIZE)
        ]
        return torch.cat(labels).cpu().numpy()

    def allocate_device_caches(self) -> None:
        """Call this after a step, so that the caches take only memory that training does not need."""
        for examples in (self.train_examples, self._validator.examples):
            examples.allocate_device_cache(is_training=True)

    def compute_identity(self) -> dict[str, str | None]:
        """Return the digests that a checkpoint stores, under their stored keys.

        "data" covers a sample of any training data. The last two cover every example, and are None unless
        the data is in memory.
        """
        example_counts = [len(self.train_examples), len(self.valid_examples)]
        indices = sample_indices(len(self.train_examples), _IDENTITY_EXAMPLE_COUNT, _IDENTITY_SEED)
        sample = iterate_leaves(self.train_examples.read_batches(indices, _IDENTITY_BATCH_SIZE))
        return {
            "model": _hash_repr(self.model),
            "augmentation": _hash_repr(self.augment),
            "data": compute_fingerprint([*example_counts, compute_tensors_digest(sample)]),
            "training data": self.train_examples.compute_digest(),
            "validation data": self.valid_examples.compute_digest(),
        }

    def compute_validation_losses(
        self, indices: Indices | None = None, default_batch_size: int | None = None
    ) -> Losses:
        """Return the loss of each validation example in `indices`, by default of all, in eval mode.

        `default_batch_size` applies to a loss that depends on its batch, if the data has no batch size.
        """
        self.model.eval()
        return self._validator.compute_losses(indices, default_batch_size=default_batch_size)


@contextmanager
def prepare_training(
    model: nn.Module,
    train_data: Any,
    valid_data: Any,
    loss_spec: LossSpec,
    device: str | torch.device,
    augment: Augment | None = None,
) -> Iterator[TrainingContext]:
    """Move the model to `device`, in float32 unless it is float64.

    Afterwards it is on its original device, with its original memory formats, and in eval mode.
    """
    require_model(model)
    require_local_weights(model)
    device = resolve_device(device, model)
    original_device = next(model.parameters(), torch.zeros(0)).device
    context = TrainingContext(model, train_data, valid_data, loss_spec, device, augment)
    original_strides = {
        parameter: torch.empty_like(parameter, device="meta").stride() for parameter in model.parameters()
    }
    allow_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    deterministic = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=allow_tf32)
    try:
        with torch.inference_mode(False), torch.enable_grad(), deterministic:
            # `to` would replace the buffer objects, from which the validator reads batch norm's statistics.
            for buffer in model.buffers():
                buffer.data = buffer.to(device, context.dtype if buffer.is_floating_point() else None)
            model.to(device, context.dtype)
            _select_memory_format(context)
            yield context
    finally:
        model.zero_grad()
        model.eval().to(original_device)
        for parameter, strides in original_strides.items():
            if parameter.stride() != strides:
                parameter.data = parameter.new_empty_strided(parameter.shape, strides).copy_(parameter.data)


def _hash_repr(value: object) -> str:
    """Hash the only description of a user's object that there is: its `repr`, without memory addresses."""
    return compute_fingerprint(re.sub(r"0x\w+", "", repr(value)))


def _select_memory_format(context: TrainingContext) -> None:
    """Use channels last, in which convolutions train faster, if one batch shows that the model accepts it.

    A model that flattens with `view` does not. That is a property of the model, and not a fallback.
    """
    model = context.model
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not layers or any(breaks_channels_last(layer.weight, layer.stride) for layer in layers):
        return
    indices = np.arange(min(_LAYOUT_PROBE_SIZE, len(context.train_examples)))
    (batch,) = context.train_examples.read_batches(indices, _LAYOUT_PROBE_SIZE)
    try:
        with torch.no_grad(), fork_random_state(0, context.device):
            model.eval().to(memory_format=torch.channels_last)
            batch = move_batch_to_device(batch, context.device, context.dtype)
            context.loss_adapter.compute_batch_totals(model, batch)
    except RuntimeError as error:
        logger.debug("Training in the contiguous memory format, since channels last failed: %s", error)
        model.to(memory_format=torch.contiguous_format)
