"""`ModelProfile`: what probing has established about a model, its loss and its data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sharpscape.core.arrays import Indices
from sharpscape.core.batches import compute_batches_digest
from sharpscape.core.devices import LowPrecision
from sharpscape.core.errors import format_truncated_list
from sharpscape.data import units
from sharpscape.data.units import Units
from sharpscape.engine.batch_size import BatchSizes
from sharpscape.engine.execution import Precision
from sharpscape.losses.adapters import LossAdapter
from sharpscape.losses.options import BatchNormMode

_MAX_NAMES_IN_NOTE = 3  # parameter names, so that the note stays one sentence
_MIN_FROZEN_FRACTION_IN_NOTE = 0.5


@dataclass(frozen=True, kw_only=True)
class ModelProfile:
    """The result of `probing.probe_model`. It is the same for every engine.

    Attributes:
        loss_adapter: Gives each example's loss, or its share of a loss that exists only for a batch.
        example_count: The number of examples in the data.
        dtype: The dtype of the working weights, float32 or float64.
        precision: The precision that the caller requested.
        half_dtype: The 16-bit dtype to which the model casts activations by itself, if any.
        overrides_autocast: Whether an autocast region inside the model is overridden.
        low_precisions: The arithmetics that are permitted and faster than `dtype`, from the fastest.
        caches_weights: Whether the model's attributes must be reset at every point.
        suspect_parameters: Parameters that the model may be reading from an unrecognized cache.
        is_insensitive: Whether a part of the model is selected, and perturbing it in proportion to its
            weights did not change the losses of a sample.
        frozen_fraction: Of the weights, if the caller has selected none of them in particular; else 0.
        batch_norm: The mode that the caller requested.
        uses_batch_statistics: Whether that is "batch", and the model has running statistics to replace.
        has_fixed_batches: Whether an example's loss depends on its batch (see `data.units`).
        loader_batches: The batches of a custom batch sampler, unless the caller gave a batch size.
        batch_sizes: The sizes with which an engine starts.
    """

    loss_adapter: LossAdapter
    example_count: int
    dtype: torch.dtype
    precision: Precision
    half_dtype: torch.dtype | None
    overrides_autocast: bool
    low_precisions: tuple[LowPrecision, ...]
    caches_weights: bool
    suspect_parameters: tuple[str, ...]
    is_insensitive: bool
    frozen_fraction: float
    batch_norm: BatchNormMode
    uses_batch_statistics: bool
    has_fixed_batches: bool
    loader_batches: list[Indices] | None
    batch_sizes: BatchSizes

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences for the result, on what defines its value besides the model and the data."""
        notes = []
        if self.has_fixed_batches:
            batches = (
                "the loader's batches" if self.loader_batches else f"batches of {self.batch_sizes.forward}"
            )
            cause = "The loss is known only for a whole batch"
            if self.uses_batch_statistics:
                cause = "Batch norm uses batch statistics"
            notes.append(
                f"{cause}, so the data was cut once into {batches}; the value can depend on the batch size."
            )
        if self.batch_norm == "batch" and not self.uses_batch_statistics:
            notes.append("No batch norm reads running statistics, so batch_norm='batch' has no effect.")
        if self.half_dtype:
            notes.append(
                f"The model itself casts to {format_dtype(self.half_dtype)}, which rounds the losses."
            )
        if self.loss_adapter.infers_token_shift:
            notes.append("The model is causal and the targets repeat its input, so the next token is scored.")
        if self.frozen_fraction > _MIN_FROZEN_FRACTION_IN_NOTE:
            notes.append(
                f"{self.frozen_fraction:.1%} of the model's weights are frozen, and were perturbed too; "
                "trainable_only or layers restricts the measure to a part of the model."
            )
        if self.is_insensitive:
            notes.append(
                "A perturbation in proportion to the selected weights does not change the loss, as when "
                "LoRA's B matrices are still zero or the layers are unused."
            )
        if self.suspect_parameters:
            names = format_truncated_list(self.suspect_parameters, _MAX_NAMES_IN_NOTE)
            notes.append(
                f"The model did not read {names}, but read a tensor that is neither a parameter nor a "
                "buffer. If that is computed from them, clear it and measure again."
            )
        return tuple(notes)

    def get_identity(self) -> dict[str, Any]:
        """Return what a stored measurement depends on besides its weights, data and options.

        The result enters hashes, and is empty for most models. A key is present only where it changes the
        value, so that other stored measurements keep their hashes.
        """
        identity: dict[str, Any] = {}
        if self.has_fixed_batches:
            identity["fixed_batch_size"] = self.batch_sizes.forward
            identity["loader_batches"] = compute_batches_digest(self.loader_batches or ())
        if self.overrides_autocast or self.half_dtype:
            identity["half_precision"] = True
        if self.caches_weights:
            identity["weight_cache"] = True
        return identity

    def make_units(self, indices: Indices | None = None) -> Units:
        """Return the units (see `data.units`) of the examples `indices`, by default of all examples."""
        if indices is None:
            if self.has_fixed_batches and self.loader_batches:
                return units.stack_batches(self.loader_batches)
            indices = np.arange(self.example_count)
        if self.has_fixed_batches:
            return units.make_fixed_batches(indices, self.batch_sizes.forward)
        return indices

    def sample_units(self, example_count: int | None, seed: int) -> Units:
        """Return random units with at least `example_count` examples, or all units in random order."""
        return units.sample_units(self.make_units(), example_count, seed)


def format_dtype(dtype: torch.dtype) -> str:
    """Return a name such as "float32"."""
    return str(dtype).removeprefix("torch.")
