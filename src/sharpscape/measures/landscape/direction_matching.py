"""Matching a user's directions, and those in loss-landscape's files, to a model's tensors."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sharpscape.core.errors import InputError, format_suggestion, format_truncated_list
from sharpscape.core.tensor_names import NameResolver, get_named_tensors, get_state_tensors
from sharpscape.engine.directions import Direction
from sharpscape.measures.landscape import hdf5
from sharpscape.storage.files import require_file


def get_floating_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers that a direction can perturb."""
    return {name: tensor for name, tensor in get_named_tensors(model).items() if tensor.is_floating_point()}


def match_directions(model: nn.Module, directions: Any) -> list[Direction]:
    """Convert one or two mappings from names to tensors, or a direction file, to the model's names."""
    if isinstance(directions, str | PathLike):
        directions = _read_direction_file(directions, model)
    elif isinstance(directions, Mapping):
        directions = [directions]
    has_valid_length = isinstance(directions, Sequence) and len(directions) in (1, 2)
    if not (has_valid_length and all(isinstance(direction, Mapping) for direction in directions)):
        raise InputError(
            'directions must be "random", "hessian", an .h5 file, or one or two dicts of tensors'
        )
    return [_match_direction(model, direction) for direction in directions]


def write_direction_file(path: Path, model: nn.Module, directions: Sequence[Direction]) -> None:
    """Write the tensors in the order of `parameters()`, or of the state dict if buffers move too."""
    parameters = dict(model.named_parameters())
    moves_buffers = any(name not in parameters for direction in directions for name in direction)
    tensors = get_state_tensors(model) if moves_buffers else parameters
    names_by_id = {id(tensor): name for name, tensor in get_floating_tensors(model).items()}
    arrays = [
        [
            direction.get(names_by_id.get(id(tensor), ""), torch.zeros(tensor.shape)).cpu().numpy()
            for tensor in tensors.values()
        ]
        for direction in directions
    ]
    hdf5.write_directions(path, arrays)


def _read_direction_file(file: str | PathLike[str], model: nn.Module) -> list[dict[str, Any]]:
    """Name the file's arrays, which are in the order of `parameters()` or of the state dict."""
    if not hdf5.has_hdf5_suffix(file):
        suggestion = format_suggestion(str(file), ["random", "hessian", "FILE.h5"])
        raise InputError(f"unknown directions {file!r}; {suggestion}")
    path = require_file(file, "direction file")
    names_by_count = {
        len(names): names for names in (list(get_state_tensors(model)), list(dict(model.named_parameters())))
    }
    directions = []
    for arrays in hdf5.read_directions(path):
        if len(arrays) not in names_by_count:
            raise InputError(f"{path} is for another model: it has {len(arrays)} tensors in each direction")
        directions.append(dict(zip(names_by_count[len(arrays)], arrays, strict=True)))
    return directions


def _match_direction(model: nn.Module, direction: Mapping[str, Any]) -> Direction:
    """Return the direction's nonzero tensors, under the names of `get_floating_tensors(model)`."""
    state = get_state_tensors(model)
    targets = dict(model.named_parameters()) | state
    resolver = NameResolver(state)
    names_by_id = {id(tensor): name for name, tensor in get_named_tensors(model).items()}
    matched: Direction = {}
    unmatched_keys = []
    for key, value in direction.items():
        tensor = torch.as_tensor(value).detach()
        target = targets.get(key if key in targets else resolver.resolve_name(str(key)) or key)
        if target is None or id(target) not in names_by_id or tensor.shape != target.shape:
            unmatched_keys.append(key)
        elif target.is_floating_point() and tensor.any():
            name = names_by_id[id(target)]
            if name in matched and not torch.equal(matched[name], tensor):
                raise InputError(f"a direction has different values for {name} and {key}, which are tied")
            matched[name] = tensor
    if unmatched_keys:
        raise InputError(
            f"a direction does not fit the model, by name or shape: {format_truncated_list(unmatched_keys)}"
        )
    return matched
