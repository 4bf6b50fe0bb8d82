"""`adaptive_sharpness` and `keskar_sharpness`."""

import math
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sharpscape.core.arrays import Floats
from sharpscape.core.progress import ProgressCallback, show_progress
from sharpscape.core.statistics import compute_total_weight, estimate_ratio, get_t_critical_value
from sharpscape.core.validation import create_config
from sharpscape.data.sources import as_examples
from sharpscape.data.units import Units, count_examples, count_units, get_unit_size
from sharpscape.engine.autograd import AutogradEngine
from sharpscape.engine.base import LossRequest
from sharpscape.engine.factory import create_engine
from sharpscape.engine.selection import Layers, Selection
from sharpscape.losses.adapters import BatchLoss, Criterion, LossSpec
from sharpscape.losses.options import LogitNormalization
from sharpscape.measures.neighborhood.ascent import maximize_loss
from sharpscape.measures.neighborhood.config import (
    ADAPTIVE_DEFAULTS,
    KESKAR_DEFAULTS,
    AdaptiveConfig,
    Case,
    KeskarConfig,
    Norm,
)
from sharpscape.measures.neighborhood.result import Rise, RiseStatus
from sharpscape.measures.relative_rise import require_loss_above_minus_one
from sharpscape.measures.state_file import StateSlot, open_state_file


class _GroupTotals(NamedTuple):
    """Sums over one group of examples."""

    perturbed_loss: float
    center_loss: float
    weight: float


class _AdaptiveState(NamedTuple):
    rows: Floats  # for each finished group: the rise, the loss at θ* and the weight, as sums


class _KeskarLosses(NamedTuple):
    center_loss: float
    max_loss: float


def adaptive_sharpness(
    model: nn.Module,
    data: Any,
    *,
    case: Case = ADAPTIVE_DEFAULTS.case,
    rho: float | None = ADAPTIVE_DEFAULTS.rho,
    norm: Norm = ADAPTIVE_DEFAULTS.norm,
    examples: int | None = ADAPTIVE_DEFAULTS.examples,
    group_size: int = ADAPTIVE_DEFAULTS.group_size,
    steps: int = ADAPTIVE_DEFAULTS.steps,
    draws: int = ADAPTIVE_DEFAULTS.draws,
    normalize_logits: LogitNormalization = ADAPTIVE_DEFAULTS.normalize_logits,
    layers: Layers = ADAPTIVE_DEFAULTS.layers,
    trainable_only: bool = ADAPTIVE_DEFAULTS.trainable_only,
    seed: int = ADAPTIVE_DEFAULTS.seed,
    out: str | PathLike[str] | None = None,
    loss: Criterion | None = None,
    batch_loss: BatchLoss | None = None,
    device: str | torch.device = "auto",
    batch_size: int | None = None,
    progress: bool = True,
) -> Rise:
    """Estimate the rise in loss when each parameter is perturbed in proportion to its magnitude.

    This is the measure of Kwon et al. (2021).

    Args:
        model: Measured in eval mode, and restored exactly afterwards.
        data: A pair of tensors (inputs, targets), a Dataset or a DataLoader.
        case: "worst" is the largest rise with ‖δ / |w|‖ ≤ rho, for each group of examples. "average" is the
            mean rise for δ ~ N(0, rho² w²).
        rho: By default 0.002 for the norm "inf", 0.5 for "l2" and 0.1 for the average case.
        norm: The norm of the worst case.
        examples: The sample size of the worst case, rounded down to whole groups; None for all the data.
        group_size: The number of examples that share a perturbation. Unlike `batch_size`, it changes the
            value.
        steps: The number of projected ascent steps of the worst case.
        draws: The number of pairs ±δ of the average case, each on a new group of examples.
        normalize_logits: True divides each example's logits by their standard deviation. "l2" divides the
            centered logits by their ℓ2 norm, as the code of Andriushchenko et al. (2023) does.
        layers: Names or patterns of the only layers to perturb.
        trainable_only: Perturb only the parameters with `requires_grad`.
        seed: Determines the samples and the perturbations.
        out: A .safetensors file that stores the progress. The same call resumes from it.
        loss: As for `sharpness`.
        batch_loss: As for `sharpness`.
        device: As for `sharpness`.
        batch_size: As for `sharpness`.
        progress: Show progress on standard error.

    Returns:
        The mean rise over groups, with its 95% confidence interval.

    Raises:
        InputError: An argument is invalid, the model or the loss cannot be measured, or `out` holds
            another measurement.
    """
    config = create_config(
        AdaptiveConfig,
        case=case,
        rho=rho,
        norm=norm,
        examples=examples,
        group_size=group_size,
        steps=steps,
        draws=draws,
        normalize_logits=normalize_logits,
        layers=layers,
        trainable_only=trainable_only,
        seed=seed,
    )
    source = as_examples(data, config.seed)
    loss_spec = LossSpec(loss, batch_loss, config.normalize_logits)
    with (
        create_engine(
            model,
            source,
            loss_spec,
            device,
            "float32",
            batch_size,
            selection=Selection.from_config(config),
        ) as session,
        show_progress("Adaptive sharpness", progress) as report_progress,
        np.errstate(all="ignore"),  # an overflow is reported in the result's status
        open_state_file(out, session, source, config) as slot,
    ):
        return _compute_adaptive_sharpness(AutogradEngine(session), config, report_progress, slot)


