"""Checks of whether an example's loss depends on the other examples of its batch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from sharpscape.core import devices
from sharpscape.core.arrays import Floats, Indices
from sharpscape.core.batches import iterate_leaves, make_batch_slices
from sharpscape.core.devices import is_dense_tensor
from sharpscape.data.examples import Examples
from sharpscape.engine.base import Losses
from sharpscape.engine.model_checks import ABSOLUTE_TOLERANCE, BATCH_SIZE_ERRORS, ModelChecks

# Class weights, mined pairs and padding show only in some batches, so a custom loss or collate_fn is
# checked on this many examples.
_CHECKED_EXAMPLE_COUNT = 256

# Examples in the batches with which larger ones are compared, and so the fewest that can be checked.
_SMALL_BATCH_SIZE = 4


def find_min_batch_size(checks: ModelChecks, batch_size: int, uses_loader_batches: bool) -> int | None:
    """Return the smallest batch size that gives an example its loss, or None if that depends on its batch.

    A custom loss or `collate_fn` is checked on the loader's batches or on batches of `batch_size`, which is
    halved while memory runs out. Afterwards `checks.runner` has a loss adapter that splits the loss by
    example, if that is possible.
    """
    examples = checks.runner.examples
    loss_adapter = checks.runner.loss_adapter
    is_coupled = checks.runner.batch_statistics is not None or examples.has_random_collation()
    if is_coupled and loss_adapter.is_whole_batch:
        return None
    is_custom = loss_adapter.is_custom or examples.has_custom_collation
    batch_size = max(batch_size, _SMALL_BATCH_SIZE)
    while True:
        batches = _select_batches(examples, batch_size, uses_loader_batches) if is_custom else []
        if not loss_adapter.is_custom and all(_is_stacked(examples, indices) for indices in batches):
            batches = []  # such a `collate_fn` cannot couple the examples
        try:
            if loss_adapter.may_hide_weights:
                _select_loss_split(checks, batches)
            if is_coupled or checks.runner.loss_adapter.is_whole_batch:
                return None
            if checks.runner.loss_adapter.needs_single_examples:
                return 1
            return _find_min_independent_size(checks, batches)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error) or batch_size <= _SMALL_BATCH_SIZE:
                raise
            batch_size //= 2
            uses_loader_batches = False
            action = f"The batch size of the check for batch dependence was reduced to {batch_size}"
            checks.runner.log.record_fallback("batch_size", action, error)


def _select_batches(examples: Examples, batch_size: int, uses_loader_batches: bool) -> list[Indices]:
    """Return a few batches like those that would define the loss if it depended on its batch."""
    if uses_loader_batches and examples.loader_batches:
        batch_count = math.ceil(_CHECKED_EXAMPLE_COUNT / len(examples.loader_batches[0]))
        return examples.loader_batches[:batch_count]
    example_count = min(max(_CHECKED_EXAMPLE_COUNT, batch_size), len(examples))
    indices = np.random.default_rng(0).choice(len(examples), example_count, replace=False)
    return [indices[batch_slice] for batch_slice in make_batch_slices(example_count, batch_size)]


def _is_stacked(examples: Examples, indices: Indices) -> bool:
    """Return whether each row of this batch is what `collate_fn` gives for that example alone."""
    leaves = list(iterate_leaves(examples.read_fixed_batch(indices)))
    if not all(is_dense_tensor(leaf) and leaf.shape[:1] == indices.shape for leaf in leaves):
        return False
    try:
        single_batches = examples.read_batches(indices, 1)
    except BATCH_SIZE_ERRORS:
        return False
    for row_index, batch in enumerate(single_batches):
        rows = list(iterate_leaves(batch))
        if len(rows) != len(leaves) or not all(
            isinstance(row, Tensor) and row.equal(leaf[row_index : row_index + 1])
            for row, leaf in zip(rows, leaves, strict=True)
        ):
            return False
    return True


def _find_min_independent_size(checks: ModelChecks, batches: Sequence[Indices]) -> int | None:
    """Return the smallest batch size of the probe, if smaller batches reproduce the losses of `batches`."""
    min_batch_size = _find_min_probe_size(checks)
    if min_batch_size is None or not batches:
        return min_batch_size
    # Only the smallest batches show a short example without padding.
    other_batch_size = min_batch_size if checks.runner.examples.has_custom_collation else _SMALL_BATCH_SIZE
    return min_batch_size if _are_losses_equal(checks, batches, other_batch_size) else None


def _find_min_probe_size(checks: ModelChecks) -> int | None:
    """Return 1, or 2 for a model that fails on a single example, as one that calls `squeeze()` does."""
    if len(checks.probe) == 1 or checks.reproduces_probe(batch_size=1):
        return 1
    checks.require_determinism()
    has_two_pairs = len(checks.probe) >= 4
    return 2 if has_two_pairs and checks.reproduces_probe(batch_size=2) else None


def _are_losses_equal(checks: ModelChecks, batches: Sequence[Indices], other_batch_size: int) -> bool:
    """Return whether examples have the same losses in `batches` as in shuffled batches of another size."""
    losses = _compute_batch_losses(checks, batches)
    indices = np.concatenate(batches)
    order = np.random.default_rng(0).permutation(len(indices))
    coefficient = checks.get_finite_coefficient()
    return (
        checks.find_mismatch(losses.select_units(order), indices[order], other_batch_size, coefficient)
        is None
    )


def _select_loss_split(checks: ModelChecks, batches: Sequence[Indices]) -> None:
    """Make the loss adapter split by example if a batch's loss is the mean or the sum of its examples'."""
    whole_batch_adapter = replace(checks.runner.loss_adapter, is_whole_batch=True)
    split_adapter = replace(whole_batch_adapter, is_whole_batch=False)
    checks.set_loss_adapter(whole_batch_adapter)
    whole_losses = _compute_batch_losses(checks, batches)
    checks.set_loss_adapter(split_adapter)
    batch_size = 1 if split_adapter.needs_single_examples else max(map(len, batches))
    split_losses = checks.try_compute_losses(
        checks.get_finite_coefficient(), np.concatenate(batches), batch_size
    )

    loss_adapter = whole_batch_adapter
    if isinstance(split_losses, Losses):
        batch_starts = np.cumsum([0, *map(len, batches[:-1])])
        with np.errstate(all="ignore"):
            expected = (whole_losses.sums[0] / whole_losses.weights)[batch_starts]
            sums = np.add.reduceat(split_losses.sums[0], batch_starts)
            means = sums / np.add.reduceat(split_losses.weights, batch_starts)
        if _match_where_finite(means, expected, checks.tolerance):
            loss_adapter = split_adapter
        elif _match_where_finite(sums, expected, checks.tolerance):
            loss_adapter = replace(split_adapter, is_summed=True)
    checks.set_loss_adapter(loss_adapter)
    checks.reset_probe(1 if loss_adapter.needs_single_examples else len(checks.probe))


def _match_where_finite(values: Floats, expected: Floats, tolerance: float) -> bool:
    is_finite = np.isfinite(expected)
    return np.allclose(values[is_finite], expected[is_finite], tolerance, ABSOLUTE_TOLERANCE)


def _compute_batch_losses(checks: ModelChecks, batches: Sequence[Indices]) -> Losses:
    coefficient = checks.get_finite_coefficient()
    return Losses.concatenate_units(
        [checks.compute_losses(coefficient, batch, len(batch)) for batch in batches]
    )
