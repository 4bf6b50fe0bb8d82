"""A run's history as TensorBoard event files."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from sharpscape.storage.serialization import to_record
from sharpscape.training.diagnosis import Epoch


class TensorBoardLog:
    """Deletes the events of an earlier attempt at the run, so that no epoch is logged twice."""

    def __init__(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        self._directory = directory
        self._epoch_count = 0

    def write_history(self, history: Sequence[Epoch]) -> None:
        """Write those epochs of `history` that are not logged yet."""
        new_epochs = history[self._epoch_count :]
        if not new_epochs:
            return
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(str(self._directory)) as writer:
            for epoch in new_epochs:
                self._epoch_count += 1
                for name, value in to_record(epoch).items():
                    if value is not None:
                        writer.add_scalar(name, float(value), self._epoch_count)
