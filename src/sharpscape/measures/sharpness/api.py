"""`sharpness`: the ε-sharpness of a model."""

import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import numpy as np
import torch
from torch import nn

from sharpscape.core.arrays import Indices
from sharpscape.core.errors import InputError
from sharpscape.core.progress import show_progress
from sharpscape.core.validation import create_config
from sharpscape.data.examples import Examples
from sharpscape.data.sources import as_examples
from sharpscape.engine.execution import Precision
from sharpscape.engine.factory import WorkerPool, create_engine
from sharpscape.engine.selection import Layers, Selection
from sharpscape.losses.adapters import BatchLoss, Criterion, LossSpec
from sharpscape.losses.options import BatchNormMode
from sharpscape.measures.sharpness.config import DEFAULTS, SharpnessConfig, Variant
from sharpscape.measures.sharpness.measurement import SharpnessMeasurement
from sharpscape.measures.sharpness.result import Sharpness

_MAX_GROUP_COUNT = 1000  # each group costs a whole measurement; more suggests that `by` is continuous


class SharpnessOptions(TypedDict, total=False):
    """The keywords that the overloads of `sharpness` share, for type checkers."""

    tolerance: float | None
    planes: int | None
    examples: int | None
    exhaustive: bool
    variant: Variant
    batch_norm: BatchNormMode
    layers: Layers
    trainable_only: bool
    seed: int
    by: Iterable[Any] | None
    time_budget: float | None
    out: str | PathLike[str] | None
    cluster: WorkerPool | None
    loss: Criterion | None
    batch_loss: BatchLoss | None
    device: str | torch.device
    precision: Precision
    batch_size: int | None
    progress: bool


