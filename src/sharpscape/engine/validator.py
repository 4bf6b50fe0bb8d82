"""Each example's loss at the model's current weights, for validation during and after training."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from sharpscape.core import devices
from sharpscape.core.arrays import Indices
from sharpscape.core.fallbacks import Fallback
from sharpscape.core.models import require_model
from sharpscape.data.examples import Examples
from sharpscape.data.units import PADDING
from sharpscape.engine.base import Engine, Losses, LossRequest, Perturbation
from sharpscape.engine.batch_size import BatchSizes
from sharpscape.engine.execution import ExecutionLog
from sharpscape.engine.factory import open_engine_context
from sharpscape.engine.profile import ModelProfile
from sharpscape.engine.runner import ModelRunner
from sharpscape.engine.sequential import SequentialEngine
from sharpscape.engine.session import submit_requests
from sharpscape.engine.weight_caches import clear_global_weight_caches
from sharpscape.losses.adapters import LossSpec


class Validator:
    """Evaluates a model whose weights change between calls. It holds no copy of them.

    The caller keeps the model on the validator's device, in `profile.dtype`, and puts it in eval mode. The
    fused kernels refer to the model's parameters and buffers, so those objects must not be replaced.
    """

    def __init__(self, runner: ModelRunner, profile: ModelProfile, has_loader_batch_size: bool) -> None:
        self.profile = profile
        self.examples = runner.examples
        self._runner = replace(runner, apply_perturbation=_keep_current_weights)
        self._has_loader_batch_size = has_loader_batch_size
        # A timed batch size could round the losses of a resumed run differently.
        self._engine = SequentialEngine(self._runner, profile, allow_timing=False)

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(self._runner.log.fallbacks)

    def compute_losses(
        self, indices: Indices | None = None, *, default_batch_size: int | None = None
    ) -> Losses:
        """Return the loss of each of the examples `indices`, by default of all, in that order.

        `default_batch_size` is the size of fixed batches, unless the data's loader defines it.
        """
        profile = self.profile
        engine = self._engine
        if default_batch_size and profile.has_fixed_batches and not self._has_loader_batch_size:
            batch_sizes = BatchSizes.from_size(default_batch_size, profile.batch_sizes.minimum)
            profile = replace(profile, batch_sizes=batch_sizes)
            engine = SequentialEngine(self._runner, profile)
        if indices is None:
            indices = np.arange(profile.example_count)
        with torch.no_grad(), devices.use_float32_precision(self._runner.device, tf32=False):
            return _compute_ordered_losses(engine, profile, self._runner.log, indices)


def create_validator(model: nn.Module, examples: Examples, loss: LossSpec, device: torch.device) -> Validator:
    """Probe the model, which takes longer than validating a small one, and leave it unchanged."""
    require_model(model)
    has_loader_batch_size = bool(examples.loader_batch_size or examples.loader_batches)
    with open_engine_context(model, examples, loss, device, "float32", perturbs=False) as context:
        return Validator(context.runner, context.profile, has_loader_batch_size)


def compute_example_losses(
    model: nn.Module, examples: Examples, loss: LossSpec, device: torch.device
) -> Losses:
    """Return the loss of every example in eval mode and full precision, and leave the model unchanged."""
    require_model(model)
    with open_engine_context(model, examples, loss, device, "float32", perturbs=False) as context:
        engine = SequentialEngine(context.runner, context.profile)
        return _compute_ordered_losses(engine, context.profile, context.log, np.arange(len(examples)))


def _compute_ordered_losses(
    engine: Engine, profile: ModelProfile, log: ExecutionLog, indices: Indices
) -> Losses:
    """Return the losses in the order of `indices`, which fixed batches shuffle."""
    units = indices
    if profile.has_fixed_batches:
        units = profile.make_units(None if len(indices) == profile.example_count else indices)
    (losses,) = submit_requests(engine, [LossRequest.at_center(units)], profile, log)
    if not profile.has_fixed_batches:
        return losses
    ranks = np.argsort(np.argsort(indices))
    return losses.select_units(np.argsort(units[units != PADDING])[ranks])


def _keep_current_weights(perturbation: Perturbation) -> None:
    clear_global_weight_caches()
