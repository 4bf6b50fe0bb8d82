"""`compare`: the difference between two results of `sharpness`."""

import math
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from sharpscape.core.errors import InputError
from sharpscape.core.statistics import get_t_critical_value
from sharpscape.measures.sharpness.estimate import get_stopping_factor
from sharpscape.measures.sharpness.result import Sharpness
from sharpscape.storage.result import Result, format_with_interval
from sharpscape.storage.serialization import declare_keys

if TYPE_CHECKING:
    from sharpscape.rendering.figures import StyledFigure


@declare_keys("value", "stderr", "interval", "shared_planes", "names", "significant", "results")
@dataclass(frozen=True, repr=False)
class Difference(Result):
    """The difference between two results of `sharpness`.

    Attributes:
        value: The first value minus the second.
        stderr: Its standard error.
        interval: Its 95% confidence interval.
        shared_planes: The number of planes that both results have, which are paired.
        names: The names of the two results.
        results: The two results.
    """

    value: float
    stderr: float
    interval: tuple[float, float]
    shared_planes: int
    names: tuple[str, str]
    results: tuple[Sharpness, Sharpness]

    @property
    def significant(self) -> bool:
        """Whether the interval excludes zero."""
        return not self.interval[0] <= 0 <= self.interval[1]

    def plot(self, file: str | PathLike[str] | None = None) -> "StyledFigure":
        """Draw each result's planes and interval beside the difference.

        Args:
            file: A .png, .svg or .pdf file to write the figure to.

        Returns:
            The matplotlib figure.
        """
        from sharpscape.measures.sharpness.plots import draw_difference

        return draw_difference(self.results, self.names, self.value, self.interval, self.verdict()).write(
            file
        )

    def to_dict(self) -> dict[str, Any]:
        # Each result is complete, with a format version.
        return super().to_dict() | {"results": [result.to_dict() for result in self.results]}

    def verdict(self) -> str:
        """Return a short sentence that says which result is sharper."""
        if not self.significant:
            return "Neither is clearly sharper"
        sharper_name = self.names[1] if self.value < 0 else self.names[0]
        return f"{sharper_name} is sharper"

    def __repr__(self) -> str:
        return f"<Difference {format_with_interval(self.value, *self.interval)}>"

    def __str__(self) -> str:
        pairing = f"paired on {self.shared_planes} planes" if self.shared_planes else "unpaired"
        sign = -1 if self.significant and self.value < 0 else 1
        low, high = sorted(sign * bound for bound in self.interval)
        is_approximate = any(result.is_approximate for result in self.results)
        amount = format_with_interval(sign * self.value, low, high, pairing, is_approximate)
        connective = ", by" if self.significant else ": the first minus the second is"
        statistics = " with batch statistics" if self.results[0].batch_norm == "batch" else ""
        lines = [f"{self.verdict()}{statistics}{connective} {amount}."]
        for name, result in zip(self.names, self.results, strict=True):
            lines.append(f"  {name}: {result.in_short()}. {result.losses_in_words()}")
        return "\n".join([*lines, *self._list_remarks()])

    def _list_remarks(self) -> list[str]:
        first, second = self.results
        remarks = list(dict.fromkeys(first.notes + second.notes))
        differs = {
            "radius": first.radius != second.radius,
            "number of examples": first.examples != second.examples,
            "fixed batches": _get_fixed_batch_size(first) != _get_fixed_batch_size(second),
            "parameters' names": first.execution.moved != second.execution.moved,
        }
        differences = [name for name, is_different in differs.items() if is_different]
        if differences:
            remarks.append(f"They differ in their {' and '.join(differences)}.")
        if first.saturated or second.saturated:
            remarks.append(
                "A loss at the maxima is above chance level; compare them at a smaller radius too."
            )
        if self.significant:
            remarks.append("That is about these weights; other training seeds may answer otherwise.")
        else:
            remarks.append("A lower tolerance, or more planes, narrows the interval.")
        return remarks


def compare(
    first: Sharpness, second: Sharpness, names: tuple[str, str] = ("The first", "The second")
) -> Difference:
    """Estimate the difference between two results of `sharpness`.

    Calls with the same seed share planes, which are paired. The interval applies to these two sets of
    weights: it does not cover training with another seed.

    Args:
        first: A result with a confidence interval.
        second: Another, with the same `variant` and `batch_norm`.
        names: The names of the two in the text and the figure.

    Returns:
        `first` minus `second`, with its 95% confidence interval.

    Raises:
        InputError: A result has no interval, or the two differ in `variant` or `batch_norm`.
    """
    if not (isinstance(first, Sharpness) and isinstance(second, Sharpness)):
        raise InputError(
            f"compare takes two results of sharpness, got {type(first)} and {type(second)}; "
            "Sharpness.load reads a stored one"
        )
    if isinstance(names, str) or len(names) != 2:
        raise InputError(f"names must be a pair, one for each result, got {names!r}")
    if first.interval is None or second.interval is None:
        raise InputError("both results need an interval: a finite value from at least two planes")
    for option in ("variant", "batch_norm"):
        first_value = getattr(first, option)
        second_value = getattr(second, option)
        if first_value != second_value:
            raise InputError(
                f"first has {option}={first_value!r} and second has {option}={second_value!r}; "
                f"measure both with the same {option}"
            )

    first_influences = _get_plane_influences(first)
    second_influences = _get_plane_influences(second)
    shared_seeds = [seed for seed in first_influences if seed in second_influences]
    variance, degrees_of_freedom = _estimate_variance(first_influences, second_influences, shared_seeds)
    value = first.value - second.value
    stderr = math.sqrt(variance + first.choice_error**2 + second.choice_error**2)
    half_width = get_t_critical_value(degrees_of_freedom) * stderr
    return Difference(
        value=value,
        stderr=stderr,
        interval=(value - half_width, value + half_width),
        shared_planes=len(shared_seeds),
        names=(str(names[0]), str(names[1])),
        results=(first, second),
    )


def _estimate_variance(
    first: dict[int, float], second: dict[int, float], shared_seeds: list[int]
) -> tuple[float, float]:
    """Return the variance of the difference over planes, and its Welch–Satterthwaite degrees of freedom.

    The difference is a sum over independent planes: the shared ones, and those of only one result.
    """
    shared_count = len(shared_seeds)
    terms = []  # each a variance and its degrees of freedom
    if shared_seeds:
        paired_variance = np.var([first[seed] - second[seed] for seed in shared_seeds], ddof=1)
        terms.append((shared_count * paired_variance, shared_count - 1))
    for influences in (first, second):
        plane_variance = np.var(list(influences.values()), ddof=1)
        terms.append(((len(influences) - shared_count) * plane_variance, len(influences) - 1))
    variance = sum(term for term, _ in terms)
    degrees_of_freedom = math.inf
    if variance:
        degrees_of_freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms)
    if shared_seeds:  # the terms are then estimated from the same planes
        degrees_of_freedom = min(degrees_of_freedom, max(len(first), len(second)) - 1)
    return float(variance), degrees_of_freedom


def _get_plane_influences(result: Sharpness) -> dict[int, float]:
    """Return each plane's contribution to the error of the mean, by seed."""
    plane_count = len(result.planes)
    stopping_factor = 1 if result.tolerance is None else get_stopping_factor(plane_count)
    scale = stopping_factor / plane_count
    return {plane.seed: scale * plane.deviation for plane in result.planes}


def _get_fixed_batch_size(result: Sharpness) -> int | None:
    return result.execution.batch_size if result.execution.fixed_batches else None
