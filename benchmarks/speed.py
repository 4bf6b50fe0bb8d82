"""The tables on the speed of `sharpness`."""

from functools import partial
from itertools import chain
from statistics import fmean

import numpy as np
import torch

import sharpscape
from benchmarks.baseline_timing import time_against_peers
from benchmarks.loss_cache import POOL_SIZES, load_disc_losses, load_loss_pool
from benchmarks.workloads import load_workload
from sharpscape.core.devices import resolve_device, use_float32_precision
from sharpscape.data.sources import as_examples
from sharpscape.engine.base import LossRequest
from sharpscape.engine.factory import create_engine
from sharpscape.losses.adapters import LossSpec
from tests.reference import baseline
from tests.reference.engine_calls import record_engine_calls
from tests.reference.profiling import profile_call, run_in_new_process
from tests.reference.replay import compute_exhaustive_values

SEEDS = (0, 1, 2)
WORKLOAD_NAMES = ("A", "B", "C", "D")
IS_CUDA = resolve_device().type == "cuda"

# Workload that nothing was tuned on → the examples on which the peers are timed.
_UNTUNED_SAMPLE_SIZES = {"MLP": 500, "LSTM": 1024, "resnet18": 128, "vit_tiny_patch16_224": 128, "CNN14": 32}
_PASS_STEP = 0.05  # along the first direction, between the points of consecutive passes


def benchmark_protocol(data_directory, workload_names=WORKLOAD_NAMES):
    """The paper's protocol (planes=3), checked against two exhaustive planes on the examples of a pool"""
    for name in workload_names:
        workload = load_workload(name, data_directory)
        subset = workload.take_first(POOL_SIZES[name][1])
        yield build_protocol_row(workload, compute_exhaustive_values(load_disc_losses(subset, 2)), subset)


def build_protocol_row(workload, expected_values, checked_workload=None):
    """`expected_values` are the exhaustive values of the first planes, on `checked_workload` if given."""
    peers, (seconds,), (result,) = time_against_peers(workload, [bind_sharpness(workload, planes=3)])
    checked_result = result
    if checked_workload is not None:
        checked_result = bind_sharpness(checked_workload, planes=len(expected_values))()
    values = np.array([plane.value for plane in checked_result.planes[: len(expected_values)]])
    return {
        "workload": workload.name,
        **format_comparison(peers, 3 * baseline.POINT_COUNT, seconds),
        "passes": f"{result.evaluations / result.examples:.1f}",
        "sharpness": f"{result.value:.2f}",
        "largest error of a plane": f"{np.abs(values / expected_values - 1).max():.0e}",
    }


def benchmark_default_estimate(data_directory, workload_names=WORKLOAD_NAMES):
    """The default estimate, against the baseline on as many planes as ±10% needs"""
    for name in workload_names:
        workload = load_workload(name, data_directory)
        exact_values = compute_exhaustive_values(load_loss_pool(workload))
        spread = exact_values.std(ddof=1) / exact_values.mean()
        plane_count = compute_required_plane_count(spread)
        calls = [partial(_run_with_call_counts, bind_sharpness(workload, seed=seed)) for seed in SEEDS]
        peers, seconds, outcomes = time_against_peers(workload, calls)
        results, call_counts, shape_counts = zip(*outcomes, strict=True)
        sampled_values = [plane.value for plane in results[0].planes[: len(exact_values)]]
        bias = fmean(sampled_values) / exact_values[: len(sampled_values)].mean() - 1
        yield {
            "workload": name,
            "spread": f"{spread:.2f} ({plane_count} plane{'s' * (plane_count > 1)})",
            **format_comparison(peers, plane_count * baseline.POINT_COUNT, fmean(seconds)),
            "our answers": ", ".join(
                f"{result.value:.3g} ({len(result.planes)} planes)" for result in results
            ),
            "against the pool": f"{bias:+.1%}",
            "evaluations": "; ".join(f"{result.evaluations:,}" for result in results),
            "engine calls": "; ".join(map(str, call_counts)),
            "batch shapes": "; ".join(map(str, shape_counts)),
        }


def _run_with_call_counts(call):
    """Return the result of `call`, its engine calls, and the distinct numbers of examples in its requests."""
    with record_engine_calls() as calls:
        result = call()
    return result, len(calls), len({len(request.example_indices) for request in chain.from_iterable(calls)})


def benchmark_one_pass(data_directory):
    """One pass, with the peers in the same arithmetic"""
    device = resolve_device()
    pass_count = 50 if IS_CUDA else 5
    precisions = ("float32", "tf32") if IS_CUDA else ("float32",)
    for name, sample_size in (("CNN10", 48 if IS_CUDA else 16), ("A", 2048), ("B", 2048)):
        workload = load_workload(name, data_directory)
        (expected_loss,) = compute_baseline_losses(workload.take_first(sample_size), [(_PASS_STEP, 0)])
        for precision in precisions:
            calls = [_bind_passes(workload, pass_count, precision)] * 2
            with use_float32_precision(device, tf32=precision == "tf32"):
                peers, seconds, (losses, _) = time_against_peers(workload, calls, sample_size)
            yield {
                "workload": name,
                "arithmetic": precision,
                **format_comparison(peers, 1, fmean(seconds) / pass_count),
                "error": f"{abs(losses.sums[0, :sample_size].mean() / expected_loss - 1):.0e}",
            }


