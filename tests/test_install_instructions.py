"""The project is not on PyPI, so an install by its name would fetch someone else's package."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INSTALL_BY_NAME = re.compile(
    r"\b(pip3?|pipx|uv|uv tool|conda|mamba|poetry)\s+(install|add)\s+"
    r"""(-\S+\s+)*['"`]?sharpscape\b(?![/.]\w)"""
    r"|\buvx\s+sharpscape|\bsharpscape\[\w",
)
PATTERNS = ("*.md", "docs/**/*.md", "src/**/*.py", "src/**/*.html", "src/**/*.toml", "examples/*.*")


@pytest.mark.parametrize(
    "text", ["pip install 'sharpscape[ray]'", "pip install -U\nsharpscape", "uv add sharpscape"]
)
def test_install_pattern_matches_install_by_name(text):
    assert INSTALL_BY_NAME.search(text)


def test_docs_and_source_never_install_project_by_name():
    paths = [path for pattern in PATTERNS for path in ROOT.glob(pattern)]
    assert ROOT / "src/sharpscape/distributed/cluster.py" in paths
    assert [path for path in paths if INSTALL_BY_NAME.search(path.read_text(encoding="utf-8"))] == []
