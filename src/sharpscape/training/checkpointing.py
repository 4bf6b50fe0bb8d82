"""The checkpoint from which a training resumes, and snapshots of the weights after chosen epochs."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.fallbacks import Fallback
from sharpscape.optim.groups import ParameterGroup
from sharpscape.storage.serialization import from_record, to_json_value
from sharpscape.storage.tensor_files import Tensors, compute_weights_digest, load_tensors, save_tensors
from sharpscape.training.diagnosis import Epoch
from sharpscape.training.directory import TrainingDirectory
from sharpscape.training.loop import TrainingLoop
from sharpscape.training.recipe import OPTIONAL_SETTING_KEYS, Recipe

# Digests that exist only for data in memory, and not in the checkpoints of release 0.1.0.
_OPTIONAL_IDENTITY_KEYS = ("training data", "validation data")

# For the stored validation loss. They allow for rounding on another device or with another batch size.
_LOSS_RELATIVE_TOLERANCE = 1e-3
_LOSS_ABSOLUTE_TOLERANCE = 1e-6


@dataclass
class TrainingState:
    """The state after the last finished epoch. The random state derives from the seed and the step."""

    history: list[Epoch] = field(default_factory=list)
    first_loss: float = math.nan
    initial_weights_digest: str = ""
    weights: Tensors = field(default_factory=dict)
    best_weights: Tensors = field(default_factory=dict)
    optimizer_tensors: Tensors = field(default_factory=dict)
    optimizer_values: dict[str, Any] = field(default_factory=dict)  # the state that is not tensors
    optimizer_groups: list[ParameterGroup] = field(default_factory=list)
    fallbacks: tuple[Fallback, ...] = ()
    # False for release 0.1.0, which validated a loss that depends on its batch on consecutive batches.
    has_shuffled_validation: bool = True

    def save(self, path: Path, identity: dict[str, Any]) -> None:
        tensors = {
            f"{prefix}/{name}": tensor
            for prefix, section in self._get_tensors_by_prefix().items()
            for name, tensor in section.items()
        }
        record = {
            "identity": identity,
            "history": self.history,
            "first_loss": self.first_loss,
            "groups": self.optimizer_groups,
            "start": self.initial_weights_digest,
        }
        if self.optimizer_values:
            record["optimizer_values"] = self.optimizer_values
        if self.fallbacks:
            record["fallbacks"] = self.fallbacks
        save_tensors(path, tensors, record)

    @classmethod
    def load(cls, path: Path, identity: dict[str, Any]) -> TrainingState:
        """Read a checkpoint. Raises `InputError` if it was saved with another `identity`."""
        tensors, record = load_tensors(path)
        defaults = {key: getattr(Recipe, key) for key in OPTIONAL_SETTING_KEYS}
        stored_identity = defaults | record["identity"]
        for key, value in to_json_value(defaults | identity).items():
            stored_value = stored_identity.get(key)
            is_unknown = key in _OPTIONAL_IDENTITY_KEYS and None in (stored_value, value)
            if stored_value != value and not is_unknown:
                raise _build_mismatch_error(path, key, stored_value, value)
        state = cls(
            history=from_record(list[Epoch], record["history"], path),
            first_loss=from_record(float, record["first_loss"], path),
            optimizer_values=record.get("optimizer_values", {}),
            optimizer_groups=record["groups"],
            initial_weights_digest=record["start"],
            fallbacks=from_record(tuple[Fallback, ...], record.get("fallbacks", ()), path),
            has_shuffled_validation="validation data" in record["identity"],
        )
        sections = state._get_tensors_by_prefix()
        for key, tensor in tensors.items():
            prefix, name = key.split("/", 1)
            sections[prefix][name] = tensor
        return state

    def capture_loop(self, loop: TrainingLoop) -> None:
        """Copy the current weights and the optimizer's state from `loop`."""
        self.weights = copy_state_dict(loop.context.model)
        self.optimizer_tensors, self.optimizer_values = loop.stepper.get_state()
        self.optimizer_groups = loop.stepper.get_parameter_groups()

    def restore_loop(self, loop: TrainingLoop, path: Path, ignore_initial_weights: bool) -> None:
        """Load the weights and the optimizer's state into `loop`.

        Raises:
            InputError: The model has other shapes or initial weights, or the stored validation loss is not
                reproduced, which means that the model, the data or the loss differs.
        """
        context = loop.context
        current_weights = copy_state_dict(context.model)
        for name in sorted(current_weights.keys() | self.weights.keys()):
            stored_shape = _get_shape(self.weights, name)
            current_shape = _get_shape(current_weights, name)
            if stored_shape != current_shape:
                raise _build_mismatch_error(path, f"model's shape of {name}", stored_shape, current_shape)
        if not ignore_initial_weights and not self._contains_weights(current_weights):
            raise InputError(
                f"the run in {path.parent} began from other weights; choose another output directory, "
                "or pass resume=True if only the random initialization differs"
            )
        context.model.load_state_dict(self.weights)
        losses = context.compute_validation_losses(default_batch_size=loop.recipe.batch_size)
        last_epoch = self.history[-1]
        if last_epoch.is_finite and (self.has_shuffled_validation or not context.has_fixed_batches):
            loss = float(losses.sums.sum() / losses.weights.sum())
            if not math.isclose(
                loss,
                last_epoch.valid_loss,
                rel_tol=_LOSS_RELATIVE_TOLERANCE,
                abs_tol=_LOSS_ABSOLUTE_TOLERANCE,
            ):
                context.model.load_state_dict(current_weights)
                raise _build_mismatch_error(path, "validation data or loss", last_epoch.valid_loss, loss)
        loop.stepper.load_state(self.optimizer_tensors | self.optimizer_values, self.optimizer_groups)

    def _get_tensors_by_prefix(self) -> dict[str, Tensors]:
        return {"model": self.weights, "best": self.best_weights, "stepper": self.optimizer_tensors}

    def _contains_weights(self, weights: Tensors) -> bool:
        """Return whether `weights` are the run's initial, latest or best weights."""
        return compute_weights_digest(weights) in (
            self.initial_weights_digest,
            compute_weights_digest(self.weights),
            compute_weights_digest(self.best_weights),
        )


@dataclass(frozen=True)
class EpochSnapshotWriter:
    """Writes the weights before training, after every `interval` epochs, and after the last epoch."""

    directory: TrainingDirectory
    interval: int

    def write_if_due(self, model: nn.Module, epoch: int, epoch_count: int) -> None:
        if epoch % self.interval == 0 or epoch == epoch_count:
            save_tensors(self.directory.get_snapshot_path(epoch), copy_state_dict(model), {"epoch": epoch})


def copy_state_dict(model: nn.Module) -> Tensors:
    """Return a copy of the model's parameters and buffers, on the CPU."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def _get_shape(tensors: Tensors, name: str) -> tuple[int, ...] | None:
    return tuple(tensors[name].shape) if name in tensors else None


def _build_mismatch_error(path: Path, subject: str, stored_value: object, value: object) -> InputError:
    return InputError(
        f"the run in {path.parent} differs from this one in its {subject} "
        f"(stored {stored_value!r}, now {value!r}); choose another output directory"
    )
