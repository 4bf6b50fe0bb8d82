"""`RayEngine` with three workers, on a stub of Ray."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sharpscape
from sharpscape.data.sources import as_examples
from sharpscape.distributed.cluster import Cluster
from sharpscape.engine.base import LossRequest
from sharpscape.engine.factory import create_engine
from sharpscape.losses.adapters import LossSpec


@pytest.fixture
def cluster(stub_ray):
    return Cluster(None, None)


def compute_root_mean_square(output, target):
    return F.cross_entropy(output, target, reduction="none").square().mean().sqrt()


@pytest.mark.parametrize("criterion", [None, compute_root_mean_square], ids=["examples", "fixed_batches"])
def test_ray_engine_matches_sequential_engine(cnn, images, cluster, criterion):
    """A request with few points is divided by examples, and one with many by points."""
    directions = sharpscape.directions(cnn)
    coefficients = np.random.default_rng(0).uniform(-0.2, 0.2, (13, 2))

    def compute_losses(cluster):
        loss = LossSpec(criterion)
        with create_engine(cnn, as_examples(images), loss, "cpu", "float32", 16, cluster) as session:
            units = session.profile.sample_units(100, seed=0)
            requests = [LossRequest(directions, coefficients[:count], units) for count in (1, 2, 13)]
            return session.compute_losses([*requests, LossRequest.at_center(units[:1])])

    np.testing.assert_equal(compute_losses(cluster), compute_losses(None))


def test_ray_engine_uploads_each_direction_once(cnn, images, cluster, stub_ray):
    result = sharpscape.sharpness(cnn, images, planes=1, examples=64, cluster=cluster)
    assert result.execution.device == "3 Ray workers (cpu)"
    assert sum(isinstance(value, dict) for value in stub_ray.uploaded_values) == 2


@pytest.mark.expects_fallback("batch_size")
def test_ray_engine_records_fallback_of_workers_once(cnn, images, cluster):
    def limit_batch_size(_, inputs):
        if len(inputs[0]) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    cnn.register_forward_pre_hook(limit_batch_size)
    surface = sharpscape.landscape(cnn, images, points=2, batch_size=32, cluster=cluster)
    actions = [fallback.action for fallback in surface.execution.fallbacks]
    assert actions == ["The batch size was reduced from 32 to 16"]


def test_ray_workers_use_batch_statistics(cnn, images, cluster):
    expected = sharpscape.landscape(cnn, images, points=2, batch_norm="batch")
    surface = sharpscape.landscape(cnn, images, points=2, batch_norm="batch", cluster=cluster)
    np.testing.assert_allclose(surface.loss, expected.loss, rtol=1e-6)
