"""Print the benchmark tables in Markdown. Models and exhaustive planes are cached in benchmarks/cache."""

import argparse
from pathlib import Path

import torch

from benchmarks import (
    api_timings,
    audio,
    callbacks,
    cluster,
    copies,
    coverage,
    diagnosis,
    fault_injection,
    images,
    landscapes,
    report,
    speed,
    training,
    tuning,
)
from sharpscape.core.devices import resolve_device

# The name that --only takes → a function of the data directory that yields the table's rows.
# Its docstring is printed as the table's caption.
TABLES = {
    "protocol": speed.benchmark_protocol,
    "default": speed.benchmark_default_estimate,
    "one_pass": speed.benchmark_one_pass,
    "tenfold": speed.benchmark_tenfold_data,
    "untuned": speed.benchmark_untuned_models,
    "landscape": landscapes.benchmark_landscape,
    "hessian": landscapes.benchmark_hessian,
    "tuning": tuning.benchmark_tuning,
    "long_trainings": tuning.benchmark_long_trainings,
    "stability": tuning.benchmark_range_test_stability,
    "diagnosis": diagnosis.benchmark_diagnosis,
    "training": training.benchmark_training_step,
    "optimisers": training.benchmark_optimizers,
    "calls": api_timings.benchmark_calls,
    "commands": api_timings.benchmark_commands,
    "callbacks": callbacks.benchmark_callbacks,
    "adapter_memory": callbacks.benchmark_adapter_memory,
    "kills": fault_injection.benchmark_kills,
    "many_clips": audio.benchmark_many_clips,
    "long_recording": audio.benchmark_long_recording,
    "workers": cluster.benchmark_workers,
    "overhead": cluster.benchmark_overhead,
    "study": audio.benchmark_study,
    "features": audio.benchmark_features,
    "images": images.benchmark_images,
    "image_copies": images.benchmark_image_copies,
    "coverage": coverage.benchmark_coverage,
    "rounding": coverage.benchmark_rounding,
    "racing": coverage.benchmark_racing,
    "fixed_batches": coverage.benchmark_fixed_batches,
    "copies": copies.benchmark_copy_detection,
    "false_copies": copies.benchmark_false_copies,
    "copy_search": copies.benchmark_copy_search,
    "correlation_coverage": report.benchmark_correlation_coverage,
    "rival_coverage": report.benchmark_rival_coverage,
    "accuracy_coverage": report.benchmark_accuracy_coverage,
    "claims": report.benchmark_claims,
    "report_time": report.benchmark_report_time,
}


def print_row(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the directory of datasets (docs/benchmarks.md)"
    )
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=speed.WORKLOAD_NAMES,
        default=speed.WORKLOAD_NAMES,
        help="the workloads of protocol and default",
    )
    arguments = parser.parse_args()
    if not (arguments.data / "fsdd").is_dir():
        parser.error(f"{arguments.data} has no fsdd directory; see docs/benchmarks.md")

    processor = torch.cpu.get_capabilities().get("cpu_name")
    print(f"torch {torch.__version__} on {resolve_device()}; {processor}, {torch.get_num_threads()} threads")
    for name in arguments.only:
        print(f"\n{TABLES[name].__doc__}\n")
        options = {}
        if name in ("protocol", "default"):
            options = {"workload_names": arguments.workloads}
        for row_index, row in enumerate(TABLES[name](arguments.data, **options)):
            if row_index == 0:
                print_row(row.keys())
                print_row(["---"] * len(row))
            print_row(row.values())


if __name__ == "__main__":
    main()
