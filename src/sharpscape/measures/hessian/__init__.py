"""Hessian eigenvalues, trace and spectral density."""
