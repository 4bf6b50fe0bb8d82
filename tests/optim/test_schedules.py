import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from sharpscape import Recipe

SCHEDULES = ["constant", "step", "cyclical", "1cycle"]


def record_schedule(optimizer, scheduler, step_count):
    """Take steps, and return the learning rate and momentum of each group at each step, as one flat list."""
    values = []
    for _ in range(step_count):
        for group in optimizer.param_groups:
            values += [group["lr"], group["betas"][0] if "betas" in group else group["momentum"]]
        optimizer.step()
        scheduler.step()
    return values


def build_torch_scheduler(schedule, optimizer, peaks, period, step_count):
    match schedule:
        case "constant":
            return lr_scheduler.ConstantLR(optimizer, 1.0)
        case "step":
            return lr_scheduler.StepLR(optimizer, period)
        case "cyclical":
            minima = [peak / 4 for peak in peaks]
            return lr_scheduler.CyclicLR(
                optimizer, minima, peaks, period, base_momentum=0.85, max_momentum=0.95
            )
        case "1cycle":
            return lr_scheduler.OneCycleLR(
                optimizer,
                peaks,
                step_count,
                pct_start=0.45,
                anneal_strategy="linear",
                div_factor=10,
                final_div_factor=1e3,
                three_phase=True,
            )


@pytest.mark.parametrize("schedule", SCHEDULES)
@given(st.sampled_from(["sgd", "adam", "adamw"]), st.integers(1, 30))
def test_schedule_matches_torch_for_each_group(schedule, optimizer_name, steps_per_epoch):
    model = nn.Linear(2, 2)
    recipe = Recipe(
        optimizer_name, 0.3, 0.95, epochs=7, schedule=schedule, period=2, rate_factors={"bias": 0.1}
    )
    step_count = 7 * steps_per_epoch
    optimizer = recipe.make_optimizer(model)
    scheduler = build_torch_scheduler(schedule, optimizer, [0.3, 0.03], 2 * steps_per_epoch, step_count)
    expected = record_schedule(optimizer, scheduler, step_count)
    assert record_schedule(*recipe.build(model, steps_per_epoch), step_count) == pytest.approx(
        expected, rel=1e-9
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("step_count", [1, 2, 3, 50])
def test_schedule_stays_constant_after_last_step(schedule, step_count):
    optimizer, scheduler = Recipe(epochs=1, schedule=schedule).build(nn.Linear(2, 2), step_count)
    values = record_schedule(optimizer, scheduler, step_count + 3)
    assert values[-8:] == values[-2:] * 4
    assert min(values) > 0


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize("warmup_fraction", [None, 0, 0.33])
@pytest.mark.parametrize("optimizer_name", ["sgd", "muon"])
def test_warmup_schedule_matches_transformers(schedule, warmup_fraction, optimizer_name):
    optimization = pytest.importorskip("transformers.optimization")
    model = nn.Linear(2, 2)
    recipe = Recipe(
        optimizer_name,
        0.3,
        epochs=7,
        schedule=schedule,
        warmup_fraction=warmup_fraction,
        rate_factors={"bias": 0.1},
    )
    optimizer = recipe.make_optimizer(model)
    warmup_step_count = math.ceil(63 * (0.1 if warmup_fraction is None else warmup_fraction))
    scheduler = optimization.get_scheduler(schedule, optimizer, warmup_step_count, 63)
    expected = record_schedule(optimizer, scheduler, 63)
    assert record_schedule(*recipe.build(model, 9), 63) == pytest.approx(expected, rel=1e-9)


def test_cosine_schedule_without_warmup_matches_torch():
    recipe = Recipe("sgd", 0.3, epochs=4, schedule="cosine", warmup_fraction=0)
    optimizer = recipe.make_optimizer(nn.Linear(2, 2))
    expected = record_schedule(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 20), 20)
    assert record_schedule(*recipe.build(nn.Linear(2, 2), 5), 20) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize("step_count", [1, 2, 3])
def test_short_warmup_schedule_reaches_peak_and_stays_positive_after_last_step(schedule, step_count):
    recipe = Recipe(learning_rate=1, epochs=1, schedule=schedule, warmup_fraction=0.9)
    learning_rates = record_schedule(*recipe.build(nn.Linear(2, 2), step_count), step_count + 2)[::2]
    assert learning_rates[-3:] == [1, 1, 1]


def test_scheduler_resumes_from_weights_only_state_dict():
    recipe = Recipe("sgd", 0.1, 0.95, epochs=2, schedule="1cycle")
    optimizer, scheduler = recipe.build(nn.Linear(2, 2), 10)
    record_schedule(optimizer, scheduler, 6)
    file = io.BytesIO()
    torch.save([optimizer.state_dict(), scheduler.state_dict()], file)
    optimizer_state, scheduler_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed_optimizer, resumed_scheduler = recipe.build(nn.Linear(2, 2), 10)
    resumed_optimizer.load_state_dict(optimizer_state)
    resumed_scheduler.load_state_dict(scheduler_state)
    assert record_schedule(resumed_optimizer, resumed_scheduler, 14) == record_schedule(
        optimizer, scheduler, 14
    )


def test_scheduler_counts_accumulated_steps_for_wrapped_model():
    recipe = Recipe(epochs=2, schedule="1cycle", accumulate=4, rate_factors={"weight": 0.5})
    optimizer, scheduler = recipe.build(nn.DataParallel(nn.Linear(2, 2)), 38)
    learning_rates = []
    for _ in range(20):
        learning_rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    assert max(learning_rates) == pytest.approx([5e-4, 1e-3])
    assert learning_rates[-1] == pytest.approx([5e-8, 1e-7])
