"""A user's function as a study's task."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import torch
from pydantic import PrivateAttr
from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.random_state import fork_random_state
from sharpscape.losses.adapters import LossSpec
from sharpscape.storage.serialization import Record
from sharpscape.storage.tensor_files import compute_weights_digest
from sharpscape.tasks.base import Evaluation
from sharpscape.tasks.data import DataRequest, TaskData
from sharpscape.tasks.datasets.manifests.source import SplitSettings
from sharpscape.tasks.datasets.task import SplitTask
from sharpscape.tasks.function.contract import DATA_SEED, FunctionResult, call_user_function
from sharpscape.tasks.function.splits import ExampleIndex, index_examples, split_examples
from sharpscape.tasks.model_factory import ModelFactory, Network

_RETURNED_NETWORK = "model"  # in a grid, the name of what the function returns under that key
_WEIGHTS_KEY = "model_digest"  # in origin.json


class UserFunction:
    """The calls of one function, cached for as long as one command or one `run_study` lasts."""

    def __init__(self, name: str, base_directory: Path) -> None:
        self.name = name
        self.base_directory = base_directory
        self._last_seeded_model: tuple[int, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker of a cluster calls the function itself."""
        return UserFunction, (self.name, self.base_directory)

    @cached_property
    def result(self) -> FunctionResult:
        return call_user_function(self.name, self.base_directory)

    @cached_property
    def index(self) -> ExampleIndex:
        return index_examples(self.result)

    @cached_property
    def weights_digest(self) -> str | None:
        """Of the returned model with its default options. Its weights may come from a file."""
        model = self.result.model
        if model is not None and not isinstance(model, nn.Module):
            try:
                inspect.signature(model).bind()
            except TypeError:
                return None
            with fork_random_state(DATA_SEED):
                model = model()
        if not isinstance(model, nn.Module):
            return None
        state = model.state_dict()
        return compute_weights_digest(
            {name: state[name] for name in state if not nn.parameter.is_lazy(state[name])}
        )

    def copy_model(self, seed: int) -> nn.Module:
        """Return the module that the function returns under `seed`."""
        if self._last_seeded_model is None or self._last_seeded_model[0] != seed:
            result = (
                self.result if seed == DATA_SEED else call_user_function(self.name, self.base_directory, seed)
            )
            self._last_seeded_model = seed, result.model
        return cast(nn.Module, copy.deepcopy(self._last_seeded_model[1]))


@dataclass(frozen=True)
class FunctionNetwork(Network):
    """The function's own model, or another `module:function`."""

    user_function: UserFunction

    def load_factory(self) -> ModelFactory:
        if self.name != _RETURNED_NETWORK:
            return super().load_factory()
        model = self.user_function.result.model
        if model is None:
            raise InputError(
                f"{self.user_function.name} returns no model; add that key, or in a study set network = "
                '"module:function" under [grid]'
            )
        if isinstance(model, nn.Module):
            return lambda: self.user_function.copy_model(torch.initial_seed())  # `build_model` sets that seed
        return model

    def compute_source_digest(self) -> str | None:
        if self.name == _RETURNED_NETWORK:
            return self.user_function.result.source_digest
        return super().compute_source_digest()

    def _explain_keyword_mismatch(self, keywords: Record, error: TypeError) -> str:
        if self.name == _RETURNED_NETWORK and isinstance(self.user_function.result.model, nn.Module):
            return "is a module, which takes no options; return a function that builds it from them"
        return super()._explain_keyword_mismatch(keywords, error)


@dataclass(frozen=True)
class FunctionSource(SplitSettings):
    """The [data] section."""

    function: str = field(kw_only=True)  # module:function
    keep_copies: bool = False  # whether equal examples may lie in different splits

    def to_record(self) -> Record:
        return super().to_record() | {"function": self.function, "keep_copies": self.keep_copies}


class FunctionTask(SplitTask):
    name = "function"
    default_network = _RETURNED_NETWORK

    data: FunctionSource
    _user_function: UserFunction = PrivateAttr()

    @property
    def user_function(self) -> UserFunction:
        """Available after `resolve_paths`."""
        return self._user_function

    def to_record(self) -> Record:
        return {"data": self.data.to_record()}

    def resolve_paths(self, base_directory: Path, data_directory: Path | None = None) -> Self:
        if ":" not in self.data.function:
            raise InputError(f"data.function must be module:function, got {self.data.function!r}")
        task = super().resolve_paths(base_directory, data_directory).model_copy()
        user_function = getattr(self, "_user_function", None)
        task._user_function = user_function or UserFunction(self.data.function, base_directory.resolve())
        return task

    def load_data(self, request: DataRequest) -> TaskData:
        function = self.user_function
        data = split_examples(
            function.result, function.index, self.data, request.uses_listed_splits, self.data.keep_copies
        )
        # Kept with the data, since a worker on another processor may round random weights differently.
        return replace(data, origin_entries=data.origin_entries | {_WEIGHTS_KEY: function.weights_digest})

    def check_evaluation(
        self, build_model: Callable[[], nn.Module], data: TaskData, device: torch.device
    ) -> None:
        if self.user_function.result.metric and len(data.splits["test"].examples):
            self.evaluate_model(build_model(), data, device, None)

    def get_network(self, name: str, base_directory: Path) -> FunctionNetwork:
        return FunctionNetwork(name, base_directory, {}, (), self.user_function)

    def build_model(self, network: Network, options: Record, class_count: int, seed: int) -> nn.Module:
        return network.build_model(options, seed)

    def build_loss(self) -> LossSpec:
        return self.user_function.result.loss

    def evaluate_model(
        self, model: nn.Module, data: TaskData, device: torch.device, fixed_batch_size: int | None
    ) -> Evaluation:
        from sharpscape.tasks.function.evaluation import evaluate_function_model  # it needs pandas

        return evaluate_function_model(model, data, self.user_function.result, device, fixed_batch_size)

    def get_identity(self, network: Network, data: TaskData) -> Record:
        function = self.user_function
        return {
            "function": function.name.rpartition(":")[2],
            "function_source": function.result.source_digest,
            "function_weights": data.origin_entries[_WEIGHTS_KEY]
            if network.name == _RETURNED_NETWORK
            else None,
        }
