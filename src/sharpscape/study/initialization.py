"""The model that a run starts from: new, or with given weights and a new head."""

from pathlib import Path

from torch import nn

from sharpscape.core.random_state import fork_random_state
from sharpscape.storage.checkpoints import load_weights
from sharpscape.tasks.base import PRETRAINED, RunSpec, Task
from sharpscape.tasks.model_factory import PRETRAINED_KEYWORD


def build_initial_model(run: RunSpec, task: Task, base_directory: Path, class_count: int) -> nn.Module:
    """`base_directory` is that of the study file. A listed checkpoint keeps its head."""
    network = task.get_network(run.network, base_directory)
    if run.weights == PRETRAINED:
        model = task.build_model(network, run.options | {PRETRAINED_KEYWORD: True}, class_count, run.seed)
        # A published head that happens to have `class_count` outputs was trained for other classes.
        with fork_random_state(run.seed):
            head = task.find_head(model, class_count)
            if head is not None:
                model.get_submodule(head).reset_parameters()  # type: ignore[operator]
        return model

    model = task.build_model(network, run.options, class_count, run.seed)
    weights_path = run.find_weights_path(base_directory)
    if weights_path is not None:
        task.check_weights(weights_path)
        load_weights(
            model, weights_path, new_head=task.find_head(model, class_count) if run.training else None
        )
    return model
