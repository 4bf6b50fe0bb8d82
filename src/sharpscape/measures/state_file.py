"""The resume file of an iterative measure. It is safetensors, since a state has model-sized vectors."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharpscape.core.errors import InputError
from sharpscape.data.examples import Examples
from sharpscape.engine.session import EngineSession
from sharpscape.measures.options import STATE_FILE_SUFFIX, MeasureConfig
from sharpscape.measures.resume import (
    PROBE_EXAMPLE_COUNT,
    SAVE_INTERVAL_SECONDS,
    compute_session_identity,
    require_same_inputs,
)
from sharpscape.storage.outputs import require_writable
from sharpscape.storage.serialization import Record
from sharpscape.storage.tensor_files import Tensors, load_tensors, save_tensors

_MAX_WRITE_TIME_FRACTION = 0.05  # of the computation's time; a large state is therefore written less often
_GENERATOR_FIELD = "generator"


class StateFile:
    """Restores `states` from `path` if it exists, and writes them there periodically.

    Attributes:
        states: The fields of each slot, by its key.
        previous_evaluation_count: Of the earlier calls that wrote to `path`.

    Raises:
        InputError: `path` holds a measurement whose `inputs` differ.
    """

    def __init__(self, path: Path, session: EngineSession, inputs: Record) -> None:
        self._path = path
        self._session = session
        self._inputs = inputs
        self.states: dict[str, dict[str, Any]] = {}
        self.previous_evaluation_count = 0
        if path.exists():
            self._read_states()
        self._next_write_time = time.monotonic() + SAVE_INTERVAL_SECONDS

    def write_states_if_due(self) -> None:
        if time.monotonic() >= self._next_write_time:
            self.write_states()

    def write_states(self) -> None:
        start_time = time.monotonic()
        tensors: Tensors = {}
        types: dict[str, dict[str, str]] = {key: {} for key in self.states}
        for key, fields in self.states.items():
            for name, value in fields.items():
                tensors[f"{key}/{name}"], types[key][name] = _encode_value(value)
        evaluation_count = self.previous_evaluation_count + self._session.evaluation_count
        save_tensors(self._path, tensors, self._inputs | {"evaluations": evaluation_count, "types": types})
        end_time = time.monotonic()
        min_interval_seconds = (end_time - start_time) / _MAX_WRITE_TIME_FRACTION
        self._next_write_time = end_time + max(SAVE_INTERVAL_SECONDS, min_interval_seconds)

    def _read_states(self) -> None:
        tensors, record = load_tensors(self._path, require_record=False)
        require_same_inputs(self._path, record, self._inputs)
        self.previous_evaluation_count = record["evaluations"]
        for key, field_types in record["types"].items():
            self.states[key] = {
                name: _decode_value(tensors[f"{key}/{name}"], type_name, self._session.device)
                for name, type_name in field_types.items()
            }


@dataclass(frozen=True)
class StateSlot:
    """The state of one loop in a `StateFile`. Without a file, it stores nothing.

    A state is a named tuple of tensors, lists of equally shaped tensors, arrays and numbers. Its field names
    are stored keys. It is kept by reference, so it must not be modified while another slot is saved.

    Attributes:
        generator: The loop's random generator, which is saved and restored with the state.
    """

    file: StateFile | None = None
    key: str = ""
    generator: torch.Generator | None = None

    @property
    def previous_evaluation_count(self) -> int:
        return self.file.previous_evaluation_count if self.file else 0

    def create_child(self, name: str, generator: torch.Generator | None = None) -> StateSlot:
        """Return the slot of a nested loop. Saving this slot discards that one's state."""
        return StateSlot(self.file, f"{self.key}/{name}", generator)

    def restore_state[T](self, state_type: Callable[..., T]) -> T | None:
        """Return the last saved state, or None if there is none."""
        if self.file is None or self.key not in self.file.states:
            return None
        fields = dict(self.file.states[self.key])
        if self.generator:
            self.generator.set_state(torch.from_numpy(fields.pop(_GENERATOR_FIELD)))
        return state_type(**fields)

    def save_state(self, state: NamedTuple) -> None:
        if self.file is None:
            return
        fields = state._asdict()
        if self.generator:
            fields[_GENERATOR_FIELD] = self.generator.get_state().numpy()
        states = self.file.states
        for child_key in [key for key in states if key.startswith(f"{self.key}/")]:
            del states[child_key]
        states[self.key] = fields
        self.file.write_states_if_due()


NO_SLOT = StateSlot()


@contextmanager
def open_state_file(
    out: str | PathLike[str] | None, session: EngineSession, examples: Examples, config: MeasureConfig
) -> Iterator[StateSlot]:
    """Yield the root slot of the file `out`, and write the final states unless the block raises."""
    if out is None:
        yield NO_SLOT
        return
    path = Path(out)
    if path.suffix.lower() != STATE_FILE_SUFFIX:
        raise InputError(f"out must be a {STATE_FILE_SUFFIX} file, got {out}")
    require_writable(path)
    options = config.model_dump(exclude={"layers", "trainable_only"})  # the session has their effect
    probe_units = session.profile.sample_units(PROBE_EXAMPLE_COUNT, seed=0)
    inputs = {
        "identity": compute_session_identity(session, [options, len(examples)]),
        "data": examples.compute_digest(),
        "probe": session.compute_center_losses(probe_units).sums[0],
    }
    file = StateFile(path, session, inputs)
    yield StateSlot(file, "state")
    file.write_states()


def _encode_value(value: Any) -> tuple[Tensor, str]:
    """Return a field as a tensor, with the type name that `_decode_value` needs."""
    if isinstance(value, Tensor):
        return value, "tensor"
    if isinstance(value, list):
        return torch.stack(value), "list"
    return torch.from_numpy(np.array(value)), "array" if isinstance(value, np.ndarray) else "number"


def _decode_value(tensor: Tensor, type_name: str, device: torch.device) -> Any:
    """Return a copy, since `tensor` may be mapped from the file that the next write replaces."""
    if type_name == "number":
        return tensor.item()
    if type_name == "array":
        return tensor.numpy().copy()
    copy = tensor.to(device, copy=True)
    return list(copy) if type_name == "list" else copy
