"""Losses and their derivatives at perturbed weights.

`factory.create_engine` is the entry point. It probes the model once (`probing`, which returns a
`ModelProfile`), builds an `Engine` (`base`), and yields the `EngineSession` that measures use.
"""
