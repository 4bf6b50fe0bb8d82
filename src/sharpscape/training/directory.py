"""Names of the files that `train` writes. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainingDirectory:
    """The output directory of `train`."""

    path: Path

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def snapshot_directory(self) -> Path:
        return self.path / "epochs"

    def get_snapshot_path(self, epoch: int) -> Path:
        """Return the path of the weights after `epoch`. Epoch 0 has the initial weights."""
        return self.snapshot_directory / f"{epoch:04}.safetensors"

    def find_snapshots(self) -> dict[int, Path]:
        """Return the existing snapshot files by epoch, in ascending order."""
        epochs = sorted(int(path.stem) for path in self.snapshot_directory.glob("*") if path.stem.isdecimal())
        paths = {epoch: self.get_snapshot_path(epoch) for epoch in epochs}
        return {epoch: path for epoch, path in paths.items() if path.exists(follow_symlinks=False)}
