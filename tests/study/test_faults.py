"""Studies under kills, signals, a full disk, corrupt files and failing runs."""

import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import pandas as pd
import pytest
from helpers import STUDY_TOML, read_results_without_timings, run_command, run_study_file, write_study

from sharpscape import InputError
from tests.reference.engine_calls import count_passes
from tests.reference.fault_injection import kill_and_resume


def build_command(directory):
    return [sys.executable, "-m", "sharpscape", "study", directory / "study.toml", "--out", directory / "out"]


def read_run_states(output_directory):
    return [run["state"] for run in run_command("status", output_directory)["runs"]]


def test_study_gives_same_results_after_random_kills(tmp_path):
    text = STUDY_TOML.replace("epochs = 2", "epochs = 8").replace("planes = 2", "planes = 6")
    outcomes = kill_and_resume(write_study(tmp_path, text), tmp_path, kills=4)
    assert sum(len(outcome.activities) for outcome in outcomes) == 4
    assert max(outcome.max_relative_difference for outcome in outcomes) < 1e-5
    for pattern in ("checkpoint*", "unfinished*", ".*"):
        assert not list(tmp_path.glob(f"*/runs/*/{pattern}"))


@pytest.mark.parametrize(
    ("signal_number", "awaited_pattern"), [(signal.SIGINT, "checkpoint*"), (signal.SIGTERM, "unfinished*")]
)
def test_study_stops_cleanly_and_updates_status_on_signal(tmp_path, signal_number, awaited_pattern):
    write_study(
        tmp_path, STUDY_TOML.replace("epochs = 2", "epochs = 40").replace("planes = 2", "planes = 12")
    )
    with subprocess.Popen(build_command(tmp_path), stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob(f"out/runs/*/{awaited_pattern}")):
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        states_while_running = read_run_states(tmp_path / "out")
        process.send_signal(signal_number)
        process.send_signal(signal.SIGCONT)
        stderr = process.communicate()[1]
    assert process.returncode == 128 + signal_number
    assert stderr.endswith("run the same command to resume.\n")
    assert "Traceback" not in stderr
    assert states_while_running == ["running", "waiting"]
    assert read_run_states(tmp_path / "out") == ["stopped", "waiting"]


@pytest.mark.usefixtures("save_every_step")
def test_study_resumes_each_iterative_measure(finished_directory):
    study_file = finished_directory / "study.toml"
    output_directory = finished_directory / "out"
    sections = "[hessian]\ntrace = false\nexamples = 4\n[adaptive]\nsteps = 12\n[keskar]\nsteps = 12"
    study_file.write_text(study_file.read_text().replace("[0.01, 0.03]", "0.01") + sections)
    shutil.copytree(output_directory, finished_directory / "uninterrupted")
    run_study_file(study_file, out="uninterrupted")

    # No call gets enough passes for a whole measure, so the study ends only if each measure resumes.
    interrupted_measures = set()
    for _ in range(12):
        with count_passes(interrupt_at=9), suppress(KeyboardInterrupt):
            run_study_file(study_file)
            break
        interrupted_measures |= {
            path.name.split("-")[1] for path in output_directory.glob("runs/*/unfinished*")
        }
    else:
        pytest.fail("the study did not finish in 12 calls")
    assert interrupted_measures == {"hessian", "adaptive", "keskar"}
    pd.testing.assert_frame_equal(
        read_results_without_timings(output_directory),
        read_results_without_timings(finished_directory / "uninterrupted"),
        check_exact=True,
    )
    assert not list(output_directory.glob("runs/*/unfinished*"))


def test_study_reports_disk_full_and_keeps_results(finished_directory):
    output_directory = finished_directory / "out"
    expected = read_results_without_timings(output_directory)
    shutil.rmtree(output_directory)
    for max_bytes, filename in ((30_000, "rows.f32"), (110_000, "checkpoint.safetensors")):
        process = subprocess.run(
            build_command(finished_directory),
            capture_output=True,
            text=True,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
        )
        assert process.returncode == 1
        assert process.stderr.endswith(
            f"{filename}: File too large; free disk space, and run the same command to resume\n"
        )
    run_study_file(finished_directory / "study.toml")
    pd.testing.assert_frame_equal(read_results_without_timings(output_directory), expected)


