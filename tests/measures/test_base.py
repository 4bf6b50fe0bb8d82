import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sharpscape.data.sources import as_examples
from sharpscape.measures.base import Column, MeasureContext
from sharpscape.measures.sharpness.measure import SharpnessMeasure
from tests.measures.toy_measure import DistanceMeasure

SPLITS = {
    name: SimpleNamespace(digest=f"{name} examples", metadata_digest=f"{name} metadata")
    for name in ("train", "test")
}


def test_context_gives_model_in_eval_mode_and_batches_in_order(tmp_path):
    data = torch.randn(10, 3), torch.arange(10)
    context = MeasureContext(
        model=nn.Dropout(),
        splits={"test": SimpleNamespace(examples=as_examples(data))},
        device=torch.device("cpu"),
        output_path=tmp_path / "partial.json",
        history=[],
        build_initial_model=nn.Dropout,
    )
    assert not context.model.training
    inputs, targets = zip(*context.iterate_batches("test", batch_size=4), strict=True)
    assert [len(batch) for batch in targets] == [4, 4, 2]
    torch.testing.assert_close((torch.cat(inputs), torch.cat(targets)), data)


def test_cache_key_includes_grouping_and_checkpoint():
    measure = SharpnessMeasure(on="test", by="label")
    expected = [("label", "test metadata"), measure.get_identity(), "5.safetensors"]
    assert measure.get_cache_key(SPLITS, "5.safetensors") == expected


def test_cache_key_includes_extra_splits():
    class GapMeasure(DistanceMeasure):
        extra_splits = ("test",)

    assert GapMeasure().get_cache_key(SPLITS) == [*DistanceMeasure().get_cache_key(SPLITS), "test examples"]


def test_cache_key_rejects_identity_that_omits_changed_option():
    class ScaledMeasure(DistanceMeasure):
        scale: float = 1.0

    assert ScaledMeasure().get_cache_key(SPLITS) == DistanceMeasure().get_cache_key(SPLITS)
    with pytest.raises(TypeError, match="omits the option scale=2.0"):
        ScaledMeasure(scale=2).get_cache_key(SPLITS)


def test_result_columns_name_test_split_and_decode_infinity():
    columns = DistanceMeasure(on="test").get_result_columns({"value": "inf"})
    assert columns == [Column("distance_l2_test", "L2 distance per epoch on test data", math.inf)]


@pytest.mark.parametrize(
    ("options", "expected_cost"),
    [
        ({}, 25_000),
        ({"tolerance": 0.5, "by": "label"}, 4 * 3000),
        ({"planes": 2, "examples": 100}, 1800),
        ({"planes": 2, "exhaustive": True}, 242_000),
        ({"planes": 2, "variant": "authors"}, 4 * (3000 + 81 * 64)),
    ],
)
def test_sharpness_measure_estimates_cost(options, expected_cost):
    assert SharpnessMeasure(**options).estimate_cost(1000) == pytest.approx(expected_cost)
