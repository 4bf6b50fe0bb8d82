"""The tables for whole landscapes and for curvature."""

import copy
import warnings
from functools import partial
from statistics import fmean

import numpy as np
import pyhessian
from torch import nn

import sharpscape
from benchmarks.baseline_timing import time_against_peers
from benchmarks.speed import IS_CUDA, SEEDS, compute_baseline_losses, format_comparison
from benchmarks.workloads import load_workload
from sharpscape.core.random_state import fork_random_state
from tests.reference.profiling import time_call

_EXAMPLE_COUNT_FACTOR = 8 if IS_CUDA else 1


def benchmark_landscape(data_directory):
    """A whole landscape"""
    for name, example_count, side_length in (
        ("CNN10", 4, 7),
        ("A", 256, 11),
        ("B", 256, 11),
        ("MLP", 500, 21),
    ):
        workload = load_workload(name, data_directory).take_first(example_count * _EXAMPLE_COUNT_FACTOR)
        call = partial(
            sharpscape.landscape, workload.model, workload.data, points=side_length, progress=False
        )
        peers, (seconds,), (surface,) = time_against_peers(workload, [call])
        expected = compute_baseline_losses(workload, [(alpha, beta) for alpha in (-1, 1) for beta in (-1, 1)])
        corner_losses = surface.loss[:: side_length - 1, :: side_length - 1].ravel()
        yield {
            "workload": name,
            "examples": workload.example_count,
            "points": f"{side_length} × {side_length}",
            **format_comparison(peers, side_length**2, seconds),
            "error at the corners": f"{np.abs(corner_losses / expected - 1).max():.0e}",
        }


def benchmark_hessian(data_directory):
    """The top eigenvalue of the Hessian, against PyHessian"""
    for name, example_count in (("A", 256), ("B", 512), ("MLP", 500)):
        workload = load_workload(name, data_directory).take_first(example_count * _EXAMPLE_COUNT_FACTOR)
        expected = _compute_eigenvalue(workload, seed=9, tolerance=1e-5)
        peer_runs = []
        runs = []
        for seed in SEEDS:
            peer_runs.append(time_call(compute_pyhessian_eigenvalue, workload, seed))
            runs.append(time_call(_compute_eigenvalue, workload, seed))
        peer_seconds, peer_error = _summarize_runs(peer_runs, expected)
        seconds, error = _summarize_runs(runs, expected)
        yield {
            "workload": name,
            "examples": workload.example_count,
            "eigenvalue": f"{expected:.4g}",
            "PyHessian": f"{peer_seconds:.3g} s",
            "its largest error": f"{peer_error:.2%}",
            "sharpscape": f"{seconds:.3g} s",
            "our largest error": f"{error:.2%}",
            "ratio": f"{peer_seconds / seconds:.1f}×",
        }


def compute_pyhessian_eigenvalue(workload, seed):
    """Return PyHessian's top eigenvalue, with its default stopping rule."""
    batches = workload.split_into_peer_batches()
    model = copy.deepcopy(workload.model)
    with fork_random_state(seed), warnings.catch_warnings(action="ignore"):
        peer = pyhessian.hessian(model, nn.CrossEntropyLoss(), dataloader=batches, cuda=IS_CUDA)
        return peer.eigenvalues()[0][0]


def _compute_eigenvalue(workload, seed, **options):
    result = sharpscape.hessian(
        workload.model, workload.data, trace=False, seed=seed, progress=False, **options
    )
    return result.eigenvalues[0]


def _summarize_runs(runs, expected):
    """Return the mean seconds and the largest relative error of (seconds, eigenvalue) pairs."""
    return fmean(seconds for seconds, _ in runs), max(
        abs(eigenvalue / expected - 1) for _, eigenvalue in runs
    )
