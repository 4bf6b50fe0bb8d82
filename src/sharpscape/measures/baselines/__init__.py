"""The inexpensive predictors of generalization with which a study compares sharpness."""
