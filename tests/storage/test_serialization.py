import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydantic
import pytest

from sharpscape.core.errors import CorruptFileError
from sharpscape.core.fallbacks import Fallback
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.serialization import declare_keys, from_record, to_json_value, to_record

SOURCE = Path("record.json")


@declare_keys(("examples", "example_count"), "loss")
@dataclass(frozen=True)
class Point:
    loss: float
    example_count: int


@declare_keys("points", "size", "margin", unstored=["cache"], omit_if_default=["margin"])
@dataclass(frozen=True)
class Curve:
    points: tuple[Point, ...]
    margin: float = 0.0
    cache: dict[str, int] = field(default_factory=dict)

    @property
    def size(self):
        return len(self.points)


@declare_keys(("name", "label"))
@dataclass(frozen=True)
class NamedPoint(Point):
    label: str = ""


@declare_keys(("lr", "learning_rate"), "nesterov", omit_if_default=["nesterov"])
class Options(pydantic.BaseModel):
    learning_rate: float = pydantic.Field(0.1, alias="lr")
    nesterov: bool = False


def test_to_record_writes_declared_keys_in_declared_order():
    record = to_record(Curve((Point(math.inf, 3),), cache={"a": 1}))
    assert record == {"points": [{"examples": 3, "loss": "inf"}], "size": 1}
    assert list(record["points"][0]) == ["examples", "loss"]


def test_to_record_rejects_nested_dataclass_without_keys():
    undeclared = dataclasses.make_dataclass("Undeclared", ["loss"])
    with pytest.raises(TypeError, match="Undeclared has no stored keys"):
        to_record(Curve((undeclared(0.5),)))


def test_to_record_appends_subclass_keys():
    assert list(to_record(NamedPoint(0.5, 3, "a"))) == ["examples", "loss", "name"]


def test_to_record_omits_new_option_only_at_default():
    assert to_record(Options()) == {"lr": 0.1}
    assert to_record(Options(nesterov=True)) == {"lr": 0.1, "nesterov": True}


@pytest.mark.parametrize(
    "value",
    [Curve((Point(-math.inf, 3),), margin=2.0), NamedPoint(0.5, 3, "a"), Options(lr=0.5, nesterov=True)],
)
def test_from_record_inverts_to_record(value):
    assert from_record(type(value), to_record(value), SOURCE) == value


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"loss": 1, "example_count": 3}, "points.examples is missing"),
        ({"loss": "x", "examples": 3}, "points.loss must be a valid number"),
    ],
)
def test_from_record_names_file_and_stored_key_when_invalid(point, message):
    with pytest.raises(CorruptFileError, match=f"record.json .*{message}"):
        from_record(Curve, {"points": [point]}, SOURCE)


@pytest.mark.parametrize(
    ("field_names", "message"),
    [(["example_count"], r"names \['examples'\]"), (["examples", "seed"], r"has the fields \['seed'\]")],
    ids=["renamed", "added"],
)
def test_declare_keys_rejects_changed_fields(field_names, message):
    with pytest.raises(TypeError, match=message):
        declare_keys("examples")(dataclasses.make_dataclass("Changed", field_names))


def test_to_json_value_converts_numpy_values_and_nested_objects():
    value = {1: np.array([np.nan, 2]), "count": np.int64(3), "fallbacks": (Fallback("a", "b", "c"),)}
    expected = {"1": ["nan", 2.0], "count": 3, "fallbacks": [{"kind": "a", "action": "b", "cause": "c"}]}
    assert compute_fingerprint(to_json_value(value)) == compute_fingerprint(expected)
