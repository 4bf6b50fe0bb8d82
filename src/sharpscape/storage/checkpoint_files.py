"""Reading every tensor of a checkpoint, whichever code saved it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sharpscape.core.errors import CorruptFileError, InputError
from sharpscape.storage.files import read_text, require_file
from sharpscape.storage.records import parse_json
from sharpscape.storage.serialization import declare_keys, from_record
from sharpscape.storage.tensor_files import Tensors, load_tensors
from sharpscape.storage.torch_files import read_torch_file

Checkpoint = str | PathLike[str] | Mapping[str, Any] | nn.Module

_WEIGHT_FILENAMES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_FILENAMES = ("adapter_model.safetensors", "adapter_model.bin")


@declare_keys("weight_map")
@dataclass(frozen=True)
class _ShardIndex:
    weight_map: dict[str, str]  # from tensor name to file name


def read_weights(checkpoint: Checkpoint) -> Tensors:
    """Return every tensor in `checkpoint`, named by its nested keys joined with dots."""
    if isinstance(checkpoint, nn.Module):
        return dict(_flatten_tensors(checkpoint.state_dict()))
    if isinstance(checkpoint, Mapping):
        return dict(_flatten_tensors(checkpoint))
    if not isinstance(checkpoint, str | PathLike):
        raise InputError(
            f"a checkpoint must be a file, a state dict or a model, got a {type(checkpoint).__name__}"
        )
    tensors: Tensors = {}
    for path in _list_weight_files(Path(checkpoint).expanduser()):
        tensors.update(_flatten_tensors(_read_file(path)))
    if not tensors:
        raise InputError(
            f"{checkpoint} holds no state dict; save model.state_dict() and not the model itself"
        )
    return tensors


def is_pretrained_directory(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` is a directory of `save_pretrained`, or the weight file in one."""
    if not isinstance(checkpoint, str | PathLike):
        return False
    path = Path(checkpoint).expanduser()
    directory = path.parent if path.name in _WEIGHT_FILENAMES else path
    return (directory / "config.json").is_file()


def find_adapter_directory(checkpoint: Checkpoint) -> Path | None:
    """Return the directory if `checkpoint` is a peft adapter's, or the weight file in one."""
    if not isinstance(checkpoint, str | PathLike):
        return None
    path = Path(checkpoint).expanduser()
    if path.name in _ADAPTER_FILENAMES:
        path = path.parent
    elif any((path / name).is_file() for name in _WEIGHT_FILENAMES):
        return None
    return path if (path / "adapter_config.json").is_file() else None


def _list_weight_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, and otherwise the weight files of a `save_pretrained` directory."""
    if not path.is_dir():
        return [require_file(path, "checkpoint")]
    for name in (*_WEIGHT_FILENAMES, *_ADAPTER_FILENAMES):
        if (path / name).is_file():
            return [path / name]
        index_path = path / f"{name}.index.json"
        if index_path.is_file():
            return _list_shards(index_path)
    raise InputError(f"the directory {path} has no {_WEIGHT_FILENAMES[0]}; name the weight file itself")


def _list_shards(index_path: Path) -> list[Path]:
    try:
        index = from_record(_ShardIndex, parse_json(read_text(index_path)), index_path)
    except ValueError:
        raise InputError(f"{index_path} is corrupt; save the model again") from None
    shard_paths = {index_path.parent / filename for filename in index.weight_map.values()}
    return [require_file(path, "shard") for path in sorted(shard_paths)]


def _read_file(path: Path) -> Any:
    if path.suffix.lower() != ".safetensors":
        return read_torch_file(path)
    try:
        return load_tensors(path, require_record=False)[0]
    except CorruptFileError as error:  # whose advice to delete the file is wrong for a user's weights
        raise InputError(f"{path} is corrupt ({error.detail}); copy it again") from None


def _flatten_tensors(
    value: Any, key: str = "", ancestor_ids: tuple[int, ...] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of nested mappings. Skips `ancestor_ids`, since saved settings may have cycles."""
    if isinstance(value, Tensor) and key:
        yield key.removesuffix("."), value
    elif isinstance(value, Mapping) and id(value) not in ancestor_ids:
        for name, item in value.items():
            yield from _flatten_tensors(item, f"{key}{name}.", (*ancestor_ids, id(value)))
