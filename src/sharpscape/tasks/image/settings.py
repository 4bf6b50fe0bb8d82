"""The [images] section of a study file."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from sharpscape.core.errors import InputError
from sharpscape.core.validation import Config, Integer
from sharpscape.storage.serialization import Record
from sharpscape.tasks.datasets.file_splits import convert_rows
from sharpscape.tasks.image.decoding import CHANNEL_COUNT, decode_image, read_file_bytes
from sharpscape.tasks.image.source import DEFAULT_SIZE, MIN_SIZE


class ImageSettings(Config):
    """Converts image files to model inputs."""

    size: Annotated[Integer, Field(ge=MIN_SIZE, le=2048)] = DEFAULT_SIZE  # pixels on each side

    @property
    def shape(self) -> tuple[int, ...]:
        return (CHANNEL_COUNT, self.size, self.size)

    def to_record(self) -> Record:
        return {"size": self.size}

    def read_input(self, path: Path) -> Tensor:
        """Raises `InputError` with the predicate of a sentence."""
        return convert_rows(torch.from_numpy(decode_image(read_file_bytes(path), self.size).pixels))

    def __call__(self, files: Iterable[str | PathLike[str]]) -> Tensor:
        """Return the batch of inputs for image files."""
        inputs = []
        for file in files:
            try:
                inputs.append(self.read_input(Path(file)))
            except InputError as error:
                raise InputError(f"{file} {error}") from None
        return torch.stack(inputs)
