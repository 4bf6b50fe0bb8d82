"""The cost of Muon's orthogonalization, which is counted and not timed so that it is reproducible."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sharpscape.core.batches import move_batch_to_device
from sharpscape.optim.groups import group_parameters
from sharpscape.optim.muon import count_orthogonalization_flops, split_matrix_groups
from sharpscape.training.context import TrainingContext
from sharpscape.training.recipe import Recipe

_PASSES_PER_STEP = 3  # a backward pass has twice the operations of a forward pass


def compute_muon_overhead(context: TrainingContext, recipe: Recipe) -> float:
    """Return the floating-point operations that Muon adds to a step, over those of the step's gradients.

    It is 0 if the model has no product with a trained weight matrix.
    """
    model = context.model.eval()
    groups = split_matrix_groups(model, group_parameters(model, 1.0, 0.0, recipe.rate_factors, ()))
    muon_flops = sum(
        count_orthogonalization_flops(parameter)
        for group in groups
        if group["orthogonalize"]
        for parameter in group["params"]
    )
    indices = np.arange(min(recipe.batch_size, len(context.train_examples)))
    (batch,) = context.train_examples.read_batches(indices, len(indices))
    batch = move_batch_to_device(batch, context.device, context.dtype)
    # Fused kernels are not counted: those of recurrent layers, and without gradients those of transformers.
    with ExitStack() as stack:
        if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False))
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        counter = stack.enter_context(FlopCounterMode(display=False))
        context.loss_adapter.compute_batch_totals(model, batch)
    step_flops = _PASSES_PER_STEP * recipe.accumulate * counter.get_total_flops()
    return muon_flops / step_flops if step_flops else 0.0
