"""Each number in a tuned recipe's reasons follows from the other printed numbers and the trials."""

import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_mlp, build_small_cnn, generate_clusters, read_figure_svg, train_briefly

import sharpscape
from sharpscape.tuning import budget, search
from sharpscape.tuning.trial import UnitLosses

NUMBER = r"(inf|\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?)"


def find_numbers(template, text):
    """Return the numbers at the placeholders # of `template`, or None if `text` does not contain it."""
    match = re.search(NUMBER.join(map(re.escape, template.split("#"))), text)
    return match and [float(group.replace(",", "")) for group in match.groups()]


def round_to_digits(value, digit_count=2):
    return float(f"{value:.{digit_count}g}")


def recompute_initial_learning_rate(reason):
    if numbers := find_numbers("rose from #. Dividing that by # gives #.", reason):
        assert numbers[2] == round_to_digits(numbers[0] / numbers[1])
        return numbers[2]
    (advice,) = find_numbers("advises a peak of #.", reason)
    if numbers := find_numbers("starts from a third of that, #.", reason):
        assert numbers[0] == round_to_digits(advice / 3)
        return numbers[0]
    if numbers := find_numbers("twice that, # to #, the value nearest to the default # is #.", reason):
        minimum, maximum, default, value = numbers
        assert (minimum, maximum) == (round_to_digits(advice / 3), round_to_digits(2 * advice))
        assert value == np.clip(default, minimum, maximum)
        return value
    return advice


def replay_comparisons(reason, value, trials):
    """Return the setting after the comparisons in `reason`, which must be those of `trials`."""
    comparisons = re.findall(r"A short run with (\S+) (gave .*?)\.(?: |$)", reason)
    assert len(comparisons) == len(trials)
    for (candidate, text), (trial, best_loss) in zip(comparisons, trials, strict=True):
        printed_losses = find_numbers("loss of # against #", text)
        assert printed_losses == [round_to_digits(trial.loss, 4), round_to_digits(best_loss, 4)]
        if numbers := find_numbers("under the required #, so it is taken", text):
            assert printed_losses[0] <= numbers[0] < printed_losses[1]
            value = type(value)(candidate)
        elif numbers := find_numbers("noise requires #", text):
            assert numbers[0] <= printed_losses[0] <= printed_losses[1]
        else:
            assert printed_losses[0] >= printed_losses[1]
    return value


def assert_reasons_add_up(recipe, train_count, valid_count):
    *setting_reasons, cost_reason = recipe.reasons
    initial_settings = recipe.trials[0].settings
    reasons = dict(zip(initial_settings, setting_reasons, strict=True))
    assert initial_settings["learning_rate"] == recompute_initial_learning_rate(reasons["learning_rate"])
    trials_by_setting = {setting: [] for setting in reasons}
    best_loss = recipe.trials[0].loss
    for trial in recipe.trials[1:]:
        trials_by_setting[trial.purpose].append((trial, best_loss))
        if trial.loss < trial.required_loss:
            best_loss = trial.loss
    for setting, reason in reasons.items():
        value = replay_comparisons(reason, initial_settings[setting], trials_by_setting[setting])
        if numbers := find_numbers("multiplied by #, to #.", reason):
            value = round_to_digits(value * numbers[0])
            assert numbers[1] == value
        assert getattr(recipe, setting) == value
        assert reason.partition(":")[0].endswith(f" {value}".removesuffix(".0"))

    numbers = find_numbers("with # training examples, # would leave only # steps", reasons["batch_size"])
    if numbers:
        assert numbers == [
            train_count,
            2 * recipe.batch_size,
            recipe.epochs * math.ceil(train_count / numbers[1]),
        ]
    template = "from #, which is # / # steps to one digit, limited to between # and #."
    if numbers := find_numbers(template, reasons["weight_decay"]):
        value, product, step_count, minimum, maximum = numbers
        assert step_count == recipe.epochs * math.ceil(train_count / recipe.batch_size)
        assert value == np.clip(round_to_digits(product / step_count, 1), minimum, maximum)
        if numbers := find_numbers("limits it to # / #, which is # to one digit", reasons["weight_decay"]):
            value = round_to_digits(numbers[0] / numbers[1], 1)
            assert numbers[1:] == [initial_settings["learning_rate"], value]
        assert value == initial_settings["weight_decay"]

    ratio, cost, training_cost = find_numbers("cost # trainings: # examples against #", cost_reason)
    assert training_cost == recipe.epochs * (train_count + 0.3 * valid_count)
    assert ratio == round(cost / training_cost, 1)


