"""The options that several commands share."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sharpscape.core.errors import InputError
from sharpscape.storage.outputs import require_writable

if TYPE_CHECKING:
    from sharpscape.cli.targets import ModelAndData
    from sharpscape.distributed.cluster import Cluster

DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1, mps, or auto for the best one present.")
]
SeedOption = Annotated[int, typer.Option(help="Sets everything that is random.")]

SplitOption = Annotated[
    Literal["train", "valid", "test"], typer.Option(help="The data whose loss is measured.")
]

IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def _create_cluster_option(help_text: str, show_default: str | bool = False) -> Any:
    return typer.Option(help=help_text, show_default=show_default, rich_help_panel="Cluster")


RayOption = Annotated[
    str | None, _create_cluster_option("The address of a Ray cluster; local starts one on this machine.")
]
CpusOption = Annotated[int | None, _create_cluster_option("Cores for each task.", "1, or a GPU's share")]
GpusOption = Annotated[float | None, _create_cluster_option("GPUs for each task.", "1 if there are any")]

Command = Callable[..., None]
TargetLoader = Callable[..., "ModelAndData"]


def _create_data_option(help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Data, for a built-in network")


def _create_target_loader(
    target: Annotated[
        str,
        typer.Argument(
            help="file.py:function, which returns your model and data; a run's directory; "
            "or cnn10, cnn14, resnet8 or resnet20, with --data."
        ),
    ],
    checkpoint: Annotated[
        list[Path] | None,  # a list, or a second one would silently replace the first
        typer.Option(help="Weights to load into the model: a file or a directory.", metavar="<path>"),
    ] = None,
    data: Annotated[
        Path | None, _create_data_option("Their directory; for a run too, if they have moved.")
    ] = None,
    study: Annotated[
        Path | None, _create_data_option("A study file to take the data and features from.")
    ] = None,
    pattern: Annotated[
        str | None, _create_data_option("Of file names, such as {label}/{domain}-{index}.wav.")
    ] = None,
    duration: Annotated[float | None, _create_data_option("Seconds of each clip; 10 by default.")] = None,
    width: Annotated[float | None, _create_data_option("Of the network; 1 by default.")] = None,
) -> TargetLoader:
    """Return the function that loads the model and data. The parameters declare the shared options."""

    def load_target(trained: bool = True) -> "ModelAndData":
        from sharpscape.cli.targets import DataOptions, load_model_and_data

        if checkpoint and len(checkpoint) > 1:
            raise InputError("give --checkpoint once; sharpscape compare takes two")
        checkpoint_path = checkpoint[0] if checkpoint else None
        data_options = DataOptions(data, study, pattern, duration, width)
        return load_model_and_data(target, checkpoint_path, data_options, trained)

    return load_target


def expand_option_group(
    parameter_name: str, create_value: Callable[..., Any]
) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's parameter by the parameters of `create_value`.

    The command receives the result of `create_value` for those options. Typer reads options from a function's
    signature and has no option groups, so composing the signature keeps them from being repeated.
    """
    group_parameters = inspect.signature(create_value).parameters

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**options: Any) -> None:
            group_options = {name: options.pop(name) for name in group_parameters}
            command(**options, **{parameter_name: create_value(**group_options)})

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, declared in inspect.signature(command).parameters.items()
            for parameter in (group_parameters.values() if name == parameter_name else [declared])
        ]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command


add_model_options = expand_option_group("load_target", _create_target_loader)


def connect_cluster(
    address: str | None, cpus: int | None, gpus: float | None, device: str | None
) -> AbstractContextManager["Cluster | None"]:
    """Return a context manager for the cluster of --ray, which yields None without that option."""
    if address is None:
        if cpus is not None or gpus is not None:
            raise InputError("--cpus and --gpus are for the tasks of --ray; add that or remove them")
        return nullcontext()
    from sharpscape.distributed.cluster import cluster

    return cluster(address, cpus, 0 if device == "cpu" else gpus)


def require_output_files(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Return `paths`. Raises InputError unless each has one of `suffixes` and is writable."""
    for path in paths:
        if path.suffix.lower() not in suffixes:
            raise InputError(f"cannot write {path}; name a file that ends in {', '.join(suffixes)}")
        require_writable(path)
    return paths
