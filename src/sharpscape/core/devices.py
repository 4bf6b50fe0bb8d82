"""Device selection, device capabilities, transfers and float32 precision."""

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError

LowPrecision = Literal["bfloat16", "tf32"]
LOW_PRECISIONS: tuple[LowPrecision, ...] = get_args(LowPrecision)  # from the fastest and coarsest

_RECORDED_PACKAGES = ("sharpscape", "torch", "numpy", "scipy", "soundfile", "soxr", "timm", "transformers")
_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8  # the major version of NVIDIA's Ampere architecture

_get_package_version = cache(version)


def resolve_device(device: str | torch.device = "auto", model: nn.Module | None = None) -> torch.device:
    """Return `device`. "auto" is the accelerator that `model` is on, else CUDA, else MPS, else the CPU.

    Raises:
        InputError: This machine has no such device.
    """
    counts = count_devices()
    if device == "auto":
        for parameter in () if model is None else model.parameters():
            if parameter.device.type in ("cuda", "mps"):
                return parameter.device
        return get_default_device()
    device_type, _, index = str(device).partition(":")
    index = index or "0"
    if not index.isdecimal() or int(index) >= counts.get(device_type, 0):
        raise InputError(f"device {str(device)!r} is not available here; use {', '.join(counts)} or auto")
    return torch.device(device)


def count_devices() -> dict[str, int]:
    """Return the number of devices of each type that is present, in the order of preference."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    return {device_type: count for device_type, count in counts.items() if count}


def get_default_device() -> torch.device:
    return torch.device(next(iter(count_devices())))


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the stored record of the hardware and the package versions that a result depends on."""
    versions = {name: _get_package_version(name) for name in _RECORDED_PACKAGES if name in sys.modules}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version()} | versions,
    }


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has native bfloat16 arithmetic. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _MIN_BFLOAT16_COMPUTE_CAPABILITY
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def list_low_precisions(device: torch.device) -> tuple[LowPrecision, ...]:
    """Return the arithmetics that are faster than float32 on `device`, from the fastest."""
    if not has_bfloat16(device):
        return ()
    return LOW_PRECISIONS if device.type == "cuda" else ("bfloat16",)


def is_dense_tensor(value: object) -> bool:
    """Return whether `value` is a tensor that is neither sparse nor nested."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def copy_to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `tensor` on `device` in `dtype`. On CUDA the host does not wait for the queued kernels."""
    if device.type != "cuda" or not tensor.is_cpu or not is_dense_tensor(tensor):
        return tensor.to(device, dtype)
    # Only a copy from pinned memory is asynchronous. `pin_memory()` rejects an expanded tensor.
    if not tensor.is_pinned():
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True).to(device, dtype)


def copy_to_host(tensor: Tensor) -> Floats:
    """Return `tensor` as a float64 array. This waits for the device."""
    return tensor.detach().cpu().double().numpy()


def synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Match the text of `error`, since the MPS and CPU allocators raise a plain RuntimeError."""
    return any(text in str(error) for text in ("out of memory", "can't allocate memory"))


@contextmanager
def use_float32_precision(device: torch.device, tf32: bool) -> Iterator[None]:
    """Compute float32 operations in IEEE precision within the block, or on CUDA in TF32 if `tf32` is set.

    By default cuDNN rounds the inputs of convolutions to TF32. Torch has two sets of flags for this:
    `fp32_precision`, and the legacy `allow_tf32` and matmul precision. Both are set, because torch raises an
    error when a model reads a legacy flag that disagrees with the other set.
    """
    backends: Any = torch.backends
    cuda_operators = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    cpu_operators = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    previous_precisions = [(operator, operator.fp32_precision) for operator in cuda_operators + cpu_operators]
    previous_cudnn_tf32 = backends.cudnn.conv.fp32_precision == "tf32"
    try:
        previous_matmul_precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # the user has set only `fp32_precision`
        previous_matmul_precision = "highest"
    is_cuda = device.type == "cuda"
    try:
        if is_cuda:
            backends.cudnn.allow_tf32 = tf32
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        for operator in cuda_operators if is_cuda else cpu_operators:
            operator.fp32_precision = "tf32" if tf32 and is_cuda else "ieee"
        yield
    finally:
        if is_cuda:
            backends.cudnn.allow_tf32 = previous_cudnn_tf32
            torch.set_float32_matmul_precision(previous_matmul_precision)
        for operator, precision in previous_precisions:
            operator.fp32_precision = precision
