"""Seed derivation, and temporary seeding of the global random state."""

# ruff: noqa: NPY002  (users' datasets draw from NumPy's global generator)

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*keys: int) -> int:
    """Hash non-negative integers, such as a seed and an epoch, to a 32-bit seed."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def seed_cpu_generators(seed: int) -> None:
    """Seed the global CPU generators of torch, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def fork_random_state(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device` for the block, and restore them afterwards."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    is_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
            seed_cpu_generators(seed)
            if not is_cpu:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
