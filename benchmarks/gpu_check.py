"""Run the tests that use a device and the GPU table in under eight minutes, and write one Markdown file."""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu import CASES, run_case
from sharpscape.core.devices import describe_machine, resolve_device

# Seconds from the start by which each stage must end, so a stage may use what earlier ones have left.
TEST_DEADLINE = 150
WORKLOAD_DEADLINES = {"ResNet-20": 210, "CNN10": 340, "CNN14": 390, "GPT-2": 455}

_INTERRUPT_TIMEOUT = 10  # seconds for pytest to write its report after an interrupt
_MAX_TEST_PROCESS_COUNT = 12  # each has a CUDA context of about 0.5 GB
_MAX_LISTED_FAILURE_COUNT = 30
_MAX_MESSAGE_LENGTH = 160
_TINY_TEST_PATHS = ["tests/engine/cuda", "tests/engine/test_synchronization.py"]


def append_line(output_file, line):
    print(line, flush=True)
    with output_file.open("a", encoding="utf-8") as file:
        print(line, file=file)


def format_message(message):
    """Return one short line that can stand in a Markdown table."""
    return " ".join(message.replace("|", "/").split())[:_MAX_MESSAGE_LENGTH]


def run_tests(output_file, tiny, timeout):
    """Run the tests on the accelerators, or without any on the CPU. Return whether all passed."""
    marker = "device" if resolve_device().type == "cpu" else "accelerator"
    process_count = min(os.cpu_count(), _MAX_TEST_PROCESS_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        report_file = Path(directory, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marker, f"-n{process_count}"]
        command += [f"--junitxml={report_file}", *(_TINY_TEST_PATHS if tiny else [])]
        process = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            append_line(output_file, f"The tests were interrupted after {timeout:.0f} s.\n")
            interrupt_process(process)
        test_cases = list(ElementTree.parse(report_file).iter("testcase")) if report_file.exists() else []
    failures = [(case, child) for case in test_cases for child in case if child.tag in ("failure", "error")]
    skipped_count = sum(case.find("skipped") is not None for case in test_cases)
    append_line(
        output_file,
        f"Tests marked `{marker}`: {len(test_cases)} ran, {len(failures)} failed, {skipped_count} skipped.\n",
    )
    for case, failure in failures[:_MAX_LISTED_FAILURE_COUNT]:
        message = format_message(failure.get("message", ""))
        append_line(output_file, f"- `{case.get('classname')}.{case.get('name')}`: {message}")
    return process.returncode == 0


def interrupt_process(process):
    process.send_signal(signal.SIGINT)
    try:
        process.wait(_INTERRUPT_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def run_workload(output_file, workload_name, tiny, deadline):
    """Run the workload's cases in a process that ends at `deadline`. Return whether all finished."""
    # The fork server imports torch once, and has no CUDA context for a workload to inherit.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.gpu"])
    has_finished_all = True
    with context.Pool(1) as pool:
        for case_index, case in enumerate(CASES[workload_name]):
            result = pool.apply_async(run_case, (workload_name, case_index, tiny))
            try:
                cells = result.get(max(deadline - time.monotonic(), 0))
            except Exception as error:  # also a timeout; the other cases still get their rows
                cells = ["", "", "", format_message(f"{type(error).__name__} {error}")]
                has_finished_all = False
            append_line(output_file, f"| {' | '.join([workload_name, case.name, case.target, *cells])} |")
    return has_finished_all


def main():
    start_time = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the Markdown file, which is replaced")
    parser.add_argument("--only", nargs="+", choices=["tests", *CASES], default=["tests", *CASES])
    parser.add_argument(
        "--tiny", action="store_true", help="a few tests and tiny models, which a CPU can run"
    )
    arguments = parser.parse_args()
    device = resolve_device()
    if device.type == "cpu" and not arguments.tiny:
        parser.error("torch finds no GPU; pass --tiny (make gpu-check TINY=1) to try the check on a CPU")

    output_file = arguments.out
    output_file.parent.mkdir(parents=True, exist_ok=True)
    output_file.write_text("", encoding="utf-8")
    machine = describe_machine(device)
    versions = machine["versions"]
    append_line(
        output_file,
        f"{machine['device']}; {machine['processor']}, {machine['threads']} threads; "
        f"Python {versions['python']}, torch {versions['torch']}, sharpscape {versions['sharpscape']}\n",
    )
    if arguments.tiny:
        append_line(output_file, "The models are tiny, so the targets do not apply.\n")
    outcomes = []
    if "tests" in arguments.only:
        outcomes.append(run_tests(output_file, arguments.tiny, start_time + TEST_DEADLINE - time.monotonic()))
    append_line(output_file, "\n| model | case | target on an H100 | sharpscape | peer | ratio | details |")
    append_line(output_file, "|---|---|---|---|---|---|---|")
    for workload_name, deadline in WORKLOAD_DEADLINES.items():
        if workload_name in arguments.only:
            outcomes.append(run_workload(output_file, workload_name, arguments.tiny, start_time + deadline))
    verdict = "Every test passed and every case finished" if all(outcomes) else "A test or a case failed"
    append_line(output_file, f"\n{verdict}; the check took {time.monotonic() - start_time:.0f} s.")
    raise SystemExit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
