import html
import re

import pytest

from sharpscape.report import writer
from sharpscape.report.tables import Results


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr(writer, "FIGURES", [])


@pytest.fixture
def report_study(tmp_path, without_figures):
    """A function that stores a `StudyRecord` in `tmp_path`, and writes its report without figures."""

    def write_study_report(study):
        study.write(tmp_path)
        results = Results.read(tmp_path)
        writer.write_report(results, tmp_path)
        return results

    return write_study_report


@pytest.fixture
def read_page(tmp_path):
    """A function that returns the text of the page in `tmp_path`, or of its first screen."""

    def read_text(is_first_screen=False):
        body = (tmp_path / "report.html").read_text(encoding="utf-8").partition("<body>")[2]
        body = body.partition("<nav" if is_first_screen else "<script>")[0]
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())

    return read_text
