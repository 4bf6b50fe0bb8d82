"""The commands `data fetch` and `data simulate`. They import lazily, so that `--help` stays quick."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sharpscape.rendering.terminal import JsonOption
from sharpscape.tasks.datasets.options import DataOption, DatasetArgument, PatternOption, TableOption

if TYPE_CHECKING:
    from sharpscape.tasks.datasets.manifests.source import Source


def fetch_public_dataset(
    name: Annotated[Literal["tau2020", "esc10", "fsdd"], typer.Argument(help="The dataset.")],
    out: Annotated[Path | None, typer.Option(help="The output directory.", show_default="data/NAME")] = None,
    mirror: Annotated[
        str | None, typer.Option(help="Another base URL that serves the same archives.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Download a public dataset and check it. Run it again to resume."""
    from sharpscape.tasks.audio.download.archives import fetch_dataset
    from sharpscape.tasks.audio.download.catalog import DOWNLOAD_SPECS

    spec = DOWNLOAD_SPECS[name]
    directory = out or Path("data", name)
    file_count = fetch_dataset(spec, directory, mirror)
    if as_json:
        print(json.dumps({"folder": str(directory), "files": file_count, "licence": spec.license}))
    else:
        print(f"{file_count:,} files are in {directory}")


def create_simulate_command(resolve_source: Callable[..., "tuple[Path, Source]"]) -> Callable[..., None]:
    def simulate_recordings(
        recordings: DatasetArgument,
        out: Annotated[Path, typer.Option(help="A new directory for the clips and their table.")],
        seen: Annotated[
            list[Path] | None, typer.Option(help="A device's impulse response; may be repeated.")
        ] = None,
        unseen: Annotated[
            list[Path] | None,
            typer.Option(help="An impulse response for the test clips only; may be repeated."),
        ] = None,
        copies: Annotated[int, typer.Option(help="The number of seen devices for each training clip.")] = 1,
        folds: Annotated[
            int | None,
            typer.Option(help="For a cross-validation: the number of folds. Every clip gets every device."),
        ] = None,
        data: DataOption = None,
        pattern: PatternOption = None,
        table: TableOption = None,
        as_json: JsonOption = False,
    ) -> None:
        """Convolve a dataset with impulse responses, each of which becomes a recording device."""
        from sharpscape.tasks.audio.device_simulation import TABLE_FILENAME, simulate_devices
        from sharpscape.tasks.datasets.manifests.discovery import require_default_source
        from sharpscape.tasks.datasets.splits.dataset import read_dataset

        root, source = resolve_source(recordings, data, pattern, table, "audio")
        if recordings.is_dir() and not (pattern or table):
            require_default_source(recordings, source)
        if folds is not None:
            source = replace(source, folds=folds)
        clip_counts = simulate_devices(read_dataset(root, source), seen or [], unseen or [], copies, out)
        if as_json:
            print(json.dumps({"table": str(out / TABLE_FILENAME), "clips": clip_counts}))
            return
        for device, clip_count in clip_counts.items():
            print(f"{device}: {clip_count:,} clips")
        settings = [f'path = "{out.as_posix()}"', f'table = "{TABLE_FILENAME}"']
        if source.folds:
            settings.append(f"folds = {source.folds}")
        print(f"In a study file, set {', '.join(settings[:-1])} and {settings[-1]} under [data].")

    return simulate_recordings
