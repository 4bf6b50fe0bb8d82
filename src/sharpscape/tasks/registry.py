"""The tasks that a study can name, and their commands. `--help` imports this module, so all else is lazy."""

from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from sharpscape.core.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from sharpscape.tasks.base import Task
    from sharpscape.tasks.datasets.manifests.source import Source

# Each task's class as "module:Class", by its name. Another package adds one through an entry point.
TASKS = {
    "audio": "sharpscape.tasks.audio.task:AudioTask",
    "image": "sharpscape.tasks.image.task:ImageTask",
    "function": "sharpscape.tasks.function.task:FunctionTask",
}

# For the tasks that `init` and `data info` detect in a directory: the class of their [data] section, and the
# function that formats their part of a new study file.
_DIRECTORY_TASKS = {
    "audio": (
        "sharpscape.tasks.audio.source:AudioSource",
        "sharpscape.tasks.audio.study_template:format_sections",
    ),
    "image": (
        "sharpscape.tasks.image.source:ImageSource",
        "sharpscape.tasks.image.study_template:format_sections",
    ),
}

_ENTRY_POINT_GROUP = "sharpscape.tasks"


def load_task_class(name: str) -> "type[Task]":
    if name in TASKS:
        return resolve_name(TASKS[name])
    plugins = entry_points(group=_ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise InputError(f"no task is named {name!r}; {format_suggestion(name, [*TASKS, *plugins.names])}")
    return plugins[name].load()


def list_built_in_networks() -> "dict[str, type[Task]]":
    """Return the task of each network that a command accepts by name."""
    task_classes = map(load_task_class, _DIRECTORY_TASKS)
    return {name: task_class for task_class in task_classes for name in task_class.built_in_networks}


def is_directory_task(name: str) -> bool:
    return name in _DIRECTORY_TASKS


def load_source_class(task_name: str) -> "type[Source]":
    return resolve_name(_DIRECTORY_TASKS[task_name][0])


def load_section_formatter(task_name: str) -> Callable[..., str]:
    return resolve_name(_DIRECTORY_TASKS[task_name][1])


def detect_directory_task(root: Path, requested_name: str | None = None) -> str:
    """Return `requested_name` if it is given, or else the task whose files are under `root`.

    With both kinds it is audio, since images beside recordings are usually their spectrograms or artwork.
    """
    from sharpscape.tasks.datasets.manifests.layouts import list_files

    if requested_name is not None:
        if requested_name not in _DIRECTORY_TASKS:
            raise InputError(
                f"--task is {requested_name!r}; {format_suggestion(requested_name, _DIRECTORY_TASKS)}"
            )
        return requested_name
    paths = list_files(root)
    for name in _DIRECTORY_TASKS:
        if any(map(load_source_class(name).media.file_type.matches_path, paths)):
            return name
    return next(iter(_DIRECTORY_TASKS))  # its errors name what is missing


def load_data_commands(
    resolve_source: Callable[..., "tuple[Path, Source]"],
) -> dict[str, Callable[..., None]]:
    """Return the tasks' commands of the group `data`. `resolve_source` reads study files."""
    from sharpscape.tasks.audio import commands

    return {
        "fetch": commands.fetch_public_dataset,
        "simulate": commands.create_simulate_command(resolve_source),
    }


def prepare_demo(output_directory: Path) -> Path:
    """Write the demo's data and study file, unless they exist, and return the study file."""
    from sharpscape.tasks.audio import demo

    return demo.prepare_demo(output_directory)
