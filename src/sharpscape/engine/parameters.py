"""Perturbation of working copies of a model's weights, and exact restoration of the model."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sharpscape.core.models import require_local_weights
from sharpscape.core.ranks import get_default_group
from sharpscape.core.tensor_names import get_named_tensors
from sharpscape.core.torch_internals import foreach_add_, foreach_copy_, foreach_mul
from sharpscape.engine.base import Perturbation
from sharpscape.engine.selection import ALL_PARAMETERS, Selection
from sharpscape.engine.weight_caches import ModuleAttributes, clear_global_weight_caches


class Weights:
    """The working weights inside `use_parameter_copies`. A perturbation may move buffers too.

    Attributes:
        center: θ*, by parameter name. These tensors may share storage with the user's: never write to them.
        dtype: The dtype of the arithmetic, and of the floating-point working copies.
        selection: The options that define `selected_names`.
        selected_names: The parameters that a perturbation may move.
        is_partial: Whether any parameter is not among them.
        frozen_names: The parameters without `requires_grad`.
        size_bytes: The size of θ*.
        copied_bytes: The size of the working copies, which unselected parameters do not have.
        upcast_ids: The ids of the floating-point parameters that have no working copy in `dtype`.
        parameters: The model's parameters, which hold the current point.
        resets_modules: Whether each point starts from the modules' initial attributes. Probing sets this
            for a model that caches values computed from its weights.
    """

    def __init__(
        self,
        model: nn.Module,
        center: dict[str, Tensor],
        dtype: torch.dtype,
        selection: Selection,
        copied_names: Set[str],
    ) -> None:
        self.center = center
        self.selection = selection
        self.dtype = dtype
        self.size_bytes = sum(weight.nbytes for weight in center.values())
        self.parameters = dict(model.named_parameters())
        self.selected_names = [
            name for name in selection.select_names(model, get_named_tensors(model)) if name in center
        ]
        self.is_partial = len(self.selected_names) < len(center)
        self.frozen_names = {
            name for name, parameter in self.parameters.items() if not parameter.requires_grad
        }
        self.copied_bytes = sum(center[name].nbytes for name in copied_names)
        self.upcast_ids = {
            id(parameter)
            for parameter in self.parameters.values()
            if parameter.is_floating_point() and parameter.dtype != dtype
        }
        self.resets_modules = False
        self._copied_names = copied_names
        self._model = model
        self._buffers = dict(model.named_buffers())
        self._attributes = ModuleAttributes(model)
        self._unperturbed = dict(center)  # and each buffer, from the first time that it is perturbed
        self._perturbed_names: set[str] = set()
        self._perturbation: Perturbation = ()

    def apply_perturbation(self, perturbation: Perturbation) -> None:
        """Set the working weights to θ* + `perturbation`, whichever point they held before."""
        self._perturbation = perturbation
        self._write_weights()
        self.clear_caches()

    @contextmanager
    def use_separate_point(
        self, coefficients: Tensor, directions: Sequence[Mapping[str, Tensor]]
    ) -> Iterator[None]:
        """Point the parameters at new tensors that hold θ* + Σ coefficient · direction, within the block.

        The coefficients are read on the device, so a captured graph of the block serves every point.
        """
        point = {name: torch.empty_like(self.center[name]) for name in self._copied_names}
        foreach_copy_(list(point.values()), [self.center[name] for name in point])
        for coefficient, direction in zip(coefficients, directions, strict=True):
            if direction:
                foreach_add_(
                    [point[name] for name in direction], foreach_mul(list(direction.values()), coefficient)
                )
        working = {name: self.parameters[name].data for name in point}
        try:
            for name, weight in point.items():
                self.parameters[name].data = weight
            _flatten_recurrent_weights(self._model)
            clear_global_weight_caches()
            yield
        finally:
            for name, weight in working.items():
                self.parameters[name].data = weight
            clear_global_weight_caches()

    def clear_caches(self) -> None:
        """Drop the values that torch or the model has computed from the weights and stored."""
        clear_global_weight_caches()
        if self.resets_modules:
            self._attributes.restore()
            # Modules such as LeViT's attention drop or rebuild their caches on a change of mode.
            self._model.train()
            self._model.eval()
            self._perturbed_names |= self._copied_names  # LoRA layers write to their weights then
            self._write_weights()

    def move_to_device(self, direction: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return `direction` on the device and in the dtype of the working weights."""
        return {
            name: part.to(self._get_working_tensor(name).device, self.dtype)
            for name, part in direction.items()
        }

    def _write_weights(self) -> None:
        names = {name for _, direction in self._perturbation for name in direction}
        for name in names - self._unperturbed.keys():
            self._unperturbed[name] = self._buffers[name].clone()
        # All tensors in one call: a GPU would otherwise spend longer on launches than on a sample's losses.
        working = {name: self._get_working_tensor(name) for name in self._perturbed_names | names}
        if working:
            foreach_copy_(list(working.values()), [self._unperturbed[name] for name in working])
        self._perturbed_names = names
        for coefficient, direction in self._perturbation:
            if direction:
                foreach_add_(
                    [working[name] for name in direction], list(direction.values()), alpha=coefficient
                )

    def _get_working_tensor(self, name: str) -> Tensor:
        return (self.parameters[name] if name in self.parameters else self._buffers[name]).data


