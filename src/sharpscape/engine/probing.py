"""Probing of a model on a few examples, once for each measurement or training."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from sharpscape.core import devices
from sharpscape.core.arrays import Indices
from sharpscape.core.batches import Batch, estimate_size_bytes
from sharpscape.data.device_cache import add_device_cache
from sharpscape.data.examples import Examples
from sharpscape.data.units import DEFAULT_FIXED_BATCH_SIZE
from sharpscape.engine.autocast import AutocastOverride
from sharpscape.engine.base import Losses, LossRequest
from sharpscape.engine.batch_dependence import find_min_batch_size
from sharpscape.engine.batch_size import BatchSizes, estimate_batch_sizes
from sharpscape.engine.batch_statistics import BatchStatisticsMode, require_eager_batch_norm
from sharpscape.engine.execution import ExecutionLog, Precision
from sharpscape.engine.fusion.inference import FusedInferenceMode
from sharpscape.engine.fusion.tracer import FusionTracer
from sharpscape.engine.model_checks import ModelChecks, get_rounding_tolerance, is_selection_ineffective
from sharpscape.engine.parameters import Weights
from sharpscape.engine.profile import ModelProfile
from sharpscape.engine.runner import ModelRunner, read_device_batches
from sharpscape.engine.selection import ALL_PARAMETERS
from sharpscape.engine.upcasting import UpcastMode
from sharpscape.engine.weight_caches import WeightCacheDetector
from sharpscape.losses.adapters import LossAdapter, LossSpec
from sharpscape.losses.inference import infer_loss_adapter
from sharpscape.losses.model_calls import explain_call_errors

# Examples. The fewest that can also be evaluated as two batches of two.
_PROBE_SIZE = 4

# Bytes of examples that are read once and evaluated at every point of a request. Empirical.
_MIN_CHUNK_BYTES = 8 << 20

# Bytes of the largest activation in a batch of the checks, unless the user gave a batch size. Empirical.
_MAX_CHECK_ACTIVATION_BYTES = 256 << 20

# Multiplications per example. Below this, casting to bfloat16 costs more than it saves.
_MIN_MULTIPLICATIONS_FOR_BFLOAT16 = 2_000_000

# Bytes of convolutions' weights up to which fusion may copy them although they are not perturbed.
_MAX_UNSELECTED_FOLDED_BYTES = 64 << 20

# Examples in the smallest batch of a model whose loss depends on its batch.
_MIN_FIXED_BATCH_SIZE = 2


def probe_model(
    model: nn.Module,
    weights: Weights,
    examples: Examples,
    loss: LossSpec,
    device: torch.device,
    precision: Precision,
    batch_size: int | None,
    *,
    perturbs: bool,
) -> tuple[ModelProfile, ModelRunner]:
    """Check what a measurement assumes of the model and the loss, and return the profile and a runner.

    The runner uses fused kernels only if they have reproduced the unfused losses. `perturbs` is False for a
    caller that needs the losses at the model's current weights only.

    Raises:
        InputError: The model or the loss cannot be measured.
    """
    batch_statistics = None
    if loss.batch_norm == "batch":
        require_eager_batch_norm(model)
        batch_statistics = BatchStatisticsMode()
    probe = np.linspace(0, len(examples) - 1, min(_PROBE_SIZE, len(examples))).astype(np.intp)
    cache_detector = WeightCacheDetector(model, weights.center)
    log = ExecutionLog()
    device_examples = add_device_cache(examples, device)
    ((batch, _),) = read_device_batches(device_examples, probe, len(probe), device, weights.dtype)
    example_bytes = estimate_size_bytes(batch) / len(probe)
    with explain_call_errors(batch):
        with UpcastMode(weights.upcast_ids, weights.dtype, device.type), cache_detector:
            loss_adapter = _infer_loss_adapter(loss, model, batch, len(probe), device, weights.dtype, log)
        log.add_evaluations(len(probe))
        runner = ModelRunner(
            model=model,
            examples=device_examples,
            loss_adapter=loss_adapter,
            device=device,
            dtype=weights.dtype,
            log=log,
            apply_perturbation=weights.apply_perturbation,
            # The weights are rewritten for each chunk, so large weights need large chunks.
            chunk_size=max(_MIN_CHUNK_BYTES, weights.copied_bytes) / example_bytes,
            sums_fixed_batches=perturbs,
            upcast_ids=weights.upcast_ids,
            batch_statistics=batch_statistics,
        )
        tracer, center_losses = _trace_model(runner, probe, cache_detector)
    if batch_statistics is not None and not batch_statistics.has_replaced_statistics:
        runner.batch_statistics = None
    if perturbs and tracer.half_dtype:
        runner, tracer, center_losses = _override_autocast(runner, probe, cache_detector)

    tolerance = get_rounding_tolerance(is_low_precision=precision == "tf32" or bool(tracer.half_dtype))
    checks = ModelChecks(runner, weights, probe, tolerance)
    suspect_parameters: list[str] = []
    if perturbs:
        checks.verify_perturbation(center_losses, cache_detector)
        if not weights.resets_modules:
            suspect_parameters = cache_detector.find_suspect_parameters()
    else:
        checks.require_determinism()

    loader_batches = None if batch_size else examples.loader_batches
    preferred_size = batch_size or examples.loader_batch_size
    affordable_size = _MAX_CHECK_ACTIVATION_BYTES * len(probe) // tracer.max_activation_bytes
    check_size = preferred_size or min(affordable_size, DEFAULT_FIXED_BATCH_SIZE)
    min_batch_size = find_min_batch_size(checks, check_size, bool(loader_batches))
    runner = checks.runner
    if min_batch_size is None:
        fixed_size = max(map(len, loader_batches)) if loader_batches else preferred_size
        batch_sizes = BatchSizes.from_size(fixed_size or DEFAULT_FIXED_BATCH_SIZE, _MIN_FIXED_BATCH_SIZE)
    elif runner.loss_adapter.needs_single_examples:
        batch_sizes = BatchSizes.from_size(1, min_batch_size)
    elif batch_size:
        batch_sizes = BatchSizes.from_size(batch_size, min_batch_size)
    else:
        batch_sizes = estimate_batch_sizes(
            tracer.max_activation_bytes / len(probe),
            tracer.total_activation_bytes / len(probe),
            weights.copied_bytes,  # so that measuring an adapter takes no more memory than inference
            min_batch_size,
            device,
        )

    is_insensitive = is_selection_ineffective(runner, weights, batch_sizes.forward)
    _enable_fusion(tracer, checks, weights)
    weights.apply_perturbation(())
    if perturbs:  # training allocates its caches after a step
        device_examples.allocate_device_cache()
    is_mixed = precision == "mixed" and weights.dtype == torch.float32 and not tracer.half_dtype
    is_large = tracer.multiplication_count / len(probe) >= _MIN_MULTIPLICATIONS_FOR_BFLOAT16
    profile = ModelProfile(
        loss_adapter=runner.loss_adapter,
        example_count=len(examples),
        dtype=weights.dtype,
        precision=precision,
        half_dtype=tracer.half_dtype,
        overrides_autocast=runner.overrides_autocast,
        low_precisions=devices.list_low_precisions(device) if is_mixed and is_large else (),
        caches_weights=weights.resets_modules,
        suspect_parameters=tuple(suspect_parameters),
        is_insensitive=is_insensitive,
        frozen_fraction=_compute_frozen_fraction(weights),
        batch_norm=loss.batch_norm,
        uses_batch_statistics=runner.batch_statistics is not None,
        has_fixed_batches=min_batch_size is None,
        loader_batches=loader_batches,
        batch_sizes=batch_sizes,
    )
    return profile, runner


def _compute_frozen_fraction(weights: Weights) -> float:
    if weights.selection != ALL_PARAMETERS:
        return 0.0
    frozen_count = sum(weights.center[name].numel() for name in weights.frozen_names)
    return frozen_count / max(sum(weight.numel() for weight in weights.center.values()), 1)


def _infer_loss_adapter(
    loss: LossSpec,
    model: nn.Module,
    batch: Batch,
    example_count: int,
    device: torch.device,
    dtype: torch.dtype,
    log: ExecutionLog,
) -> LossAdapter:
    """Infer the adapter in full precision if the model allows that, since its tests compare losses."""
    infer_adapter = partial(infer_loss_adapter, loss, model, batch, example_count, device, dtype)
    try:
        with torch.autocast(device.type, enabled=False), AutocastOverride(device.type):
            return infer_adapter()
    except RuntimeError as error:
        cause = error
    loss_adapter = infer_adapter()  # raises an error that the override did not cause
    log.record_fallback("autocast_override", "The loss was inspected under the model's autocast", cause)
    return loss_adapter


def _trace_model(
    runner: ModelRunner, probe: Indices, cache_detector: WeightCacheDetector
) -> tuple[FusionTracer, Losses]:
    """Observe one forward pass at θ*, and return the tracer and the losses."""
    tracer = FusionTracer(runner.model, runner.loss_adapter.chunk_width)
    cache_detector.start_pass()
    losses = runner.compute_losses(
        LossRequest.at_center(probe), len(probe), observers=[cache_detector, tracer]
    )
    runner.log.add_evaluations(len(probe))
    return tracer, losses


def _override_autocast(
    runner: ModelRunner, probe: Indices, cache_detector: WeightCacheDetector
) -> tuple[ModelRunner, FusionTracer, Losses]:
    """Return a runner that overrides the model's autocast if the model allows that, with a new trace."""
    overriding_runner = replace(runner, overrides_autocast=True)
    try:
        return overriding_runner, *_trace_model(overriding_runner, probe, cache_detector)
    except RuntimeError as error:  # the model casts some tensors itself, and needs autocast for the others
        runner.log.record_fallback("autocast_override", "The model's autocast was left enabled", error)
    return runner, *_trace_model(runner, probe, cache_detector)


def _enable_fusion(tracer: FusionTracer, checks: ModelChecks, weights: Weights) -> None:
    """Give the runner of `checks` fused kernels, if the model has any and they reproduce its losses."""
    plan = tracer.build_plan()
    folded_bytes = sum(weight.nbytes for weight in weights.parameters.values() if id(weight) in plan)
    is_affordable = folded_bytes <= max(weights.copied_bytes, _MAX_UNSELECTED_FOLDED_BYTES)
    if not plan or tracer.half_dtype or weights.upcast_ids or not is_affordable:
        return
    runner = checks.runner
    runner.fusion = FusedInferenceMode(plan, runner.device)
    mismatch = checks.find_mismatch(checks.probe_losses, checks.probe, len(checks.probe))
    if mismatch is not None:
        runner.disable_fusion(mismatch)
