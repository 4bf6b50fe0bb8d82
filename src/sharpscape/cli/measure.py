"""The commands that measure sharpness and curvature."""

from pathlib import Path
from typing import Annotated, Any, Literal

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
from sharpscape.engine.execution import Precision
from sharpscape.losses.options import BatchNormMode
from sharpscape.measures.hessian.config import HessianConfig
from sharpscape.measures.options import STATE_FILE_SUFFIX
from sharpscape.measures.sharpness.config import DEFAULT_TOLERANCE, DEFAULTS, SharpnessConfig, Variant
from sharpscape.rendering.terminal import JsonOption, print_result
from sharpscape.storage.outputs import TENSOR_FILE_SIGNATURE, build_record_signature, require_replaceable

FigureOption = Annotated[Path | None, typer.Option(help="Draw the result to this .png, .svg or .pdf file.")]


@add_model_options
def measure_sharpness(
    load_target: TargetLoader,
    on: SplitOption = "train",
    tolerance: float | None = create_option(
        SharpnessConfig, "tolerance", show_default=str(DEFAULT_TOLERANCE)
    ),
    planes: int | None = create_option(SharpnessConfig, "planes"),
    examples: int | None = create_option(SharpnessConfig, "examples"),
    exhaustive: bool = create_option(SharpnessConfig, "exhaustive", "--exhaustive"),
    radius: list[float] = create_option(SharpnessConfig, "radius", repeatable=True),
    variant: Variant = create_option(SharpnessConfig, "variant"),
    batch_norm: BatchNormMode = create_option(SharpnessConfig, "batch_norm"),
    layers: list[str] | None = create_option(SharpnessConfig, "layers", repeatable=True),
    trainable_only: bool = create_option(SharpnessConfig, "trainable_only", "--trainable-only"),
    by: Annotated[Literal["domain", "label"] | None, typer.Option(help="Also measure each group.")] = None,
    time_budget: float | None = create_option(SharpnessConfig, "time_budget"),
    precision: Precision = create_option(SharpnessConfig, "precision"),
    out: Annotated[
        Path | None, typer.Option(help="A .json file for the planes and result; run again to resume.")
    ] = None,
    ray: RayOption = None,
    cpus: CpusOption = None,
    gpus: GpusOption = None,
    seed: int = create_option(SharpnessConfig, "seed"),
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's ε-sharpness, with its 95% confidence interval."""
    if out:
        require_output_files([out], (".json",))
        require_replaceable({out: build_record_signature(r"\w+")})
    target = load_target()
    with connect_cluster(ray, cpus, gpus, device) as cluster:
        results = sharpscape.sharpness(
            target.model,
            target.get_examples(on),
            tolerance=tolerance,
            planes=planes,
            examples=examples,
            exhaustive=exhaustive,
            radius=radius,
            variant=variant,
            batch_norm=batch_norm,
            layers=layers or None,
            trainable_only=trainable_only,
            by=None if by is None else target.get_group_labels(on, by),
            time_budget=time_budget,
            precision=precision,
            out=out,
            cluster=cluster,
            seed=seed,
            device=device or "auto",
            **target.loss_keywords,
        )
    print_result(results if len(results) > 1 else results[0], as_json, stored=out)


def compare_models(
    first: Annotated[
        str,
        typer.Argument(
            help="A checkpoint, with --model; a run; module:function; or a .json of sharpness --out."
        ),
    ],
    second: Annotated[str, typer.Argument(help="The same, for the other model.")],
    model: Annotated[
        str | None,
        typer.Option(help="module:function, which returns the model and data for both checkpoints."),
    ] = None,
    on: SplitOption = "train",
    tolerance: float | None = create_option(
        SharpnessConfig, "tolerance", show_default=str(DEFAULT_TOLERANCE)
    ),
    # None tells an omitted --radius from the default value, since stored results take no such option.
    radius: float | None = create_option(
        SharpnessConfig, "radius", default=None, show_default=str(DEFAULTS.radius)
    ),
    time_budget: float | None = create_option(SharpnessConfig, "time_budget"),
    batch_norm: BatchNormMode | None = create_option(
        SharpnessConfig, "batch_norm", default=None, show_default=DEFAULTS.batch_norm
    ),
    layers: list[str] | None = create_option(SharpnessConfig, "layers", repeatable=True),
    trainable_only: bool = create_option(SharpnessConfig, "trainable_only", "--trainable-only"),
    figure: FigureOption = None,
    seed: int = create_option(SharpnessConfig, "seed"),
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say which of two models is sharper, and whether the difference is significant."""
    from sharpscape.cli.comparison_targets import load_or_measure_targets

    require_output_files([figure] if figure else [], IMAGE_SUFFIXES)
    options: dict[str, Any] = {"tolerance": tolerance, "radius": radius, "time_budget": time_budget}
    options |= {"seed": seed or None, "layers": layers or None, "trainable_only": trainable_only or None}
    options["batch_norm"] = batch_norm
    options = {name: value for name, value in options.items() if value is not None}
    results = load_or_measure_targets((first, second), model, on, device or "auto", options)
    difference = sharpscape.compare(results[0], results[1], (first, second))
    print_result(difference, as_json, figure=figure)
    if figure:
        difference.plot(figure)


@add_model_options
def measure_hessian(
    load_target: TargetLoader,
    on: SplitOption = "train",
    examples: int | None = create_option(HessianConfig, "examples", show_default="all"),
    top: int = create_option(HessianConfig, "top"),
    trace: bool = create_option(HessianConfig, "trace"),
    density: bool = create_option(HessianConfig, "density", "--density"),
    layers: list[str] | None = create_option(HessianConfig, "layers", repeatable=True),
    trainable_only: bool = create_option(HessianConfig, "trainable_only", "--trainable-only"),
    figure: FigureOption = None,
    out: Annotated[
        Path | None, typer.Option(help="A .safetensors file for the progress; run again to resume.")
    ] = None,
    seed: int = create_option(HessianConfig, "seed"),
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the top eigenvalues, trace and spectral density of a model's Hessian."""
    require_output_files([figure] if figure else [], IMAGE_SUFFIXES)
    if out:
        require_output_files([out], (STATE_FILE_SUFFIX,))
        require_replaceable({out: TENSOR_FILE_SIGNATURE})
    target = load_target()
    result = sharpscape.hessian(
        target.model,
        target.get_examples(on),
        top=top,
        trace=trace,
        density=density,
        examples=examples,
        layers=layers or None,
        trainable_only=trainable_only,
        seed=seed,
        out=out,
        device=device or "auto",
        **target.loss_keywords,
    )
    print_result(result, as_json, figure=figure)
    if figure:
        result.plot(figure)
