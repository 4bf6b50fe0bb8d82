"""The tables on the time of a training step."""

from contextlib import ExitStack
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F

from benchmarks.speed import IS_CUDA
from sharpscape import Recipe
from sharpscape.core.devices import has_bfloat16, resolve_device
from sharpscape.losses.adapters import LossSpec
from sharpscape.tasks.audio.models import cnn10
from sharpscape.training.context import prepare_training
from sharpscape.training.loop import TrainingLoop
from tests.reference.profiling import time_call

_BATCH_SIZE = 16
_CUDA_ROUND_COUNT = 51


def benchmark_training_step(data_directory):
    """A step of CNN10 with Adam, against a plain loop"""
    precisions = ["float32", "bfloat16"] if has_bfloat16(resolve_device()) else ["float32"]
    for width, frame_count, round_count in ((1, 1001, 3), (1, 101, 7), (0.25, 101, 21)):
        batch = _generate_batch(frame_count)
        build_model = partial(cnn10, 10, frame_count, width=width)
        with ExitStack() as stack:
            loops = [
                _create_loop(stack, build_model(), batch, precision=precision) for precision in precisions
            ]
            steps = [_bind_plain_step(build_model(), batch), *(partial(loop.run_steps, 1) for loop in loops)]
            plain_seconds, *loop_seconds = _time_steps(steps, round_count)
        row = {"width": width, "clips": f"{frame_count // 100} s", "plain loop": f"{plain_seconds:.3g} s"}
        for precision, seconds in zip(precisions, loop_seconds, strict=True):
            row[precision] = f"{seconds:.3g} s, {plain_seconds / seconds:.2f}×"
        yield row


def benchmark_optimizers(data_directory):
    """A step of each optimizer over a step of Adam, for CNN10 on ten-second clips"""
    batch = _generate_batch(1001)
    with ExitStack() as stack:
        *loops, kfac_loop = [
            _create_loop(stack, cnn10(10), batch, optimizer=optimizer)
            for optimizer in ("adam", "gdtuo", "sam", "kfac")
        ]

        def run_kfac_step(step_index):
            kfac_loop.stepper.optimizer.param_groups[0]["step"] = step_index
            kfac_loop.run_steps(1)

        steps = [partial(loop.run_steps, 1) for loop in loops]
        steps += [partial(run_kfac_step, step_index) for step_index in (100, 10, 1)]
        adam_seconds, gdtuo_seconds, sam_seconds, *kfac_step_seconds = _time_steps(steps, 3)
    # Of 100 steps of K-FAC, one inverts the factors and nine more update them.
    inverse_seconds, update_seconds, plain_seconds = kfac_step_seconds
    kfac_seconds = (inverse_seconds + 9 * update_seconds + 90 * plain_seconds) / 100
    for name, seconds in {"K-FAC": kfac_seconds, "GDTUO": gdtuo_seconds, "SAM": sam_seconds}.items():
        yield {
            "optimizer": name,
            "Adam": f"{adam_seconds:.3g} s",
            "its step": f"{seconds:.3g} s",
            "ratio": f"{seconds / adam_seconds:.2f}×",
        }


def _generate_batch(frame_count):
    return torch.randn(_BATCH_SIZE, 1, frame_count, 64), torch.randint(10, (_BATCH_SIZE,))


def _bind_plain_step(model, batch):
    device = resolve_device()
    inputs, targets = batch
    optimizer = torch.optim.Adam(model.to(device).parameters())

    def run_step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.to(device)), targets.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


def _create_loop(stack, model, batch, **settings):
    valid_data = tuple(tensor[:2] for tensor in batch)
    context = stack.enter_context(prepare_training(model, batch, valid_data, LossSpec(), "auto"))
    return TrainingLoop(context, Recipe(batch_size=_BATCH_SIZE, **settings))


def _time_steps(steps, cpu_round_count):
    """Return the median seconds of each step. The steps are interleaved, after one warm-up round."""
    round_count = _CUDA_ROUND_COUNT if IS_CUDA else cpu_round_count
    rounds = [[time_call(step)[0] for step in steps] for _ in range(1 + round_count)]
    return [median(step_seconds) for step_seconds in zip(*rounds[1:], strict=True)]
