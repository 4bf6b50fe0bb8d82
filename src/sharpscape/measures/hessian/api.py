"""`hessian`: the top eigenvalues, trace and spectral density of the Hessian of the loss."""

import math
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import nn

from sharpscape.core.arrays import Indices
from sharpscape.core.errors import InputError
from sharpscape.core.progress import show_progress
from sharpscape.core.random_state import derive_seed
from sharpscape.core.validation import create_config
from sharpscape.data.sources import as_examples
from sharpscape.data.units import count_examples
from sharpscape.engine.autograd import AutogradEngine
from sharpscape.engine.factory import create_engine
from sharpscape.engine.selection import Layers, Selection
from sharpscape.losses.adapters import BatchLoss, Criterion, LossSpec
from sharpscape.measures.hessian.config import DEFAULTS, DENSITY_STEP_COUNT, HessianConfig
from sharpscape.measures.hessian.lanczos import Density, Eigenpairs, estimate_density, find_top_eigenpairs
from sharpscape.measures.hessian.result import Hessian, HessianStatus
from sharpscape.measures.hessian.trace import Trace, estimate_trace
from sharpscape.measures.state_file import NO_SLOT, StateSlot, open_state_file

DENSITY_PROBE_COUNT = 2  # random vectors; empirical

# Each quantity has a separate random stream, so that requesting one does not change another.
_EIGENVALUE_STREAM = 0
_TRACE_STREAM = 1
_DENSITY_STREAM = 2


def hessian(
    model: nn.Module,
    data: Any,
    *,
    top: int = DEFAULTS.top,
    trace: bool = DEFAULTS.trace,
    density: bool = DEFAULTS.density,
    tolerance: float = DEFAULTS.tolerance,
    trace_tolerance: float = DEFAULTS.trace_tolerance,
    examples: int | None = DEFAULTS.examples,
    layers: Layers = DEFAULTS.layers,
    trainable_only: bool = DEFAULTS.trainable_only,
    seed: int = DEFAULTS.seed,
    out: str | PathLike[str] | None = None,
    loss: Criterion | None = None,
    batch_loss: BatchLoss | None = None,
    device: str | torch.device = "auto",
    batch_size: int | None = None,
    progress: bool = True,
) -> Hessian:
    """Estimate the top eigenvalues, trace and spectral density of the Hessian of the mean loss.

    Args:
        model: Measured in eval mode, and restored exactly afterwards.
        data: A pair of tensors (inputs, targets), a Dataset or a DataLoader.
        top: The number of largest eigenvalues to find.
        trace: Whether to estimate the trace.
        density: Whether to estimate the spectral density, which costs 50 passes over the examples.
        tolerance: The maximum residual of each eigenvalue, as a fraction of it.
        trace_tolerance: The half-width of the trace's 95% confidence interval, as a fraction of the trace.
        examples: Use a fixed random sample of this size, instead of all the data.
        layers: Names of modules or parameters, or patterns with *, to restrict the Hessian to.
        trainable_only: Restrict it to the parameters with `requires_grad`.
        seed: Determines the sample and the random vectors.
        out: A .safetensors file that stores the progress. The same call resumes from it.
        loss: As for `sharpness`.
        batch_loss: As for `sharpness`.
        device: As for `sharpness`.
        batch_size: As for `sharpness`.
        progress: Show progress on standard error.

    Returns:
        The requested quantities, with their errors.

    Raises:
        InputError: An argument is invalid, torch cannot differentiate the model or the loss twice, or
            `out` holds another measurement.
    """
    config = create_config(
        HessianConfig,
        top=top,
        trace=trace,
        density=density,
        tolerance=tolerance,
        trace_tolerance=trace_tolerance,
        examples=examples,
        layers=layers,
        trainable_only=trainable_only,
        seed=seed,
    )
    source = as_examples(data, config.seed)
    with (
        create_engine(
            model,
            source,
            LossSpec(loss, batch_loss),
            device,
            "float32",
            batch_size,
            selection=Selection.from_config(config),
        ) as session,
        np.errstate(all="ignore"),  # an overflow is reported in the result's status
        open_state_file(out, session, source, config) as slot,
    ):
        return _compute_hessian(AutogradEngine(session), config, len(source), progress, slot)


