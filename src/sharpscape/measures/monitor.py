"""`SharpnessMonitor`: repeated measurements of a model during its training."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from sharpscape.core.ranks import Ranks
from sharpscape.core.validation import create_config, validate_value
from sharpscape.data.sources import as_examples
from sharpscape.engine.autograd import AutogradEngine
from sharpscape.engine.execution import Precision
from sharpscape.engine.factory import create_engine
from sharpscape.engine.probe_cache import ProbeCache
from sharpscape.engine.selection import Layers, Selection
from sharpscape.engine.session import EngineSession
from sharpscape.losses.adapters import BatchLoss, Criterion, LossSpec
from sharpscape.losses.options import BatchNormMode
from sharpscape.measures.hessian.api import compute_top_eigenpairs
from sharpscape.measures.sharpness.config import DEFAULTS, SharpnessConfig
from sharpscape.measures.sharpness.measure import SharpnessMeasure
from sharpscape.measures.sharpness.measurement import SharpnessMeasurement
from sharpscape.measures.sharpness.result import Sharpness

_EIGENVALUE_TOLERANCE = 0.01  # of its residual
# Forward passes that finding the top eigenvalue is worth: about 12 products of 4 passes each. Empirical.
_EIGENVALUE_PASS_COUNT = 50


class SharpnessMonitor:
    """Measures `sharpness(model, data, planes=planes, examples=examples)` as the model's weights change.

    It keeps the data, the seeds of the planes and samples, and what it has checked of the model. Each call
    scales the directions to the current weights, and leaves the model and the random state unchanged.
    `radius`, `batch_norm`, `layers`, `trainable_only`, `seed`, `loss`, `batch_loss`, `device`, `precision`
    and `batch_size` are as for `sharpness`.

    Args:
        data: A pair of tensors (inputs, targets), a Dataset or a DataLoader.
        planes: The number of planes.
        examples: The size of each plane's sample, and of the Hessian's.
        hessian: Whether to find the Hessian's top eigenvalue too. It follows `batch_norm`.
        process_group: A `torch.distributed` group whose ranks hold the same weights and data. They must all
            call `measure`; they then share the planes and get one result.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        data: Any,
        *,
        planes: int = 12,
        examples: int = 128,
        radius: float = DEFAULTS.radius,
        batch_norm: BatchNormMode = DEFAULTS.batch_norm,
        layers: Layers = None,
        trainable_only: bool = False,
        hessian: bool = False,
        seed: int = DEFAULTS.seed,
        loss: Criterion | None = None,
        batch_loss: BatchLoss | None = None,
        device: str | torch.device = "auto",
        precision: Precision = DEFAULTS.precision,
        batch_size: int | None = None,
        process_group: Any = None,
    ) -> None:
        self._config = create_config(
            SharpnessConfig,
            planes=planes,
            examples=examples,
            radius=radius,
            batch_norm=batch_norm,
            layers=layers,
            trainable_only=trainable_only,
            seed=seed,
            precision=precision,
        )
        self._finds_eigenvalue = validate_value("hessian", hessian, bool)
        self._examples = as_examples(data, self._config.seed)
        self._loss_spec = LossSpec(loss, batch_loss, batch_norm=self._config.batch_norm)
        self._device = device
        self._batch_size = batch_size
        self._ranks = Ranks(process_group)
        self._probe_cache = ProbeCache()

    def measure(self, model: nn.Module) -> Sharpness:
        """Measure the model's current weights.

        Args:
            model: Measured in eval mode, and restored exactly afterwards.

        Returns:
            The result, whose `to_metrics()` suits a logger.

        Raises:
            InputError: The model or the loss cannot be measured.
        """
        with self._open_session(model) as session, np.errstate(all="ignore"):
            self._ranks.broadcast_tensors(session.model.buffers())  # each rank has its own batch statistics
            with closing(
                SharpnessMeasurement(model, session, [self._config], {}, time.monotonic())
            ) as measurement:
                result = measurement.compute_shared_result(self._ranks)
            if not self._finds_eigenvalue:
                return result
            eigenvalues = self._ranks.gather_results(
                lambda: self._compute_top_eigenvalue(session) if self._ranks.index == 0 else None
            )
            return replace(result, top_eigenvalue=eigenvalues[0])

    def check_model(self, model: nn.Module) -> None:
        """Raise the InputError that `measure` would for a model or a loss that cannot be measured."""
        with self._open_session(model):
            pass

    def estimate_cost(self) -> float:
        """Return the approximate number of forward passes of single examples in one measurement."""
        example_count = len(self._examples)
        cost = SharpnessMeasure(**dict(self._config)).estimate_cost(example_count)
        if self._finds_eigenvalue:  # the other ranks wait for the first
            sample_size = min(self._config.examples or example_count, example_count)
            cost += _EIGENVALUE_PASS_COUNT * sample_size * self._ranks.count
        return cost

    @contextmanager
    def _open_session(self, model: nn.Module) -> Iterator[EngineSession]:
        config = self._config
        engine_context = create_engine(
            model,
            self._examples,
            self._loss_spec,
            self._device,
            config.precision,
            self._batch_size,
            selection=Selection.from_config(config),
            probe_cache=self._probe_cache,
        )
        sessions: list[EngineSession] = []
        with ExitStack() as stack:
            self._ranks.gather_results(lambda: sessions.append(stack.enter_context(engine_context)))
            yield sessions[0]

    def _compute_top_eigenvalue(self, session: EngineSession) -> float:
        seed = self._config.seed
        units = session.profile.sample_units(self._config.examples, seed)
        eigenpairs = compute_top_eigenpairs(
            AutogradEngine(session), units, 1, _EIGENVALUE_TOLERANCE, seed, progress=False
        )
        return float(eigenpairs.values[0])
