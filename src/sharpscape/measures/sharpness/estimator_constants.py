"""The constants of the sampling estimator. docs/estimator.md explains how they interact.

A constant for which no derivation is given is empirical. After changing any of them, measure the coverage of
the confidence interval again with benchmarks/coverage.py. The target half-width is the tolerance times the
mean rise. c is the coefficient of variation of the rise between examples.
"""

# Examples up to which L(θ*) is computed on all the data, rather than on each plane's sample.
MAX_EXACT_CENTER_EXAMPLE_COUNT = 5000

# The samples of one plane

MIN_SELECTION_EXAMPLE_COUNT = 8
# Fixed batches, by `batch_norm`. With batch statistics a batch's loss is a mean over its examples, so one
# batch is already a large sample. A loss that exists only for a batch can vary more between batches.
MIN_SELECTION_UNIT_COUNTS = {"running": 2, "batch": 1}
# The scoring sample is this many times the selection sample, since it is evaluated at one point instead of
# nine. It is also the factor by which a sample must be too small for its plane to be measured again.
SCORING_FACTOR = 4
# The selection sample has c² / (this · tolerance) examples.
SELECTION_NOISE_FACTOR = 4
# Examples from which all 12 boundary points are evaluated. So large a sample is needed only for heavy
# tails or a low tolerance, and then a maximum that lies beside a lower neighbor matters.
WHOLE_BOUNDARY_EXAMPLE_COUNT = 64
# Scores in low precision are corrected on the scoring sample's size divided by this. An evaluation in float32
# takes several times as long, and the paired differences vary far less than the rises do.
CORRECTION_DIVISOR = 8
# The largest error of a low-precision mean loss, as a fraction of the target half-width. The correction
# removes that error from the scores, but not its effect on which point is selected.
MAX_ROUNDING_ERROR = 0.3

# The planes of the first round. The last two of them have their whole interior searched; not the first two,
# since each costs as much as five others, which a time budget may not allow.
FIRST_ROUND_PLANE_COUNT = 6
# The mean gain from searching whole interiors, as a fraction of the target half-width, above which all planes
# are searched. It is not zero because, where the loss levels off, an interior point can win by a tiny margin.
MAX_INTERIOR_GAIN = 0.1

# The confidence interval

# The standard error of the correction for selection, as a fraction of that correction.
CORRECTION_ERROR = 0.2
# Planes. The variance is multiplied by 1 + this / plane count, for sequential stopping; set by simulation.
STOPPING_PENALTY = 6
# The mean of `PlaneMaximum.dominance`, beyond that of equal units, above which a fixed sample is too small.
MAX_DOMINANCE = 0.4

# Stopping

# A half-width, in units of sharpness, that counts as zero. It is a change in loss of about 1e-5.
FLAT_HALF_WIDTH = 1e-3
# The minimum number of planes. Where a few examples dominate the rise, a rare plane can lie far above all
# others, so it is also that number times c, up to a limit that includes a 1-in-50 plane with
# probability 0.95.
MIN_PLANE_COUNT = 12
MAX_HEAVY_TAIL_PLANE_COUNT = 150
# The sharpness that one rare example is taken to have at most: a rise of 10 times 1 + L(θ*). Enough examples
# are scored to include, with probability 0.95, any kind of example that adds the target half-width.
MAX_EXAMPLE_SHARPNESS = 1000
# The limit on that number, which includes a 1-in-2,700 example. On a flat loss it is 4 times that.
MAX_REQUIRED_EXAMPLE_COUNT = 8192
