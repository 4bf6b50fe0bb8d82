import re

import sharpscape
from sharpscape.core import progress


def test_progress_shows_current_estimate_on_standard_error(cnn, images, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_INTERVAL_SECONDS", 0)
    result = sharpscape.sharpness(cnn, images, planes=3)
    output = capsys.readouterr()
    assert re.search(rf"Sharpness: {result.value:.4g} ± \d+% after plane 3 \(about 0 s left\)", output.err)
    assert output.out == ""

    sharpscape.sharpness(cnn, images, planes=3, progress=False)
    assert capsys.readouterr().err == ""
