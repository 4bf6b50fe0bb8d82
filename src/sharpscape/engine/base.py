"""The `Engine` protocol: per-example losses at perturbed weights, for many requests at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from torch import Tensor

from sharpscape.core.arrays import Floats
from sharpscape.core.devices import LowPrecision
from sharpscape.data.units import Units, count_examples
from sharpscape.engine.execution import ExecutionPath

# Pairs of coefficient and direction, for the weights θ* + Σ coefficient · direction. Empty for θ* itself.
Perturbation = Sequence[tuple[float, Mapping[str, Tensor]]]


class LossRequest(NamedTuple):
    """A request for the losses of some examples at several points in weight space.

    Point i is θ* + Σ_j coefficients[i, j] · directions[j], where θ* is the model's weights.

    Attributes:
        directions: The directions that all points share. Each maps names of parameters or buffers to
            tensors on the engine's device, and omits the tensors that it does not move.
        coefficients: An array of shape (point count, direction count).
        example_indices: The examples, or a row of examples for each fixed batch (see `data.units`).
        low_precision: One of `EngineStatus.low_precisions` that the engine may use instead of float32.
    """

    directions: Sequence[Mapping[str, Tensor]]
    coefficients: Floats
    example_indices: Units
    low_precision: LowPrecision | None = None

    @classmethod
    def at_center(cls, example_indices: Units) -> Self:
        """Return the request for the single point θ*."""
        return cls((), np.zeros((1, 0)), example_indices)

    def get_perturbations(self) -> list[Perturbation]:
        """Return the perturbation of each point, without the terms whose coefficient is zero."""
        return [
            [
                (coefficient, direction)
                for coefficient, direction in zip(row, self.directions, strict=True)
                if coefficient != 0
            ]
            for row in self.coefficients.tolist()
        ]

    def moves_vectors(self) -> bool:
        """Return whether a direction has a tensor with one axis, such as a bias or a batch norm's scale."""
        return any(part.ndim <= 1 for direction in self.directions for part in direction.values())

    def count_evaluations(self) -> int:
        """Return the number of forward passes of single examples that the request takes."""
        return len(self.coefficients) * count_examples(self.example_indices)


class Losses(NamedTuple):
    """The response to a `LossRequest`. The mean loss at point i is `sums[i].sum() / weights.sum()`.

    A unit is an example, or a fixed batch with the totals of its examples.

    Attributes:
        sums: The summed loss, of shape (point count, unit count). A loss that is NaN is given as infinity.
        weights: The weight of each unit, such as its number of tokens, of shape (unit count,).
        correct: The part of the weight that is classified correctly, or NaN. It has the shape of `sums`.
    """

    sums: Floats
    weights: Floats
    correct: Floats

    def select_units(self, index: Units | slice) -> Losses:
        return Losses(self.sums[:, index], self.weights[index], self.correct[:, index])

    @classmethod
    def concatenate_units(cls, parts: Sequence[Losses]) -> Self:
        """Join the losses of different units at the same points."""
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    @classmethod
    def concatenate_points(cls, parts: Sequence[Losses]) -> Self:
        """Join the losses of the same units at different points."""
        sums = np.concatenate([part.sums for part in parts])
        correct = np.concatenate([part.correct for part in parts])
        return cls(sums, parts[0].weights, correct)


class Engine(Protocol):
    """Computes losses at perturbed weights. `factory.use_engine` selects an implementation."""

    def compute_losses(self, requests: Sequence[LossRequest]) -> list[Losses]:
        """Return the losses of each request, in the order of `requests`."""


class EngineStatus(NamedTuple):
    """How an engine currently runs, for `Execution`.

    Attributes:
        path: "fast" if it uses fused kernels.
        device: A description of where it runs.
        batch_size: The number of examples in a forward pass.
        low_precisions: The values of `LossRequest.low_precision` that are faster, from the fastest.
    """

    path: ExecutionPath
    device: str
    batch_size: int
    low_precisions: tuple[LowPrecision, ...]


@runtime_checkable
class ReportsStatus(Protocol):
    """Optional for an engine. Without it, the engine counts as unfused, local and in full precision."""

    def get_status(self) -> EngineStatus: ...
