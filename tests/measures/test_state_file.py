"""Resuming the Hessian, adaptive sharpness and Keskar's sharpness."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import build_mlp, generate_clusters
from torch import nn

import sharpscape
from sharpscape.core.errors import CorruptFileError
from sharpscape.measures.hessian import api as hessian_api
from sharpscape.measures.hessian import lanczos, trace
from sharpscape.storage.tensor_files import load_tensors, save_tensors
from tests.reference.engine_calls import count_passes

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def model():
    return build_mlp(hidden_size=6)


@pytest.fixture
def data():
    return generate_clusters(48)[0]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.usefixtures("save_every_step")
@pytest.mark.parametrize(
    ("function_name", "options"),
    [
        ("hessian", {"top": 2, "trace": False}),
        ("hessian", {"tolerance": 0.5, "trace": False, "density": True}),
        ("hessian", {"tolerance": 0.5, "trace_tolerance": 0.01}),
        ("adaptive_sharpness", {"group_size": 16, "steps": 14, "norm": "l2"}),
        ("adaptive_sharpness", {"case": "average", "group_size": 16, "draws": 40}),
        ("keskar_sharpness", {"steps": 40, "epsilon": 0.1}),
    ],
    ids=["eigenpairs", "density", "trace", "worst", "average", "keskar"],
)
def test_measure_resumes_after_interrupts_with_same_result(
    model, data, out, function_name, options, monkeypatch
):
    monkeypatch.setattr(lanczos, "_MAX_BASIS_BYTES", 0)  # so that the basis is restarted
    monkeypatch.setattr(hessian_api, "DENSITY_STEP_COUNT", 20)
    monkeypatch.setattr(trace, "_FIRST_PASS_PRODUCT_COUNT", 24)
    monkeypatch.setattr(trace, "_MAX_PRODUCT_COUNT", 48)  # two passes of four probes for each of six batches
    monkeypatch.setattr(trace, "_MIN_BATCH_SIZE", 8)
    measure = partial(getattr(sharpscape, function_name), model, data, **options)
    with count_passes() as uninterrupted:
        expected = measure()

    interval = uninterrupted.pass_count * 3 // 10
    for _ in range(3):
        with count_passes(interrupt_at=interval), pytest.raises(KeyboardInterrupt):
            measure(out=out)
    with count_passes() as resumed:
        result = measure(out=out)
    assert replace(result, evaluations=expected.evaluations) == expected
    assert result.evaluations > expected.evaluations
    assert resumed.pass_count < 0.6 * uninterrupted.pass_count

    with count_passes() as finished:
        assert replace(measure(out=out), evaluations=expected.evaluations) == expected
    assert finished.pass_count == 1  # the check of the inputs


def test_finished_file_has_eigenvectors_but_no_basis(model, data, out):
    expected = sharpscape.hessian(model, data, top=2, trace=False, out=out)
    result = sharpscape.hessian(model, data, top=2, trace=False, out=out)
    torch.testing.assert_close(result.eigenvectors, expected.eigenvectors, rtol=0, atol=0)
    tensors, _ = load_tensors(out)
    assert sorted(tensors) == [
        f"state/eigenpairs/{name}" for name in ("converged", "residuals", "values", "vectors")
    ]


def test_diverged_result_is_restored(model, data, out):
    nn.init.constant_(model[0].weight, math.nan)
    for _ in range(2):
        assert sharpscape.hessian(model, data, out=out).status == "diverged"


def test_measure_rejects_file_of_other_measurement(model, data, out):
    sharpscape.keskar_sharpness(model, data, steps=1, out=out)
    content = out.read_bytes()
    measure = partial(sharpscape.keskar_sharpness, steps=1, out=out)
    for call, difference in [
        (partial(measure, model, data, steps=2), "options"),
        (partial(measure, model, data, layers="0"), "options"),
        (partial(measure, build_mlp(hidden_size=6), data), "weights"),
        (partial(sharpscape.hessian, model, data, out=out), "options"),
        (partial(measure, model, (data[0] + 1, data[1])), "examples differ"),
        (partial(measure, model, data, loss=nn.CrossEntropyLoss(label_smoothing=0.5)), "losses"),
    ]:
        with pytest.raises(sharpscape.InputError, match=f"another model, data or settings .*{difference}"):
            call()
    assert out.read_bytes() == content


def test_measure_rejects_invalid_out(model, data, out):
    with pytest.raises(sharpscape.InputError, match=r"must be a \.safetensors file, got .*state\.json"):
        sharpscape.hessian(model, data, out=out.with_suffix(".json"))
    save_tensors(out, model.state_dict(), {})
    with pytest.raises(sharpscape.InputError, match="pass another out"):
        sharpscape.hessian(model, data, out=out)
    out.write_bytes(out.read_bytes()[:-1])
    with pytest.raises(CorruptFileError):
        sharpscape.hessian(model, data, out=out)
