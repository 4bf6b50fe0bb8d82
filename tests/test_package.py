"""The package as a whole: its first use, its output, and the option names that its interfaces share."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import sharpscape
from sharpscape.cli.main import app
from sharpscape.measures.registry import get_measure_classes
from sharpscape.measures.sharpness.api import SharpnessOptions

FIRST_USE_SCRIPT = """
import pickle, random, numpy, torch

def serialize_states():
    return pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()))

model = torch.nn.Linear(3, 2)
data = torch.randn(40, 3), torch.randint(2, (40,))
initial_states = serialize_states()
import sharpscape
sharpscape.sharpness(model, data, planes=2, examples=16)
sharpscape.range_test(model, data, data, steps=10)
assert serialize_states() == initial_states
"""


def test_first_use_preserves_random_state():
    subprocess.run([sys.executable, "-c", FIRST_USE_SCRIPT], check=True)


def writes_to_terminal(node):
    """Return whether an AST node imports the console, or calls `print` on a standard stream."""
    if isinstance(node, ast.ImportFrom):
        return any(alias.name == "console" for alias in node.names)
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "print":
        files = [ast.unparse(keyword.value) for keyword in node.keywords if keyword.arg == "file"]
        return all(file.startswith("sys.") for file in files)
    return False


def test_library_modules_never_print():
    package_directory = Path(sharpscape.__file__).parent
    printing_modules = {
        path.relative_to(package_directory).as_posix()
        for path in package_directory.rglob("*.py")
        if any(map(writes_to_terminal, ast.walk(ast.parse(path.read_text(encoding="utf-8")))))
    }
    outside_cli = {module for module in printing_modules if not module.startswith("cli/")}
    assert outside_cli == {"rendering/terminal.py", "tasks/audio/commands.py"}


# A command or a study supplies these arguments itself.
SUPPLIED_KEYWORDS = {"model", "data", "train_data", "valid_data", "loss", "batch_loss", "progress"}
TARGET_OPTIONS = {"target", "checkpoint", "data", "study", "pattern", "duration", "width"}
CLUSTER_OPTIONS = {"ray", "cpus", "gpus"}


def get_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    names = {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
    return names - SUPPLIED_KEYWORDS


def get_options(command_name):
    names = {option.name for option in typer.main.get_command(app).commands[command_name].params}
    return names - TARGET_OPTIONS - {"as_json"}


@pytest.mark.parametrize(
    ("name", "command_only", "python_only"),
    [
        ("sharpness", {"on", *CLUSTER_OPTIONS}, {"batch_size", "cluster"}),
        (
            "landscape",
            {"on", "export", "figure", "style", *CLUSTER_OPTIONS},
            {"alphas", "betas", "batch_size", "cluster", "directions_file", "precision"},
        ),
        ("hessian", {"on", "figure"}, {"batch_size", "tolerance", "trace_tolerance"}),
    ],
)
def test_measure_command_options_match_keywords(name, command_only, python_only):
    options = get_options(name)
    keywords = get_keywords(getattr(sharpscape, name))
    assert options - keywords == command_only
    assert keywords - options == python_only


@pytest.mark.parametrize(
    ("name", "command_only", "python_only"),
    [("tune", set(), {"augment"}), ("train", set(), {"after_epoch", "augment", "resume"})],
)
def test_training_command_options_match_keywords_and_recipe_settings(name, command_only, python_only):
    """Both functions also take the settings of a recipe, as variadic keywords."""
    options = get_options(name)
    keywords = get_keywords(getattr(sharpscape, name))
    assert options - keywords - set(sharpscape.Recipe().settings()) == command_only
    assert keywords - options == python_only


@pytest.mark.parametrize(
    ("name", "function_name", "python_only"),
    [
        ("sharpness", "sharpness", {"by", "cluster", "out"}),
        ("hessian", "hessian", {"out"}),
        ("adaptive", "adaptive_sharpness", {"out"}),
        ("keskar", "keskar_sharpness", {"out"}),
        (
            "landscape",
            "landscape",
            {"alphas", "betas", "directions", "directions_file", "toward", "trajectory"}
            | {"precision", "cluster", "out"},
        ),
    ],
)
def test_study_section_keys_match_keywords(name, function_name, python_only):
    keys = set(get_measure_classes()[name].model_fields) - {"on", "by", "over_epochs"}
    keywords = get_keywords(getattr(sharpscape, function_name)) - {"batch_size", "device"}
    assert keys == keywords - python_only
    assert python_only <= keywords


def test_sharpness_overloads_declare_every_keyword():
    keywords = set(inspect.signature(sharpscape.sharpness).parameters)
    assert {*SharpnessOptions.__annotations__, "model", "data", "radius"} == keywords