@pytest.mark.parametrize(("optimizer", "epoch_count"), [("sgd", 16), ("adamw", 50), ("muon", 8)])
def test_reasons_add_up(optimizer, epoch_count):
    recipe = sharpscape.tune(build_mlp(), *generate_clusters(900, 300), epoch_count, optimizer=optimizer)
    assert_reasons_add_up(recipe, 900, 300)


def test_reasons_add_up_for_trained_model():
    data = generate_clusters(900, 300)
    recipe = sharpscape.tune(train_briefly(build_mlp(4), data[1]), *data, 16, budget=2)
    assert "never fell" in str(recipe)
    assert_reasons_add_up(recipe, 900, 300)


@pytest.mark.parametrize(
    "options", [{"optimizer": "sgd"}, {"batch_size": 200}], ids=["momentum", "optimizer"]
)
def test_reasons_add_up_when_every_alternative_wins(monkeypatch, options):
    run_trial = budget.BudgetedTrials.run_trial
    losses = (0.5**index for index in itertools.count(1))

    def run_improving_trial(self, recipe):
        return replace(run_trial(self, recipe), losses=UnitLosses((next(losses),), (1.0,)))

    monkeypatch.setattr(budget.BudgetedTrials, "run_trial", run_improving_trial)
    monkeypatch.setattr(search.RecipeSearch, "_has_loss_increased", lambda self: False)
    monkeypatch.setattr(search, "_MAX_DECREASE_COUNT", 2)
    recipe = sharpscape.tune(build_mlp(), *generate_clusters(900, 300), 4, budget=30, **options)
    assert "multiplied by" in str(recipe)
    assert recipe.weight_decay == pytest.approx(3 * recipe.trials[0].settings["weight_decay"])
    assert_reasons_add_up(recipe, 900, 300)


def test_trial_curves_match_plain_loop_and_appear_on_page(tmp_path):
    train_data, valid_data = generate_clusters(100, 10)
    model = build_mlp()
    options = {"learning_rate": 0.1, "batch_size": 100, "momentum": 0.5, "schedule": "constant"}
    recipe = sharpscape.tune(model, train_data, valid_data, 32, budget=20, optimizer="sgd", **options)
    trial = recipe.trials[-1]
    assert (trial.settings["weight_decay"], trial.step_count) == (0, 32)

    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.5)
    train_losses = []
    valid_losses = {}
    for step in range(1, 33):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(train_data[0]), train_data[1])
        loss.backward()
        optimizer.step()
        train_losses.append(loss.item())
        valid_losses[step] = F.cross_entropy(model(valid_data[0]), valid_data[1]).item()
    assert trial.curves.train_steps == tuple(range(2, 33, 2))
    assert trial.curves.train_loss == pytest.approx(np.reshape(train_losses, (16, 2)).mean(1), rel=1e-4)
    assert trial.curves.valid_loss == pytest.approx(
        [valid_losses[step] for step in trial.curves.valid_steps], rel=1e-4
    )
    assert trial.curves.valid_loss[-1] == pytest.approx(trial.loss)

    recipe.report(tmp_path / "recipe.html")
    svg = read_figure_svg(tmp_path / "recipe.html")
    assert "validation, 10 examples" in svg
    assert svg.count("3. weight decay 0<") == 2  # in the comparison, and above its curves


def test_validation_curve_does_not_change_trials(monkeypatch, images):
    model = build_small_cnn()  # has dropout and batch norm
    options = {"learning_rate": 0.01, "batch_size": 50, "momentum": 0.9, "budget": 50}
    expected = sharpscape.tune(model, images, images, 4, **options)
    monkeypatch.setattr(budget, "_CURVE_POINT_LIMITS", (1, 1))
    recipe = sharpscape.tune(model, images, images, 4, **options)
    assert len(recipe.trials[0].curves.valid_steps) < len(expected.trials[0].curves.valid_steps)
    assert [trial.loss for trial in recipe.trials] == [trial.loss for trial in expected.trials]