def keskar_sharpness(
    model: nn.Module,
    data: Any,
    *,
    epsilon: float = KESKAR_DEFAULTS.epsilon,
    steps: int = KESKAR_DEFAULTS.steps,
    examples: int | None = KESKAR_DEFAULTS.examples,
    layers: Layers = KESKAR_DEFAULTS.layers,
    trainable_only: bool = KESKAR_DEFAULTS.trainable_only,
    seed: int = KESKAR_DEFAULTS.seed,
    out: str | PathLike[str] | None = None,
    loss: Criterion | None = None,
    batch_loss: BatchLoss | None = None,
    device: str | torch.device = "auto",
    batch_size: int | None = None,
    progress: bool = True,
) -> Rise:
    """Estimate `100 · (max L − L(θ*)) / (1 + L(θ*))` over a box around θ* (Keskar et al. 2017).

    Args:
        model: Measured in eval mode, and restored exactly afterwards.
        data: A pair of tensors (inputs, targets), a Dataset or a DataLoader.
        epsilon: The box is |δ| ≤ epsilon · (|w| + 1).
        steps: The number of projected ascent steps.
        examples: Use a fixed random sample of this size, instead of all the data.
        layers: Names or patterns of the only layers to perturb.
        trainable_only: Perturb only the parameters with `requires_grad`.
        seed: Determines the sample and the start of the ascent.
        out: A .safetensors file that stores the progress. The same call resumes from it.
        loss: As for `sharpness`.
        batch_loss: As for `sharpness`.
        device: As for `sharpness`.
        batch_size: As for `sharpness`.
        progress: Show progress on standard error.

    Returns:
        The value at the best point of the ascent, which is a lower bound. It has no interval.

    Raises:
        InputError: An argument is invalid, the model or the loss cannot be measured, or `out` holds
            another measurement.
    """
    config = create_config(
        KeskarConfig,
        epsilon=epsilon,
        steps=steps,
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
        show_progress("Keskar's sharpness", progress) as report_progress,
        open_state_file(out, session, source, config) as slot,
    ):
        return _compute_keskar_sharpness(AutogradEngine(session), config, report_progress, slot)


def _compute_adaptive_sharpness(
    engine: AutogradEngine, config: AdaptiveConfig, report_progress: ProgressCallback, slot: StateSlot
) -> Rise:
    profile = engine.session.profile
    if config.case == "worst":
        groups = _split_groups(profile.sample_units(config.examples, config.seed), config.group_size)
        example_count = sum(map(count_examples, groups))
        case_settings = {"norm": config.norm, "examples": example_count, "steps": config.steps}
    else:
        groups = _draw_groups(profile.make_units(), config.group_size, config.draws, config.seed)
        case_settings = {"draws": config.draws}

    generator = torch.Generator().manual_seed(config.seed)
    scale = engine.get_center_vector().abs_().mul_(config.effective_rho)
    groups_slot = slot.create_child("groups", generator)
    state = groups_slot.restore_state(_AdaptiveState)
    finished_count = len(state.rows) if state else 0
    rows = np.empty((len(groups), 3))
    if state:
        rows[:finished_count] = state.rows
    for index, group in enumerate(groups[finished_count:], finished_count):
        noise = engine.draw_random_vector(generator)
        if config.case == "worst":
            totals = _measure_worst_case(
                engine, group, scale, noise, config, groups_slot.create_child("ascent")
            )
        else:
            totals = _measure_average_case(engine, group, noise.mul_(scale))
        rows[index] = totals.perturbed_loss - totals.center_loss, totals.center_loss, totals.weight
        groups_slot.save_state(_AdaptiveState(rows[: index + 1]))
        report_progress(index + 1, len(groups))
    rises, center_losses, weights = rows.T
    value, stderr = estimate_ratio(rises, weights)
    settings = {
        "case": config.case,
        "rho": config.effective_rho,
        "group_size": max(map(count_examples, groups)),
        **case_settings,
        "normalize_logits": config.normalize_logits,
        "seed": config.seed,
    }
    center_loss = float(center_losses.sum() / weights.sum())
    return _build_result(
        engine, slot, config.format_label(), settings, value, center_loss, stderr, len(groups)
    )


