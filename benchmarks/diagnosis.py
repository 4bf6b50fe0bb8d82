"""The effect on test accuracy of the first action in each diagnosis's advice.

Trainings are cached with their histories, so a changed diagnosis trains only the actions that are new.
"""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from benchmarks.diagnosis_cases import draw_cases, draw_long_mlp_cases, load_outcome
from sharpscape.training.diagnosis import diagnose_history
from tests.reference.profiling import use_one_thread

# The rules were set on seeds below 1,000, and those for a plateau were tightened on the first set here.
_FIRST_SEED = 1200
_PLATEAU_SEEDS = range(2400, 2700)
_NOISE_STANDARD_ERRORS = 2
_MORE_EPOCHS_ACTION = "Multiply the epochs by 3"


def _scale_learning_rate(case, factor):
    return case.change_recipe(learning_rate=factor * case.recipe.learning_rate)


# The prefix of an advice → a function that applies it to a case. An action that the benchmark cannot
# apply leaves the case unchanged, and so counts as not having helped.
_ACTIONS = {
    _MORE_EPOCHS_ACTION: lambda case: case.change_recipe(epochs=3 * case.recipe.epochs),
    "Multiply the learning rate by 10": lambda case: _scale_learning_rate(case, 10),
    "Divide the learning rate by 10": lambda case: _scale_learning_rate(case, 1 / 10),
    "Divide the learning rate by 3": lambda case: _scale_learning_rate(case, 1 / 3),
    "Double the training data": lambda case: replace(case, example_count=2 * case.example_count),
    "Use a larger model": lambda case: case,
}


class Effect(NamedTuple):
    """A change of test accuracy and its noise, in percentage points."""

    gain: float
    noise: float


def benchmark_diagnosis(data_directory):
    """The change of test accuracy from retraining with the first action that the diagnosis advises"""
    effects_by_advice = defaultdict(list)
    effects_by_task = defaultdict(list)
    cases = draw_cases(_FIRST_SEED)
    with use_one_thread():
        for case in cases:
            diagnosis = _diagnose_case(case, data_directory)
            (action,) = (prefix for prefix in _ACTIONS if diagnosis.advice.startswith(prefix))
            effect = _measure_effect(case, action, data_directory)
            effects_by_advice[f"`{diagnosis.state}`: {action.lower()}"].append(effect)
            effects_by_task[case.task_name].append(effect)
        plateau_effects = _measure_plateau_effects(cases, data_directory)
        held_out_effects = _measure_plateau_effects(draw_long_mlp_cases(_PLATEAU_SEEDS), data_directory)
    groups = dict(sorted(effects_by_advice.items())) | effects_by_task
    groups["all"] = [effect for effects in effects_by_task.values() for effect in effects]
    groups[f"`plateau`, against the advice: {_MORE_EPOCHS_ACTION.lower()}"] = plateau_effects
    groups["the same, on the second set"] = held_out_effects
    for group_name, effects in groups.items():
        yield {"group": group_name, **_summarize_effects(effects)}


def _measure_plateau_effects(cases, data_directory):
    """Return the effect of more epochs on each of `cases` whose state is "plateau"."""
    return [
        _measure_effect(case, _MORE_EPOCHS_ACTION, data_directory)
        for case in cases
        if _diagnose_case(case, data_directory).state == "plateau"
    ]


def _diagnose_case(case, data_directory):
    outcome = load_outcome(case, data_directory)
    return diagnose_history(
        outcome.history,
        outcome.first_loss,
        outcome.chance_loss,
        is_annealed=case.recipe.schedule != "constant",
        has_nonfinite_input=False,
    )


def _measure_effect(case, action, data_directory):
    """Compare the trainings with and without `action` on the same test examples."""
    baseline = load_outcome(case, data_directory)
    changed = load_outcome(_ACTIONS[action](case), data_directory)
    differences = 100 * (changed.is_correct.double() - baseline.is_correct.double())
    standard_error = differences.std().item() / math.sqrt(len(differences))
    return Effect(differences.mean().item(), _NOISE_STANDARD_ERRORS * standard_error)


def _summarize_effects(effects):
    return {
        "runs": len(effects),
        "helped": sum(effect.gain > 0 for effect in effects),
        "gain beyond noise": sum(effect.gain > effect.noise for effect in effects),
        "loss beyond noise": sum(effect.gain < -effect.noise for effect in effects),
        "median gain": f"{median(effect.gain for effect in effects):+.1f}" if effects else "",
    }
