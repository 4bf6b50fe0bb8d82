"""How often the engines and the training loop wait for the device."""

import numpy as np
import pytest
import torch

import sharpscape
from sharpscape.data.sources import as_examples
from sharpscape.engine.autograd import AutogradEngine
from sharpscape.engine.factory import create_engine, use_engine
from sharpscape.engine.sequential import SequentialEngine
from sharpscape.losses.adapters import LossSpec
from sharpscape.measures.sharpness import rounds
from sharpscape.tasks.audio.augmentation import Augmentation
from sharpscape.training.context import prepare_training
from sharpscape.training.loop import TrainingLoop
from tests.reference.synchronization import record_waits


@pytest.fixture
def wait_counts(device):
    """A list that receives the number of waits in each engine call."""
    counts = []

    class CountingEngine(SequentialEngine):
        def compute_losses(self, requests):
            with record_waits(device) as waits:
                responses = super().compute_losses(requests)
            counts.append(len(waits))
            return responses

    with use_engine(lambda context: CountingEngine(context.runner, context.profile, allow_timing=False)):
        yield counts


def test_default_estimate_waits_once_for_each_step_of_a_round(cnn, images, wait_counts, monkeypatch):
    """A plane's steps are its candidates, its boundary, the highest point's neighbors and its scores."""
    monkeypatch.setattr(rounds, "MAX_BATCH_SECONDS", np.inf)
    batch_wait_counts = []
    measure_batch = rounds._measure_batch

    def count_batch_waits(*arguments):
        first_call = len(wait_counts)
        measure_batch(*arguments)
        batch_wait_counts.append(sum(wait_counts[first_call:]))

    monkeypatch.setattr(rounds, "_measure_batch", count_batch_waits)
    result = sharpscape.sharpness(cnn, tuple(torch.cat([tensor] * 12) for tensor in images), tolerance=0.2)
    assert set(wait_counts) == {1}
    assert len(batch_wait_counts) <= 8 < len(result.planes) / 3
    assert np.median(batch_wait_counts) <= 4


def test_landscape_waits_once_for_many_points_and_batches(cnn, images, wait_counts):
    surface = sharpscape.landscape(cnn, images, points=7, batch_size=64)
    assert set(wait_counts) == {1}
    assert len(wait_counts) < surface.loss.size / 2


def test_derivatives_do_not_wait_between_batches(cnn, images, device):
    indices = np.arange(160)
    with create_engine(cnn, as_examples(images), LossSpec(), device, batch_size=16) as session:
        engine = AutogradEngine(session)
        vector = engine.draw_random_vector(torch.Generator().manual_seed(0))
        engine.compute_hessian_products(vector[None], indices[:16])  # the first call checks the derivatives
        with record_waits(device) as product_waits:
            engine.compute_hessian_products(vector[None], indices)
        with record_waits(device) as gradient_waits:
            engine.compute_gradient(0.01 * vector, indices)
    assert (len(product_waits), len(gradient_waits)) == (1, 2)


@pytest.mark.parametrize(
    ("optimizer", "expected_count"),
    [("sgd", 1), ("adam", 1), ("adamw", 1), ("sam", 1), ("gdtuo", 2), ("kfac", 3)],
)
def test_training_does_not_wait_between_steps(cnn, images, device, optimizer, expected_count):
    """GDTUO's hyperparameters are read at the end, and K-FAC checks its factors in every tenth step."""
    augment = Augmentation(class_count=4, mixstyle=0.5, spec_augment=0.2, mixup=0.3)
    if device.type != "cuda":  # the checks of its random numbers on the host would count as waits
        augment = None
    with prepare_training(cnn, images, images, LossSpec(), device, augment) as context:
        loop = TrainingLoop(context, sharpscape.Recipe(optimizer, batch_size=16))
        loop.run_steps(1)
        with record_waits(device) as waits:
            loop.run_steps(20)
        loop.stepper.close()
    assert len(waits) == expected_count, waits
