import logging
import math
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import build_small_cnn, find_unexpected_fallbacks, train_briefly
from hypothesis import settings

from sharpscape.core import devices
from sharpscape.tasks.datasets import study_template

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# A shell starts a background job with SIGINT ignored, and the tests of interrupts need Python's handler.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _default_to_cpu():
    """Only the tests that use the `device` fixture run on an accelerator."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "get_default_device", lambda: torch.device("cpu"))
        patch.setattr(study_template, "has_accelerator", lambda: False)
        yield


def make_device_parameter(device_type):
    marks = [pytest.mark.device] if device_type == "cpu" else [pytest.mark.device, pytest.mark.accelerator]
    return pytest.param(device_type, marks=marks)


@pytest.fixture(params=[make_device_parameter(device_type) for device_type in devices.count_devices()])
def device(request, monkeypatch):
    """Each type of device that is present. It is also what `device="auto"` selects."""
    device = torch.device(request.param)
    monkeypatch.setattr(devices, "get_default_device", lambda: device)
    return device


@pytest.fixture(autouse=True)
def _reset_logging():
    """Undo `configure_logging` of an earlier command, and let `caplog` see records from level INFO."""
    logger = logging.getLogger("sharpscape")
    logger.handlers.clear()
    logger.setLevel(logging.INFO)
    logger.propagate = True


@pytest.fixture(autouse=True)
def fallbacks(request):
    """Strict mode: fail on a fallback whose kind no `expects_fallback` marker names. Yields the records."""
    records = []

    def collect_fallback(record):
        records.append(record.fallback)
        return True

    logger = logging.getLogger("sharpscape.core.fallbacks")
    logger.addFilter(collect_fallback)
    yield records
    logger.removeFilter(collect_fallback)
    unexpected = find_unexpected_fallbacks(request.node, records)
    assert not unexpected, f"unexpected fallbacks: {unexpected}"


@pytest.fixture
def save_every_step(monkeypatch):
    """Make the iterative measures write their resume file after every step."""
    monkeypatch.setattr("sharpscape.measures.state_file.SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("sharpscape.measures.state_file._MAX_WRITE_TIME_FRACTION", math.inf)


@pytest.fixture(scope="session")
def real_data():
    """A function that returns the path of a dataset in $SHARPSCAPE_DATA, or skips the test."""

    def find_dataset(name):
        path = Path(os.environ.get("SHARPSCAPE_DATA", "no-data"), name)
        if not path.is_dir():
            pytest.skip(f"needs the {name} dataset in the directory that SHARPSCAPE_DATA names")
        return path

    return find_dataset


@pytest.fixture(scope="session")
def images():
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(4, (601,), generator=generator)
    patterns = torch.randn(4, 2, 8, 8, generator=generator)
    return 0.4 * patterns[targets] + torch.randn(601, 2, 8, 8, generator=generator), targets


@pytest.fixture(scope="session")
def cnn_weights(images):
    torch.manual_seed(0)
    return train_briefly(build_small_cnn(), images).state_dict()


@pytest.fixture
def cnn(cnn_weights):
    """A trained network with batch norm and dropout, in train mode."""
    model = build_small_cnn()
    model.load_state_dict(cnn_weights)
    return model
