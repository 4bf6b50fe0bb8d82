"""The commands `tune` and `train`. An option that is omitted takes its default from the Python call."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import sharpscape
from sharpscape.cli.options import (
    DeviceOption,
    SeedOption,
    TargetLoader,
    add_model_options,
    expand_option_group,
)
from sharpscape.core.errors import InputError
from sharpscape.rendering.terminal import JsonOption, print_result
from sharpscape.results.run_directory import RunDirectory
from sharpscape.storage.outputs import build_page_signature, require_replaceable, require_writable
from sharpscape.tuning.defaults import DEFAULT_BUDGET, DEFAULT_EPOCHS


@dataclass(frozen=True)
class RecipeOptions:
    """The settings of a recipe that both commands take."""

    optimizer: Annotated[
        str | None, typer.Option(help="sgd, adam, adamw or muon; to train, also kfac, gdtuo, sam or asam.")
    ] = None
    schedule: Annotated[
        str | None, typer.Option(help="constant, step, cyclical, 1cycle, cosine or linear.")
    ] = None
    learning_rate: Annotated[float | None, typer.Option(help="The peak of the schedule.")] = None
    momentum: Annotated[float | None, typer.Option(help="β1 for Adam.")] = None
    weight_decay: Annotated[
        float | None, typer.Option(help="Decoupled for adamw and muon, and L2 otherwise.")
    ] = None
    batch_size: Annotated[int | None, typer.Option(help="Examples in a step.")] = None
    warmup_fraction: Annotated[
        float | None, typer.Option(help="Of the steps, for cosine and linear; 0.1 by default.")
    ] = None
    max_grad_norm: Annotated[float | None, typer.Option(help="Clip the gradients to this total norm.")] = None
    label_smoothing: Annotated[float | None, typer.Option(help="Of cross-entropy, in training only.")] = None
    adam_beta2: Annotated[float | None, typer.Option(help="β2 for adam, adamw and muon.")] = None
    adam_epsilon: Annotated[float | None, typer.Option(help="ε for adam, adamw and muon.")] = None
    choose_by: Annotated[
        str | None, typer.Option(help="The epoch to keep: accuracy, balanced_accuracy, loss or last.")
    ] = None


_add_recipe_options = expand_option_group("recipe_options", RecipeOptions)


@add_model_options
@_add_recipe_options
def tune_recipe(
    load_target: TargetLoader,
    *,
    out: Annotated[
        Path, typer.Option(help="The recipe file. An HTML page with the same stem is written too.")
    ] = Path("recipe.json"),
    epochs: Annotated[
        int, typer.Option(help="Epochs of the training that the recipe is for.")
    ] = DEFAULT_EPOCHS,
    budget: Annotated[float, typer.Option(help="What tuning may cost, in whole trainings.")] = DEFAULT_BUDGET,
    recipe_options: RecipeOptions,
    seed: SeedOption = 0,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Select optimizer, batch size, learning rate, momentum and weight decay, except those given."""
    if out.suffix.lower() != ".json" or out.exists():
        raise InputError(f"--out must be a new .json file, and {out} is not; name another or delete it")
    require_writable(out)
    page_path = out.with_suffix(".html")
    progress_path = out.with_name(f"unfinished-{out.name}")
    require_replaceable({page_path: build_page_signature(b"Tuned recipe")})
    options = _select_given_options(
        epochs=epochs, budget=budget, seed=seed, device=device, **vars(recipe_options)
    )
    target = load_target(trained=False)
    recipe = sharpscape.tune(
        target.model,
        target.get_examples("train"),
        target.get_examples("valid"),
        out=progress_path,
        **target.loss_keywords | options,
    )
    recipe.report(page_path)
    recipe.save(out)
    progress_path.unlink()
    print_result(recipe, as_json, recipe=out, evidence=page_path)


@add_model_options
@_add_recipe_options
def train_model(
    load_target: TargetLoader,
    *,
    recipe: Annotated[
        Path | None, typer.Option(help="A file from tune. The options below override it.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The run's directory; run again to resume.")] = Path("out", "run"),
    epochs: Annotated[int | None, typer.Option(help="Passes over the data.")] = None,
    recipe_options: RecipeOptions,
    keep_every: Annotated[int | None, typer.Option(help="Keep the weights of every nth epoch.")] = None,
    seed: Annotated[int | None, typer.Option(help="For the order of examples, and dropout.")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model, keep its best epoch, test it, and say whether it underfits or overfits."""
    from sharpscape.study.standalone_training import check_run_directory, train_in_directory

    directory = RunDirectory(out)
    check_run_directory(directory, keeps_snapshots=bool(keep_every))
    options = _select_given_options(
        recipe=sharpscape.Recipe.load(recipe) if recipe else None,
        epochs=epochs,
        keep_every=keep_every,
        seed=seed,
        device=device,
        **vars(recipe_options),
    )
    target = load_target(trained=False)
    result = train_in_directory(
        directory,
        target.origin,
        target.model,
        target.get_examples("train"),
        target.get_examples("valid"),
        **target.loss_keywords | options,
    )
    print_result(
        result,
        as_json,
        weights=directory.model_path if result.run.best_epoch else None,
        curves=directory.curves_path,
        history=directory.history_path,
    )


def _select_given_options(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
