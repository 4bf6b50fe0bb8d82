"""The commands that compute and plot landscapes."""

from pathlib import Path
from typing import Annotated

import typer

import sharpscape
from sharpscape.cli.config_options import create_option
from sharpscape.cli.options import (
    IMAGE_SUFFIXES,
    CpusOption,
    DeviceOption,
    GpusOption,
    RayOption,
    SplitOption,
    TargetLoader,
    add_model_options,
    connect_cluster,
    require_output_files,
)
from sharpscape.core.errors import InputError
from sharpscape.engine.execution import Normalization
from sharpscape.losses.options import BatchNormMode
from sharpscape.measures.landscape.config import (
    DEFAULT_RADIUS,
    Hdf5Split,
    LandscapeConfig,
    PlotQuantity,
    PlotStyle,
)
from sharpscape.measures.sharpness.config import SharpnessConfig, Variant
from sharpscape.rendering.terminal import JsonOption, print_result
from sharpscape.storage.outputs import build_figure_signature, build_record_signature, require_replaceable
from sharpscape.storage.result import Result

_FIGURE_SUFFIXES = (*IMAGE_SUFFIXES, ".html")

StyleOption = Annotated[PlotStyle, typer.Option(help="How a plane is plotted.")]
FiguresOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--figure", help="A .png, .svg or .pdf file, or an interactive .html page. May be repeated."
    ),
]


@add_model_options
def compute_landscape(
    load_target: TargetLoader,
    out: Annotated[Path, typer.Option(help="A .json file for the surface; run again to resume.")] = Path(
        "landscape.json"
    ),
    figure: FiguresOption = None,
    style: StyleOption = "contour",
    on: SplitOption = "train",
    examples: int | None = create_option(LandscapeConfig, "examples", show_default="all"),
    radius: float | None = create_option(
        LandscapeConfig, "radius", show_default=f"{DEFAULT_RADIUS:g}, or fitted to the directions"
    ),
    points: int = create_option(LandscapeConfig, "points"),
    line: bool = create_option(LandscapeConfig, "line", "--line"),
    directions: Annotated[
        str, typer.Option(help="random, hessian, or an .h5 direction file of loss-landscape.")
    ] = "random",
    normalization: Normalization = create_option(LandscapeConfig, "normalization"),
    batch_norm: BatchNormMode = create_option(LandscapeConfig, "batch_norm"),
    toward: Annotated[
        list[Path] | None, typer.Option(help="A checkpoint or run: once for a line, twice for a plane.")
    ] = None,
    trajectory: Annotated[
        Path | None, typer.Option(help="A run or a directory of checkpoints, for their principal components.")
    ] = None,
    layers: list[str] | None = create_option(LandscapeConfig, "layers", repeatable=True),
    trainable_only: bool = create_option(LandscapeConfig, "trainable_only", "--trainable-only"),
    export: Annotated[Path | None, typer.Option(help="Also write loss-landscape's files: NAME.h5.")] = None,
    ray: RayOption = None,
    cpus: CpusOption = None,
    gpus: GpusOption = None,
    seed: int = create_option(LandscapeConfig, "seed"),
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compute and plot the loss on a plane or a line through a model's weights."""
    from sharpscape.cli.targets import find_checkpoints
    from sharpscape.study.loading import resolve_weights_path

    _check_surface_outputs(out, export)
    figure_paths = _resolve_figure_paths(figure, out)
    target = load_target()
    with connect_cluster(ray, cpus, gpus, device) as cluster:
        surface = sharpscape.landscape(
            target.model,
            target.get_examples(on),
            radius=radius,
            points=points,
            line=line,
            directions=directions,
            normalization=normalization,
            toward=[resolve_weights_path(path) for path in toward] if toward else None,
            trajectory=find_checkpoints(trajectory) if trajectory else None,
            layers=layers or None,
            trainable_only=trainable_only,
            examples=examples,
            batch_norm=batch_norm,
            out=out,
            cluster=cluster,
            directions_file=_get_directions_path(export) if export else None,
            seed=seed,
            device=device or "auto",
            **target.loss_keywords,
        )
    surface_paths = [out]
    if export:
        surface.save(export, "train" if on == "train" else "test")
        surface_paths += [export, _get_directions_path(export)]
    for path in figure_paths:
        surface.plot(path, style=style)
    print_result(surface, as_json, surface=surface_paths, figure=figure_paths)


def show_surfaces(
    files: Annotated[list[Path], typer.Argument(help="Surfaces: .json files, or loss-landscape's .h5.")],
    figure: FiguresOption = None,
    style: StyleOption = "contour",
    name: Annotated[list[str] | None, typer.Option(help="A title for each file, in order.")] = None,
    quantity: Annotated[PlotQuantity, typer.Option(help="The quantity to plot.")] = "loss",
    log: Annotated[
        bool | None, typer.Option("--log/--linear", help="The scale.", show_default="by the range")
    ] = None,
    radius: float = create_option(SharpnessConfig, "radius"),
    variant: Variant = create_option(SharpnessConfig, "variant"),
    on: Annotated[Hdf5Split | None, typer.Option(help="The split, if an .h5 file has both.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the ε-sharpness of stored surfaces, or plot them on one scale, complete or not."""
    from sharpscape.measures.landscape.titles import shorten_paths

    figure_paths = require_output_files(figure or [], _FIGURE_SUFFIXES)
    names = name or [str(file) for file in files]
    if len(names) != len(files) or len(set(names)) != len(files):
        raise InputError("give each file once, and --name once for each or not at all")
    surfaces = [sharpscape.Surface.load(file, on) for file in files]
    surfaces_by_title = dict(zip(name or shorten_paths(names), surfaces, strict=True))
    for path in figure_paths:
        sharpscape.plot_surfaces(
            surfaces_by_title, path, style=style, quantity=quantity, log=log, radius=radius
        )
    results: list[Result]
    if figure_paths:  # a surface without ε-sharpness can still be plotted
        results = [surface.disc_maximum(radius, variant) or surface for surface in surfaces]
    else:
        results = [surface.sharpness(radius, variant) for surface in surfaces]
    print_result(results if len(results) > 1 else results[0], as_json, names, figure=figure_paths)


def _get_directions_path(export_path: Path) -> Path:
    return export_path.with_stem(f"{export_path.stem}-directions")


def _check_surface_outputs(output_path: Path, export_path: Path | None) -> None:
    from sharpscape.measures.landscape import hdf5

    require_output_files([output_path], (".json",))
    require_replaceable({output_path: build_record_signature("alphas")})
    if export_path:
        require_output_files([export_path], hdf5.HDF5_SUFFIXES)
        hdf5.require_replaceable_surface_file(export_path)
        hdf5.require_directions_file(_get_directions_path(export_path))


def _resolve_figure_paths(requested_paths: list[Path] | None, output_path: Path) -> list[Path]:
    """Return the figures to write. A requested one may replace any file, the default only sharpscape's."""
    if requested_paths:
        return require_output_files(requested_paths, _FIGURE_SUFFIXES)
    default_path = output_path.with_suffix(".png")
    require_replaceable({default_path: build_figure_signature(has_stored_result=output_path.exists())})
    return [default_path]