def compute_top_eigenpairs(
    engine: AutogradEngine,
    indices: Indices,
    count: int,
    tolerance: float,
    seed: int,
    progress: bool,
    slot: StateSlot = NO_SLOT,
) -> Eigenpairs:
    """Return the `count` largest eigenpairs of the Hessian of the mean loss on the units `indices`."""
    if count > engine.parameter_count:
        raise InputError(
            f"{count} eigenvalues were requested, but there are {engine.parameter_count} parameters"
        )
    eigenpairs = slot.restore_state(Eigenpairs)
    if eigenpairs is None:
        multiply = partial(engine.compute_hessian_products, indices=indices)
        generator = _create_generator(seed, _EIGENVALUE_STREAM)
        draw_vector = partial(engine.draw_random_vector, generator)
        lanczos_slot = slot.create_child("lanczos", generator)
        with show_progress("Hessian's top eigenvalue", progress) as report_progress:
            eigenpairs = find_top_eigenpairs(
                multiply, draw_vector, count, tolerance, report_progress, lanczos_slot
            )
        slot.save_state(eigenpairs)
    return eigenpairs


def _compute_hessian(
    engine: AutogradEngine, config: HessianConfig, example_count: int, progress: bool, slot: StateSlot
) -> Hessian:
    indices = engine.session.profile.sample_units(config.examples, config.seed)
    eigenpairs = compute_top_eigenpairs(
        engine, indices, config.top, config.tolerance, config.seed, progress, slot.create_child("eigenpairs")
    )
    is_finite = math.isfinite(eigenpairs.values[0])
    status: HessianStatus = "diverged"
    eigenvectors = []
    if is_finite:
        status = "converged" if eigenpairs.converged else "step_limit"
        eigenvectors = [engine.unflatten_vector(vector.cpu()) for vector in eigenpairs.vectors]

    density = None
    if config.density and is_finite:
        density = _compute_density(engine, indices, config.seed, progress, slot.create_child("density"))
    trace = None
    layer_traces: dict[str, Trace] = {}
    if config.trace and is_finite:
        generator = _create_generator(config.seed, _TRACE_STREAM)
        with show_progress("Hessian", progress) as report_progress:
            trace, layer_traces = estimate_trace(
                engine,
                indices,
                generator,
                config.trace_tolerance,
                report_progress,
                slot.create_child("trace"),
            )
    return Hessian(
        eigenvalues=tuple(eigenpairs.values.tolist()),
        residuals=tuple(eigenpairs.residuals.tolist()),
        eigenvectors=tuple(eigenvectors),
        trace=None if trace is None else trace.value,
        trace_stderr=None if trace is None else trace.stderr,
        trace_interval=None if trace is None else trace.interval,
        layers=layer_traces,
        density=density,
        status=status,
        parameters=engine.parameter_count,
        examples=count_examples(indices),
        of_examples=example_count,
        seed=config.seed,
        evaluations=slot.previous_evaluation_count + engine.session.evaluation_count,
        execution=engine.get_execution(),
        notes=engine.session.profile.notes,
    )


def _compute_density(
    engine: AutogradEngine, indices: Indices, seed: int, progress: bool, slot: StateSlot
) -> Density:
    generator = _create_generator(seed, _DENSITY_STREAM)
    probes = torch.stack(
        [engine.draw_random_vector(generator, signs=True) for _ in range(DENSITY_PROBE_COUNT)]
    )
    multiply = partial(engine.compute_hessian_products, indices=indices)
    step_count = min(DENSITY_STEP_COUNT, engine.parameter_count)
    with show_progress("Hessian's spectral density", progress) as report_progress:
        return estimate_density(multiply, probes, step_count, report_progress, slot)


def _create_generator(seed: int, stream: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, stream))
