from operator import attrgetter
from unittest.mock import Mock

import pytest
import torch
from helpers import build_mlp, generate_clusters
from torch import nn

import sharpscape
from sharpscape.measures.sharpness import rounds
from sharpscape.measures.sharpness.resume import ResumeFile
from sharpscape.storage.records import read_record

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def model():
    return build_mlp()


@pytest.fixture
def data():
    return generate_clusters(60)[0]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.json"


class CountingLoss:
    """A `batch_loss` that counts its calls, and raises KeyboardInterrupt in call number `interrupt_at`."""

    def __init__(self, interrupt_at=None):
        self.interrupt_at = interrupt_at
        self.call_count = 0

    def __call__(self, model, batch):
        self.call_count += 1
        if self.call_count == self.interrupt_at:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


@pytest.mark.parametrize(
    "options", [{"tolerance": 0.3, "radius": [0.25]}, {"planes": 6, "radius": [0.1, 0.2]}]
)
def test_sharpness_resumes_from_last_plane_after_interrupt(model, out, options, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_BATCH_SECONDS", 0)
    (data,) = generate_clusters(200)
    uninterrupted_loss = CountingLoss()
    expected = sharpscape.sharpness(model, data, batch_loss=uninterrupted_loss, **options)[-1]
    interrupted_loss = CountingLoss(interrupt_at=uninterrupted_loss.call_count * 3 // 4)
    with pytest.raises(KeyboardInterrupt):
        sharpscape.sharpness(model, data, batch_loss=interrupted_loss, out=out, **options)

    resumed_loss = CountingLoss()
    resumed = sharpscape.sharpness(model, data, batch_loss=resumed_loss, out=out, **options)[-1]
    assert resumed_loss.call_count < uninterrupted_loss.call_count / 2
    assert [plane.value for plane in resumed.planes] == pytest.approx(
        [plane.value for plane in expected.planes], rel=1e-5
    )


def test_sharpness_rejects_resume_file_of_other_measurement(model, data, out):
    sharpscape.sharpness(model, data, planes=1, out=out)
    with pytest.raises(sharpscape.InputError, match="another model, data or settings .*options"):
        sharpscape.sharpness(model, data, planes=1, out=out, seed=1)
    with pytest.raises(sharpscape.InputError, match="another model, data or settings .*examples differ"):
        sharpscape.sharpness(model, (torch.randn(60, 16), data[1]), planes=1, out=out)


def test_sharpness_adds_planes_to_finished_file_for_lower_tolerance(model, data, out, monkeypatch):
    coarse = sharpscape.sharpness(model, data, tolerance=0.5, out=out)
    with monkeypatch.context() as patch:
        patch.setattr(ResumeFile, "save_results", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            sharpscape.sharpness(model, data, tolerance=0.1, out=out)
    assert sharpscape.Sharpness.load(out) == coarse

    precise = sharpscape.sharpness(model, data, tolerance=0.1, out=out)
    assert precise.relative_error <= 0.1 < coarse.relative_error
    get_maximum = attrgetter("seed", "alpha", "beta", "accuracy")  # the values share a correction
    first_planes = precise.planes[: len(coarse.planes)]
    assert list(map(get_maximum, first_planes)) == list(map(get_maximum, coarse.planes))
    assert sharpscape.Sharpness.load(out) == precise


def test_sharpness_returns_stored_result_that_meets_tolerance(model, data, out):
    result = sharpscape.sharpness(model, data, tolerance=0.4, by=data[1] % 2, out=out)
    assert sharpscape.sharpness(model, data, tolerance=0.5, by=data[1] % 2, out=out) == result


def test_sharpness_discards_unfinished_round_of_other_tolerance(model, out, monkeypatch):
    (data,) = generate_clusters(200)
    monkeypatch.setattr(rounds, "MAX_BATCH_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        sharpscape.sharpness(model, data, tolerance=0.01, batch_loss=CountingLoss(3000), out=out)
    record = read_record(out)
    assert record["rounds"][0]["plane_indices"]
    result = sharpscape.sharpness(model, data, tolerance=0.9, batch_loss=CountingLoss(), out=out)
    assert len(result.planes) == len(record["peaks"][0])


def test_load_reads_result_with_groups_from_resume_file(model, data, out):
    result = sharpscape.sharpness(model, data, planes=2, by=["a", "b"] * 30, out=out)
    assert sharpscape.Sharpness.load(out) == result


def test_load_reads_saved_result_with_infinite_values(model, data, out):
    result = sharpscape.sharpness(model, data, planes=2, radius=1e30)
    assert result.status == "overflow"
    result.save(out)
    assert sharpscape.Sharpness.load(out).to_dict() == result.to_dict()


def test_load_rejects_file_without_exactly_one_result(model, data, tmp_path):
    sharpscape.sharpness(model, data, planes=1, radius=[0.1, 0.2], out=tmp_path / "radii.json")
    sharpscape.Recipe().save(tmp_path / "recipe.json")
    (tmp_path / "text.json").write_text('{"format_version": "1"}')
    messages = {"radii": "several radii", "recipe": "does not hold a result", "text": "format_version is '1'"}
    for name, message in messages.items():
        with pytest.raises(sharpscape.InputError, match=message):
            sharpscape.Sharpness.load(tmp_path / f"{name}.json")
