"""Callbacks that log sharpness from the training loops of other frameworks."""
