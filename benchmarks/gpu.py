"""The cases of the GPU table, on generated data. `gpu_check` runs them."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import sharpscape
from benchmarks.baseline_timing import time_against_peers
from benchmarks.generated import TINY_EXAMPLE_COUNT, build_workload
from benchmarks.landscapes import compute_pyhessian_eigenvalue
from benchmarks.speed import bind_sharpness, compute_required_plane_count, format_seconds
from sharpscape.core.devices import resolve_device
from sharpscape.engine.cuda.engine import CudaGraphEngine
from sharpscape.engine.factory import use_engine
from tests.reference import baseline
from tests.reference.profiling import time_call


def time_default_estimate(workload):
    """Compare with the baseline on the planes that ±10% needs, at the spread of the measured planes."""
    tolerance = 0.1 if workload.example_count > TINY_EXAMPLE_COUNT else 0.5
    measure = bind_sharpness(workload, tolerance=tolerance)
    peers, (seconds,), (result,) = time_against_peers(workload, [measure], sample_size=512)
    spread = np.std([plane.value for plane in result.planes], ddof=1) / result.value
    plane_count = compute_required_plane_count(spread)
    details = (
        f"{result.in_short()}, {result.status}; {result.evaluations:,} evaluations; "
        f"screening {result.execution.screening}; baseline on {plane_count} planes{format_fallbacks(result)}"
    )
    return seconds, peers.fastest * baseline.POINT_COUNT * plane_count, details


def time_protocol(workload):
    measure = bind_sharpness(workload, planes=3)
    peers, (seconds,), (result,) = time_against_peers(workload, [measure], sample_size=512)
    return (
        seconds,
        peers.fastest * baseline.POINT_COUNT * 3,
        f"{result.evaluations / result.examples:.1f} passes{format_fallbacks(result)}",
    )


def time_landscape(workload):
    compute = partial(sharpscape.landscape, workload.model, workload.data, progress=False)
    peers, (seconds,), (surface,) = time_against_peers(workload, [compute])
    return (
        seconds,
        peers.fastest * surface.loss.size,
        f"batches of {surface.execution.batch_size}{format_fallbacks(surface)}",
    )


def time_hessian(workload):
    workload = workload.take_first(4096)
    compute = partial(sharpscape.hessian, workload.model, workload.data, trace=False, progress=False)
    compute(examples=16)  # a warm-up
    seconds, result = time_call(compute)
    peer_seconds, peer_eigenvalue = time_call(compute_pyhessian_eigenvalue, workload, 0)
    return seconds, peer_seconds, f"{result.eigenvalues[0]:.4g}; PyHessian {peer_eigenvalue:.4g}"


def time_second_epoch(workload, **settings):
    valid_data = workload.take_first(16).data
    run = sharpscape.train(
        workload.model, workload.data, valid_data, epochs=2, batch_size=16, progress=False, **settings
    )
    return run.history[1].seconds


def time_training_epoch(workload):
    device = resolve_device()
    optimizer = torch.optim.Adam(workload.model.train().parameters())

    def run_plain_epoch(example_count):
        for indices in torch.randperm(example_count).split(16):
            inputs, targets = (tensor[indices].to(device) for tensor in workload.data)
            optimizer.zero_grad()
            loss = F.cross_entropy(workload.model(inputs), targets)
            loss.backward()
            optimizer.step()
            loss.item()

    run_plain_epoch(32)  # a warm-up
    peer_seconds, _ = time_call(run_plain_epoch, workload.example_count)
    return time_second_epoch(workload, precision="bfloat16"), peer_seconds, "against a plain float32 loop"


def time_optimizer(optimizer, workload):
    workload = workload.take_first(1600)  # 100 steps, which is one period of K-FAC's inverses
    adam_seconds = time_second_epoch(workload)
    seconds = time_second_epoch(workload, optimizer=optimizer, learning_rate=1e-4)
    return seconds, adam_seconds, f"{seconds / adam_seconds:.2f} times Adam's step"


def use_cuda_graphs(time_case):
    def time_case_with_graphs(workload):
        with use_engine(CudaGraphEngine):
            return time_case(workload)

    return time_case_with_graphs


class Case(NamedTuple):
    name: str
    time: Callable  # a function of the workload that returns our seconds, the peer's seconds and details
    target: str  # on an H100


# By workload. The cases that train the model are last.
CASES = {
    "ResNet-20": [
        Case("default estimate", time_default_estimate, "2 s"),
        Case("21 × 21 landscape", time_landscape, "4×"),
        Case("top Hessian eigenvalue", time_hessian, "2×"),
        Case("default estimate, CUDA graphs", use_cuda_graphs(time_default_estimate), "2 s"),
        Case("21 × 21 landscape, CUDA graphs", use_cuda_graphs(time_landscape), "4×"),
    ],
    "CNN10": [
        Case("default estimate", time_default_estimate, "10 s"),
        Case("the paper's protocol", time_protocol, "30×"),
        Case("training epoch in bfloat16", time_training_epoch, "2×"),
        Case("K-FAC", partial(time_optimizer, "kfac"), "1.3 times Adam's step"),
        Case("GDTUO", partial(time_optimizer, "gdtuo"), "1.15 times Adam's step"),
    ],
    "CNN14": [Case("default estimate", time_default_estimate, "30 s")],
    "GPT-2": [Case("default estimate", time_default_estimate, "60 s")],
}

_get_workload = cache(build_workload)


def run_case(workload_name, case_index, tiny):
    """Return the cells for our time, the peer's time, their ratio and details."""
    seconds, peer_seconds, details = CASES[workload_name][case_index].time(_get_workload(workload_name, tiny))
    return [format_seconds(seconds), format_seconds(peer_seconds), f"{peer_seconds / seconds:,.2f}×", details]


def format_fallbacks(result):
    return "".join(f"; {fallback.action} ({fallback.cause})" for fallback in result.execution.fallbacks)
