"""The surface and direction files of github.com/tomgoldstein/loss-landscape."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError
from sharpscape.core.validation import validate_value
from sharpscape.measures.landscape.config import Hdf5Split, SurfaceKind
from sharpscape.storage.files import write_atomically
from sharpscape.storage.records import dump_record, parse_record
from sharpscape.storage.serialization import declare_keys, from_record, to_record

HDF5_SUFFIXES = (".h5", ".hdf5")

_ALPHAS_KEY = "xcoordinates"
_BETAS_KEY = "ycoordinates"
_DIRECTIONS_FILE_KEY = "dir_file"
_LOSS_KEY = "{split}_loss"
_ACCURACY_KEY = "{split}_acc"  # in percent
_DIRECTION_KEYS = ("xdirection", "ydirection")
_ORIGIN_ATTRIBUTE = "sharpscape"
_NOT_COMPUTED = -1

# An existing direction file within these tolerances counts as holding the same directions. Empirical.
_RELATIVE_TOLERANCE = 1e-2
_ABSOLUTE_TOLERANCE = 1e-4


class SurfaceArrays(NamedTuple):
    """The first four fields of a `Surface`."""

    alphas: Floats
    betas: Floats | None
    loss: Floats
    accuracy: Floats | None


@declare_keys("kind", "settings")
@dataclass(frozen=True)
class SurfaceOrigin:
    """How the directions were chosen. Only files that sharpscape wrote record this."""

    kind: SurfaceKind
    settings: dict[str, Any]


def has_hdf5_suffix(file: str | PathLike[str]) -> bool:
    return Path(file).suffix.lower() in HDF5_SUFFIXES


def read_surface(path: Path, split: str | None) -> SurfaceArrays:
    """Read `split`, or by default the first one that the file has."""
    with _open_for_reading(path, "surface") as file:
        splits = [name for name in get_args(Hdf5Split) if _LOSS_KEY.format(split=name) in file]
        split = split or splits[0]
        if split not in splits:
            raise InputError(f"{path} has no split {split!r}; it has {', '.join(splits) or 'none'}")
        alphas = _read_axis(file, _ALPHAS_KEY, path)
        betas = _read_axis(file, _BETAS_KEY, path) if _BETAS_KEY in file else None
        stored_loss = _read_grid(file[_LOSS_KEY.format(split=split)], alphas, betas)
        is_missing = stored_loss == _NOT_COMPUTED
        loss = np.where(is_missing, np.nan, np.where(np.isnan(stored_loss), np.inf, stored_loss))
        accuracy_key = _ACCURACY_KEY.format(split=split)
        if accuracy_key not in file:
            return SurfaceArrays(alphas, betas, loss, None)
        percentages = _read_grid(file[accuracy_key], alphas, betas)
        accuracy = np.where(is_missing | (percentages == _NOT_COMPUTED), np.nan, percentages / 100)
        return SurfaceArrays(alphas, betas, loss, accuracy)


def read_origin(path: Path) -> SurfaceOrigin | None:
    """Return the file's origin, or None if another program wrote it."""
    with _open_for_reading(path, "surface") as file:
        if _ORIGIN_ATTRIBUTE not in file.attrs:
            return None
        return from_record(SurfaceOrigin, parse_record(file.attrs[_ORIGIN_ATTRIBUTE], path), path)


def write_surface(path: Path, arrays: SurfaceArrays, split: str, origin: SurfaceOrigin) -> None:
    """Write `split`. One file holds the training and the test surface of a plane, so the other is kept."""
    split = validate_value("split", split, Hdf5Split)
    axes = {_ALPHAS_KEY: arrays.alphas}
    if arrays.betas is not None:
        axes[_BETAS_KEY] = arrays.betas
    grids = {_LOSS_KEY.format(split=split): _encode_grid(arrays.loss)}
    if arrays.accuracy is not None:
        grids[_ACCURACY_KEY.format(split=split)] = _encode_grid(100 * arrays.accuracy)
    mode = _select_write_mode(path, axes, split, origin)
    with write_atomically(path) as temporary_path:
        if mode == "r+":
            shutil.copyfile(path, temporary_path)
        with _open_file(temporary_path, mode) as file:
            for key in [key for key in file if key.startswith(split)]:
                del file[key]
            if mode == "w":
                file.update({_DIRECTIONS_FILE_KEY: origin.settings.get("directions_file") or "", **axes})
                file.attrs[_ORIGIN_ATTRIBUTE] = dump_record(to_record(origin))
            file.update(grids)


def require_replaceable_surface_file(path: Path) -> None:
    """Raise `InputError` if `path` exists and is not a surface file that sharpscape wrote."""
    if path.exists() and not (_is_hdf5_file(path) and read_origin(path)):
        raise InputError(f"{path} is not a surface file that sharpscape wrote; choose another --export")