def _bind_passes(workload, pass_count, precision="float32"):
    """Return a call that creates an engine, computes the losses of `pass_count` points and closes it."""
    device = resolve_device()
    examples = as_examples(workload.data)
    direction = {name: tensor.to(device) for name, tensor in sharpscape.directions(workload.model)[0].items()}
    coefficients = _PASS_STEP * np.arange(1, pass_count + 1)[:, None]
    request = LossRequest([direction], coefficients, np.arange(len(examples)))

    def run_passes():
        with create_engine(workload.model, examples, LossSpec(), device, precision) as session:
            return session.compute_losses([request])[0]

    return run_passes


def benchmark_untuned_models(data_directory):
    """Models that nothing was tuned on: whole calls against the baseline on the same planes"""
    for name, sample_size in _UNTUNED_SAMPLE_SIZES.items():
        workload = load_workload(name, data_directory)
        cpu_pass_count = 20 if name == "MLP" else 4
        pass_count = 50 if IS_CUDA else cpu_pass_count
        calls = [
            _bind_passes(workload, pass_count),
            bind_sharpness(workload, planes=1),
            bind_sharpness(workload, time_budget=15),
        ]
        peers, seconds, (_, one_plane, estimate) = time_against_peers(workload, calls, sample_size)
        passes_seconds, plane_seconds, estimate_seconds = seconds
        peer_plane_seconds = baseline.POINT_COUNT * peers.fastest
        estimate_speedup = peer_plane_seconds * len(estimate.planes) / estimate_seconds
        yield {
            "model": name,
            "examples": one_plane.examples,
            "path": one_plane.execution.path,
            "a peer's plane": format_seconds(peer_plane_seconds),
            "one pass": f"{peers.fastest * pass_count / passes_seconds:.2f}×",
            "planes=1": f"{format_seconds(plane_seconds)}, {peer_plane_seconds / plane_seconds:.1f}×",
            "default, 15 s budget": f"{format_seconds(estimate_seconds)}, {estimate_speedup:.1f}×",
            "reached": f"±{estimate.relative_error:.0%} on {len(estimate.planes)} planes",
        }


def benchmark_tenfold_data(data_directory):
    """The default estimate on ten times the data, each in a separate process"""
    for name in ("A", "B"):
        seconds, megabytes = run_in_new_process(_profile_default_estimate, name, data_directory, 1)
        tenfold_seconds, tenfold_megabytes = run_in_new_process(
            _profile_default_estimate, name, data_directory, 10
        )
        memory = f"{megabytes:.0f} MB → {tenfold_megabytes:.0f} MB"
        yield {
            "workload": name,
            "time": f"{seconds:.1f} s → {tenfold_seconds:.1f} s ({tenfold_seconds / seconds:.2f}×)",
            "memory beyond the data": f"{memory} ({tenfold_megabytes / megabytes:.2f}×)",
        }


def _profile_default_estimate(name, data_directory, repeat_count):
    """Return the mean seconds and the peak megabytes on the workload's data, repeated."""
    workload = load_workload(name, data_directory)
    data = tuple(torch.cat([tensor] * repeat_count) for tensor in workload.data)
    calls = [
        partial(sharpscape.sharpness, workload.model, data, seed=seed, progress=False) for seed in SEEDS[:2]
    ]
    seconds, megabytes = profile_call(lambda: [call() for call in calls])
    return seconds / len(calls), megabytes


def bind_sharpness(workload, **options):
    return partial(sharpscape.sharpness, workload.model, workload.data, progress=False, **options)


def compute_required_plane_count(spread):
    """Return the planes for a 95% confidence interval of ±10%. `spread` is their SD over their mean."""
    return max(1, round((1.96 * spread / 0.1) ** 2))


def compute_baseline_losses(workload, points):
    """Run the baseline on the plane of seed 0, without the TF32 that it uses on CUDA by default."""
    directions = sharpscape.directions(workload.model)
    with use_float32_precision(resolve_device(), tf32=False):
        return baseline.compute_losses(
            workload.model, workload.data, directions, points, workload.peer_batch_size
        )


def format_seconds(seconds):
    return f"{seconds:,.0f} s" if seconds > 999 else f"{seconds:.3g} s"


def format_comparison(peers, point_count, seconds):
    """Return the cells that compare sharpscape's `seconds` with the peers' time for `point_count` points."""
    speedup = peers.fastest * point_count / seconds
    return {
        "baseline": format_seconds(peers.baseline * point_count),
        "loss-landscapes": format_seconds(peers.loss_landscapes * point_count),
        "sharpscape": format_seconds(seconds),
        "ratio": f"{speedup:.2f}×" if speedup < 10 else f"{speedup:,.0f}×",
    }
