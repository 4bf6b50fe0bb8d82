"""The tables that replay recorded losses."""

import math

import numpy as np

from benchmarks import coupled
from benchmarks.loss_cache import POOL_SIZES, load_loss_pool
from benchmarks.workloads import load_workload
from tests.reference.replay import compute_exhaustive_values, simulate_coverage, simulate_races

_TRIAL_COUNT = 300
_LARGE_EXAMPLE_COUNT = 10_000  # rounded up to whole repetitions of a pool
# Planes and examples. Most processors only emulate bfloat16, so the larger models have small pools.
_BFLOAT16_POOL_SIZES = {"memorised": (80, 2000), "overfitted": (20, 256), "D": (12, 64)}


def benchmark_coverage(data_directory):
    """How often the 95% confidence interval contains the exhaustive mean, in 300 trials"""
    for name, pool in _load_pools(data_directory):
        values = compute_exhaustive_values(pool)
        center_loss = pool[0, pool.shape[1] // 2].mean()
        example_count = _round_up_to_repetitions(pool, _LARGE_EXAMPLE_COUNT)
        default = simulate_coverage(pool, example_count, _TRIAL_COUNT)
        fixed_cost = simulate_coverage(pool, example_count, _TRIAL_COUNT, planes=12, examples=128)
        yield {
            "model": name,
            "L(θ*)": f"{center_loss:.2g}",
            "sharpness": f"{values.mean():.3g}",
            "spread": f"{values.std() / values.mean():.2f}",
            "default: coverage": f"{default.coverage:.1%}",
            "bias": _format_bias(default),
            "planes": f"{default.mean_plane_count:.0f}",
            "evaluations": f"{default.mean_evaluation_count:,.0f}",
            "fixed cost: coverage": f"{fixed_cost.coverage:.1%}",
            "its bias": _format_bias(fixed_cost),
        }


def benchmark_rounding(data_directory):
    """Coverage of the default estimate with its scores in bfloat16 and their correction, in 300 trials"""
    for name, (plane_count, pool_example_count) in _BFLOAT16_POOL_SIZES.items():
        workload = load_workload(name, data_directory)
        pool = load_loss_pool(workload)[:plane_count, :, :pool_example_count]
        rounded_pool = load_loss_pool(workload, "bfloat16", (plane_count, pool_example_count))
        example_count = _round_up_to_repetitions(pool, _LARGE_EXAMPLE_COUNT)
        result = simulate_coverage(pool, example_count, _TRIAL_COUNT, low_precision_pool=rounded_pool)
        rounding_error = (
            compute_exhaustive_values(rounded_pool).mean() / compute_exhaustive_values(pool).mean() - 1
        )
        yield {
            "model": name,
            "pool": f"{plane_count} planes of {pool_example_count:,} examples",
            "error of bfloat16 alone": f"{rounding_error:+.1%}",
            "coverage": f"{result.coverage:.1%}",
            "bias": _format_bias(result),
            "bias in float32": _format_bias(simulate_coverage(pool, example_count, _TRIAL_COUNT)),
            "planes": f"{result.mean_plane_count:.0f}",
            "evaluations in float32": f"{result.mean_evaluation_count:,.0f}",
        }


def benchmark_racing(data_directory):
    """How often a race on 10,000 examples ends at the exhaustive maximum, in 300 trials"""
    for name, pool in _load_pools(data_directory):
        value_ratios, pass_counts = simulate_races(
            pool, _round_up_to_repetitions(pool, _LARGE_EXAMPLE_COUNT), _TRIAL_COUNT
        )
        yield {
            "model": name,
            "found it": f"{np.isclose(value_ratios, 1).mean():.1%}",
            "worst value": f"{value_ratios.min() - 1:+.1%}",
            "passes": f"{pass_counts.mean():.1f}",
        }


def benchmark_fixed_batches(data_directory):
    """Coverage on fixed batches, in 300 trials on 30 planes of 10,000 images"""
    for name in coupled.EPOCHS_BY_LOSS:
        for batch_size in (32, 128):
            pool = coupled.load_batch_loss_pool(name, data_directory, batch_size)
            batch_count = pool.shape[2]
            default = simulate_coverage(pool, batch_count, _TRIAL_COUNT, batch_size)
            fixed_cost = simulate_coverage(
                pool, batch_count, _TRIAL_COUNT, batch_size, planes=12, examples=128
            )
            value_ratios, pass_counts = simulate_races(pool, batch_count, _TRIAL_COUNT, batch_size)
            yield {
                "loss": name,
                "batch size": batch_size,
                "sharpness": f"{compute_exhaustive_values(pool).mean():.3g}",
                "default: coverage": f"{default.coverage:.1%}",
                "bias": _format_bias(default),
                "evaluations": f"{default.mean_evaluation_count:,.0f}",
                "fixed cost: coverage": f"{fixed_cost.coverage:.1%}",
                "its bias": _format_bias(fixed_cost),
                "race finds the maximum": f"{np.isclose(value_ratios, 1).mean():.1%}",
                "passes": f"{pass_counts.mean():.1f}",
            }


def _load_pools(data_directory):
    for name in POOL_SIZES:
        yield name, load_loss_pool(load_workload(name, data_directory))


def _round_up_to_repetitions(pool, example_count):
    return math.ceil(example_count / pool.shape[2]) * pool.shape[2]


def _format_bias(result):
    return f"{result.bias:+.1%} ± {result.bias_error:.1%}"
