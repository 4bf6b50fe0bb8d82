"""A tuned recipe, with the trials that selected it."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from sharpscape.core.fallbacks import Fallback
from sharpscape.storage.serialization import declare_keys
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.range_test import RangeTest
from sharpscape.tuning.trial import Trial


@declare_keys("cost", "range_test", "trials", "fallbacks", omit_if_default=["fallbacks"])
@dataclass(frozen=True, repr=False, eq=False)
class TunedRecipe(Recipe):
    """The result of `tune`: a `Recipe`, with the trials that selected it.

    Attributes:
        cost: The cost of tuning, in whole trainings.
        range_test: The range test, or None if `learning_rate` was given.
        trials: The settings and validation metrics and loss curves of each short training.
        fallbacks: The batch sizes and validation methods that were abandoned, with their causes.
    """

    cost: float = 0.0
    range_test: RangeTest | None = None
    trials: tuple[Trial, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()

    def report(self, file: str | PathLike[str]) -> None:
        """Write the reasons, the range test and the trials to `file`, as one HTML page."""
        from sharpscape.rendering.html import write_page
        from sharpscape.tuning.plots import draw_trial_curves, draw_trials

        write_page(
            Path(file),
            "tuning/page.html",
            recipe=self,
            summary=self._format_summary() + ".",
            range_test_image=self.range_test.plot().to_data_uri() if self.range_test else None,
            trials_image=draw_trials(self.trials).to_data_uri(),
            curves_image=draw_trial_curves(self.trials).to_data_uri(),
        )
