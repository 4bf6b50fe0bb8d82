"""The callback for the `Trainer` of Hugging Face."""

import copy
import inspect
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sharpscape.core.batches import Batch
from sharpscape.core.errors import InputError
from sharpscape.integrations.callback import MonitorCallback
from sharpscape.integrations.overrides import ignore_call, override_attributes
from sharpscape.losses.splitting import split_step_loss

_IGNORE_INDEX = -100


class SharpnessCallback(MonitorCallback, TrainerCallback):
    """Logs sharpness through `Trainer.log`. The loss is by default that of `Trainer.compute_loss`."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._trainer = _find_calling_trainer()
        self._start_training(
            kwargs["model"],
            kwargs["train_dataloader"],
            _get_loss_options(self._trainer),
            state.global_step,
            args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._finish_step(kwargs["model"], state.global_step, self._log_metrics)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # By `on_train_end` the loggers may be closed, and the weights those of the best checkpoint.
        if control.should_training_stop:
            self._finish_training(kwargs["model"], state.global_step, self._log_metrics)

    def _log_metrics(self, metrics: dict[str, float]) -> None:
        should_log = self._trainer.control.should_log  # which `log` clears, before the step's loss is logged
        self._trainer.log(metrics)
        self._trainer.control.should_log = should_log


def _find_calling_trainer() -> Trainer:
    """A callback is not given its trainer, and cannot reach the loggers or the loss without it."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer):
            return caller
        frame = frame.f_back
    raise InputError("SharpnessCallback must be called by a transformers.Trainer")


def _get_loss_options(trainer: Trainer) -> dict[str, Any]:
    """Return the monitor's keywords for the trainer's loss. The model's own loss needs none."""
    if type(trainer).compute_loss is not Trainer.compute_loss or trainer.compute_loss_func is not None:
        return {"batch_loss": partial(split_step_loss, _TrainerLoss(trainer))}
    if trainer.args.label_smoothing_factor:
        return {"loss": nn.CrossEntropyLoss(label_smoothing=trainer.args.label_smoothing_factor)}
    return {}


class _TrainerLoss:
    """`Trainer.compute_loss` for one batch on one rank, without what it logs."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._needs_item_count = False

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        trainer = self._trainer
        with (
            override_attributes(trainer, log=ignore_call),
            override_attributes(trainer.args, average_tokens_across_devices=False),
        ):
            if not self._needs_item_count:
                try:  # without a count most losses take a mean, which can be split by example
                    return cast("Tensor", trainer.compute_loss(model, copy.copy(batch)))
                except TypeError:
                    self._needs_item_count = True
            item_count = (batch["labels"] != _IGNORE_INDEX).sum()
            return cast("Tensor", trainer.compute_loss(model, batch, num_items_in_batch=item_count))
