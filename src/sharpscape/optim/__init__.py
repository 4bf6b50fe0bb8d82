"""Optimisers behind one stepping interface."""
