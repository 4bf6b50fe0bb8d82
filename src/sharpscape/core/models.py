"""Checks that a model's weights can be read and modified, and removal of its wrappers."""

from itertools import chain

from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.torch_internals import COMPILED_MODULE_NAME

# Matched by name, so that the distributed packages of torch are not imported.
_SHARDED_PARAMETER_TYPES = ("DTensor", "FlatParameter", "ShardedTensor")


def require_local_weights(model: nn.Module) -> None:
    """Raise InputError unless every parameter and buffer has all its values in this process."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise _build_sharding_error("the model is wrapped in FSDP")
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        is_deepspeed_shard = hasattr(tensor, "ds_id")
        if type(tensor).__name__ in _SHARDED_PARAMETER_TYPES or is_deepspeed_shard:
            raise _build_sharding_error(f"{name} is sharded (a {type(tensor).__name__})")
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                f"{name} belongs to a lazy module and has no shape yet; call the model on one batch first"
            )
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device and has no values; load the model's weights")


def _build_sharding_error(cause: str) -> InputError:
    return InputError(f"{cause}; load its full state dict into an unsharded copy of the model, and pass that")


def require_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be an nn.Module, not a {type(model).__name__}")


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside DataParallel, DistributedDataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    inner_model = dict(model.named_children()).get(COMPILED_MODULE_NAME)
    return model if inner_model is None else unwrap_model(inner_model)
