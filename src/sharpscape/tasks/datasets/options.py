"""The options with which a command names a dataset."""

from pathlib import Path
from typing import Annotated

import typer

DatasetArgument = Annotated[
    Path, typer.Argument(help="A directory of data, or a study file that describes one.")
]
DataOption = Annotated[
    Path | None, typer.Option("--data", help="The directory of data. Overrides the study file's.")
]
PatternOption = Annotated[
    str | None, typer.Option(help="The pattern of the file names, such as {label}/{domain}-{index}.wav.")
]
TableOption = Annotated[str | None, typer.Option(help="A table of the files, relative to the directory.")]
