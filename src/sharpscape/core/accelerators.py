"""Whether torch would find an accelerator, for a command that must not wait for torch's import."""

import ctypes
import platform
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

_CUDA_DRIVER_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CUDA_SUCCESS = 0


def has_accelerator() -> bool:
    """Return whether this is Apple silicon, or torch is built for ROCm, or for CUDA with a visible GPU.

    It only chooses defaults. `devices.resolve_device` selects the device that a model runs on.
    """
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return True
    torch_spec = find_spec("torch")
    assert torch_spec is not None
    torch_build = runpy.run_path(str(Path(str(torch_spec.origin)).with_name("version.py")))
    return bool(torch_build["hip"] or (torch_build["cuda"] and _has_cuda_device()))


def _has_cuda_device() -> bool:
    try:
        return ctypes.CDLL(_CUDA_DRIVER_NAME).cuInit(0) == _CUDA_SUCCESS
    except OSError:  # no driver is installed
        return False
