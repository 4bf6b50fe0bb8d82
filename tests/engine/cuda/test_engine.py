"""`CudaGraphEngine` against the sequential engine: with real graphs on CUDA, and emulated ones elsewhere."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from helpers import capture_model_state
from torch import nn

import sharpscape
from sharpscape.core import devices
from sharpscape.data.sources import as_examples
from sharpscape.engine import probing
from sharpscape.engine.base import LossRequest
from sharpscape.engine.cuda.engine import WORKER_COUNT, CudaGraphEngine
from sharpscape.engine.cuda.workers import ReplayWorker
from sharpscape.engine.factory import create_engine, use_engine
from sharpscape.losses.adapters import LossSpec
from tests.reference.emulated_graphs import EmulatedGraphStream

pytestmark = pytest.mark.usefixtures("device")


@contextmanager
def use_graphs():
    """Yield a list that receives the worker of each replay."""
    workers = []
    submit_pass = ReplayWorker.submit_pass

    def record_pass(worker, *arguments):
        workers.append(worker)
        submit_pass(worker, *arguments)

    create_stream = None if devices.resolve_device().type == "cuda" else EmulatedGraphStream
    with (
        pytest.MonkeyPatch.context() as patch,
        use_engine(partial(CudaGraphEngine, create_stream=create_stream)),
    ):
        patch.setattr(ReplayWorker, "submit_pass", record_pass)
        yield workers


def assert_same_landscape(model, data, **options):
    """Return the surface with graphs, and the number of replays."""
    expected = sharpscape.landscape(model, data, points=7, **options)
    with use_graphs() as workers:
        surface = sharpscape.landscape(model, data, points=7, **options)
    np.testing.assert_allclose(surface.loss, expected.loss, rtol=1e-4)
    return surface, len(workers)


def test_graphs_reproduce_planes_on_all_workers(cnn, images):
    options = {"planes": 12, "examples": 32, "precision": "float32"}
    expected = sharpscape.sharpness(cnn, images, **options)
    state = capture_model_state(cnn)
    with use_graphs() as workers:
        result = sharpscape.sharpness(cnn, images, **options)
    assert capture_model_state(cnn) == state
    assert len(workers) > 60
    assert len(set(workers)) == WORKER_COUNT
    assert result.execution.path == "fast"
    assert [plane.value for plane in result.planes] == pytest.approx(
        [plane.value for plane in expected.planes], rel=1e-4
    )


def test_graphs_reproduce_landscape_with_short_last_batch(cnn, images):
    _, replay_count = assert_same_landscape(cnn, images, batch_size=256)
    assert replay_count > 60


def test_graphs_reproduce_landscape_when_batch_norm_moves(cnn, images):
    _, replay_count = assert_same_landscape(cnn, images, directions="hessian", examples=64)
    assert replay_count > 10


def test_graphs_reproduce_fixed_batches(model, data):
    def compute_batch_loss(model, batch):
        return model(batch[0]).mean(0).logsumexp(0)

    surface, replay_count = assert_same_landscape(model, data, batch_loss=compute_batch_loss, batch_size=25)
    assert surface.execution.fixed_batches
    assert replay_count > 100


def test_graphs_keep_precisions_separate(model, data, monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(probing, "_MIN_MULTIPLICATIONS_FOR_BFLOAT16", 0)
    data = tuple(torch.cat([tensor] * 3) for tensor in data)
    expected = sharpscape.sharpness(model, data, planes=30, examples=32, radius=0.5)
    with use_graphs():
        result = sharpscape.sharpness(model, data, planes=30, examples=32, radius=0.5)
    assert result.execution.screening == "bfloat16"
    losses = [[plane.loss for plane in planes] for planes in (result.planes, expected.planes)]
    assert np.isclose(*losses, rtol=1e-5).mean() > 0.8  # rounding may select another point


class BranchingModel(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.abs().max() < 100 else inputs.tanh())


@pytest.mark.expects_fallback("cuda_graphs")
def test_engine_falls_back_when_model_reads_values_on_host(data, device):
    surface, replay_count = assert_same_landscape(BranchingModel(16, 4), data)
    assert [fallback.kind for fallback in surface.execution.fallbacks] == ["cuda_graphs"]
    assert replay_count == 0
    assert torch.rand(8, device=device).isfinite().all()  # the random generator has left the capture


class ViewModel(nn.Linear):
    """Keeps a view of its working weight, which a graph's own weights do not replace."""

    def forward(self, inputs):
        if not hasattr(self, "transposed"):
            self.transposed = self.weight.data.T
        return inputs @ self.transposed


@pytest.mark.expects_fallback("cuda_graphs")
def test_engine_falls_back_when_replay_differs_from_sequential_losses(data):
    surface, replay_count = assert_same_landscape(ViewModel(16, 4), data)
    (fallback,) = surface.execution.fallbacks
    assert "the replayed losses differ" in fallback.cause
    assert replay_count == WORKER_COUNT


def test_graphs_do_not_see_buffers_that_another_request_moved(cnn, images):
    center_request = LossRequest.at_center(np.arange(8))
    with use_graphs() as workers, create_engine(cnn, as_examples(images), LossSpec(), "auto") as session:
        direction = session.weights.move_to_device({"1.running_mean": torch.ones(6)})
        moving_request = LossRequest([direction], np.ones((1, 1)), np.arange(8))
        first, *_, moved, last = session.compute_losses(
            [*[center_request] * 20, moving_request, center_request]
        )
    assert workers
    assert not np.allclose(moved.sums, first.sums, rtol=1e-2)
    np.testing.assert_allclose(last.sums, first.sums, rtol=1e-4)


def test_graphs_reproduce_batch_statistics(cnn, images):
    _, replay_count = assert_same_landscape(cnn, images, batch_norm="batch")
    assert replay_count
