"""The file of finished range tests and trials, from which an interrupted tuning resumes."""

from collections.abc import Callable
from pathlib import Path

from sharpscape.core.errors import InputError
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.outputs import require_writable
from sharpscape.storage.records import read_record, write_record
from sharpscape.storage.serialization import Record, from_record, to_json_value
from sharpscape.storage.tensor_files import compute_weights_digest
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.defaults import TUNER_VERSION
from sharpscape.tuning.trial_runner import TrialRunner

_ENTRIES_KEY = "tuning_entries"
_PROBE_STEP_COUNT = 2  # the second step's loss depends on the first one's gradient
_PROBE_EXAMPLE_COUNT = 16


class TrialCache:
    """Stores each result with its cost, under a hash of all its inputs. Without a path it stores nothing.

    The search is deterministic, so it resumes by repeating its decisions on the stored results.
    """

    def __init__(self, path: Path | None, runner: TrialRunner, recipe: Recipe) -> None:
        self._path = path
        self._runner = runner
        self._entries: dict[str, Record] = {}
        if path is None:
            return
        require_writable(path)
        self._identity = _compute_identity(runner, recipe)
        if path.exists():
            record = read_record(path)
            if _ENTRIES_KEY not in record:
                raise InputError(f"{path} is not the progress of a tuning; pass another out")
            self._entries = record[_ENTRIES_KEY]

    def load_or_compute[T](
        self, result_type: type[T], recipe: Recipe, inputs: list[object], compute: Callable[[], T]
    ) -> T:
        """Return the result of `compute`, which depends only on the model, data, `recipe` and `inputs`."""
        if self._path is None:
            return compute()
        key_inputs = [self._identity, result_type.__name__, recipe.get_stored_settings(), inputs]
        key = compute_fingerprint(to_json_value(key_inputs))
        if key in self._entries:
            self._runner.cost += self._entries[key]["cost"]
            return from_record(result_type, self._entries[key]["result"], self._path)
        initial_cost = self._runner.cost
        result = compute()
        self._entries[key] = {"result": to_json_value(result), "cost": self._runner.cost - initial_cost}
        write_record(self._path, {_ENTRIES_KEY: self._entries}, with_checksum=True)
        return result


def _compute_identity(runner: TrialRunner, recipe: Recipe) -> Record:
    """Identify the model and the data, and by a few steps the loss and augmentation, which are functions."""
    context = runner.context
    initial_cost = runner.cost
    loop = runner.create_loop(recipe, lambda step: (1.0, recipe.momentum))
    identity = context.compute_identity() | {
        "weights": compute_weights_digest(context.model.state_dict()),
        "trainable": [
            name for name, parameter in context.model.named_parameters() if parameter.requires_grad
        ],
        "device": context.device.type,
        "version": TUNER_VERSION,
    }
    train_loss = runner.run_steps(loop, _PROBE_STEP_COUNT)
    valid_loss = runner.validate_model(loop, _PROBE_EXAMPLE_COUNT).loss
    runner.cost = initial_cost  # so that the budget allows the same trials as without a file
    return identity | {"losses": f"{train_loss:.5g} {valid_loss:.5g}"}
