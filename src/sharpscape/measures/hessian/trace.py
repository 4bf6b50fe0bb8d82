"""The Hessian's trace by Hutchinson's estimator, with new probe vectors for every batch.

The trace is a sum over batches. The errors of independent probes cancel between batches, so one pass with a
few probes for each batch is as precise as many passes with shared probes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharpscape.core.arrays import Floats, Indices
from sharpscape.core.devices import copy_to_host
from sharpscape.core.progress import ProgressCallback
from sharpscape.core.statistics import get_t_critical_value
from sharpscape.engine.autograd import AutogradEngine, HessianProduct
from sharpscape.measures.state_file import NO_SLOT, StateSlot
from sharpscape.storage.serialization import declare_keys

# Hessian-vector products of one batch (empirical). A trace near zero never reaches a relative tolerance.
_FIRST_PASS_PRODUCT_COUNT = 64
_MAX_PRODUCT_COUNT = 2000
# Examples. Smaller batches give more probes for the same work, down to this size (empirical).
_MIN_BATCH_SIZE = 16
MIN_PROBE_COUNT = 2  # for each batch and pass; a variance needs two
_PROBE_SAFETY_FACTOR = 1.2  # on the predicted number of probes, so that one more pass usually suffices
_MAX_WIDTH_RATIO = 100  # of the interval to its target, in that prediction; prevents an overflow


@declare_keys("value", "stderr", "interval")
@dataclass(frozen=True)
class Trace:
    """An estimated trace, with its standard error and 95% confidence interval."""

    value: float
    stderr: float
    interval: tuple[float, float]


class _PassState(NamedTuple):
    probe_count: int  # for each batch
    finished_unit_count: int
    batch_forms: list[Tensor]
    weights: list[Tensor]


def estimate_trace(
    engine: AutogradEngine,
    indices: Indices,
    generator: torch.Generator,
    tolerance: float,
    report_progress: ProgressCallback,
    slot: StateSlot = NO_SLOT,
) -> tuple[Trace, dict[str, Trace]]:
    """Return the trace, to the relative `tolerance` if the budget allows, and each layer's part of it."""
    parameter_layers = [name.rpartition(".")[0] or name for name in engine.names]
    layer_names = list(dict.fromkeys(parameter_layers))
    # A row for the whole model and one for each layer, with a column for each parameter tensor.
    membership = np.array(
        [[True] * len(parameter_layers), *(np.equal(parameter_layers, name) for name in layer_names)]
    )
    max_batch_size = max(_MIN_BATCH_SIZE, len(indices) // _FIRST_PASS_PRODUCT_COUNT)
    batch_count = engine.count_batches(indices, max_batch_size)
    probe_count = max(MIN_PROBE_COUNT, math.ceil(_FIRST_PASS_PRODUCT_COUNT / batch_count))

    def compute_quadratic_forms(multiply: HessianProduct) -> Tensor:
        """Return zᵀHz for each probe z, split by parameter tensor."""
        rows = []
        for _ in range(probe_count):
            probe = engine.draw_random_vector(generator, signs=True)
            terms = (probe * multiply(probe)).split(engine.parameter_sizes)
            rows.append(torch.stack([term.sum() for term in terms]))
        return torch.stack(rows)

    passes: list[Floats] = []  # each of the shape (batches, probes, 1 + layers)
    while True:
        pass_slot = slot.create_child(str(len(passes)), generator)
        state = pass_slot.restore_state(_PassState) or _PassState(probe_count, 0, [], [])
        probe_count, finished_unit_count, batch_forms, weights = state
        batches = engine.map_batch_hessians(
            indices[finished_unit_count:], compute_quadratic_forms, max_batch_size
        )
        for forms, weight, unit_count in batches:
            batch_forms.append(forms)
            weights.append(weight)
            finished_unit_count += unit_count
            pass_slot.save_state(_PassState(probe_count, finished_unit_count, batch_forms, weights))
            report_progress(len(batch_forms), batch_count, "trace")
        layer_forms = np.einsum("bpt,lt->bpl", copy_to_host(torch.stack(batch_forms)), membership)
        passes.append(layer_forms / engine.sum_weights(weights))
        trace, *layer_traces = _combine_passes(passes)

        used_count = _count_probes(passes)
        affordable_count = _MAX_PRODUCT_COUNT // batch_count - used_count
        width_ratio = (trace.interval[1] - trace.value) / max(tolerance * abs(trace.value), 1e-300)
        if width_ratio <= 1 or math.isnan(width_ratio) or affordable_count < MIN_PROBE_COUNT:
            return trace, dict(zip(layer_names, layer_traces, strict=True))
        missing_count = used_count * (_PROBE_SAFETY_FACTOR * min(width_ratio, _MAX_WIDTH_RATIO) ** 2 - 1)
        probe_count = int(np.clip(missing_count, MIN_PROBE_COUNT, affordable_count))


def _count_probes(passes: list[Floats]) -> int:
    """Return the number of probes for each batch, over all passes."""
    return sum(forms.shape[1] for forms in passes)


def _combine_passes(passes: list[Floats]) -> list[Trace]:
    """Each pass is weighted by its number of probes, and each of its batches is a stratum."""
    probe_count = _count_probes(passes)
    values = sum(forms.sum((0, 1)) for forms in passes) / probe_count
    stratum_variances = np.concatenate(
        [forms.var(1, ddof=1) * forms.shape[1] / probe_count**2 for forms in passes]
    )
    stratum_degrees = np.concatenate([np.full((len(forms), 1), forms.shape[1] - 1) for forms in passes])
    variances = stratum_variances.sum(0)
    # Satterthwaite's approximation.
    degrees_of_freedom = (variances**2 / (stratum_variances**2 / stratum_degrees).sum(0).clip(1e-300)).clip(1)
    stderrs = np.sqrt(variances)
    half_widths = stderrs * [get_t_critical_value(degrees) for degrees in degrees_of_freedom]
    rows = np.array([values, stderrs, values - half_widths, values + half_widths]).T.tolist()
    return [Trace(value, stderr, (low, high)) for value, stderr, low, high in rows]
