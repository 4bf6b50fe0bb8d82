"""Unpickling the object in a file of `torch.save` without importing or calling anything that it names."""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from sharpscape.core.torch_internals import make_negated_view

# From a storage's key and size in bytes to its bytes, as a uint8 tensor.
StorageLoader = Callable[[str, int], Tensor]

_STORAGE_DTYPES = {
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    # Quantized tensors become placeholders, but their storages still have to be read.
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32,
    "QUInt4x2Storage": torch.uint8,
    "QUInt2x4Storage": torch.uint8,
}
_SPARSE_LAYOUTS = {
    str(layout): layout
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}


# The C unpickler allocates its memo up to the largest index, so one corrupt byte could cost gigabytes.
class WeightsUnpickler(pickle._Unpickler):
    """Builds tensors on the CPU and plain containers. Every other object becomes a `_Placeholder`."""

    def __init__(self, file: IO[bytes], load_storage: StorageLoader) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 stores arbitrary bytes as str
        self._load_storage = load_storage
        self.storages: dict[str, Tensor] = {}  # by key, each in the dtype of its first reference
        self.sparse_validators: list[Callable[[], Tensor]] = []  # each checks one sparse tensor's indices

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda", "torch.storage"):
            dtype = _STORAGE_DTYPES.get(name, vars(torch).get(name))
            if isinstance(dtype, torch.dtype):
                return dtype
        if (module, name) == ("torch._utils", "_rebuild_sparse_tensor"):
            return partial(self._build_sparse_tensor)
        builder = _BUILDERS.get(f"{module}.{name}")
        # A pickle can set attributes on what this returns, so it never gets the function itself.
        return partial(builder) if builder else _Placeholder

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # the class and source code of a pickled nn.Module
            return _Placeholder
        dtype, key, _location, element_count = identifier[1:5]
        if key not in self.storages:
            self.storages[key] = _reinterpret_storage(
                self._load_storage(key, element_count * dtype.itemsize), dtype
            )
        storage = _reinterpret_storage(self.storages[key], dtype)
        if len(identifier) > 5 and identifier[5] is not None:  # a view of a storage, before torch 0.4.1
            _view_key, offset, view_size = identifier[5]
            return storage.narrow(0, offset, view_size)
        return storage

    def _build_sparse_tensor(self, layout: torch.layout, data: Sequence[Any]) -> Tensor:
        """Defer the validation of the indices, which the legacy format stores after the pickle."""
        if layout == torch.sparse_coo:
            build = partial(torch.sparse_coo_tensor, *data[:3])
        else:
            build = partial(torch.sparse_compressed_tensor, *data, layout=layout)
        self.sparse_validators.append(partial(build, check_invariants=True))
        return build(check_invariants=False)


class _Placeholder(dict[Any, Any]):
    """Replaces any class or function. It keeps items, as a subclass of dict may hold the weights."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any) -> _Placeholder:
        return _Placeholder()

    def _discard_value(self, value: Any) -> None:
        pass

    __setstate__ = append = extend = add = _discard_value


def _reinterpret_storage(storage: Tensor, dtype: torch.dtype) -> Tensor:
    return storage.view(dtype) if storage.numel() else torch.empty(0, dtype=dtype)


def _build_mapping(items: Iterable[Any] = ()) -> _Placeholder:
    """Replace `OrderedDict`, whose items Python 2 passes as an argument."""
    mapping = _Placeholder()
    mapping.update(items)
    return mapping


def _build_tensor(
    storage: Tensor,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int],
    requires_grad: bool = False,
    hooks: Any = None,
    metadata: Mapping[str, bool] | None = None,
) -> Tensor:
    tensor = storage.as_strided(size, stride, storage.storage_offset() + offset)  # which checks the bounds
    if metadata and metadata.get("conj"):
        tensor = tensor.conj()
    if metadata and metadata.get("neg"):
        tensor = make_negated_view(tensor)
    return tensor


def _build_tensor_with_dtype(
    storage: Tensor,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int],
    requires_grad: bool,
    hooks: Any,
    dtype: torch.dtype,
    metadata: Mapping[str, bool] | None = None,
) -> Tensor:
    return _build_tensor(_reinterpret_storage(storage, dtype), offset, size, stride, metadata=metadata)


def _get_wrapped_tensor(data: Any = None, *options: Any) -> Any:
    """Return `data`. Before torch 0.4 it is omitted, and `Tensor.__setstate__` receives it later."""
    return torch.empty(0) if data is None else data


def _build_base_tensor(build: Callable[..., Any], subclass: Any, arguments: Sequence[Any], state: Any) -> Any:
    return build(*arguments)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _build_mapping,
    "torch.Size": tuple,
    "torch.serialization._get_layout": _SPARSE_LAYOUTS.get,
    "torch._utils._rebuild_tensor": _build_tensor,
    "torch._utils._rebuild_tensor_v2": _build_tensor,
    "torch._utils._rebuild_tensor_v3": _build_tensor_with_dtype,
    "torch._utils._rebuild_parameter": _get_wrapped_tensor,
    "torch._utils._rebuild_parameter_with_state": _get_wrapped_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _get_wrapped_tensor,
    "torch.nn.parameter.Parameter": _get_wrapped_tensor,
    "torch.autograd.variable.Variable": _get_wrapped_tensor,
    "torch._tensor._rebuild_from_type": _build_base_tensor,
    "torch._tensor._rebuild_from_type_v2": _build_base_tensor,
}
