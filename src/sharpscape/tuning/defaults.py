"""Defaults that `tune` shares with its command. This module does not import torch, so `--help` can use it."""

DEFAULT_EPOCHS = 10
DEFAULT_BUDGET = 1  # whole trainings

# Stored with each tuned recipe. Increase it when the search may select other settings for the same input.
# The recipes of release 0.1.0 store none, and are from version 1.
TUNER_VERSION = 2