def flip_bit(content):
    """In JSON the bit is one of a digit, so that the file still parses."""
    index = len(content) * 2 // 3
    if content.startswith(b"{"):
        while content[index] not in b"12345678":
            index += 1
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


def truncate_content(content):
    return content[: len(content) // 2]


@pytest.mark.parametrize("corrupt_content", [flip_bit, truncate_content])
def test_study_recomputes_corrupt_files(finished_directory, corrupt_content):
    study_file = finished_directory / "study.toml"
    output_directory = finished_directory / "out"
    expected = read_results_without_timings(output_directory)
    run_study_file(study_file)  # so that the feature cache knows the copied clips
    for pattern in (
        "rows.f32",
        "index.json",
        "model.safetensors",
        "training.json",
        "heard.json",
        "sharpness-*",
        "test-*",
        "predictions-*",
    ):
        path = sorted(output_directory.glob(f"*/*/{pattern}"))[0]
        corrupted = corrupt_content(path.read_bytes())
        path.write_bytes(corrupted)
        if pattern == "rows.f32":
            shutil.rmtree(output_directory / "runs")
        run_study_file(study_file)
        actual = read_results_without_timings(output_directory)
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
        assert path.read_bytes() != corrupted


# While the file `fault` exists, the network with 3 hidden units fails in its sixth step.
FLAKY_NETWORK = """
from pathlib import Path
from torch import nn
from flaky_layers import Layer

class Flaky(nn.Sequential):
    step_count = 0

    def forward(self, inputs):
        self.step_count += self.training
        if self.step_count > 5 and self[1].out_features == 3 and Path(__file__).with_name("fault").exists():
            raise RuntimeError("injected <fault>")
        return super().forward(inputs)

def build(classes, frames, bands, hidden):
    return Flaky(nn.Flatten(), Layer(frames * bands, hidden), Layer(hidden, classes))
"""


def test_study_records_failed_run_and_retries_it(study_file):
    directory = study_file.parent
    output_directory = directory / "out"
    (directory / "flaky.py").write_text(FLAKY_NETWORK)
    (directory / "flaky_layers.py").write_text("from torch.nn import Linear as Layer")
    (directory / "fault").touch()
    grid = 'network = "flaky:build"\noptions.hidden = [3, 4]'
    study_file.write_text(STUDY_TOML.replace("width = 0.05", grid).replace("[0.01, 0.03]", "0.01"))
    with pytest.raises(InputError, match="1 of 2 runs failed.*RuntimeError: injected <fault>"):
        run_command("study", study_file, "--out", output_directory)
    failed_run, finished_run = run_command("status", output_directory)["runs"]
    assert (failed_run["state"], failed_run["detail"]) == ("failed", "RuntimeError: injected <fault>")
    assert finished_run["state"] == "done"
    assert "&lt;fault&gt;" in (output_directory / "report.html").read_text(encoding="utf-8")

    (directory / "fault").unlink()
    (checkpoint_path,) = output_directory.glob("runs/*/checkpoint.safetensors")
    checkpoint_path.write_bytes(flip_bit(checkpoint_path.read_bytes()))
    run_command("study", study_file, "--out", output_directory)
    run_study_file(study_file, out="uninterrupted")
    pd.testing.assert_frame_equal(
        read_results_without_timings(output_directory),
        read_results_without_timings(directory / "uninterrupted"),
        check_exact=True,
    )
    assert not list(output_directory.glob("runs/*/failure.txt"))


def test_study_records_no_failure_when_library_converts_interrupt(study_file, monkeypatch):
    def convert_interrupt(path):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ValueError("converted by a library") from None

    monkeypatch.setattr("sharpscape.study.context.load_tensors", convert_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_study_file(study_file)
    assert not list(study_file.parent.glob("out/runs/*/failure.txt"))
    assert read_run_states(study_file.parent / "out") == ["stopped", "waiting"]
