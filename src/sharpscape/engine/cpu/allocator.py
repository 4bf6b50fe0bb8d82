"""Buffer sizes that suit CPU caches and glibc's allocator."""

import torch

# Bytes. glibc maps a block above 32 MiB afresh for each allocation, and its pages are faulted in again.
MAX_REUSED_BLOCK_BYTES = 31 << 20

# Bytes of a batch's largest activation. The minimum keeps it in cache, and the maximum keeps it below
# `MAX_REUSED_BLOCK_BYTES`. Empirical, as is the fraction of the weights' size.
_MIN_ACTIVATION_BYTES = 8 << 20
_MAX_ACTIVATION_BYTES = 24 << 20
_ACTIVATION_FRACTION_OF_WEIGHTS = 0.25


def raise_malloc_thresholds() -> None:
    """Stop glibc from returning each batch's activations to the kernel, which faults them in again.

    glibc raises its thresholds for that to the largest block freed so far, up to 32 MiB. The block
    is never written, so this costs no memory.
    """
    torch.empty(MAX_REUSED_BLOCK_BYTES, dtype=torch.uint8)


def get_activation_budget(weight_bytes: int) -> float:
    """Return the bytes for a batch's largest activation: more where the weights are costly to reread."""
    budget = weight_bytes * _ACTIVATION_FRACTION_OF_WEIGHTS
    return min(max(budget, _MIN_ACTIVATION_BYTES), _MAX_ACTIVATION_BYTES)
