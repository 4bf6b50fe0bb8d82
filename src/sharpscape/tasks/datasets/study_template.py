"""The study file that `init` writes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sharpscape.core.accelerators import has_accelerator
from sharpscape.core.errors import InputError
from sharpscape.results.schema import DEFAULT_TASK
from sharpscape.storage.files import write_atomically
from sharpscape.tasks.datasets.manifests.source import Source
from sharpscape.tasks.datasets.split_summary import log_dataset_summary
from sharpscape.tasks.datasets.splits.dataset import SplitDataset
from sharpscape.tasks.datasets.study_template_data import (
    format_data_section,
    format_toml,
    prepare_template_data,
)

# The ratio of the largest class to the smallest above which balanced accuracy selects the epoch. Empirical.
_MAX_CLASS_IMBALANCE = 2

# The paper's settings, and smaller ones with which a study takes minutes on a CPU.
_ACCELERATOR_SETTINGS = {"epochs": 50, "radius": 0.25}
_CPU_SETTINGS = {"epochs": 20, "radius": 0.1}

_TEMPLATE = """\
# Run it with: sharpscape study {name}
# --dry-run lists its runs and estimates their time. `sharpscape data info {name}` checks every file.
title = {title}
{task_line}
[data]
{data}

{task_sections}optimizer = ["sgd", "adam"]
learning_rate = [0.003, 0.01]
schedule = "1cycle"
batch_size = 16
epochs = {epochs}
choose_by = "{choose_by}"  # the epoch to keep: accuracy, balanced_accuracy or loss, on the validation data
seed = [0, 1]  # a correlation needs many configurations, and seeds do not count as those

[[sharpness]]
tolerance = 0.1  # the 95% interval is within ±10%; 0.2 takes about a quarter of the time
radius = {radius}  # the paper's is 0.25, where the loss of a narrow network often rises above chance level

[[sharpness]]  # the same without the mismatch between perturbed weights and batch norm's running statistics
batch_norm = "batch"
tolerance = 0.2
radius = {radius}

# [landscape]  # adds the surfaces of the flattest and the sharpest model to the report
# points = 11
# examples = 256
"""


def write_study_template(
    root: Path,
    study_file: Path,
    source: Source,
    task_name: str,
    format_sections: Callable[[SplitDataset, bool], str],
) -> list[str]:
    """Write a study file for the files in `root`, and return the notes on how they were read.

    `source` may set a pattern, a table, its label column and `parallel`. `format_sections` maps the dataset,
    and whether the device is a CPU, to the task's sections and the start of [grid].

    Raises:
        AmbiguousClassError: The files do not determine which field is the class.
    """
    if study_file.exists():
        raise InputError(f"{study_file} exists; choose another --out")
    if not root.is_dir():
        raise InputError(f"the directory {root} does not exist")
    data = prepare_template_data(root, source)
    is_cpu = not has_accelerator()
    class_sizes = Counter(item.label for item in data.dataset.train).values()
    is_imbalanced = max(class_sizes) > _MAX_CLASS_IMBALANCE * min(class_sizes)
    text = _TEMPLATE.format(
        name=format_toml(study_file.as_posix())[1:-1],
        title=format_toml(root.resolve().name),
        task_line="" if task_name == DEFAULT_TASK else f"task = {format_toml(task_name)}\n",
        data=format_data_section(data, study_file),
        task_sections=format_sections(data.dataset, is_cpu),
        **(_CPU_SETTINGS if is_cpu else _ACCELERATOR_SETTINGS),
        choose_by="balanced_accuracy" if is_imbalanced else "accuracy",
    )
    log_dataset_summary(replace(data.dataset, notes=()))  # `prepare_template_data` has logged the notes
    with write_atomically(study_file) as partial_path:
        partial_path.write_text(text, encoding="utf-8")
    return data.notes
