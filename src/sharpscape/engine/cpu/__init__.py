"""Kernels and heuristics that are specific to CPUs."""
