"""Forward passes of the user's model, for the probing and for the sequential and autograd engines."""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sharpscape.core import devices
from sharpscape.core.batches import Batch, make_batch_slices, map_tensors, move_batch_to_device
from sharpscape.core.devices import LowPrecision
from sharpscape.core.errors import InputError
from sharpscape.data.examples import Examples
from sharpscape.data.units import Units, unstack_batches
from sharpscape.engine.autocast import AutocastOverride
from sharpscape.engine.base import Losses, LossRequest, Perturbation
from sharpscape.engine.batch_statistics import BatchStatisticsMode
from sharpscape.engine.execution import ExecutionLog, ExecutionPath
from sharpscape.engine.fusion.inference import FusedInferenceMode
from sharpscape.engine.upcasting import UpcastMode
from sharpscape.losses.adapters import LossAdapter


class DeviceBatch(NamedTuple):
    batch: Batch
    example_count: int


class Chunk(NamedTuple):
    """Batches that are read once and evaluated at every point of a request."""

    batches: list[DeviceBatch]
    sums_batches: bool  # whether each batch gives one total, instead of a loss for each example


def read_device_batches(
    examples: Examples, units: Units, batch_size: int, device: torch.device, dtype: torch.dtype
) -> list[DeviceBatch]:
    """Read `units` onto `device`. Fixed batches keep their size, whatever `batch_size` is."""
    if units.ndim == 2:
        batch_indices = unstack_batches(units)
        batches = [examples.read_fixed_batch(indices) for indices in batch_indices]
    else:
        batch_indices = [units[batch_slice] for batch_slice in make_batch_slices(len(units), batch_size)]
        batches = examples.read_batches(units, batch_size)
    return [
        DeviceBatch(move_batch_to_device(batch, device, dtype), len(indices))
        for batch, indices in zip(batches, batch_indices, strict=True)
    ]


