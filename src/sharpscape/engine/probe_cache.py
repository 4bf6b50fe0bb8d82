"""The results of probing, kept between measurements of a model whose weights change."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from sharpscape.core.tensor_names import get_named_tensors
from sharpscape.engine.base import Perturbation
from sharpscape.engine.execution import ExecutionLog
from sharpscape.engine.fusion.inference import FusedInferenceMode
from sharpscape.engine.fusion.tracer import FusionPlan
from sharpscape.engine.model_checks import is_selection_ineffective
from sharpscape.engine.parameters import Weights
from sharpscape.engine.profile import ModelProfile
from sharpscape.engine.runner import ModelRunner


class _Entry(NamedTuple):
    key: Hashable
    tensors: list[Tensor]  # referenced, so that their ids in `key` and `plan` stay theirs
    profile: ModelProfile
    runner: ModelRunner  # without working weights, fused kernels or cached data
    plan: FusionPlan | None


class ProbeCache:
    """For calls of `create_engine` with the same data, loss and options. It holds no copy of any weights."""

    def __init__(self) -> None:
        self._entry: _Entry | None = None

    def get_or_probe(
        self, model: nn.Module, weights: Weights, run_probe: Callable[[], tuple[ModelProfile, ModelRunner]]
    ) -> tuple[ModelProfile, ModelRunner]:
        """Return the profile and a runner for `weights`. A model with other tensors is probed again."""
        tensors = list(get_named_tensors(model).values())
        key = (
            tuple((id(tensor), tensor.shape, tensor.dtype, tensor.device) for tensor in tensors),
            tuple(weights.selected_names),
            frozenset(weights.frozen_names),
        )
        if self._entry is not None and self._entry.key == key:
            return _restore_entry(self._entry, weights)
        profile, runner = run_probe()
        runner.examples.release_device_cache()  # training needs that memory between the measurements
        log = ExecutionLog(fallbacks=list(runner.log.fallbacks))
        idle_runner = replace(runner, log=log, apply_perturbation=_reject_perturbation, fusion=None)
        self._entry = _Entry(
            key, tensors, profile, idle_runner, runner.fusion.plan if runner.fusion else None
        )
        return profile, runner


def _restore_entry(entry: _Entry, weights: Weights) -> tuple[ModelProfile, ModelRunner]:
    """Repeat the one check that depends on the values of the weights."""
    weights.resets_modules = entry.profile.caches_weights
    log = ExecutionLog(fallbacks=list(entry.runner.log.fallbacks))
    runner = replace(entry.runner, log=log, apply_perturbation=weights.apply_perturbation)
    is_insensitive = is_selection_ineffective(runner, weights, entry.profile.batch_sizes.forward)
    if entry.plan is not None:
        runner.fusion = FusedInferenceMode(entry.plan, runner.device)
    return replace(entry.profile, is_insensitive=is_insensitive), runner


def _reject_perturbation(perturbation: Perturbation) -> None:
    raise RuntimeError("a cached runner has no weights")
