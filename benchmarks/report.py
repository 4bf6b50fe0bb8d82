"""The report's statistics on generated data, and its time."""

import itertools
import tempfile
import time
from pathlib import Path

from sharpscape.report.tables import Results
from sharpscape.report.writer import write_report
from tests.report import simulations
from tests.report.generated import generate_study

_INTERVAL_TRIAL_COUNT = 1000
_RIVAL_TRIAL_COUNT = 400
_NOISE_STUDY_COUNT = 500
_PLANTED_STUDY_COUNT = 300
_CONFIGURATION_COUNT = 24
_CLAIM_CASES = [
    ("normal", None),
    ("both skewed", None),
    *((shape, ("sharpness", "ood_accuracy")) for shape in simulations.SHAPES),
    ("normal", ("sharpness", "id_accuracy")),
]
_RIVAL_CASES = {
    "all are noise": (0.0, [0.0] * 8),
    "all have r = 0.5": (0.5, [0.5] * 8),
    "0.7 against 0.4 and noise": (0.7, [0.4] + [0.0] * 7),
    "0.3 against ±0.6": (0.3, [0.6, -0.6] * 4),
}


def benchmark_correlation_coverage(data_directory):
    """How often the 95% interval of Pearson's r contains it, in 1,000 trials; Fisher's is in parentheses"""
    for shape in simulations.SHAPES:
        row = {"data": shape}
        for point_count, r in itertools.product((12, 24, 96), (0.0, 0.7)):
            coverages = simulations.simulate_pearson_coverage(shape, r, point_count, _INTERVAL_TRIAL_COUNT)
            row[f"n = {point_count}, r = {r:g}"] = _format_coverages(*coverages)
        yield row


def benchmark_rival_coverage(data_directory):
    """Coverage for |r| minus the best of 8 rivals', in 400 trials; without the correction in parentheses"""
    for name, (r, rival_correlations) in _RIVAL_CASES.items():
        row = {"measures": name}
        for shape, is_skewed in (("normal", False), ("skewed", True)):
            coverages = simulations.simulate_rival_coverage(
                r, rival_correlations, is_skewed, _CONFIGURATION_COUNT, _RIVAL_TRIAL_COUNT
            )
            row[shape] = _format_coverages(*coverages)
        yield row


def benchmark_accuracy_coverage(data_directory):
    """Coverage of the clustered interval of accuracy, in 1,000 trials; the unclustered one in parentheses"""
    for accuracy in (0.5, 0.75, 0.95):
        row = {"accuracy": f"{accuracy:.0%}"}
        for group_count in (10, 20, 80):
            coverages = simulations.simulate_accuracy_coverage(accuracy, group_count, _INTERVAL_TRIAL_COUNT)
            row[f"{group_count} groups"] = _format_coverages(*coverages)
        yield row


def benchmark_claims(data_directory):
    """How many reports on 24 configurations and ten measures claim a predictor"""
    for shape, planted in _CLAIM_CASES:
        study_count = _PLANTED_STUDY_COUNT if planted else _NOISE_STUDY_COUNT
        yield {
            "data": shape,
            "r = 0.7 between": " and ".join(planted) if planted else "none",
            "studies": study_count,
            "claimed": f"{simulations.simulate_claims(shape, study_count, planted):.1%}",
        }


def benchmark_report_time(data_directory):
    """Seconds to read and report generated studies with ten measures and 800 test predictions a run"""
    for configuration_count, seed_count in ((24, 2), (100, 4), (400, 1)):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            generate_study(configuration_count, seed_count, directory).write(directory)
            start_time = time.perf_counter()
            start_processor_time = time.process_time()
            write_report(Results.read(directory), directory)
            yield {
                "runs": configuration_count * seed_count,
                "configurations": configuration_count,
                "seconds": f"{time.perf_counter() - start_time:.1f}",
                "CPU seconds": f"{time.process_time() - start_processor_time:.1f}",
                "page (MB)": f"{(directory / 'report.html').stat().st_size / 1e6:.1f}",
            }


def _format_coverages(coverage, other_coverage):
    return f"{coverage:.1%} ({other_coverage:.1%})"
