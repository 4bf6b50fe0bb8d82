"""Random generators that a user's function holds, which the global seeds do not affect."""

import inspect
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

type Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# References to follow: enough for a function whose closure holds a collator that holds a generator.
_SEARCH_DEPTH = 3


def find_generators(owner: Any, depth: int = _SEARCH_DEPTH) -> list[Generator]:
    """Return the generators in the attributes, bound arguments, closure and used globals of `owner`."""
    if isinstance(owner, _GENERATOR_TYPES):
        return [] if isinstance(owner, random.SystemRandom) else [owner]
    if not depth or inspect.ismodule(owner) or inspect.isclass(owner):
        return []
    if isinstance(owner, partial):
        references = [owner.func, *owner.args, *owner.keywords.values()]
    elif inspect.ismethod(owner):
        references = [owner.__self__]
    elif inspect.isfunction(owner):
        references = [*(owner.__defaults__ or ()), *map(owner.__globals__.get, owner.__code__.co_names)]
        for cell in owner.__closure__ or ():
            with suppress(ValueError):  # an unassigned variable
                references.append(cell.cell_contents)
    else:
        references = list(getattr(owner, "__dict__", {}).values())
    generators = (
        generator for reference in references for generator in find_generators(reference, depth - 1)
    )
    return list({id(generator): generator for generator in generators}.values())


@contextmanager
def seed_generators(generators: Sequence[Generator], seed: int) -> Iterator[None]:
    """Seed the generators for the block, and restore their states afterwards."""
    states = [_get_state(generator) for generator in generators]
    try:
        for index, generator in enumerate(generators):
            _set_seed(generator, (seed + index) % 2**64)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _set_state(generator, state)


def serialize_random_state(generators: Sequence[Generator]) -> bytes:
    """Serialize the states of `generators` and of the global CPU generators. Any draw changes the result."""
    states = [_get_state(generator) for generator in (torch.default_generator, *generators)]
    array_states = [state.numpy() if isinstance(state, torch.Tensor) else state for state in states]
    return pickle.dumps([array_states, np.random.get_state(), random.getstate()])  # noqa: NPY002


def _get_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _set_seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)
