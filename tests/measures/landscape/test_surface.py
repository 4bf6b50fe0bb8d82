"""`Surface`: its files, its ε-sharpness and its figures."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from helpers import build_small_cnn, run_command
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import sharpscape
from sharpscape import Surface
from sharpscape.measures.landscape import hdf5
from sharpscape.storage.records import write_record
from tests.reference import baseline

ALPHAS = np.linspace(-0.5, 0.5, 21)
BETAS = np.linspace(-0.25, 0.25, 11)


def compute_quadratic_loss(x, y):
    return 0.5 + 8 * (x + 0.01) ** 2 + y**2


LOSS = compute_quadratic_loss(ALPHAS[:, None], BETAS)


def write_external_surface(path):
    """Write as loss-landscape's crunch() does: shape (nx, ny), by the flat index of meshgrid(x, y)."""
    loss = -np.ones((len(ALPHAS), len(BETAS)))
    loss.ravel()[:-1] = compute_quadratic_loss(*np.meshgrid(ALPHAS, BETAS)).ravel()[:-1]
    with h5py.File(path, "w") as file:
        file.update(dir_file="d.h5", xcoordinates=ALPHAS, ycoordinates=BETAS)
        file.update(train_loss=loss, train_acc=np.where(loss < 0, -1, 100 / (1 + abs(loss))))
    return path


def test_surface_round_trips_external_file_with_rectangular_grid(tmp_path):
    surface = Surface.load(write_external_surface(tmp_path / "external.h5"))
    expected = LOSS.copy()
    expected[-1, -1] = np.nan
    np.testing.assert_allclose(surface.loss, expected)
    np.testing.assert_allclose(surface.accuracy, 1 / (1 + expected))
    assert surface.sharpness().value == pytest.approx(baseline.compute_sharpness(expected[5:16]))
    surface.save(tmp_path / "saved.h5")
    with h5py.File(tmp_path / "external.h5") as external, h5py.File(tmp_path / "saved.h5") as saved:
        assert set(external) == set(saved)
        for name in set(external) - {"dir_file"}:
            np.testing.assert_allclose(external[name], saved[name])


def test_surface_sharpness_rejects_incomplete_disc():
    with pytest.raises(sharpscape.InputError, match="reach 0.4 on all sides"):
        Surface(ALPHAS, BETAS, LOSS).sharpness(0.4)
    with pytest.raises(sharpscape.InputError, match="not computed yet"):
        Surface(ALPHAS, BETAS, np.where(BETAS > 0.2, np.nan, LOSS)).sharpness()


@pytest.mark.parametrize("moves_buffers", [False, True])
def test_direction_file_round_trips(cnn, images, tmp_path, moves_buffers):
    file = tmp_path / "directions.h5"
    options = {"alphas": [0, 0.3, 1, 1.5]}
    direction_options = {"toward": build_small_cnn()} if moves_buffers else {"seed": 3}
    written = sharpscape.landscape(
        cnn, images, points=2, directions_file=file, **direction_options, **options
    )
    with h5py.File(file) as stored:
        tensors = list(cnn.state_dict().values() if moves_buffers else cnn.parameters())
        shapes = [stored[f"xdirection/{index}"].shape for index in range(len(stored["xdirection"]))]
        assert shapes == [tensor.shape for tensor in tensors]
        assert ("ydirection" in stored) != moves_buffers
    reloaded = sharpscape.landscape(cnn, images, points=2, directions=file, **options)
    np.testing.assert_allclose(reloaded.loss, written.loss, rtol=1e-5)
    with pytest.raises(sharpscape.InputError, match="not a surface file"):
        Surface.load(file)


@pytest.mark.parametrize("style", ["contour", "3d"])
def test_plot_surfaces_shares_color_scale_and_escapes_titles(tmp_path, style):
    name = "<b>$a$ & _b"
    surfaces = {name: Surface(ALPHAS, BETAS, LOSS), "steep": Surface(ALPHAS, BETAS, 4 * LOSS)}
    figure = sharpscape.plot_surfaces(surfaces, tmp_path / "figure.svg", style=style)
    for axes in figure.axes[:2]:
        assert axes.collections[0].get_clim() == (surfaces[name].loss.min(), surfaces["steep"].loss.max())
    assert "&lt;b&gt;$a$ &amp; _b" in (tmp_path / "figure.svg").read_text()
    if style == "contour":
        assert figure.axes[0].patches[0].radius == 0.25
        assert figure.axes[0].lines[0].get_xydata().tolist() == [[0.25, 0]]


