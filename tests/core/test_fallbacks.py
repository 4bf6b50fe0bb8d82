import logging

import pytest
from helpers import find_unexpected_fallbacks

from sharpscape.core.fallbacks import Fallback, report_fallback


@pytest.mark.expects_fallback("fusion")
def test_report_fallback_logs_and_returns_first_line_of_cause(caplog, fallbacks):
    fallback = report_fallback("fusion", "Fusion is disabled", RuntimeError("no kernel\nstack frames"))
    assert fallback == Fallback("fusion", "Fusion is disabled", "RuntimeError: no kernel")
    assert fallbacks == [fallback]
    assert [(record.levelno, record.message) for record in caplog.records] == [
        (logging.WARNING, "Fusion is disabled (RuntimeError: no kernel)")
    ]


@pytest.mark.expects_fallback("fusion", "bfloat16")
def test_strict_mode_finds_fallback_that_no_marker_names(request, fallbacks):
    report_fallback("bfloat16", "Screening uses float32", "no kernel")
    unexpected = report_fallback("batch_size", "The batch size is halved", "out of memory")
    assert find_unexpected_fallbacks(request.node, fallbacks) == [unexpected]
    fallbacks.remove(unexpected)
