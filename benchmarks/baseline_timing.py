"""Timings of sharpscape, interleaved with those of the baseline and of the loss-landscapes package."""

import math
import time
from statistics import median
from typing import NamedTuple
from unittest import mock

import loss_landscapes
import numpy as np
import torch
import torch.nn.functional as F

import sharpscape
from tests.reference import baseline
from tests.reference.profiling import time_call

_TIMED_POINT_COUNT = 4  # a square, for loss-landscapes; the first point is a warm-up


class PeerSeconds(NamedTuple):
    """The time of one point on all the data."""

    baseline: float
    loss_landscapes: float

    @property
    def fastest(self):
        return min(self)


def time_against_peers(workload, calls, sample_size=1024):
    """Time each call between two timings of the peers.

    Every point and every batch costs a peer the same, so each peer is timed on a few points of
    `sample_size` examples, and its time is scaled. The peers' set-up is not counted; sharpscape's is.

    Returns:
        The peers' median `PeerSeconds`, the seconds of each call, and the result of each call.
    """
    sample = workload.take_first(sample_size)
    scale = workload.example_count / sample.example_count

    def time_peers():
        return [
            scale * median(np.diff(run_peer(sample))) for run_peer in (_run_baseline, _run_loss_landscapes)
        ]

    peer_timings = [time_peers()]
    call_seconds = []
    results = []
    for call in calls:
        seconds, result = time_call(call)
        call_seconds.append(seconds)
        results.append(result)
        peer_timings.append(time_peers())
    return PeerSeconds(*np.median(peer_timings, axis=0)), call_seconds, results


def _run_baseline(workload):
    """Return the time at which each point was finished."""
    end_times = []

    def generate_points():
        for _ in range(_TIMED_POINT_COUNT):
            yield 0.1, 0.1
            end_times.append(time.perf_counter())

    directions = sharpscape.directions(workload.model)
    baseline.compute_losses(
        workload.model, workload.data, directions, generate_points(), workload.peer_batch_size
    )
    return end_times


def _run_loss_landscapes(workload):
    """Return the time at which each point was finished."""
    end_times = []
    device = next(workload.model.parameters()).device

    @torch.no_grad()
    def compute_loss(model):
        total = sum(
            F.cross_entropy(model.forward(inputs.to(device)), targets.to(device)).item()
            for inputs, targets in workload.split_into_peer_batches()
        )
        end_times.append(time.perf_counter())
        return total

    # Its filter normalization divides by zero on a zero bias. Normalization is set-up, which is not timed.
    steps = math.isqrt(_TIMED_POINT_COUNT)
    # It draws its directions on the CPU, and so fails for a model on a GPU.
    with (
        mock.patch("loss_landscapes.main.rand_u_like", _draw_on_device),
        mock.patch("loss_landscapes.model_interface.model_parameters.rand_u_like", _draw_on_device),
    ):
        loss_landscapes.random_plane(workload.model, compute_loss, 0.1, steps, "model", deepcopy_model=True)
    return end_times


def _draw_on_device(parameters):
    return type(parameters)([torch.rand_like(parameter) for parameter in parameters])