@pytest.mark.parametrize(
    ("name", "magic_bytes"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.html", b"<")]
)
def test_surface_plot_writes_self_contained_file(tmp_path, name, magic_bytes):
    Surface(ALPHAS, BETAS, LOSS).plot(tmp_path / name)
    content = (tmp_path / name).read_bytes()
    assert content.startswith(magic_bytes)
    assert b"Type3" not in content
    assert b"<script src" not in content


def test_surface_save_keeps_other_split_and_kind_in_hdf5(tmp_path):
    file = tmp_path / "both.h5"
    for split, factor in (("train", 1), ("test", 2)):
        Surface(ALPHAS, BETAS, factor * LOSS, kind="hessian").save(file, split)
    np.testing.assert_allclose(Surface.load(file, "test").loss, 2 * Surface.load(file, "train").loss)
    with pytest.raises(sharpscape.InputError, match="this is not one"):
        Surface.load(file).sharpness()
    with pytest.raises(sharpscape.InputError, match="another plane"):
        Surface(ALPHAS, 2 * BETAS, LOSS, kind="hessian").save(file)


def test_surface_str_reports_lower_bound_on_coarse_grid():
    assert "at least" in str(
        Surface(ALPHAS[::2], ALPHAS[::2], compute_quadratic_loss(ALPHAS[::2, None], ALPHAS[::2]))
    )
    assert "at least" not in str(Surface(ALPHAS, ALPHAS, compute_quadratic_loss(ALPHAS[:, None], ALPHAS)))


@pytest.mark.parametrize("value", [np.finfo(float).min, np.finfo(float).max, np.finfo("f").min, -np.inf])
def test_surface_load_treats_extreme_float_as_overflow(tmp_path, value):
    path = write_external_surface(tmp_path / "external.h5")
    with h5py.File(path, "r+") as file:
        file["train_loss"][0, 0] = value
        file["train_acc"][0, 0] = value
    surface = Surface.load(path)
    assert surface.loss[0, 0] == np.inf
    assert np.isnan(surface.accuracy[0, 0])
    assert surface.plot().axes[0].collections[0].get_clim() == pytest.approx((0.5, 2.64), abs=0.01)


@given(
    loss=arrays(
        float,
        st.lists(st.integers(2, 5), min_size=1, max_size=2).map(tuple),
        elements=st.floats(0, 1e6) | st.sampled_from([np.nan, np.inf]),
    )
)
def test_surface_load_inverts_save_in_hdf5(tmp_path_factory, loss):
    path = tmp_path_factory.mktemp("surface") / "surface.h5"
    betas = BETAS[: loss.shape[1]] if loss.ndim == 2 else None
    Surface(ALPHAS[: len(loss)], betas, loss).save(path)
    np.testing.assert_array_equal(Surface.load(path).loss, loss)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("xcoordinates", 1.0, "not a surface file"),
        ("train_loss", h5py.Empty("f4"), "not a surface file"),
        ("xcoordinates", [], "xcoordinates .* distinct finite numbers"),
        ("xcoordinates", ALPHAS * np.nan, "xcoordinates .* distinct finite numbers"),
        ("ycoordinates", BETAS * 0, "ycoordinates .* distinct finite numbers"),
    ],
)
def test_surface_load_rejects_invalid_dataset(tmp_path, key, value, message):
    path = write_external_surface(tmp_path / "external.h5")
    with h5py.File(path, "r+") as file:
        del file[key]
        file[key] = value
    with pytest.raises(sharpscape.InputError, match=message):
        Surface.load(path)


def test_surface_load_treats_unset_accuracy_as_missing(tmp_path):
    path = write_external_surface(tmp_path / "external.h5")
    with h5py.File(path, "r+") as file:
        file["train_acc"][0, 0] = -1
    assert np.isnan(Surface.load(path).accuracy[0, 0])


def test_read_directions_converts_byte_order_and_rejects_text(tmp_path):
    hdf5.write_directions(tmp_path / "big_endian.h5", [[np.array([1, 2], ">f4")]])
    ((array,),) = hdf5.read_directions(tmp_path / "big_endian.h5")
    assert (array.tolist(), array.dtype) == ([1, 2], np.float32)
    hdf5.write_directions(tmp_path / "text.h5", [[np.array([b"a"])]])
    with pytest.raises(sharpscape.InputError, match="not a direction file"):
        hdf5.read_directions(tmp_path / "text.h5")


