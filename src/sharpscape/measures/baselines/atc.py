"""Average thresholded confidence (Garg et al. 2022), which predicts accuracy without labels."""

import numpy as np

from sharpscape.core.arrays import Floats


def predict_accuracy(scores: Floats, validation_scores: Floats, error_count: int) -> float:
    """Return the fraction of `scores` that reach the threshold with `error_count` validation scores below it.

    Scores that equal the threshold count fractionally if several validation scores do, so that the
    prediction for the validation data is always its accuracy.
    """
    if error_count == len(validation_scores):
        return 0.0
    threshold = np.sort(validation_scores)[error_count]
    accepted_tie_count = (validation_scores <= threshold).sum() - error_count
    tie_weight = accepted_tie_count / (validation_scores == threshold).sum()
    return float((scores > threshold).mean() + tie_weight * (scores == threshold).mean())
