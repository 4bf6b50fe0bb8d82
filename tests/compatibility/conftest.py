import shutil
from pathlib import Path

import pytest


@pytest.fixture
def release_directory(tmp_path):
    """A directory of the files that release 0.1.0 stored; `write_fixtures.py` describes them."""
    shutil.unpack_archive(Path(__file__).with_name("release_0_1.zip"), tmp_path / "release")
    return tmp_path / "release"