def read_directions(path: Path) -> list[list[NDArray[Any]]]:
    """Return the arrays of each of the file's one or two directions."""
    with _open_for_reading(path, "direction") as file:
        direction_count = 2 if _DIRECTION_KEYS[1] in file else 1
        groups = [file[key] for key in _DIRECTION_KEYS[:direction_count]]
        return [[_read_numbers(group[str(index)]) for index in range(len(group))] for group in groups]


def write_directions(path: Path, directions: Sequence[Sequence[NDArray[Any]]]) -> None:
    """Write a direction file. An existing one is never replaced, and must hold the same directions."""
    require_directions_file(path)
    if path.exists():
        stored_arrays = list(chain.from_iterable(read_directions(path)[: len(directions)]))
        arrays = list(chain.from_iterable(directions))
        if len(stored_arrays) != len(arrays) or not all(map(_are_close, stored_arrays, arrays, strict=True)):
            raise InputError(f"{path} holds other directions; choose another file or delete it")
        return
    with write_atomically(path) as temporary_path, _open_file(temporary_path, "w") as file:
        for key, direction in zip(_DIRECTION_KEYS, directions, strict=False):
            for index, array in enumerate(direction):
                file[f"{key}/{index}"] = array


def require_directions_file(path: Path) -> None:
    """Raise `InputError` if `path` exists and holds no directions."""
    if not path.exists():
        return
    if _is_hdf5_file(path):
        with _open_for_reading(path, "direction") as file:
            if _DIRECTION_KEYS[0] in file:
                return
    raise InputError(
        f"the directions would replace {path}, which sharpscape did not write; move it, or choose another "
        "file name"
    )


def _read_numbers(dataset: Any) -> NDArray[Any]:
    """Return the values in the native byte order, which torch requires."""
    values = np.array(dataset)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"the dataset {dataset.name} has the non-numeric type {values.dtype}")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _read_axis(file: Any, key: str, path: Path) -> Floats:
    axis = _read_numbers(file[key]).astype(float).ravel()
    if not (axis.size and np.isfinite(axis).all() and np.unique(axis).size == axis.size):
        raise InputError(f"{key} in {path} must be distinct finite numbers")
    return axis


def _read_grid(dataset: Any, alphas: Floats, betas: Floats | None) -> Floats:
    """Read a dataset whose shape is (nx, ny), but whose values are in the order of meshgrid(x, y).ravel()."""
    values = np.array(dataset, float)
    return values.reshape(len(alphas)) if betas is None else values.reshape(len(betas), len(alphas)).T


def _encode_grid(values: Floats) -> Floats:
    """Invert `_read_grid`, and mark the points that are not computed."""
    return np.where(np.isnan(values), _NOT_COMPUTED, values).T.reshape(values.shape)


def _select_write_mode(
    path: Path, axes: dict[str, Floats], split: str, origin: SurfaceOrigin
) -> Literal["w", "r+"]:
    """Return "r+" if `path` has data to keep. Raises `InputError` if `split` cannot be added to that."""
    if not path.exists():
        return "w"
    stored_origin = read_origin(path)
    with _open_for_reading(path, "surface") as file:
        has_split = any(key.startswith(split) for key in file)
        other_keys = {key for key in file if not key.startswith(split)} - {_DIRECTIONS_FILE_KEY, *axes}
        has_same_axes = _BETAS_KEY not in other_keys and all(
            key in file and np.array_equal(file[key], axis) for key, axis in axes.items()
        )
    if stored_origin and not other_keys:
        return "w"
    if has_split and not stored_origin:
        raise InputError(f"{path} has a {split} surface that sharpscape did not write; choose another file")
    if not has_same_axes or stored_origin not in (None, origin):
        raise InputError(f"{path} holds data of another plane; choose another file")
    return "r+"


def _are_close(stored: NDArray[Any], array: NDArray[Any]) -> bool:
    return stored.shape == array.shape and np.allclose(
        stored, array, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE
    )


# h5py is imported on first use, since most landscapes are stored as JSON.
def _is_hdf5_file(path: Path) -> bool:
    import h5py

    return h5py.is_hdf5(path)


def _open_file(path: Path, mode: str, **options: Any) -> Any:
    import h5py

    return h5py.File(path, mode, **options)


@contextmanager
def _open_for_reading(path: Path, description: str) -> Iterator[Any]:
    """Open without a lock, since the writer may still be running. Failed reads raise `InputError`."""
    try:
        with _open_file(path, "r", locking=False) as file:
            yield file
    except InputError:
        raise
    except OSError, LookupError, TypeError, ValueError:
        raise InputError(f"{path} is corrupt, empty, or not a {description} file of loss-landscape") from None
