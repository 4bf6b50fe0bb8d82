"""The time of one example's operations, in forward passes with running statistics, for `estimate_cost`.

They were timed on small convolutional networks on a CPU.
"""

from sharpscape.losses.options import BatchNormMode

# By `batch_norm`. Batch statistics cannot be folded into a convolution.
FORWARD_COSTS: dict[BatchNormMode, float] = {"running": 1.0, "batch": 1.5}
GRADIENT_COST = 3.2
HESSIAN_PRODUCT_COST = 8.0


def get_sample_size(requested_count: int | None, example_count: int) -> int:
    """Return the number of examples that the option `examples` selects."""
    return min(requested_count or example_count, example_count)
