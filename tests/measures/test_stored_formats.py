"""Stored keys and hashes. Each hash here was computed by the code that preceded the config classes."""

import pytest
import torch
from torch import nn

import sharpscape
from sharpscape.measures.registry import get_measure_classes
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.records import read_record

SHARPNESS_KEYS = """
    format_version value stderr interval status planes choice_error center_loss center_loss_stderr
    center_accuracy peak_loss peak_accuracy chance_loss lower_point radius seed tolerance variant exhaustive
    examples evaluations execution notes looked_lower groups relative_error saturated sampling
"""
HESSIAN_KEYS = """
    format_version eigenvalues residuals trace trace_stderr trace_interval layers density status parameters
    examples of_examples seed evaluations execution notes
"""
RISE_KEYS = (
    "format_version measure value stderr interval status center_loss settings evaluations execution notes"
)
MAXIMUM_KEYS = """
    point rise top correct center center_correct weight examples variance optimism dominance
    inside_gain lowest selection weighted_variances
"""


def assert_keys(record, expected_keys):
    assert list(record) == expected_keys.split()


@pytest.fixture
def model():
    model = nn.Linear(2, 2)
    model.weight.data = torch.tensor([[1.0, -1], [0.5, 2]])
    model.bias.data.zero_()
    return model


@pytest.fixture
def data():
    return torch.randn(20, 2), torch.arange(20) % 2


def test_sharpness_has_stored_keys(model, data):
    record = sharpscape.sharpness(model, data, planes=2, exhaustive=True, by=data[1]).to_dict()
    assert_keys(record, SHARPNESS_KEYS)
    assert_keys(record["groups"]["0"], SHARPNESS_KEYS)
    assert_keys(record["planes"][0], "seed value alpha beta loss accuracy examples deviation")
    assert_keys(record["lower_point"], "seed alpha beta change")


def test_difference_has_stored_keys(model, data):
    record = sharpscape.compare(*sharpscape.sharpness(model, data, planes=2, radius=[0.1, 0.2])).to_dict()
    assert_keys(record, "format_version value stderr interval shared_planes names significant results")
    assert_keys(record["results"][0], SHARPNESS_KEYS)


def test_hessian_has_stored_keys(model, data):
    record = sharpscape.hessian(model, data, density=True, trace_tolerance=0.9).to_dict()
    assert_keys(record, HESSIAN_KEYS)
    assert_keys(record["layers"]["weight"], "value stderr interval")
    assert_keys(record["density"], "nodes weights")


@pytest.mark.parametrize(
    ("function_name", "options", "settings_keys"),
    [
        ("adaptive_sharpness", {"steps": 1}, "case rho group_size norm examples steps normalize_logits seed"),
        (
            "adaptive_sharpness",
            {"case": "average", "draws": 2},
            "case rho group_size draws normalize_logits seed",
        ),
        ("keskar_sharpness", {"steps": 1}, "epsilon steps examples seed"),
    ],
)
def test_rise_has_stored_keys(model, data, function_name, options, settings_keys):
    record = getattr(sharpscape, function_name)(model, data, **options).to_dict()
    assert_keys(record, RISE_KEYS)
    assert_keys(record["settings"], settings_keys)


@pytest.mark.parametrize(("radius", "identity"), [(1, "8eedeba4407320d9"), (1.0, "f5a8f96dbcc6fe75")])
def test_resume_file_has_stored_keys_and_identity(model, data, tmp_path, radius, identity):
    sharpscape.sharpness(model, data, planes=2, radius=radius, out=tmp_path / "out.json")
    record = read_record(tmp_path / "out.json")
    assert_keys(
        record, "identity probe data peaks whole_disc evaluations seconds screened results rounds screening"
    )
    assert_keys(record["peaks"][0][0], MAXIMUM_KEYS)
    assert record["identity"] == identity


@pytest.mark.parametrize(
    ("name", "options", "expected_hash"),
    [
        ("sharpness", {}, "ed1e18a6dabbb7d0"),
        ("sharpness", {"planes": 3, "radius": 1, "examples": 32, "seed": 2}, "730e1ae34b3fb770"),
        ("hessian", {}, "fd1be11a93eb00b6"),
        ("hessian", {"top": 2, "examples": 9}, "c39bbf91458046fb"),
        ("adaptive", {}, "e7e073d230b39417"),
        (
            "adaptive",
            {"rho": 1, "examples": 1024, "group_size": 128, "steps": 20, "draws": 100},
            "d4f331df79cc4c9d",
        ),
        ("keskar", {}, "4d59ab7c0c1798ee"),
        ("keskar", {"steps": 10, "examples": 8}, "c0fdc4173951d550"),
        ("landscape", {}, "a3fdaaee54241a9c"),
    ],
)
def test_measure_has_stored_cache_key(name, options, expected_hash):
    measure = get_measure_classes()[name](**options)
    assert compute_fingerprint(measure.get_cache_key({})) == expected_hash


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sharpness", {"precision": "float32"}),
        ("hessian", {"density": True}),
        ("hessian", {"tolerance": 0.01}),
        ("hessian", {"trace_tolerance": 0.5}),
        ("hessian", {"layers": "fc1"}),
        ("adaptive", {"layers": ["fc1"]}),
        ("keskar", {"layers": "fc1"}),
    ],
)
def test_cache_key_depends_on_option_added_after_first_release(name, options):
    measure_class = get_measure_classes()[name]
    assert measure_class(**options).get_cache_key({}) != measure_class().get_cache_key({})


def test_sharpness_section_has_stored_keys():
    record = get_measure_classes()["sharpness"]().to_record()
    assert_keys(
        record, "on seed tolerance planes examples radius variant exhaustive time_budget by over_epochs"
    )