def test_surface_save_adds_split_to_foreign_file_but_never_replaces_one(tmp_path):
    path = write_external_surface(tmp_path / "external.h5")
    expected = Surface.load(path).loss
    surface = Surface(ALPHAS, BETAS, 2 * LOSS)
    surface.save(path, "test")
    with pytest.raises(sharpscape.InputError, match="train surface that sharpscape did not write"):
        surface.save(path, "train")
    np.testing.assert_array_equal(Surface.load(path, "train").loss, expected)
    np.testing.assert_array_equal(Surface.load(path, "test").loss, surface.loss)


LONG_NAME = (
    "resnet56_sgd_lr=0.1_bs={}_wd=0.0005/model_300.t7_weights_xignore=biasbn_xnorm=filter"
    "_yignore=biasbn_ynorm=filter.h5_[-1.0,1.0,51]x[-1.0,1.0,51].h5"
)


@pytest.mark.parametrize("style", ["contour", "3d"])
def test_plot_surfaces_keeps_long_titles_apart(style):
    surfaces = {LONG_NAME.format(size): Surface(ALPHAS, BETAS, LOSS) for size in (128, 8192)}
    figure = sharpscape.plot_surfaces(surfaces, style=style)
    figure.draw_without_rendering()
    left, right = (axes.title for axes in figure.axes[:2])
    assert left.get_text().replace("\n", "") == LONG_NAME.format(128)
    assert 0 <= left.get_window_extent().x0 < left.get_window_extent().x1 < right.get_window_extent().x0
    assert left.get_window_extent().y1 <= figure.bbox.y1


def test_surface_command_titles_long_paths_by_their_differences(tmp_path):
    paths = [tmp_path / LONG_NAME.format(size) for size in (128, 8192)]
    for path in paths:
        path.parent.mkdir()
        write_external_surface(path)
    run_command("surface", *paths, "--figure", tmp_path / "figure.svg")
    content = (tmp_path / "figure.svg").read_text()
    assert ">bs=8192 (230 of 231 points)<" in content
    assert "xignore" not in content


def test_surface_to_dict_keeps_stored_keys():
    surface = Surface(ALPHAS, BETAS, LOSS)
    assert " ".join(surface.to_dict()) == (
        "format_version alphas betas loss accuracy stderr kind path explained eigenvalues examples settings "
        "execution notes data_digest"
    )
    assert " ".join(surface.sharpness().to_dict()) == "format_version value alpha beta loss radius points"


@pytest.mark.parametrize("change", [{"loss": {}}, {"alphas": None}, {"kind": "other"}])
def test_surface_load_rejects_invalid_record(tmp_path, change):
    write_record(tmp_path / "surface.json", Surface(ALPHAS, BETAS, LOSS).to_dict() | change)
    with pytest.raises(sharpscape.InputError, match="does not hold a landscape"):
        Surface.load(tmp_path / "surface.json")


def test_surface_load_does_not_import_torch(tmp_path):
    Surface(ALPHAS, BETAS, LOSS).save(tmp_path / "surface.json")
    script = (
        "import sharpscape, sys; sharpscape.Surface.load('surface.json'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("slopes", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_3d_figure_shows_trajectory_and_whole_axis_labels(slopes):
    axis = np.linspace(-1, 1, 5)
    path = np.array([[0.9, 0.4], [0.3, -0.6], [0, 0]])
    loss = 3 + slopes[0] * axis[:, None] + slopes[1] * axis
    surface = sharpscape.Surface(axis, axis, loss, kind="trajectory", path=path, explained=(0.975, 0.015))
    figure = surface.plot(style="3d")
    figure.draw_without_rendering()
    axes, color_bar = figure.axes
    np.testing.assert_allclose(axes.lines[0].get_data_3d(), [*path.T, 3 + path @ slopes])
    for label in (axes.xaxis.label, axes.yaxis.label):
        box = label.get_window_extent()
        assert "of variance" in label.get_text()
        assert min(box.x0, box.y0) >= 0
        assert box.x1 < color_bar.get_window_extent().x0
