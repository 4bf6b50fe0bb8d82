"""`tune`: Smith's recipe for batch size, learning rate, momentum and weight decay, in one call."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn
from torch.optim import Optimizer

from sharpscape.core.progress import show_progress
from sharpscape.core.validation import PositiveFloat, validate_value
from sharpscape.losses.adapters import BatchLoss, Criterion, LossSpec
from sharpscape.optim.schedules import CYCLIC_SCHEDULES, ScheduleName
from sharpscape.training.context import Augment
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.defaults import DEFAULT_BUDGET, DEFAULT_EPOCHS
from sharpscape.tuning.optimizer_settings import infer_optimizer_settings
from sharpscape.tuning.reasons import GIVEN_REASON, explain_custom_settings
from sharpscape.tuning.result import TunedRecipe
from sharpscape.tuning.search import RecipeSearch
from sharpscape.tuning.trial_runner import create_trial_runner

_Budget = Annotated[PositiveFloat, Field(le=1000)]  # whole trainings; a larger number is in another unit

_CYCLIC_MOMENTUM = 0.95  # the highest momentum of a cycle in Smith (2018)


def tune(
    model: nn.Module,
    train_data: Any,
    valid_data: Any,
    epochs: int = DEFAULT_EPOCHS,
    *,
    budget: float = DEFAULT_BUDGET,
    optimizer: str | Optimizer | None = None,
    schedule: ScheduleName = "1cycle",
    seed: int = Recipe.seed,
    out: str | PathLike[str] | None = None,
    augment: Augment | None = None,
    loss: Criterion | None = None,
    batch_loss: BatchLoss | None = None,
    device: str | torch.device = "auto",
    progress: bool = True,
    **fixed: Any,
) -> TunedRecipe:
    """Select optimizer, batch size, learning rate, momentum and weight decay from short trainings.

    The model, its gradients and the global random state are restored afterwards.

    Args:
        model: The model to tune.
        train_data: The training data, in any form that `sharpness` accepts.
        valid_data: The validation data, on which the short trainings are compared.
        epochs: The length of the training that the recipe is for.
        budget: The most that tuning may cost, in whole trainings of `epochs`.
        optimizer: "adamw", "adam", "sgd" or "muon"; or a torch optimizer of the model. The recipe then keeps
            its class and its groups' settings, and only the batch size and the learning rate are selected.
            By default the search selects Muon or AdamW.
        schedule: The recipe's schedule.
        seed: The recipe's seed, which the short trainings use too.
        out: A JSON file that stores each finished short training. The same call resumes from it.
        augment: A function that transforms each training batch, as for `train`.
        loss: The loss of an output and its target, as for `sharpness`.
        batch_loss: The loss of the model and a batch, as for `sharpness`.
        device: The device to train on.
        progress: Show a progress bar.
        **fixed: Fields of the recipe that are given and not tuned, such as `batch_size=64`.

    Returns:
        The recipe, with a reason for each setting and the trials that selected it.

    Raises:
        InputError: An argument is invalid, or no usable learning rate was found.
    """
    budget = validate_value("budget (in whole trainings)", budget, _Budget)
    momentum = _CYCLIC_MOMENTUM if schedule in CYCLIC_SCHEDULES else Recipe.momentum
    recipe = Recipe("adamw", epochs=epochs, schedule=schedule, seed=seed, momentum=momentum)
    loss_spec = LossSpec(loss, batch_loss)
    with (
        create_trial_runner(model, train_data, valid_data, loss_spec, device, seed, augment) as runner,
        show_progress("Tuning", progress) as report_progress,
    ):
        fixed_reasons = dict.fromkeys(fixed, GIVEN_REASON)
        optimizer_settings = {}
        if optimizer is not None:
            optimizer_settings = infer_optimizer_settings(optimizer, model)
            fixed_reasons["optimizer"] = GIVEN_REASON
        recipe = recipe.changed(**optimizer_settings | fixed)
        if recipe.custom_optimizer:
            fixed_reasons = explain_custom_settings(recipe.custom_optimizer) | fixed_reasons
            recipe = recipe.changed(lowest_momentum=fixed.get("lowest_momentum", recipe.momentum))
        cache_path = None if out is None else Path(out)
        return RecipeSearch(runner, recipe, fixed_reasons, cache_path).run(budget, report_progress)
