"""The time and peak memory of every public call and command, on a small input and a large one."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import sharpscape
from benchmarks.held_out_tasks import build_large_task, build_small_task
from sharpscape.tasks.audio.synthetic import write_scenes
from tests.reference.profiling import profile_call, run_in_new_process, time_call

_TASK_BUILDERS = {"small": build_small_task, "large": build_large_task}
_SCENE_COUNTS = {"small": (8, 2), "large": (40, 12)}  # locations and takes

_STUDY_TOML = """
data.path = "scenes"
features = { rate = 8000, window = 256, hop = 400, bands = 16, duration = 1.0 }
grid = { width = 0.0625, epochs = 2, learning_rate = [0.003, 0.01], optimizer = ["sgd", "adam"] }
sharpness = { tolerance = 0.3, radius = 0.1 }
"""


def benchmark_calls(data_directory):
    """Every Python call, with the memory that it takes beyond what the process held"""
    with tempfile.TemporaryDirectory() as name:
        profiles = {size: run_in_new_process(_profile_calls, size, Path(name)) for size in _TASK_BUILDERS}
    yield from _format_rows("call", profiles)


def benchmark_commands(data_directory):
    """Every command, from its start to its exit, with the peak memory of its process"""
    profiles = {size: _profile_commands(size, data_directory) for size in _TASK_BUILDERS}
    yield from _format_rows("command", profiles)


def _format_rows(heading, profiles_by_size):
    for name in profiles_by_size["small"]:
        row = {heading: f"`{name}`"}
        for size, profiles in profiles_by_size.items():
            seconds, megabytes = profiles[name]
            row[size] = f"{seconds:.2f} s, {megabytes:,.0f} MB"
        yield row


def _profile_calls(size, output_directory):
    """Return the seconds and megabytes of each call, by its name in the table."""
    model, train_data, valid_data = _TASK_BUILDERS[size]()
    for name in sharpscape.__all__:
        getattr(sharpscape, name)  # so that no timing includes a lazy import of the package
    profiles = {}

    def profile(name, function, *arguments, **options):
        results = []
        profiles[name] = profile_call(lambda: results.append(function(*arguments, **options)))
        return results[0]

    def profile_on_model(name, function, *arguments, **options):
        return profile(name, function, model, train_data, *arguments, progress=False, **options)

    profile_on_model("range_test", sharpscape.range_test, valid_data)
    profile_on_model("tune(epochs=3)", sharpscape.tune, valid_data, epochs=3)
    profile_on_model("train(epochs=3)", sharpscape.train, valid_data, epochs=3, learning_rate=0.003)
    for optimizer in ("kfac", "gdtuo", "sam"):
        name = f"train(epochs=1, optimizer={optimizer!r})"
        profile(
            name, sharpscape.train, *_TASK_BUILDERS[size](), epochs=1, optimizer=optimizer, progress=False
        )
    default_result = profile_on_model("sharpness", sharpscape.sharpness)
    protocol_result = profile_on_model("sharpness(planes=3)", sharpscape.sharpness, planes=3)
    profile_on_model("sharpness(planes=12, examples=128)", sharpscape.sharpness, planes=12, examples=128)
    profile("compare", sharpscape.compare, default_result, protocol_result)
    profile("directions", sharpscape.directions, model)
    surface = profile_on_model("landscape(examples=256)", sharpscape.landscape, examples=256)
    profile("plot_surfaces", sharpscape.plot_surfaces, {"": surface}, output_directory / "surface.png")
    profile_on_model("hessian(examples=1024)", sharpscape.hessian, examples=1024)
    profile_on_model("adaptive_sharpness", sharpscape.adaptive_sharpness)
    profile_on_model("keskar_sharpness(examples=1024)", sharpscape.keskar_sharpness, examples=1024)
    torch.save(model.state_dict(), output_directory / "model.pt")
    profile("load_weights", sharpscape.load_weights, model, output_directory / "model.pt")
    return profiles


def _profile_commands(size, data_directory):
    """Return the seconds and megabytes of each command, by its name in the table."""
    task = f"benchmarks.held_out_tasks:{_TASK_BUILDERS[size].__name__}"
    trained_task = f"{task} --checkpoint second/model.safetensors"
    impulse_response = min((data_directory / "micirp").resolve().glob("*.wav"))
    # The arguments that the table shows → the others.
    commands = {
        "--help": "",
        "tune --epochs 3": task,
        "train --epochs 1": f"{task} --out first --learning-rate 0.01",
        "train --epochs 3": f"{task} --out second --learning-rate 0.003",
        "sharpness": trained_task,
        "compare --tolerance 0.3": f"first second --model {task}",
        "landscape --examples 256": trained_task,
        "surface": "landscape.json --figure surface.png",
        "hessian --examples 1024": trained_task,
        "init": "scenes --out first.toml",
        "data info": "scenes",
        "data simulate": f"scenes --out devices --unseen {impulse_response}",
        "study --dry-run": "study.toml",
        "study": "study.toml",
        "status": "out/study",
        "report": "out/study",
        "predict": "out/study scenes",
    }
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_scenes(directory / "scenes", *_SCENE_COUNTS[size])
        (directory / "study.toml").write_text(_STUDY_TOML, encoding="utf-8")
        return {
            command: _profile_command(f"{command} {other_arguments}".split(), directory)
            for command, other_arguments in commands.items()
        }


def _profile_command(arguments, working_directory):
    # Through `time`, since a child that Python starts inherits this process's peak memory.
    command = ["time", "--format=%M", sys.executable, "-m", "sharpscape", *arguments]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    seconds, process = time_call(
        partial(
            subprocess.run, command, cwd=working_directory, env=environment, capture_output=True, text=True
        )
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    peak_kilobytes = int(process.stderr.split()[-1])
    return seconds, peak_kilobytes / 1000
