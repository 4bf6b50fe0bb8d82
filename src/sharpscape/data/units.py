"""The units in which data is sampled: single examples, or fixed batches.

Where an example's loss depends on its batch, or `collate_fn` is random, a loss exists only for a given batch.
The data is then divided once, and every measure samples, races and averages whole batches.

An array of units holds example indices. It has one axis for single examples. For fixed batches it has a row
for each batch, padded with `PADDING`. Indexing its first axis selects units in either case.
"""

import math
from collections.abc import Sequence

import numpy as np

from sharpscape.core.arrays import Indices
from sharpscape.core.batches import make_batch_slices
from sharpscape.core.validation import SampleSize, validate_value
from sharpscape.data.sampling import sample_indices

type Units = Indices

PADDING = -1
# Examples, if neither the call nor its loader gives a size. Empirical; the measured value depends on it.
DEFAULT_FIXED_BATCH_SIZE = 128

# Independent of the call's seed, so that calls with different seeds estimate one quantity.
_PARTITION_SEED = 0


def make_fixed_batches(indices: Indices, batch_size: int) -> Units:
    """Divide `indices` into batches in a random order, so that data sorted by class gives mixed batches."""
    shuffled = np.random.default_rng(_PARTITION_SEED).permutation(indices)
    return stack_batches(
        [shuffled[batch_slice] for batch_slice in make_batch_slices(len(shuffled), batch_size)]
    )


def stack_batches(batches: Sequence[Indices]) -> Units:
    units = np.full((len(batches), max(map(len, batches))), PADDING, np.intp)
    for row, batch in zip(units, batches, strict=True):
        row[: len(batch)] = batch
    return units


def unstack_batches(units: Units) -> list[Indices]:
    return [row[row != PADDING] for row in units]


def count_examples(units: Units) -> int:
    return int((units != PADDING).sum())


def get_unit_size(units: Units) -> int:
    """Return the median number of examples in a unit, rounded up."""
    return 1 if units.ndim == 1 else math.ceil(np.median((units != PADDING).sum(1)))


def count_units(example_count: float, unit_size: int, minimum: int = 2) -> int:
    """Return the number of units that hold `example_count` examples. A variance needs at least two."""
    return max(math.ceil(example_count / unit_size), minimum)


def sample_units(units: Units, example_count: int | None, seed: int) -> Units:
    """Return units with at least `example_count` examples, or all units, in random order."""
    if example_count is not None:
        validate_value("examples", example_count, SampleSize)
    unit_count = None if example_count is None else count_units(example_count, get_unit_size(units))
    return units[sample_indices(len(units), unit_count, seed)]
