"""Searches: generators that request losses on planes, so that many of them can share each engine call.

Tests and benchmarks implement the two protocols with recorded losses, to replay an estimate many times.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sharpscape.core.arrays import Indices
from sharpscape.engine.base import Losses
from sharpscape.measures.sharpness import grid


class Population(Protocol):
    """The units that are measured at one radius: single examples or fixed batches (see `data.units`)."""

    @property
    def unit_count(self) -> int: ...

    @property
    def unit_size(self) -> int:
        """The number of examples in a unit."""

    @property
    def approximation(self) -> Approximation | None:
        """The same units in a faster arithmetic, if there is one that is precise enough."""

    def get_center_losses(self, unit_indices: Indices) -> Losses:
        """Return the losses at θ*. They are cached, and a `PlaneQuery.at_center` fills the cache."""


class Approximation(NamedTuple):
    population: Population  # whose losses are computed in low precision
    error: float  # of a mean loss, as a fraction of the rise


class PlaneQuery(NamedTuple):
    """A request for the losses of some units at grid points of a plane, or at θ* if that is None."""

    population: Population
    plane_index: int | None
    points: Indices
    unit_indices: Indices

    @classmethod
    def at_center(cls, population: Population, unit_indices: Indices) -> PlaneQuery:
        return cls(population, None, np.array([grid.CENTER_INDEX]), unit_indices)


class PlaneEvaluator(Protocol):
    @property
    def max_plane_count(self) -> int:
        """The number of planes that can be searched together while the next ones are prepared."""

    def prepare_planes(self, plane_indices: Sequence[int]) -> None:
        """Announce the planes of the next queries, in the order of their use."""

    def compute_losses(self, queries: Sequence[PlaneQuery]) -> list[Losses]:
        """Return the losses of each query, with one row for each point."""


# Yields queries, receives their losses, and returns its result.
type Search[T] = Generator[list[PlaneQuery], list[Losses], T]


def combine_searches[T](searches: Sequence[Search[T]]) -> Search[list[T]]:
    """Advance all `searches` in lockstep, and return their results in the same order."""
    results: dict[int, T] = {}
    responses: dict[int, list[Losses] | None] = dict.fromkeys(range(len(searches)))
    while True:
        queries: dict[int, list[PlaneQuery]] = {}
        for index, response in responses.items():
            try:
                queries[index] = next(searches[index]) if response is None else searches[index].send(response)
            except StopIteration as stop:
                results[index] = stop.value
        if not queries:
            return [results[index] for index in range(len(searches))]
        losses = iter((yield [query for group in queries.values() for query in group]))
        responses = {index: [next(losses) for _ in group] for index, group in queries.items()}


def run_search[T](search: Search[T], evaluator: PlaneEvaluator) -> T:
    """Answer each step of `search` with one call of `evaluator`, and return its result."""
    losses = None
    while True:
        try:
            queries = next(search) if losses is None else search.send(losses)
        except StopIteration as stop:
            result: T = stop.value
            return result
        losses = evaluator.compute_losses(queries)
