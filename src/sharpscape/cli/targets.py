"""Resolution of a command's target: a study's run, a built-in network with data, or a user's function."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.data.sources import as_examples
from sharpscape.engine.selection import freeze_layers
from sharpscape.results.run_directory import COMMAND_CACHE_DIRECTORY, RunDirectory, get_weights_file
from sharpscape.storage.checkpoint_files import find_adapter_directory, is_pretrained_directory
from sharpscape.storage.checkpoints import load_weights
from sharpscape.storage.serialization import Record
from sharpscape.study.config import read_study
from sharpscape.study.loading import StoredRun, resolve_weights_path
from sharpscape.study.standalone_training import TrainingOrigin
from sharpscape.tasks.base import SCRATCH, Task
from sharpscape.tasks.data import DataRequest, TaskData
from sharpscape.tasks.function.contract import DATA_SEED
from sharpscape.tasks.function.task import FunctionSource, FunctionTask
from sharpscape.tasks.registry import list_built_in_networks

logger = logging.getLogger(__name__)

_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".tar", ".bin", ".t7")


@dataclass(frozen=True)
class ModelAndData:
    model: nn.Module
    origin: TrainingOrigin
    splits: Mapping[str, Any]  # each in a form that `as_examples` takes
    get_group_labels: Callable[[str, str], Sequence[str]]  # from the names of a split and of a field
    missing_split_advice: str  # a template of `split_name`

    @property
    def loss_keywords(self) -> dict[str, Any]:
        """`loss` or `batch_loss`, if either is set."""
        loss = self.origin.task.build_loss()
        keywords = {"loss": loss.loss, "batch_loss": loss.batch_loss}
        return {keyword: value for keyword, value in keywords.items() if value is not None}

    def get_examples(self, split_name: str) -> Any:
        if split_name not in self.splits:
            advice = self.missing_split_advice.format(split_name=split_name)
            raise InputError(f"there is no {split_name} data, only {' and '.join(self.splits)}; {advice}")
        return self.splits[split_name]


@dataclass(frozen=True)
class DataOptions:
    """The command options of the same names, which say what a built-in network runs on."""

    data: Path | None = None
    study: Path | None = None
    pattern: str | None = None
    duration: float | None = None
    width: float | None = None

    def get_given_options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def load_model_and_data(
    target: str, checkpoint: Path | None, options: DataOptions, trained: bool = True
) -> ModelAndData:
    """With `trained`, the model is to be measured. Otherwise it is to be trained, with validation data."""
    weights_path = None if checkpoint is None else resolve_weights_path(checkpoint)
    given_names = list(options.get_given_options())
    task_classes = list_built_in_networks()
    network_name = target.lower()
    if network_name in task_classes and not RunDirectory(Path(target)).is_finished():
        if trained and weights_path is None:
            raise InputError(f"{target} needs its weights; pass --checkpoint")
        loaded = _load_built_in_network(
            network_name, task_classes[network_name], options, trained, weights_path
        )
    elif Path(target).is_dir():
        for name in given_names:
            if name != "data":
                raise InputError(f"a run's directory has its own settings; remove --{name}")
        loaded = _load_run(Path(target), options.data, trained)
    elif _is_function_reference(target):
        if given_names:
            raise InputError(f"{target} provides its own data; remove --{given_names[0]}")
        loaded = _load_function(target)
    else:
        raise InputError(
            f"{target} is not a run's directory, module:function or a built-in network "
            f"({', '.join(task_classes)}); a file of weights goes after --checkpoint"
        )
    if weights_path is None:
        return loaded
    load_weights(loaded.model, weights_path)
    return replace(loaded, origin=replace(loaded.origin, weights_path=get_weights_file(weights_path)))


def find_checkpoints(directory: Path) -> list[Path]:
    """Return the weights that a run kept, or a directory's checkpoints by the numbers in their names."""
    run = RunDirectory(directory)
    if run.snapshot_directory.is_dir():
        directory = run.snapshot_directory
    elif run.is_finished() or run.history_path.is_file():
        raise InputError("that run kept no checkpoints; set keep_every and train it again")
    if not directory.is_dir():
        raise InputError(f"the directory of checkpoints {directory} does not exist")
    sort_keys = {
        path: [int(digits) for digits in re.findall(r"\d+", path.stem)]
        for path in directory.iterdir()
        if _is_checkpoint(path) and not path.name.startswith(".")
    }
    unnumbered_names = sorted(path.name for path, key in sort_keys.items() if not key)
    if unnumbered_names:
        logger.info("Skipped, since their names have no number: %s", format_truncated_list(unnumbered_names))
    return sorted((path for path, key in sort_keys.items() if key), key=sort_keys.__getitem__)


