import json
import signal
import subprocess
import sys

import typer
from helpers import write_study

from sharpscape.cli.main import app
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.results.status import ProgressLog
from sharpscape.tasks.audio.demo import prepare_demo
from tests.reference.images import write_domain_directories


def run_in_subprocess(*arguments, python_options=()):
    command = [sys.executable, *python_options, "-m", "sharpscape", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_help_does_not_import_torch():
    result = run_in_subprocess("study", "--help", python_options=["-X", "importtime"])
    assert "--data" in result.stdout
    assert " typer" in result.stderr
    assert " torch" not in result.stderr


MODEL_FREE_SCRIPT = """
import sys
from sharpscape.cli.main import app
from sharpscape.report.plots import FIGURES

FIGURES.clear()  # drawing them takes longer than all the commands
for command_line in sys.argv[1:]:
    assert not app(command_line.split(), standalone_mode=False), f"{command_line} failed"
    assert "torch" not in sys.modules, f"{command_line} imported torch"
"""


def test_commands_without_model_do_not_import_torch(tmp_path):
    write_study(tmp_path)
    write_domain_directories(tmp_path / "images")
    (tmp_path / "table.csv").write_text("score,gap\n1,2\n2,1\n3,5\n")
    study_directory = StudyDirectory(tmp_path / "begun")
    study_directory.runs_directory.mkdir(parents=True)
    ProgressLog(study_directory, {"0": "first"})
    command_lines = [
        "init tones --pattern {label}_{domain}_{index}.wav --out audio.toml",
        "init images --pattern {domain}/{label}/{name}.png --out image.toml",
        "data info images --pattern {domain}/{label}/{name}.png",
        "data info study.toml",
        "data info image.toml",
        "report table.csv --measures score --target gap",
        "status begun",
    ]
    subprocess.run([sys.executable, "-c", MODEL_FREE_SCRIPT, *command_lines], cwd=tmp_path, check=True)


def test_help_lists_commands_in_order():
    assert " ".join(typer.main.get_command(app).commands) == (
        "demo init study status report predict sharpness compare hessian landscape surface tune train data"
    )


def test_main_writes_results_to_stdout_and_progress_to_stderr(tmp_path):
    study = write_study(tmp_path)
    (tmp_path / "tones").rename(tmp_path / "moved")
    result = run_in_subprocess(
        "study", study, "--data", tmp_path / "moved", "--out", tmp_path / "out", "--json"
    )
    assert [run["learning_rate"] for run in json.loads(result.stdout)["runs"]] == [0.01, 0.03]
    assert "[2/2] lr 0.03: sharpness" in result.stderr
    assert run_in_subprocess("report", tmp_path / "out", "--json").stdout == result.stdout


def test_main_exits_with_one_line_on_input_error(tmp_path):
    result = run_in_subprocess("report", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert (
        result.stderr
        == f"error: {tmp_path} has no results.json; run `sharpscape study` with that --out first\n"
    )


def test_demo_runs_study_file_edited_by_user(tmp_path):
    study_file = prepare_demo(tmp_path)
    settings = study_file.read_text().partition("[grid]")[0]
    study_file.write_text(
        settings + "[grid]\nwidth = 0.125\nepochs = 3\nlearning_rate = 0.01\n[sharpness]\nplanes = 2"
    )
    (run,) = json.loads(run_in_subprocess("demo", "--out", tmp_path, "--json").stdout)["runs"]
    assert run["id_accuracy"] > run["ood_accuracy"] > 1 / 6


CONVERTING_SCRIPT = """
import signal
from sharpscape.cli.main import app, main

@app.command("convert")
def convert_signal():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        raise ValueError("converted by a library") from None

main()
"""


def test_main_stops_when_library_converts_signal_into_error():
    command = [sys.executable, "-c", CONVERTING_SCRIPT, "convert"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 128 + signal.SIGTERM
    assert result.stderr.startswith("Stopped.")
