import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sharpscape
from sharpscape.measures.landscape.grid_evaluation import order_coarse_to_fine

pytestmark = pytest.mark.usefixtures("device")


def build_interrupting_loss(max_evaluation_count):
    """Return a batch loss that raises `KeyboardInterrupt` after this many examples."""
    batch_sizes = []

    def compute_losses(model, batch):
        batch_sizes.append(len(batch[1]))
        if sum(batch_sizes) > max_evaluation_count:
            raise KeyboardInterrupt
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    return compute_losses


@pytest.fixture
def partial_path(cnn, images, tmp_path):
    """The file of a 7 × 7 landscape that was interrupted after 15 points."""
    path = tmp_path / "surface.json"
    batch_loss = build_interrupting_loss(30 * len(images[1]))
    with pytest.raises(KeyboardInterrupt):
        sharpscape.landscape(cnn, images, points=7, out=path, batch_loss=batch_loss)
    return path


@given(st.integers(2, 40), st.integers(2, 40))
def test_order_coarse_to_fine_starts_with_corners_and_halves_spacing(row_count, column_count):
    order = order_coarse_to_fine([row_count, column_count], 0)
    assert sorted(order) == list(range(row_count * column_count))
    assert set(order[:4]) == {
        0,
        column_count - 1,
        (row_count - 1) * column_count,
        row_count * column_count - 1,
    }
    if min(row_count, column_count) >= 5:
        for indices, count in zip(
            np.divmod(order[:25], column_count), (row_count, column_count), strict=True
        ):
            assert np.diff(np.unique(indices)).max() <= np.ceil((count - 1) / 4) + 1


def test_landscape_saves_coarse_grid_when_interrupted(partial_path):
    surface = sharpscape.Surface.load(partial_path)
    assert surface.status == "partial"
    assert np.isfinite(surface.loss[::3, ::3]).all()
    assert "15 of 49 points" in surface.plot().axes[0].get_title()


def test_landscape_resumes_without_recomputing_stored_points(cnn, images, partial_path):
    batch_loss = build_interrupting_loss(38 * len(images[1]))  # 34 missing points, 3 verified, and probes
    resumed = sharpscape.landscape(cnn, images, points=7, out=partial_path, batch_loss=batch_loss)
    np.testing.assert_allclose(resumed.loss, sharpscape.landscape(cnn, images, points=7).loss, rtol=1e-5)
    assert sharpscape.Surface.load(partial_path).to_dict() == resumed.to_dict()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("seed", "losses"),
        ("radius", "axes"),
        ("weights", "losses"),
        ("labels", "examples"),
        ("loss", "losses"),
    ],
)
def test_landscape_rejects_file_of_another_landscape(cnn, images, tmp_path, change, cause):
    path = tmp_path / "surface.json"
    sharpscape.landscape(cnn, images, points=3, out=path)
    content = path.read_bytes()
    options = {"seed": {"seed": 1}, "radius": {"radius": 0.5}, "loss": {"loss": nn.MultiMarginLoss()}}
    inputs, targets = images
    if change == "weights":
        cnn[8].weight.data *= 1.01
    if change == "labels":
        targets = targets.roll(1)
    with pytest.raises(sharpscape.InputError, match=f"another model, data or settings .*{cause}"):
        sharpscape.landscape(cnn, (inputs, targets), points=3, out=path, **options.get(change, {}))
    assert path.read_bytes() == content
