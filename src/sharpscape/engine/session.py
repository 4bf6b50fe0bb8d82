"""`EngineContext`, from which an engine is built, and `EngineSession`, through which measures use it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from sharpscape.core.devices import LowPrecision
from sharpscape.data.examples import Examples
from sharpscape.data.units import Units
from sharpscape.engine.base import Engine, EngineStatus, Losses, LossRequest, ReportsStatus
from sharpscape.engine.execution import Execution, ExecutionLog
from sharpscape.engine.parameters import Weights
from sharpscape.engine.profile import ModelProfile, format_dtype
from sharpscape.engine.runner import ModelRunner


@dataclass(frozen=True, kw_only=True)
class EngineContext:
    """What an engine is built from. It is valid inside `create_engine`.

    Attributes:
        model: In eval mode, on `device`. Its parameters are working copies and may hold any point.
        weights: `weights.center` is θ*, by parameter name. `weights.apply_perturbation` writes a point.
        examples: The data.
        device: The device of the model and of the directions.
        profile: The loss adapter, the batch sizes and the other results of probing.
        runner: Forward passes at one point at a time, for an engine that builds on them.
        log: Where an engine records its fallbacks, and evaluations beyond those that were requested.
    """

    model: nn.Module
    weights: Weights
    examples: Examples
    device: torch.device
    profile: ModelProfile
    runner: ModelRunner
    log: ExecutionLog


type EngineFactory = Callable[[EngineContext], Engine]


class EngineSession:
    """An engine with the bookkeeping that every engine needs. `factory.create_engine` yields it."""

    def __init__(self, context: EngineContext, engine: Engine) -> None:
        self.context = context
        self.model = context.model
        self.weights = context.weights
        self.device = context.device
        self.profile = context.profile
        self._engine = engine

    @property
    def evaluation_count(self) -> int:
        """The number of forward passes of single examples so far, with those of the probing."""
        return self.context.log.evaluation_count

    @property
    def low_precisions(self) -> tuple[LowPrecision, ...]:
        """The arithmetics that make a request faster, from the fastest. A fallback can remove one."""
        return self._get_status().low_precisions

    def compute_losses(self, requests: Sequence[LossRequest]) -> list[Losses]:
        """Return the losses of each request. Its examples come from `profile.make_units`."""
        return submit_requests(self._engine, requests, self.profile, self.context.log)

    def compute_center_losses(self, example_indices: Units) -> Losses:
        """Return the losses at the single point θ*."""
        (losses,) = self.compute_losses([LossRequest.at_center(example_indices)])
        return losses

    def get_execution(self, moved: Iterable[str], screening: LowPrecision | None = None) -> Execution:
        """Return the record for a result, with the fallbacks so far.

        Args:
            moved: The names of the tensors that the measure perturbed.
            screening: The low precision that the measure used, if any.
        """
        profile = self.profile
        status = self._get_status()
        uses_tf32 = profile.precision == "tf32" and self.device.type == "cuda"
        if profile.half_dtype:
            precision = format_dtype(profile.half_dtype)
        elif uses_tf32 or profile.precision == "bfloat16":
            precision = profile.precision
        else:
            precision = format_dtype(profile.dtype)
        return Execution(
            path=status.path,
            device=status.device,
            batch_size=status.batch_size,
            precision=precision,
            screening=screening,
            tf32=uses_tf32 or screening == "tf32",
            moved=tuple(moved),
            fixed_batches=profile.has_fixed_batches,
            fallbacks=tuple(self.context.log.fallbacks),
        )

    def _get_status(self) -> EngineStatus:
        if isinstance(self._engine, ReportsStatus):
            return self._engine.get_status()
        batch_size = self.profile.batch_sizes.forward
        return EngineStatus("plain", str(self.device), batch_size, low_precisions=())


def submit_requests(
    engine: Engine, requests: Sequence[LossRequest], profile: ModelProfile, log: ExecutionLog
) -> list[Losses]:
    """Call `engine`, and count the evaluations. It never receives fewer examples than the model accepts."""
    padded_requests = [
        request._replace(example_indices=pad_to_min_batch_size(request.example_indices, profile))
        for request in requests
    ]
    responses = engine.compute_losses(padded_requests)
    log.add_evaluations(sum(request.count_evaluations() for request in padded_requests))
    return [
        losses if padded.example_indices is request.example_indices else losses.select_units(slice(1))
        for request, padded, losses in zip(requests, padded_requests, responses, strict=True)
    ]


def pad_to_min_batch_size(units: Units, profile: ModelProfile) -> Units:
    """Repeat a single example for a model that needs batches of two. Return other `units` unchanged."""
    is_too_small = units.ndim == 1 and len(units) < profile.batch_sizes.minimum
    return units.repeat(2) if is_too_small else units
