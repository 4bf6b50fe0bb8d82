"""Generalization measures."""
