"""`landscape`: the loss on a grid of perturbed weights."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.progress import show_progress
from sharpscape.core.validation import create_config
from sharpscape.data.sources import as_examples
from sharpscape.engine.execution import Normalization, Precision
from sharpscape.engine.factory import WorkerPool, create_engine
from sharpscape.engine.selection import Layers, Selection
from sharpscape.losses.adapters import BatchLoss, Criterion, LossSpec
from sharpscape.losses.options import BatchNormMode
from sharpscape.measures.landscape import subspaces
from sharpscape.measures.landscape.axes import make_axes, validate_axis
from sharpscape.measures.landscape.config import DEFAULTS, LandscapeConfig
from sharpscape.measures.landscape.direction_matching import write_direction_file
from sharpscape.measures.landscape.grid_evaluation import GridEvaluator
from sharpscape.measures.landscape.surface import Surface
from sharpscape.storage.checkpoint_files import Checkpoint
from sharpscape.storage.serialization import Record


def landscape(
    model: nn.Module,
    data: Any,
    *,
    radius: float | None = DEFAULTS.radius,
    points: int = DEFAULTS.points,
    line: bool = DEFAULTS.line,
    alphas: ArrayLike | None = None,
    betas: ArrayLike | None = None,
    seed: int = DEFAULTS.seed,
    directions: Any = "random",
    normalization: Normalization = DEFAULTS.normalization,
    toward: Checkpoint | Sequence[Checkpoint] | None = None,
    trajectory: Sequence[Checkpoint] | None = None,
    layers: Layers = DEFAULTS.layers,
    trainable_only: bool = DEFAULTS.trainable_only,
    examples: int | None = DEFAULTS.examples,
    batch_norm: BatchNormMode = DEFAULTS.batch_norm,
    out: str | PathLike[str] | None = None,
    directions_file: str | PathLike[str] | None = None,
    cluster: WorkerPool | None = None,
    loss: Criterion | None = None,
    batch_loss: BatchLoss | None = None,
    device: str | torch.device = "auto",
    precision: Precision = "float32",
    batch_size: int | None = None,
    progress: bool = True,
) -> Surface:
    """Compute the loss and accuracy at θ* + αδ + βη, by default on the plane of `directions(model, seed)`.

    The model is left unchanged. `model`, `data`, `batch_norm`, `cluster`, `loss`, `batch_loss`, `device`,
    `precision`, `batch_size` and `progress` are as for `sharpness`.

    Args:
        radius: Each axis spans −radius to radius. By default it is 1, or is fitted to the curvature or
            to the checkpoints.
        points: The number of points along each axis.
        line: Whether to use only the first direction.
        alphas: Increasing values for the first axis, instead of `radius` and `points`.
        betas: The same for the second axis.
        seed: The seed of the directions and of the sample.
        directions: "random", "hessian" (its top eigenvectors), one or two dicts from names to tensors, or
            a direction file of loss-landscape.
        normalization: The scaling of random directions: "filter", "layer" or "none".
        toward: One checkpoint for the line to it, or two for the plane through both.
        trajectory: Checkpoints in order of training, for the plane of their principal components.
        layers: Names of modules or parameters, or patterns with `*`. Only these are perturbed.
        trainable_only: Perturb only the parameters with `requires_grad`.
        examples: The size of one random sample to use at every point, which also gives standard errors.
        out: A JSON file that is updated during the evaluation. A later call resumes from it.
        directions_file: An .h5 file to write the directions to, in loss-landscape's format.

    Returns:
        The loss and accuracy at each point.

    Raises:
        InputError: An argument is invalid, a checkpoint or direction does not fit the model, or `out`
            holds another landscape.
    """
    config = create_config(
        LandscapeConfig,
        radius=radius,
        points=points,
        line=line,
        seed=seed,
        normalization=normalization,
        layers=layers,
        trainable_only=trainable_only,
        examples=examples,
        batch_norm=batch_norm,
    )
    output_path = None if out is None else Path(out)
    if output_path and output_path.suffix.lower() != ".json":
        raise InputError(f"out must be a .json file, got {out}; use Surface.plot or save for other formats")
    direction_name = directions if isinstance(directions, str) else None
    _check_direction_arguments(direction_name == "random", config.normalization, toward, trajectory)
    explicit_axes = [validate_axis("alphas", alphas), validate_axis("betas", betas)]
    source = as_examples(data, config.seed)
    selection = Selection.from_config(config)
    stored_surface = Surface.load(output_path) if output_path and output_path.exists() else None
    # Release 0.1.0 stored no `trainable_only`, and its random directions depend on the frozen parameters.
    draws_frozen = stored_surface is not None and "trainable_only" not in stored_surface.settings

    with (
        create_engine(
            model,
            source,
            LossSpec(loss, batch_loss, batch_norm=config.batch_norm),
            device,
            precision,
            batch_size,
            cluster,
            selection=selection,
        ) as session,
        np.errstate(all="ignore"),  # a loss that overflows is a valid result
    ):
        indices = session.profile.sample_units(config.examples, config.seed)
        if not session.profile.has_fixed_batches:
            indices.sort()  # sequential reads are faster
        if toward is not None:
            subspace = subspaces.build_checkpoint_subspace(model, _to_list(toward), selection)
        elif trajectory is not None:
            subspace = subspaces.build_trajectory_subspace(
                model, _to_list(trajectory), selection, config.direction_count
            )
        elif direction_name == "hessian":
            subspace = subspaces.build_hessian_subspace(session, indices, config, progress)
        elif direction_name == "random":
            subspace = subspaces.build_random_subspace(model, session, config, draws_frozen)
        else:
            subspace = subspaces.build_given_subspace(model, directions, selection)
        subspace = subspace.move_to_device(session, config.direction_count)
        if len(subspace.directions) == 1 and betas is not None:
            raise InputError("a line has no betas; remove betas, or use two directions")

        evaluator = GridEvaluator(
            session,
            subspace,
            make_axes(subspace, explicit_axes, config),
            indices,
            settings=_build_settings(config, subspace, directions_file, draws_frozen),
            data_digest=source.compute_digest() if output_path else None,
        )
        if output_path and stored_surface is not None:
            evaluator.resume_from_surface(stored_surface, output_path)
        if directions_file is not None:
            write_direction_file(Path(directions_file), model, subspace.directions)
        with show_progress("Landscape", progress) as report_progress:
            evaluator.evaluate_missing_points(report_progress, output_path)
        return evaluator.build_surface()


def _check_direction_arguments(
    is_random: bool, normalization: Normalization, toward: object, trajectory: object
) -> None:
    sets_normalization = normalization != DEFAULTS.normalization
    selections = [sets_normalization or not is_random, toward is not None, trajectory is not None]
    if sum(selections) > 1:
        raise InputError("choose the directions in one way: directions, toward or trajectory")
    if sets_normalization and not is_random:
        raise InputError(f"normalization={normalization!r} applies only to random directions")


def _build_settings(
    config: LandscapeConfig,
    subspace: subspaces.Subspace,
    directions_file: str | PathLike[str] | None,
    draws_frozen: bool,
) -> Record:
    """Return `Surface.settings`, which is stored."""
    settings: Record = {
        "seed": config.seed,
        "directions_file": None if directions_file is None else str(directions_file),
    }
    if subspace.kind == "random":
        settings["normalization"] = config.normalization
    if config.layers is not None:
        settings["layers"] = list(config.layers)
    if config.get_selection_identity() and not draws_frozen:
        settings["trainable_only"] = config.trainable_only
    return settings | config.get_batch_norm_identity()


def _to_list(checkpoints: Any) -> list[Checkpoint]:
    return list(checkpoints) if isinstance(checkpoints, list | tuple) else [checkpoints]
