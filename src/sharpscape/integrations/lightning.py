"""The callback for Lightning."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torchmetrics import Metric

from sharpscape.core.batches import Batch, map_tensors
from sharpscape.core.errors import InputError
from sharpscape.integrations.callback import MonitorCallback
from sharpscape.integrations.overrides import ignore_call, override_attributes
from sharpscape.losses.splitting import split_step_loss


class SharpnessCallback(MonitorCallback, Callback):
    """Logs sharpness to the trainer's loggers. The loss is by default that of `training_step`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._has_loss or pl_module.automatic_optimization):
            raise InputError(
                "training_step optimizes manually, so it cannot be the loss; pass loss or batch_loss"
            )
        loader = trainer.train_dataloader
        if self._data is None and isinstance(loader, Mapping | list | tuple):
            raise InputError("the trainer combines several loaders; pass the one to measure on as data")
        batch_sampler = getattr(loader, "batch_sampler", None)
        batch_size = getattr(batch_sampler, "batch_size", 1)
        self._start_training(
            pl_module,
            loader,
            {"batch_loss": partial(split_step_loss, _compute_step_loss)},
            trainer.global_step,
            batch_size * trainer.accumulate_grad_batches * trainer.world_size,
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._finish_step(pl_module, trainer.global_step, partial(_log_metrics, trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish_training(pl_module, trainer.global_step, partial(_log_metrics, trainer))


def _log_metrics(trainer: Trainer, metrics: dict[str, float]) -> None:
    """Bypass `LightningModule.log`, which writes only every `log_every_n_steps`."""
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.global_step)


def _compute_step_loss(module: Any, batch: Batch) -> Tensor:
    """Pass `batch` through the transfer hooks and `training_step`, without their logging and metrics."""
    datamodule = module.trainer.datamodule
    for hook_name in ("on_before_batch_transfer", "on_after_batch_transfer"):
        uses_datamodule = datamodule is not None and is_overridden(hook_name, datamodule)
        batch = getattr(datamodule if uses_datamodule else module, hook_name)(batch, 0)
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    with _suppress_logging(module):
        output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        raise InputError(f"training_step returned {type(loss).__name__} as its loss; pass loss or batch_loss")
    return loss


@contextmanager
def _suppress_logging(module: LightningModule) -> Iterator[None]:
    """Disable `log`, and let the module's metrics update copies of their states."""
    with ExitStack() as stack:
        stack.enter_context(override_attributes(module, log=ignore_call, log_dict=ignore_call))
        for metric in module.modules():
            if isinstance(metric, Metric):
                stack.enter_context(
                    override_attributes(metric, **map_tensors(Tensor.clone, metric.metric_state))
                )
        yield
