"""`batch_norm="batch"`, against a plain loop over a copy whose batch-norm layers are in train mode."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, capture_model_state, generate_clusters
from torch import nn

import sharpscape
from sharpscape.data.units import PADDING, make_fixed_batches
from sharpscape.measures.landscape.measure import LandscapeMeasure
from sharpscape.measures.sharpness.measure import SharpnessMeasure
from tests.reference import baseline
from tests.reference.networks import ResNet

pytestmark = pytest.mark.usefixtures("device")


def compute_expected_surface(model, data, seed, batch_size=128):
    units = make_fixed_batches(np.arange(len(data[1])), batch_size)
    shuffled_data = [tensor[units[units != PADDING]] for tensor in data]
    directions = sharpscape.directions(model, seed)
    return baseline.compute_surface(model, shuffled_data, directions, batch_size, batch_norm="batch")


def build_normalized_mlp():
    return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4))


def compute_mean_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize(
    "options",
    [{}, {"exhaustive": True}, {"batch_loss": compute_mean_loss}, {"batch_size": 32}],
    ids=["raced", "exhaustive", "scalar_loss", "batch_size"],
)
def test_sharpness_matches_plain_loop_and_leaves_model_unchanged(cnn, images, options):
    state = capture_model_state(cnn)
    result = sharpscape.sharpness(cnn, images, planes=1, batch_norm="batch", **options)
    assert capture_model_state(cnn) == state
    expected = compute_expected_surface(cnn, images, result.planes[0].seed, options.get("batch_size", 128))
    assert result.center_loss == pytest.approx(expected[5, 5], rel=1e-4)
    assert result.value == pytest.approx(baseline.compute_sharpness(expected), rel=1e-3)
    assert result.execution.path == "fast"
    assert result.execution.fixed_batches


def test_landscape_matches_plain_loop_with_residuals():
    model = ResNet(1)
    data = torch.randn(40, 3, 8, 8), torch.randint(10, (40,))
    surface = sharpscape.landscape(model, data, radius=0.25, points=3, batch_norm="batch", batch_size=16)
    expected = compute_expected_surface(model, data, seed=0, batch_size=16)
    np.testing.assert_allclose(surface.loss, expected[::5, ::5], rtol=1e-4)
    assert surface.execution.path == "fast"


def test_sharpness_does_not_read_running_statistics(cnn, images):
    expected = sharpscape.sharpness(cnn, images, planes=2, examples=128, batch_norm="batch")
    cnn[1].running_var.fill_(torch.nan)
    assert sharpscape.sharpness(cnn, images, planes=2, examples=128, batch_norm="batch") == expected


def test_model_without_batch_norm_has_same_value_and_cost_in_both_modes():
    (data,) = generate_clusters(300)
    model = build_mlp()
    expected = sharpscape.sharpness(model, data, tolerance=0.3)
    result = sharpscape.sharpness(model, data, tolerance=0.3, batch_norm="batch")
    assert (result.value, result.evaluations) == (expected.value, expected.evaluations)
    assert "batch_norm='batch' has no effect" in str(result)


def test_results_record_and_print_mode(cnn, images, tmp_path):
    result = sharpscape.sharpness(cnn, images, planes=2, examples=128, batch_norm="batch")
    result.save(tmp_path / "result.json")
    assert sharpscape.Sharpness.load(tmp_path / "result.json").batch_norm == "batch"
    assert str(result).startswith("Sharpness with batch statistics at radius 0.25")
    surface = sharpscape.landscape(cnn, images, radius=0.25, points=3, batch_norm="batch")
    for name in ("surface.json", "surface.h5"):
        surface.save(tmp_path / name)
        assert "with batch statistics" in str(sharpscape.Surface.load(tmp_path / name).sharpness())

    running = sharpscape.sharpness(cnn, images, planes=2, examples=128)
    assert "batch_norm" not in running.to_dict()
    with pytest.raises(sharpscape.InputError, match="first has batch_norm='batch' and second has"):
        sharpscape.compare(result, running)


@pytest.mark.parametrize("build_model", [build_normalized_mlp, build_mlp])
@pytest.mark.parametrize(
    ("name", "options"), [("sharpness", {"planes": 2}), ("landscape", {"points": 2})], ids=["planes", "grid"]
)
def test_out_resumes_in_same_mode_only(build_model, name, options, tmp_path):
    arguments = build_model(), *generate_clusters(200)
    measure = getattr(sharpscape, name)
    options = options | {"out": tmp_path / "out.json"}
    expected = measure(*arguments, batch_norm="batch", **options)
    assert measure(*arguments, batch_norm="batch", **options).to_dict() == expected.to_dict()
    with pytest.raises(sharpscape.InputError, match="of another model, data or settings"):
        measure(*arguments, **options)


def test_monitor_keeps_mode_between_calls_and_applies_it_to_hessian():
    (data,) = generate_clusters(64)
    model = build_normalized_mlp()
    options = {"planes": 2, "examples": 64, "batch_size": 16}
    monitor = sharpscape.SharpnessMonitor(data, batch_norm="batch", hessian=True, **options)
    monitor.measure(model)
    result = monitor.measure(model)
    model[1].running_mean = None
    model[1].running_var = None
    assert result.value == pytest.approx(sharpscape.sharpness(model, data, **options).value, rel=1e-4)
    (expected,) = sharpscape.hessian(model, data, trace=False, batch_size=16).eigenvalues
    assert result.top_eigenvalue == pytest.approx(expected, rel=0.02)


def test_sections_name_mode_only_for_batch_statistics():
    measure = SharpnessMeasure(batch_norm="batch", radius=0.1)
    (column,) = measure.get_columns({"value": 1.0, "stderr": None})
    assert column.name == "sharpness_0.1_batch"
    assert column.label == "sharpness at radius 0.1 (batch statistics)"
    for measure_class in (SharpnessMeasure, LandscapeMeasure):
        default_record = measure_class().to_record()
        assert measure_class(batch_norm="running").to_record() == default_record
        assert measure_class(batch_norm="batch").to_record() == default_record | {"batch_norm": "batch"}
        assert measure_class(batch_norm="batch").get_cache_key({}) != measure_class().get_cache_key({})


def test_batch_of_one_value_is_refused():
    with pytest.raises(sharpscape.InputError, match="at least 2 examples"):
        sharpscape.sharpness(build_normalized_mlp(), *generate_clusters(20), batch_norm="batch", batch_size=1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_batch_norm_is_refused():
    model = torch.jit._script.script(build_normalized_mlp())
    with pytest.raises(sharpscape.InputError, match="TorchScript layer '1'"):
        sharpscape.sharpness(model, *generate_clusters(20), batch_norm="batch")