@contextmanager
def use_parameter_copies(
    model: nn.Module, device: torch.device, selection: Selection = ALL_PARAMETERS
) -> Iterator[Weights]:
    """Put the model in eval mode on `device`, in float32 unless it is float64, and undo that afterwards.

    Each selected parameter and each buffer is pointed at a working copy, so the user's storage is never
    written. The other parameters keep their storage and dtype. A deep copy of the model is not enough: hooks
    and closures that refer to the original would see unperturbed weights.
    """
    require_local_weights(model)
    has_float64 = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    dtype = torch.float64 if has_float64 and device.type != "mps" else torch.float32
    selected_names = set(selection.select_names(model, get_named_tensors(model)))
    self_writing_ids = _find_self_writing_parameters(model)
    copied_names = {
        name
        for name, parameter in model.named_parameters()
        if name in selected_names or id(parameter) in self_writing_ids
    }

    def convert_tensor(tensor: Tensor, copy: bool) -> Tensor:
        return tensor.data.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=copy)

    center = {
        name: convert_tensor(parameter, copy=False) if name in copied_names else parameter.data.to(device)
        for name, parameter in model.named_parameters()
    }
    original_states = [
        (tensor, tensor.data, tensor.requires_grad) for tensor in get_named_tensors(model).values()
    ]
    # A forward pass may assign attributes and buffers, such as weight norm's weight or a cached mask.
    attributes = ModuleAttributes(model)
    try:
        _replace_synchronized_parameters(model, center)
        for name, parameter in model.named_parameters():
            parameter.data = center[name].clone() if name in copied_names else center[name]
        for buffer in model.buffers():
            buffer.data = convert_tensor(buffer, copy=True)
        if not selected_names >= center.keys():
            _disable_adapter_merging(model)
        model.eval()
        for module in model.modules():
            unregistered = {name: value for name, value in vars(module).items() if type(value) is Tensor}
            vars(module).update(
                {name: convert_tensor(value, copy=False) for name, value in unregistered.items()}
            )
        _flatten_recurrent_weights(model)
        for name, parameter in model.named_parameters():
            if name in copied_names and not torch.equal(parameter, center[name]):  # merged in eval()
                center[name] = parameter.data.clone()
        clear_global_weight_caches()
        yield Weights(model, center, dtype, selection, copied_names)
    finally:
        for tensor, original_data, requires_grad in original_states:
            tensor.data = original_data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        attributes.restore()
        clear_global_weight_caches()


def _find_self_writing_parameters(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that need a working copy even if they are not perturbed.

    loralib's layers merge their weights in `train`, an embedding with `max_norm` rescales its rows, and
    recurrent layers move theirs into one buffer. TorchScript does not see `UpcastMode`.
    """
    parameter_ids: set[int] = set()
    for module in model.modules():
        has_own_parameters = next(module.parameters(recurse=False), None) is not None
        overrides_train = has_own_parameters and type(module).train is not nn.Module.train
        rescales_rows = getattr(module, "max_norm", None) is not None
        if overrides_train or rescales_rows or isinstance(module, nn.RNNBase | torch.jit.ScriptModule):
            parameter_ids.update(map(id, module.parameters()))
    return parameter_ids


def _disable_adapter_merging(model: nn.Module) -> None:
    """Unmerge loralib's layers, since a merged layer does not read its adapter."""
    for module in model.modules():
        if getattr(module, "merge_weights", None) is True:
            module.train()
            vars(module)["merge_weights"] = False


def _replace_synchronized_parameters(model: nn.Module, center: Mapping[str, Tensor]) -> None:
    """In a distributed job, replace each trainable parameter whose dtype or device changes by a new object.

    Assigning such data to a parameter drops its gradient accumulator, and with it the hook through which
    DistributedDataParallel averages its gradient.
    """
    if get_default_group() is None:
        return
    replacements = {
        id(parameter): nn.Parameter(center[name])
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
        and (parameter.dtype, parameter.device) != (center[name].dtype, center[name].device)
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(parameter) in replacements:
                setattr(module, name, replacements[id(parameter)])


def _flatten_recurrent_weights(model: nn.Module) -> None:
    """cuDNN needs each recurrent layer's weights in one buffer."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
