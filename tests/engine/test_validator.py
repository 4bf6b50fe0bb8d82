import numpy as np
import torch
import torch.nn.functional as F

from sharpscape.data.sources import as_examples
from sharpscape.engine.validator import create_validator
from sharpscape.losses.adapters import LossSpec


def test_validator_follows_weights_and_statistics_that_change_between_calls(cnn, images):
    inputs, targets = images
    validator = create_validator(cnn, as_examples(images), LossSpec(), torch.device("cpu"))
    indices = np.array([7, 3, 500])
    for _ in range(2):
        cnn.train()(2 * inputs)
        cnn[0].weight.data *= 1.1
        expected = F.cross_entropy(cnn.eval()(inputs[indices]), targets[indices], reduction="none").detach()
        np.testing.assert_allclose(validator.compute_losses(indices).sums[0], expected, rtol=1e-4, atol=1e-6)
