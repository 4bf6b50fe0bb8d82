"""Fused execution of convolution, normalization, addition and ReLU."""
