"""Forward passes that build an autograd graph, one batch at a time."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sharpscape.core import devices
from sharpscape.core.batches import make_batch_slices
from sharpscape.core.statistics import compute_total_weight
from sharpscape.data.units import Units, count_examples
from sharpscape.engine.fusion.differentiable import FusedAutogradMode
from sharpscape.engine.out_of_memory import reduce_memory_use
from sharpscape.engine.runner import DeviceBatch
from sharpscape.engine.session import EngineContext, pad_to_min_batch_size


class BatchResult[T](NamedTuple):
    """What a function returned for one batch, with the batch's total weight and its number of units.

    The weight stays on the device until `GraphRunner.sum_weights`, so that no batch waits for it.
    """

    value: T
    weight: Tensor
    unit_count: int


class GraphRunner:
    """Retries a batch that fails with a smaller size or without fusion, and records that.

    `max_batch_size` lowers the batch size for one call. It is ignored where the user or the loss has set
    the size.
    """

    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self.batch_size = context.profile.batch_sizes.autograd

    def count_batches(self, units: Units, max_batch_size: int | None = None) -> int:
        if self._context.profile.has_fixed_batches:
            return len(units)
        return math.ceil(len(units) / self._get_batch_size(max_batch_size))

    def map_batch_losses[T](
        self, units: Units, function: Callable[[Tensor], T], max_batch_size: int | None = None
    ) -> Iterator[BatchResult[T]]:
        """Call `function` on each batch's summed loss, at the point that the weights currently hold."""
        context = self._context
        start = 0
        while start < len(units):
            batch_size = self._get_batch_size(max_batch_size)
            batch_units = self._take_batch(units[start:], batch_size)
            try:
                padded_units = pad_to_min_batch_size(batch_units, context.profile)
                (batch,) = context.runner.read_batches(padded_units, len(padded_units))
                with torch.enable_grad():
                    sums, weights, _ = self._compute_batch_losses(batch)[:, : len(batch_units)]
                    value = function(sums.sum())
            except RuntimeError as error:
                self._recover_from_error(error, batch_size)
                continue
            start += len(batch_units)
            context.log.add_evaluations(count_examples(batch_units))
            yield BatchResult(value, weights.detach().sum(), len(batch_units))

    def sum_weights(self, weights: list[Tensor]) -> float:
        """Return the sum of `weights`. Raises InputError if a label is invalid, or if all are ignored."""
        host_weights = devices.copy_to_host(torch.stack(weights))
        self._context.profile.loss_adapter.require_known_labels(host_weights)
        return compute_total_weight(host_weights)

    def _get_batch_size(self, max_batch_size: int | None) -> int:
        if max_batch_size is None or not self._context.profile.batch_sizes.is_adjustable:
            return self.batch_size
        return min(self.batch_size, max_batch_size)

    def _take_batch(self, units: Units, batch_size: int) -> Units:
        """Return the units of the first batch."""
        if self._context.profile.has_fixed_batches:
            return units[:1]
        # Two more examples are enough to tell whether a single last one joins this batch.
        return units[make_batch_slices(min(len(units), batch_size + 2), batch_size)[0]]

    def _compute_batch_losses(self, batch: DeviceBatch) -> Tensor:
        context = self._context
        runner = context.runner
        context.weights.clear_caches()  # a cached weight belongs to the graph of an earlier batch
        mode = FusedAutogradMode(runner.fusion.plan if runner.fusion else {}, runner.dtype)
        run_batch = partial(runner.compute_batch_losses, batch, context.profile.has_fixed_batches)
        with runner.override_precision():
            return mode.run_forward(run_batch)

    def _recover_from_error(self, error: RuntimeError, batch_size: int) -> None:
        """Apply the fallback for `error`, or raise it if there is none."""
        context = self._context
        if devices.is_out_of_memory(error):
            max_size = reduce_memory_use(context.runner, context.profile, batch_size, error)
            if max_size is not None:
                self.batch_size = max_size
                return
        if context.runner.fusion is None:
            raise error
        context.runner.disable_fusion(error)
