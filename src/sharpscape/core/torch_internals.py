"""Every use of a private or undocumented part of torch. Check this module when torch is upgraded.

The exceptions are the oneDNN operators in `engine/cpu/onednn.py`, and the function names that are part of
the format of `torch.save`, in `storage/safe_pickle.py`.
"""

import sys
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.utils import parametrize

BatchNormBase = nn.modules.batchnorm._BatchNorm

# The attributes in which `torch.compile` and `checkpoint_wrapper` keep the module that they wrap.
COMPILED_MODULE_NAME = "_orig_mod"
CHECKPOINTED_MODULE_NAME = "_checkpoint_wrapped_module"

# Each applies one operation to a list of tensors, in a few kernel launches on a GPU.
foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_clamp_min = torch._foreach_clamp_min
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_div_ = torch._foreach_div_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_sqrt_ = torch._foreach_sqrt_

convolution_backward = torch.ops.aten.convolution_backward

# The operator that both implementations of weight normalization call.
WEIGHT_NORM_OPERATOR = torch._weight_norm

_DIFFERENTIATION_ERROR_PHRASES = (
    "derivative for",
    "differentiate twice",
    "use_reentrant",
    "torch.utils.checkpoint",
)


def compute_weight_norm(direction: Tensor, gain: Tensor, dim: int) -> Tensor:
    """Compute `WEIGHT_NORM_OPERATOR` from elementary operations.

    The operator's second derivative is wrong: it treats the norm as a constant.
    """
    return direction * (gain / torch.norm_except_dim(direction, 2, dim))


def clear_parametrization_cache() -> None:
    """Drop the weights that an enclosing `parametrize.cached()` has stored."""
    parametrize._cache.clear()


def get_buffer_registry(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """Return the live mapping of the module's direct buffers. Assigning to it runs no hooks."""
    return module._buffers


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiler_loaded() -> bool:
    """Return whether `torch.compile` may have been used, without the seconds that importing it takes."""
    return "torch._dynamo" in sys.modules


def is_function_transform_active() -> bool:
    """Return whether the caller runs inside a `torch.func` transform, such as `vmap` or `grad`."""
    return torch._C._are_functorch_transforms_active()


def is_batched_gradient(gradient: Tensor) -> bool:
    """Return whether `gradient` comes from `torch.autograd.grad(..., is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def is_error_node(node: Node) -> bool:
    """Return whether `node` is the placeholder that `once_differentiable` puts into a gradient's graph."""
    return node.name().endswith("::Error")


def is_differentiation_error(error: RuntimeError) -> bool:
    """Return whether torch refused to differentiate an operation. Only the message identifies that."""
    return any(phrase in str(error) for phrase in _DIFFERENTIATION_ERROR_PHRASES)


def make_negated_view(tensor: Tensor) -> Tensor:
    """Return a view with the negative bit set, which `torch.save` stores as metadata."""
    return torch._neg_view(tensor)


def stop_allocating_to_pool(device_index: int, pool: Any) -> None:
    """Undo what `CUDAGraph.capture_begin` did to the allocator, which a failed `capture_end` omits."""
    with suppress(RuntimeError):  # the capture got far enough to do that itself
        torch._C._cuda_endAllocateToPool(device_index, pool)


def get_write_count(tensor: Tensor) -> int:
    """Return the number of in-place operations on `tensor` and its views."""
    return tensor._version


def open_archive(path: Path) -> Any:
    """Open a zip file of `torch.save`. Unlike `zipfile`, the reader returns a record without a copy."""
    return torch.PyTorchFileReader(str(path))
