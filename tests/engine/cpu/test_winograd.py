from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import compute_reference_surface
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sharpscape
from sharpscape.engine.cpu import onednn, winograd


@given(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13), st.booleans())
def test_convolve_matches_direct_convolution_in_float64(batch_size, height, width, has_bias):
    inputs = torch.randn(batch_size, 5, height, width)
    weight = torch.randn(7, 5, 3, 3)
    bias = torch.randn(7) if has_bias else None
    output = winograd.convolve(inputs, winograd.transform_weight(weight), bias)
    expected = F.conv2d(inputs.double(), weight.double(), bias.double() if has_bias else None, padding=1)
    torch.testing.assert_close(output.double(), expected, atol=2e-4, rtol=0)


@pytest.mark.skipif(not onednn.is_device_supported(torch.device("cpu")), reason="needs AVX2 and oneDNN")
def test_landscape_matches_reference_with_winograd_kernels(monkeypatch):
    monkeypatch.setattr(winograd, "is_device_supported", lambda device: True)
    monkeypatch.setattr(winograd, "should_use_for_inference", lambda input, weight: True)
    monkeypatch.setattr(winograd, "convolve", mock.Mock(wraps=winograd.convolve))
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 3, padding=1)
    )
    data = torch.randn(20, 2, 5, 6), torch.randint(3, (20, 5, 6))
    surface = sharpscape.landscape(model, data, radius=0.25, points=11, device="cpu")
    assert surface.execution.path == "fast"
    winograd.convolve.assert_called()
    torch.testing.assert_close(surface.loss, compute_reference_surface(model, data, 0), rtol=1e-5, atol=0)
