"""The maximum of one plane, as it is stored."""

from dataclasses import dataclass

from sharpscape.storage.serialization import declare_keys


@declare_keys(
    "selection_rise", "scoring_rise", "boundary_rise", "scoring_size", "exponent", "rounding_correction"
)
@dataclass(frozen=True, kw_only=True)
class Selection:
    """The scores of a point that a sample selected.

    Attributes:
        selection_rise: Its rise on the sample that selected it, which is biased upward.
        scoring_rise: Its rise on an independent sample, which underestimates the maximum.
        boundary_rise: The mean rise around the boundary, on the sample that selected it.
        scoring_size: The number of units in the independent sample.
        exponent: The fragility exponent of both samples; 0 if they were uniform.
        rounding_correction: What was added to the three rises, if they were computed in low precision.
    """

    selection_rise: float
    scoring_rise: float
    boundary_rise: float
    scoring_size: int
    exponent: float
    rounding_correction: float | None = None


@declare_keys(
    "point",
    "rise",
    ("top", "loss"),
    "correct",
    ("center", "center_loss"),
    "center_correct",
    "weight",
    ("examples", "sample_size"),
    "variance",
    ("optimism", "selection_bias"),
    "dominance",
    ("inside_gain", "interior_gain"),
    ("lowest", "minimum"),
    "selection",
    "weighted_variances",
)
@dataclass(frozen=True)
class PlaneMaximum:
    """The point of a plane with the highest loss.

    Losses and correct weights are sums within a unit, averaged over units. Dividing one by `weight` gives a
    mean loss or an accuracy.

    Attributes:
        point: The grid index.
        rise: `loss` minus `center_loss`, or with a `selection` the mean of its two scores.
        loss: The loss at the point.
        correct: The weight of the correct predictions at the point.
        center_loss: The loss at θ*.
        center_correct: The weight of the correct predictions at θ*.
        weight: The mean weight of a unit.
        sample_size: The number of units that selected the point.
        variance: The variance of the rise between units.
        selection_bias: The expected difference of the two scores, in a plane that release 0.1.0 sampled.
        dominance: The largest share of one unit in the sum of squared rises.
        interior_gain: The excess over the boundary of a maximum that only a search of the whole disc found.
        minimum: The lowest point and its mean loss minus L(θ*), if all points were evaluated.
        selection: None if all the data selected the point, or if release 0.1.0 measured it.
        weighted_variances: The variance of priority sampling for one unit, which is the second moment of its
            weighted rise, under each of `FRAGILITY_EXPONENTS`.
    """

    point: int
    rise: float
    loss: float
    correct: float
    center_loss: float
    center_correct: float
    weight: float
    sample_size: int
    variance: float = 0.0
    selection_bias: float = 0.0
    dominance: float = 0.0
    interior_gain: float = 0.0
    minimum: tuple[int, float] | None = None
    selection: Selection | None = None
    weighted_variances: tuple[float, ...] = ()