@overload
def sharpness(
    model: nn.Module, data: Any, *, radius: float = ..., **options: Unpack[SharpnessOptions]
) -> Sharpness: ...
@overload
def sharpness(
    model: nn.Module, data: Any, *, radius: Sequence[float], **options: Unpack[SharpnessOptions]
) -> list[Sharpness]: ...
def sharpness(
    model: nn.Module,
    data: Any,
    *,
    tolerance: float | None = DEFAULTS.tolerance,
    planes: int | None = DEFAULTS.planes,
    examples: int | None = DEFAULTS.examples,
    exhaustive: bool = DEFAULTS.exhaustive,
    radius: float | Sequence[float] = DEFAULTS.radius,
    variant: Variant = DEFAULTS.variant,
    batch_norm: BatchNormMode = DEFAULTS.batch_norm,
    layers: Layers = DEFAULTS.layers,
    trainable_only: bool = DEFAULTS.trainable_only,
    seed: int = DEFAULTS.seed,
    by: Iterable[Any] | None = None,
    time_budget: float | None = DEFAULTS.time_budget,
    out: str | PathLike[str] | None = None,
    cluster: WorkerPool | None = None,
    loss: Criterion | None = None,
    batch_loss: BatchLoss | None = None,
    device: str | torch.device = "auto",
    precision: Precision = DEFAULTS.precision,
    batch_size: int | None = None,
    progress: bool = True,
) -> Sharpness | list[Sharpness]:
    """Estimate the mean over random planes of `100 · (max L − L(θ*)) / (1 + L(θ*))`.

    Args:
        model: Measured in eval mode, and restored exactly afterwards.
        data: A pair of tensors (inputs, targets), a Dataset or a DataLoader.
        tolerance: Sample planes and examples until the half-width of the 95% confidence interval is at most
            this fraction of the value. It is 0.1 unless `planes` is given.
        planes: Measure this many planes, each on all the data. The paper used 3.
        examples: With `planes`, estimate each plane from a random sample of this size. The cost is then
            small and fixed, which suits logging after every epoch.
        exhaustive: With `planes`, evaluate every point on all the data, without racing.
        radius: The radius of the disc, or a list of radii to measure on the same planes.
        variant: With `planes`, "authors" follows the paper's code, which measures from the lowest point.
        batch_norm: "running" keeps the running statistics, as the paper does. With "batch", batch-norm
            layers use each fixed batch's statistics at every point, θ* included.
        layers: Names of modules or parameters, or patterns with `*`. Only these are perturbed.
        trainable_only: Perturb only the parameters with `requires_grad`.
        seed: Determines the planes and the samples.
        by: A label for each example of the dataset. The result's `groups` then has one result per label.
        time_budget: Seconds that the call may take. It measures two planes in any case.
        out: A JSON file that stores the finished planes, and then the result. The same call resumes from it.
        cluster: From `sharpscape.cluster`. Its workers share the evaluations.
        loss: A criterion of output and target; cross-entropy by default.
        batch_loss: Instead of `loss`, a function of model and batch that returns each example's loss, or
            each example's sum and weight.
        device: "auto" selects the model's GPU, else CUDA, else MPS, else the CPU.
        precision: "mixed" uses bfloat16 or TF32 where that is precise enough, and reports the value in
            float32. "float32", "tf32" and "bfloat16" use that arithmetic throughout.
        batch_size: Selected for the model and machine unless given. Where an example's loss depends on its
            batch, it is part of the definition, and defaults to the loader's, or else to 128.
        progress: Show the current estimate and the remaining time on standard error.

    Returns:
        The result, or a list of results if `radius` is a list.

    Raises:
        InputError: An argument is invalid, the model or the loss cannot be measured, or `out` holds
            another measurement.
    """
    start_time = time.monotonic()
    radii = np.atleast_1d(radius).tolist()
    if not radii:
        raise InputError("the list of radii is empty; pass at least one radius")
    configs = [
        create_config(
            SharpnessConfig,
            tolerance=tolerance,
            planes=planes,
            examples=examples,
            exhaustive=exhaustive,
            radius=single_radius,
            variant=variant,
            batch_norm=batch_norm,
            layers=layers,
            trainable_only=trainable_only,
            seed=seed,
            time_budget=time_budget,
            precision=precision,
        )
        for single_radius in radii
    ]
    source = as_examples(data, seed)
    groups = {} if by is None else _group_examples(by, source)
    loss_spec = LossSpec(loss, batch_loss, batch_norm=configs[0].batch_norm)
    selection = Selection.from_config(configs[0])
    with (
        create_engine(
            model, source, loss_spec, device, precision, batch_size, cluster, selection=selection
        ) as session,
        show_progress("Sharpness", progress) as report_progress,
        np.errstate(all="ignore"),  # an overflow is reported in the result's status
        closing(SharpnessMeasurement(model, session, configs, groups, start_time)) as measurement,
    ):
        if out is not None:
            measurement.open_resume_file(Path(out), radii, source.compute_digest())
        results = measurement.compute_results(report_progress, warn_if_untrained=progress)
    return results if np.ndim(radius) else results[0]


def _group_examples(by: Iterable[Any], examples: Examples) -> dict[Any, Indices]:
    """Return the indices of the examples that have each label."""
    if isinstance(by, torch.Tensor):
        labels = np.asarray(by.cpu())
    else:
        labels = np.asarray(by if isinstance(by, str) else list(by))  # a string is one label, and is rejected
    if labels.shape != (examples.dataset_size,):
        raise InputError(
            f"by must hold one label for each of the dataset's {examples.dataset_size:,} examples, "
            f"got the shape {labels.shape}"
        )
    try:
        unique_labels, group_indices = np.unique(labels[examples.dataset_indices], return_inverse=True)
    except TypeError:
        raise InputError("the labels in by must be all numbers or all strings, with none missing") from None
    if len(unique_labels) > _MAX_GROUP_COUNT:
        raise InputError(
            f"by has {len(unique_labels):,} different labels and the limit is {_MAX_GROUP_COUNT:,}"
        )
    return {
        label: np.flatnonzero(group_indices == index) for index, label in enumerate(unique_labels.tolist())
    }
