"""Files that the Python calls of release 0.1.0 stored open and resume."""

import numpy as np
import pytest
import torch
from compatibility.library_inputs import build_model, compute_contrastive_losses, wrap_in_autocast
from helpers import run_command
from safetensors.torch import load_file

import sharpscape
from sharpscape.storage.records import read_record
from sharpscape.storage.tensor_files import load_tensors


@pytest.fixture
def library_directory(release_directory):
    return release_directory / "library"


@pytest.fixture
def data(library_directory):
    tensors = load_file(library_directory / "data.safetensors")
    return tensors["inputs"], tensors["targets"]


@pytest.fixture
def model(library_directory):
    return sharpscape.load_weights(build_model(), library_directory / "trained.safetensors")


def test_recipe_load_reads_stored_file(library_directory):
    expected = sharpscape.Recipe("adamw", 0.01, schedule="1cycle", weight_decay=0.1, epochs=4)
    assert sharpscape.Recipe.load(library_directory / "recipe.json") == expected


def test_training_resumes_from_checkpoint(library_directory, data, model):
    stored_history = load_tensors(library_directory / "run/checkpoint.safetensors")[1]["history"]
    resumed_model = sharpscape.load_weights(build_model(), library_directory / "initial.safetensors")
    run = sharpscape.train(
        resumed_model,
        data,
        data,
        library_directory / "recipe.json",
        out=library_directory / "run",
        device="cpu",
    )
    assert [epoch.seconds for epoch in run.history[:2]] == [epoch["seconds"] for epoch in stored_history]
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


def test_sharpness_resumes_from_unfinished_file(library_directory, data, model):
    expected = sharpscape.Sharpness.load(library_directory / "sharpness.json")
    stored_record = read_record(library_directory / "unfinished_sharpness.json")
    example_counts = []
    model.register_forward_pre_hook(lambda _, inputs: example_counts.append(len(inputs[0])))
    result = sharpscape.sharpness(
        model, data, tolerance=0.3, out=library_directory / "unfinished_sharpness.json"
    )
    # The new planes have other samples than the release would have drawn.
    stored_losses = [maximum["top"] for maximum in stored_record["peaks"][0]]
    assert [plane.loss for plane in result.planes[: len(stored_losses)]] == stored_losses
    assert expected.interval[0] < result.value < expected.interval[1]
    assert result.evaluations == stored_record["evaluations"] + sum(example_counts)
    assert sum(example_counts) < expected.evaluations - stored_record["evaluations"] / 2


@pytest.mark.parametrize("name", ["surface.json", "surface.h5"])
def test_surface_load_reads_stored_file(library_directory, data, model, name):
    expected = sharpscape.landscape(model, data, points=5)
    np.testing.assert_allclose(
        sharpscape.Surface.load(library_directory / name).loss, expected.loss, rtol=1e-3
    )


def test_landscape_resumes_from_unfinished_file(library_directory, data, model):
    stored_loss = sharpscape.Surface.load(library_directory / "unfinished_surface.json").loss
    is_stored = ~np.isnan(stored_loss)
    example_counts = []
    model.register_forward_pre_hook(lambda _, inputs: example_counts.append(len(inputs[0])))
    surface = sharpscape.landscape(model, data, points=5, out=library_directory / "unfinished_surface.json")
    assert surface.loss[is_stored].tolist() == stored_loss[is_stored].tolist()
    assert sum(example_counts) < surface.loss.size * len(data[1])
    expected = sharpscape.Surface.load(library_directory / "surface.json")
    np.testing.assert_allclose(surface.loss, expected.loss, rtol=1e-3)


def test_report_rewrites_stored_table_report(library_directory):
    page = library_directory / "table_report/report.html"
    stored_time = page.stat().st_mtime_ns
    options = "--sharpness", "sharpness", "--id", "id", "--factors", "model"
    run_command("report", library_directory / "table.csv", *options, "--out", page.parent)
    assert page.stat().st_mtime_ns > stored_time


def test_sharpness_loads_but_does_not_resume_incorrect_result(library_directory, data, model):
    for name in ("contrastive", "autocast"):
        path = library_directory / f"{name}_sharpness.json"
        assert sharpscape.Sharpness.load(path).value == 0
        options = {"batch_loss": compute_contrastive_losses} if name == "contrastive" else {}
        if name == "autocast":
            wrap_in_autocast(model)
        with pytest.raises(sharpscape.InputError, match="precision or batches differ"):
            sharpscape.sharpness(model, data, planes=3, out=path, device="cpu", **options)
        assert sharpscape.sharpness(model, data, planes=1, device="cpu", **options).value > 0


def test_landscape_loads_but_does_not_resume_incorrect_surface(library_directory, data, model):
    path = library_directory / "autocast_surface.json"
    assert np.ptp(sharpscape.Surface.load(path).loss) == 0
    with pytest.raises(sharpscape.InputError, match="another model, data or settings"):
        sharpscape.landscape(wrap_in_autocast(model), data, points=5, out=path, device="cpu")
