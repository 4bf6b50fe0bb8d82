"""Stored studies and runs. This package does not import torch."""
