"""The training loop, its settings, its checkpoints and the diagnosis of its learning curves."""
