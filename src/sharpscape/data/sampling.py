"""Seeded samples of example indices."""

import numpy as np

from sharpscape.core.arrays import Indices
from sharpscape.core.validation import SampleSize, Seed, validate_value


def sample_indices(population_size: int, sample_size: int | None, seed: int) -> Indices:
    """Return `sample_size` distinct indices in random order, or all if it is None or exceeds the population.

    Raises:
        InputError: `seed` or `sample_size` is invalid. The message uses the public keyword `examples`.
    """
    validate_value("seed", seed, Seed)
    if sample_size is None:
        sample_size = population_size
    else:
        validate_value("examples", sample_size, SampleSize)
    generator = np.random.default_rng(seed)
    return generator.choice(population_size, min(sample_size, population_size), replace=False)
