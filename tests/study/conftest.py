import shutil
import sys

import pytest
from helpers import STUDY_TOML, write_study

from sharpscape.study.runner import run_study


@pytest.fixture(autouse=True)
def _skip_figures(request, monkeypatch):
    """Drawing the figures takes longer than a small study does."""
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])


@pytest.fixture(autouse=True)
def _restore_import_path(monkeypatch):
    """Importing a user's network adds its directory to `sys.path`."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def study_file(tmp_path):
    """`study.toml` in `tmp_path`, beside its recordings in `tones`."""
    return write_study(tmp_path)


@pytest.fixture(scope="session")
def _shared_finished_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])
        run_study(write_study(directory, STUDY_TOML.replace("epochs = 2", "epochs = 6")), directory / "out")
    return directory


@pytest.fixture
def finished_directory(_shared_finished_directory, tmp_path):
    """A copy of a directory with `study.toml`, its recordings in `tones`, and its results in `out`."""
    return shutil.copytree(_shared_finished_directory, tmp_path / "copy")