def _measure_worst_case(
    engine: AutogradEngine,
    group: Units,
    scale: Tensor,
    noise: Tensor,
    config: AdaptiveConfig,
    slot: StateSlot,
) -> _GroupTotals:
    center = engine.session.compute_center_losses(group)
    max_loss = 0.0
    if center.weights.any():
        max_loss = maximize_loss(engine, group, scale, config.norm, config.steps, noise, slot)
    weight = center.weights.sum()
    center_loss = center.sums.sum()
    return _GroupTotals(max(max_loss * weight, center_loss), center_loss, weight)


def _measure_average_case(engine: AutogradEngine, group: Units, perturbation: Tensor) -> _GroupTotals:
    """The two signs of `perturbation` cancel the gradient term, which would be most of the noise."""
    coefficients = np.array([[0.0], [1.0], [-1.0]])
    request = LossRequest([engine.unflatten_vector(perturbation)], coefficients, group)
    (losses,) = engine.session.compute_losses([request])
    return _GroupTotals(losses.sums[1:].sum() / 2, losses.sums[0].sum(), losses.weights.sum())


def _compute_keskar_sharpness(
    engine: AutogradEngine, config: KeskarConfig, report_progress: ProgressCallback, slot: StateSlot
) -> Rise:
    units = engine.session.profile.sample_units(config.examples, config.seed)
    losses = slot.restore_state(_KeskarLosses)
    if losses is None:
        losses = _compute_keskar_losses(engine, units, config, report_progress, slot.create_child("ascent"))
        slot.save_state(losses)
    center_loss, max_loss = losses
    settings = {
        "epsilon": config.epsilon,
        "steps": config.steps,
        "examples": count_examples(units),
        "seed": config.seed,
    }
    value = 100 * (max_loss - center_loss) / (1 + center_loss)
    return _build_result(engine, slot, config.format_label(), settings, value, center_loss)


def _compute_keskar_losses(
    engine: AutogradEngine,
    units: Units,
    config: KeskarConfig,
    report_progress: ProgressCallback,
    slot: StateSlot,
) -> _KeskarLosses:
    center = engine.session.compute_center_losses(units)
    center_loss = float(center.sums.sum()) / compute_total_weight(center.weights)
    require_loss_above_minus_one(center_loss)
    scale = engine.get_center_vector().abs_().add_(1).mul_(config.epsilon)
    noise = engine.draw_random_vector(torch.Generator().manual_seed(config.seed))
    max_loss = maximize_loss(engine, units, scale, "inf", config.steps, noise, slot, report_progress)
    return _KeskarLosses(center_loss, max(max_loss, center_loss))


def _count_group_units(units: Units, group_size: int) -> int:
    """A group is a whole number of fixed batches."""
    return min(count_units(group_size, get_unit_size(units), minimum=1), len(units))


def _split_groups(units: Units, group_size: int) -> list[Units]:
    """Return consecutive groups, without an incomplete last one."""
    unit_count = _count_group_units(units, group_size)
    return [units[start : start + unit_count] for start in range(0, len(units) - unit_count + 1, unit_count)]


def _draw_groups(units: Units, group_size: int, group_count: int, seed: int) -> list[Units]:
    generator = np.random.default_rng([seed, 1])
    unit_count = _count_group_units(units, group_size)
    return [units[generator.choice(len(units), unit_count, replace=False)] for _ in range(group_count)]


def _build_result(
    engine: AutogradEngine,
    slot: StateSlot,
    label: str,
    settings: dict[str, Any],
    value: float,
    center_loss: float,
    stderr: float = math.nan,
    group_count: int = 1,
) -> Rise:
    interval = None
    if math.isfinite(stderr):
        half_width = get_t_critical_value(group_count - 1) * stderr
        interval = (value - half_width, value + half_width)
    status: RiseStatus = "complete"
    if not math.isfinite(value):
        status = "overflow" if math.isfinite(center_loss) else "diverged"
    return Rise(
        measure=label[0].upper() + label[1:],
        value=value,
        stderr=None if interval is None else stderr,
        interval=interval,
        status=status,
        center_loss=center_loss,
        settings=settings,
        evaluations=slot.previous_evaluation_count + engine.session.evaluation_count,
        execution=engine.get_execution(),
        notes=engine.session.profile.notes,
    )
