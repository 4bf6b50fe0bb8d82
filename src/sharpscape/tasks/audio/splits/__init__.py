"""Splits of clips, and the checks for leakage between them."""
