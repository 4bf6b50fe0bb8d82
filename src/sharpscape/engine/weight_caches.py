"""Cached values that are computed from a model's weights, and would hide a perturbation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sharpscape.core.devices import is_dense_tensor
from sharpscape.core.tensor_provenance import ProvenanceTracker
from sharpscape.core.torch_internals import clear_parametrization_cache, get_buffer_registry

# Cosine above which a tensor is taken to be a masked, quantized or normalized copy of a parameter. Empirical.
_MIN_COPY_SIMILARITY = 0.7

# Elements. A smaller tensor can be that similar by chance.
_MIN_COPY_ELEMENTS = 16

# Leading elements of a parameter that are searched for in a tensor of another shape. Some may be equal.
_SEARCHED_ELEMENT_COUNT = 4 * _MIN_COPY_ELEMENTS


def clear_global_weight_caches() -> None:
    """Clear the caches of an enclosing `torch.autocast` and `parametrize.cached`."""
    torch.clear_autocast_cache()
    clear_parametrization_cache()


class _ModuleState(NamedTuple):
    """What `vars(module)` omits: a lazy module changes its class, and a scripted one keeps state in C++."""

    module: nn.Module
    module_type: type[nn.Module]
    is_training: bool
    buffers: dict[str, Tensor | None]


class ModuleAttributes:
    """A snapshot of every module's attributes, with the contents of the dicts and lists among them."""

    def __init__(self, model: nn.Module) -> None:
        self._containers: list[tuple[Any, Any]] = []  # each with a copy of its contents
        self._module_states: list[_ModuleState] = []
        for module in model.modules():
            buffers = dict(get_buffer_registry(module).items())
            self._module_states.append(_ModuleState(module, type(module), module.training, buffers))
            self._containers.append((vars(module), dict(vars(module))))
            for value in vars(module).values():
                if isinstance(value, dict):
                    self._containers.append((value, dict(value)))
                elif isinstance(value, list):
                    self._containers.append((value, list(value)))

    def restore(self) -> None:
        for container, contents in self._containers:
            if isinstance(container, list):
                container[:] = contents
            elif not _has_same_items(container, contents):  # an unchanged dict may be immutable
                container.clear()
                container.update(contents)
        for module, module_type, is_training, buffers in self._module_states:
            if type(module) is not module_type:
                module.__class__ = module_type
            if module.training != is_training:
                module.training = is_training
            for name, buffer in buffers.items():
                get_buffer_registry(module)[name] = buffer


def _has_same_items(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    if len(first) != len(second):
        return False
    return all(key in first and first[key] is value for key, value in second.items())


class WeightCacheDetector(ProvenanceTracker):
    """Finds the parameters whose values a forward pass reads from a tensor that it did not compute.

    Attributes:
        read_parameters: The names of the parameters that the current pass has read directly.
    """

    def __init__(self, model: nn.Module, center: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._parameters = dict(model.named_parameters())
        self._buffer_ids = {id(buffer) for buffer in model.buffers()}
        self._names_by_id = {id(parameter): name for name, parameter in self._parameters.items()}
        self._working_addresses = {_get_storage_address(parameter) for parameter in self._parameters.values()}
        self._names_by_original_address = {
            _get_storage_address(weight): name for name, weight in center.items()
        }
        for name, parameter in self._parameters.items():
            self.add_tag([parameter], name)
        # By id, the tensors that this pass has read and that are neither parameters nor computed by it.
        self._constants: dict[int, Tensor] = {}
        self.start_pass()

    def start_pass(self) -> None:
        self._earlier_constants = self._constants
        self.read_parameters: set[str] = set()
        self._computed = WeakIdKeyDictionary()
        self._constants = {}

    def observe_call(self, function_name: str, operands: list[Tensor], outputs: list[Tensor]) -> None:
        for operand in operands:
            if id(operand) in self._names_by_id:
                self.read_parameters.add(self._names_by_id[id(operand)])
            elif operand not in self._computed:
                self._constants[id(operand)] = operand
        for output in outputs:
            self._computed[output] = True

    def find_cached_parameters(self) -> list[str]:
        """Return the names of the parameters that the last pass read from a cache."""
        cached_names: set[str] = set()
        unread_names = self._parameters.keys() - self.read_parameters
        for constant in self._constants.values():
            address = _get_storage_address(constant)
            if not address or address in self._working_addresses:  # a view follows the perturbation
                continue
            cached_names |= self.get_tags(constant)
            if id(constant) not in self._earlier_constants:
                continue
            # The remaining constants existed before the measurement began, so they have no tags.
            if address in self._names_by_original_address:
                cached_names.add(self._names_by_original_address[address])
            cached_names.update(name for name in unread_names if _is_copy(constant, self._parameters[name]))
        return sorted(cached_names)

    def find_suspect_parameters(self) -> list[str]:
        """Return the weights that the last pass did not read, if it read a large tensor of unknown origin."""
        unknown_sizes = [
            constant.numel()
            for constant_id, constant in self._constants.items()
            if constant_id in self._earlier_constants and constant_id not in self._buffer_ids
            if constant.is_floating_point() and _get_storage_address(constant) not in self._working_addresses
        ]
        max_size = max(unknown_sizes, default=0)
        return [
            name
            for name, parameter in self._parameters.items()
            if name not in self.read_parameters and parameter.ndim > 1
            if _MIN_COPY_ELEMENTS <= parameter.numel() <= max_size
        ]


def _get_storage_address(tensor: Tensor) -> int:
    """Return 0 for a sparse or nested tensor, which has no single storage."""
    return tensor.untyped_storage().data_ptr() if is_dense_tensor(tensor) else 0


def _is_copy(tensor: Tensor, parameter: Tensor) -> bool:
    if parameter.ndim < 2 or parameter.numel() < _MIN_COPY_ELEMENTS:
        return False
    if tensor.is_floating_point() and tensor.numel() >= parameter.numel():  # concatenated or rearranged
        values = parameter.flatten()[:_SEARCHED_ELEMENT_COUNT].unique()
        if len(values) >= _MIN_COPY_ELEMENTS and torch.isin(values, tensor.to(values)).all():
            return True
    for candidate in (parameter, parameter.mT):
        if tensor.shape == candidate.shape:
            similarity = torch.cosine_similarity(tensor.to(parameter).flatten(), candidate.flatten(), dim=0)
            if similarity > _MIN_COPY_SIMILARITY:
                return True
    return False