def _is_checkpoint(path: Path) -> bool:
    """Accept a file of weights, or a directory such as those that a Hugging Face `Trainer` saves."""
    if path.is_dir():
        return is_pretrained_directory(path) or find_adapter_directory(path) is not None
    return path.suffix.lower() in _CHECKPOINT_SUFFIXES


def _is_function_reference(target: str) -> bool:
    r"""Return whether `target` has the form `module:function`, unlike a Windows path such as `C:\runs`."""
    return ":" in target[2:] or (target[1:2] == ":" and target[2:].isidentifier())


def _load_run(path: Path, data_directory: Path | None, trained: bool) -> ModelAndData:
    run = StoredRun.read(path)
    data = run.load_data(data_directory)
    if not trained and run.training.identity.weights != SCRATCH:
        raise InputError(f"{run.directory.path} began from given weights; train it again from its study file")
    identity = run.training.identity
    if trained:
        model = freeze_layers(run.load_model(), identity.training.get("rate_factors") or {})
    else:
        model = run.build_untrained_model()
    base_directory = run.origin.base_directory
    task = run.task.resolve_paths(base_directory, data_directory)
    loaded = _combine_with_data(model, task, data, identity.network, run.origin.options, base_directory)
    return replace(loaded, origin=replace(loaded.origin, model_seed=run.model_seed))


def _load_built_in_network(
    name: str, task_class: type[Task], options: DataOptions, trained: bool, weights_path: Path | None
) -> ModelAndData:
    if options.study is not None:
        task = read_study(options.study).task
        if not isinstance(task, task_class):
            raise InputError(f"{name} takes {task_class.item_noun}, but {options.study} has {task.item_noun}")
        if task.fold_count:
            raise InputError(f"{options.study} has several folds; name one, with fold under [data]")
    elif options.data is not None:
        task = task_class()
    else:
        raise InputError(
            f"{name} needs {task_class.item_noun}; pass --data, or --study to use a study file's"
        )
    overrides = options.get_given_options()
    overrides.pop("study", None)
    network_options = {key: overrides.pop(key) for key in task.network_axes if key in overrides}
    task = task.override_settings(overrides)

    request = DataRequest(
        cache_directory=COMMAND_CACHE_DIRECTORY,
        weights_paths=[] if weights_path is None else [get_weights_file(weights_path)],
        uses_listed_splits=trained and options.study is None,
    )
    data_plan = task.plan_data(request)
    network = task.get_network(name, Path())
    # Built first, so that an invalid option fails before the data is preprocessed.
    model = task.build_model(network, network_options, len(data_plan.classes), seed=0)
    data = data_plan.load_data()
    if data.classes != data_plan.classes:
        model = task.build_model(network, network_options, len(data.classes), seed=0)
    return _combine_with_data(model, task, data, name, network_options, Path.cwd())


def _combine_with_data(
    model: nn.Module, task: Task, data: TaskData, network: str, options: Record, base_directory: Path
) -> ModelAndData:
    origin = TrainingOrigin(
        task=task, network=network, options=options, base_directory=base_directory, load_data=lambda: data
    )
    return ModelAndData(
        model,
        origin,
        splits={name: split.examples for name, split in data.splits.items() if len(split.examples)},
        get_group_labels=lambda split_name, field_name: data.splits[split_name].get_field(field_name),
        missing_split_advice="the data marks none, or has changed since the run was trained",
    )


def _load_function(name: str) -> ModelAndData:
    """The function's data is used as it is returned, and is only read in full if a run is recorded."""
    base_directory = Path.cwd()
    task = FunctionTask(data=FunctionSource(function=name)).resolve_paths(base_directory)
    result = task.user_function.result
    model = result.model
    if not isinstance(model, nn.Module):
        model = task.build_model(task.get_network(task.default_network, base_directory), {}, 0, DATA_SEED)
    request = DataRequest(cache_directory=COMMAND_CACHE_DIRECTORY, uses_listed_splits=True)
    origin = TrainingOrigin(
        task=task,
        network=task.default_network,
        options={},
        base_directory=base_directory,
        load_data=partial(task.load_data, request),
    )

    def get_group_labels(split_name: str, field_name: str) -> Sequence[str]:
        return result.get_field(field_name, split_name, as_examples(result.splits[split_name]))

    return ModelAndData(
        model, origin, result.splits, get_group_labels, "a function returns it as {split_name!r}"
    )
