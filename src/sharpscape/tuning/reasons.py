"""The sentences that explain a tuned recipe. Each derived number is given with its operands."""

import math
from collections.abc import Mapping, Sequence

from sharpscape.optim.custom import CustomOptimizer
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.trial import Trial, format_setting, get_trial_settings
from sharpscape.tuning.trial_runner import VALIDATION_COST

GIVEN_REASON = "as given."


class Reasons:
    """The sentences for each setting, to which the search appends each of its decisions."""

    def __init__(self, fixed_reasons: Mapping[str, str]) -> None:
        self._sentences = {setting: [reason] for setting, reason in fixed_reasons.items()}

    def add_sentence(self, setting: str, sentence: str) -> None:
        self._sentences.setdefault(setting, []).append(sentence)

    def add_comparison(self, trial: Trial, best_loss: float, required_loss: float) -> None:
        """`best_loss` is that of the best trial before `trial`."""
        subject = f"A short run with {format_setting(trial.settings[trial.purpose])}"
        if math.isinf(trial.loss):
            sentence = f"{subject} diverged."
        elif math.isinf(best_loss):
            sentence = f"{subject} is the first that did not diverge, so it is taken."
        else:
            sentence = f"{subject} gave a validation loss of {trial.loss:.4g} against {best_loss:.4g}"
            if trial.loss < required_loss:
                sentence += f"; that is under the required {required_loss:.4g}, so it is taken."
            elif trial.loss < best_loss:
                sentence += f"; a gain beyond the noise requires {required_loss:.4g}."
            else:
                sentence += "."
        self.add_sentence(trial.purpose, sentence)

    def add_loss_increase(self, best_loss: float, initial_loss: float) -> None:
        sentence = (
            f"Even the best short run made the model worse, from {initial_loss:.4g} to {best_loss:.4g}."
        )
        self.add_sentence("learning_rate", sentence)

    def add_skipped_trial(self, setting: str, candidate: Recipe) -> None:
        value = format_setting(getattr(candidate, setting))
        self.add_sentence(setting, f"The budget left no short run for {value}.")

    def format_settings(self, recipe: Recipe) -> list[str]:
        """Return one reason for the optimizer and for each tuned setting of the final `recipe`."""
        reasons = []
        for name, value in get_trial_settings(recipe).items():
            label = name.replace("_", " ").capitalize()
            reasons.append(f"{label} {format_setting(value)}: {' '.join(self._sentences[name])}")
        return reasons


def format_cost(cost: float, training_cost: float, budget: float) -> str:
    """Describe the cost of tuning. Both costs are in training examples."""
    remark = ", over the budget, for the runs that cannot be omitted" if cost > budget * training_cost else ""
    return (
        f"Tuning cost {cost / training_cost:.1f} trainings{remark}: {cost:,.0f} examples against "
        f"{training_cost:,.0f} in one training, with a validation example counted as {VALIDATION_COST:g}."
    )


def explain_custom_settings(optimizer: CustomOptimizer) -> dict[str, str]:
    """Return the reasons for the settings that are kept from a user's optimizer."""

    def explain_values(values: Sequence[float]) -> str:
        if not values:
            return f"{optimizer.class_name} has none."
        if len(values) == 1:
            return f"as in the given {optimizer.class_name}."
        value_list = ", ".join(f"{value:g}" for value in values)
        return f"the largest in the given {optimizer.class_name}, whose groups keep {value_list}."

    return {
        "momentum": explain_values(optimizer.momenta),
        "weight_decay": explain_values(optimizer.weight_decays),
    }