@dataclass(kw_only=True)
class ModelRunner:
    """Runs the model at one point at a time. It makes no choices and does not retry.

    Attributes:
        apply_perturbation: Writes a point into the model's weights.
        chunk_size: The number of examples that are read once and evaluated at every point of a request.
        sums_fixed_batches: Whether a fixed batch gives one total, or a loss for each of its examples.
        upcast_ids: As in `Weights`.
        overrides_autocast: Whether the model has an autocast region that is overridden.
        batch_statistics: The mode of every forward pass, if batch norm uses each batch's statistics.
        fusion: The fused kernels, or None while the model runs unfused.
    """

    model: nn.Module
    examples: Examples
    loss_adapter: LossAdapter
    device: torch.device
    dtype: torch.dtype
    log: ExecutionLog
    apply_perturbation: Callable[[Perturbation], None]
    chunk_size: float
    sums_fixed_batches: bool
    upcast_ids: Set[int]
    overrides_autocast: bool = False
    batch_statistics: BatchStatisticsMode | None = None
    fusion: FusedInferenceMode | None = None

    @property
    def path(self) -> ExecutionPath:
        return "plain" if self.fusion is None else "fast"

    def disable_fusion(self, cause: str | BaseException) -> None:
        """Run unfused from now on, for every engine that shares this runner."""
        self.fusion = None
        self.log.record_fallback("fusion", "Kernel fusion was disabled", cause)

    def read_batches(self, units: Units, batch_size: int) -> list[DeviceBatch]:
        return read_device_batches(self.examples, units, batch_size, self.device, self.dtype)

    def iterate_chunks(self, units: Units, batch_size: int) -> Iterator[Chunk]:
        """Read `units` onto the device, a few batches at a time."""
        has_fixed_batches = units.ndim == 2
        batch_count = max(1, int(self.chunk_size / batch_size))
        unit_count = batch_count if has_fixed_batches else batch_count * batch_size
        for chunk_slice in make_batch_slices(len(units), unit_count):
            batches = self.read_batches(units[chunk_slice], batch_size)
            yield Chunk(batches, sums_batches=has_fixed_batches and self.sums_fixed_batches)

    def compute_losses(
        self, request: LossRequest, batch_size: int, observers: Sequence[TorchFunctionMode] = ()
    ) -> Losses:
        """Evaluate `request`, and wait for it. `observers` see the torch calls of unfused forward passes."""
        chunks = self.iterate_chunks(request.example_indices, batch_size)
        (losses,) = self.collect_losses([[self.submit_chunk(request, chunk, observers) for chunk in chunks]])
        return losses

    def submit_chunk(
        self, request: LossRequest, chunk: Chunk, observers: Sequence[TorchFunctionMode] = ()
    ) -> Tensor:
        """Queue every point of `request` on `chunk`, without waiting for the device.

        Returns:
            A tensor on the device, of the shape (point count, the three fields of `Losses`, unit count).
        """
        keeps_norms = not request.moves_vectors()
        point_losses = []
        for point_index, perturbation in enumerate(request.get_perturbations()):
            self.apply_perturbation(perturbation)
            point_losses.append(
                self.run_chunk(chunk, request.low_precision, keeps_norms and point_index > 0, observers)
            )
        return torch.stack(point_losses)

    def collect_losses(self, submissions: Sequence[Sequence[Tensor]]) -> list[Losses]:
        """Copy the results of `submit_chunk`, grouped by request, to the host in one transfer."""
        if not submissions:
            return []
        tensors = [torch.cat(list(chunks), -1) for chunks in submissions]
        values = devices.copy_to_host(torch.cat([tensor.flatten() for tensor in tensors]))
        parts = np.split(values, np.cumsum([tensor.numel() for tensor in tensors])[:-1])
        responses = []
        for tensor, part in zip(tensors, parts, strict=True):
            sums, weights, correct = part.reshape(tensor.shape).transpose(1, 0, 2)
            self.loss_adapter.require_known_labels(weights)
            # Copies, since a view would keep the values of all requests in memory.
            responses.append(
                Losses(np.where(np.isnan(sums), np.inf, sums), weights[0].copy(), correct.copy())
            )
        return responses

    def run_chunk(
        self,
        chunk: Chunk,
        low_precision: LowPrecision | None,
        keeps_norms: bool,
        observers: Sequence[TorchFunctionMode] = (),
    ) -> Tensor:
        """Return the three fields of `Losses` as rows, at the point that the weights currently hold.

        `keeps_norms` says that no bias or batch norm has changed since the previous call.
        """

        def run_forward() -> Tensor:
            return torch.cat(
                [self.compute_batch_losses(batch, chunk.sums_batches) for batch in chunk.batches], 1
            )

        autocast_dtype = torch.bfloat16 if low_precision == "bfloat16" else None
        with ExitStack() as stack:
            if low_precision == "tf32":
                stack.enter_context(devices.use_float32_precision(self.device, tf32=True))
            stack.enter_context(
                torch.autocast(self.device.type, torch.bfloat16, bool(autocast_dtype), cache_enabled=False)
            )
            stack.enter_context(self.override_precision(autocast_dtype))
            if self.fusion is not None:
                self.fusion.reset_kernels(autocast_dtype or self.dtype, len(chunk.batches), keeps_norms)
                return self.fusion.run_forward(run_forward)
            for observer in observers:
                stack.enter_context(observer)
            return run_forward()

    def compute_batch_losses(self, device_batch: DeviceBatch, sums_batch: bool) -> Tensor:
        """Return the three fields of `Losses` as rows, with a column for each example or for their total."""
        batch, example_count = device_batch
        # Every point sees the same batch, and a model may write to its input.
        batch = map_tensors(Tensor.clone, batch)
        with self.batch_statistics or nullcontext():
            losses = torch.stack(self.loss_adapter.compute_losses(self.model, batch, example_count))
        if losses.shape[1] != example_count:
            raise InputError(
                f"the loss has {losses.shape[1]} entries for {example_count} examples; it must return one "
                "entry or one row for each example, or one number for the batch"
            )
        return losses.sum(1, keepdim=True) if sums_batch else losses

    @contextmanager
    def override_precision(self, autocast_dtype: torch.dtype | None = None) -> Iterator[None]:
        """Upcast half-precision weights, and make the model's autocast use `autocast_dtype` or disable it."""
        with ExitStack() as stack:
            if self.upcast_ids:
                stack.enter_context(UpcastMode(self.upcast_ids, self.dtype, self.device.type))
            if self.overrides_autocast:
                stack.enter_context(AutocastOverride(self.device.type, autocast_dtype))
            yield
