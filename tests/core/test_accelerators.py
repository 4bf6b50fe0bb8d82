from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sharpscape.core import accelerators, devices


@pytest.mark.usefixtures("device")
def test_has_accelerator_agrees_with_torch():
    assert accelerators.has_accelerator() == (list(devices.count_devices()) != ["cpu"])


@pytest.mark.parametrize(
    ("cuda_version", "init_status", "expected"), [("13.2", 0, True), ("13.2", 100, False), (None, 0, False)]
)
def test_has_accelerator_needs_cuda_build_and_device(cuda_version, init_status, expected, monkeypatch):
    driver = SimpleNamespace(cuInit=lambda flags: init_status)
    monkeypatch.setattr(accelerators, "ctypes", Mock(CDLL=lambda name: driver))
    monkeypatch.setattr(
        accelerators, "runpy", Mock(run_path=lambda path: {"cuda": cuda_version, "hip": None})
    )
    monkeypatch.setattr(accelerators, "platform", Mock(system=lambda: "Linux"))
    assert accelerators.has_accelerator() == expected
