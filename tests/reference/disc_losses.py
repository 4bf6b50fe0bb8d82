"""The losses of a model at every point of a plane's disc, from which `replay` simulates the estimator."""

import numpy as np

from sharpscape.core.devices import resolve_device
from sharpscape.core.random_state import derive_seed
from sharpscape.data.sources import as_examples
from sharpscape.engine.base import LossRequest
from sharpscape.engine.directions import directions
from sharpscape.engine.factory import create_engine
from sharpscape.losses.adapters import LossSpec
from sharpscape.measures.sharpness import grid

_RADIUS = 0.25  # the paper's, which the benchmarks' cached losses also have


def compute_disc_losses(
    model,
    data,
    plane_index,
    batch_size=None,
    points=grid.DISC_INDICES,
    radius=_RADIUS,
    precision="float32",
    **loss_options,
):
    """Return each unit's loss on one plane of seed 0, with the shape (points, units).

    A fixed batch has its mean loss, as if it were full. `loss_options` are fields of `LossSpec`.
    """
    plane = directions(model, derive_seed(0, plane_index))
    coefficients = np.array([grid.get_coordinates(int(index), radius) for index in points])
    loss = LossSpec(**loss_options)
    with create_engine(model, as_examples(data), loss, resolve_device(), precision, batch_size) as session:
        device_directions = [session.weights.move_to_device(direction) for direction in plane]
        request = LossRequest(device_directions, coefficients, session.profile.make_units())
        (losses,) = session.compute_losses([request])
    return losses.sums / losses.weights
