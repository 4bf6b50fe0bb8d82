"""A default estimate that release 0.1.0 began with `measure_sharpness`, interrupted after 8 planes."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import sharpscape
from sharpscape.storage.records import read_record


def measure_sharpness(**options):
    steps = torch.arange(6000.0)
    inputs = torch.stack([torch.sin(steps * frequency) for frequency in (0.7, 1.3, 2.9)], 1)
    model = nn.Linear(3, 3, bias=False)
    model.weight.data = 4 * torch.eye(3)

    def compute_losses(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    return sharpscape.sharpness(model, (inputs, inputs.argmax(1)), batch_loss=compute_losses, **options)


def test_sharpness_resumes_default_estimate_of_release(tmp_path):
    out = shutil.copy(Path(__file__).with_name("unfinished_estimate_0_1.json"), tmp_path)
    stored_losses = [maximum["top"] for maximum in read_record(Path(out))["peaks"][0]]

    result = measure_sharpness(out=out)

    assert [plane.loss for plane in result.planes[:8]] == stored_losses
    assert result.status == "converged"
    assert "raced" in result.sampling
    assert result.value == pytest.approx(measure_sharpness(planes=len(result.planes)).value, rel=0.05)
