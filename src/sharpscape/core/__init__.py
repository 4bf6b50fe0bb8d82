"""Errors, validation, devices, random state, progress and other helpers that all packages share."""
