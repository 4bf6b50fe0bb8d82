"""The commands for whole studies."""

from pathlib import Path
from typing import Annotated

import typer

from sharpscape.cli.options import CpusOption, DeviceOption, GpusOption, RayOption, connect_cluster
from sharpscape.cli.report import print_results
from sharpscape.core.errors import InputError
from sharpscape.rendering.terminal import JsonOption, print_result
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.storage.outputs import require_writable
from sharpscape.tasks.registry import prepare_demo

_DEMO_DIRECTORY = Path("sharpscape-demo")


def run_demo(
    out: Annotated[Path, typer.Option(help="Directory for the recordings and results.")] = _DEMO_DIRECTORY,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a small whole study on generated scenes, ending in a report."""
    from sharpscape.study.outputs import require_study_directory

    require_study_directory(out, input_paths=[])
    run_study_file(prepare_demo(out), out, device=device, as_json=as_json)


def run_study_file(
    file: Annotated[Path, typer.Argument(help="The study file (TOML).")],
    out: Annotated[
        Path | None, typer.Option(help="Directory for the results.", show_default="out/NAME")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Directory of the data, instead of the file's.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs, with their time and disk.")
    ] = False,
    ray: RayOption = None,
    cpus: CpusOption = None,
    gpus: GpusOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a grid of networks, measure them and write the report. Run it again to resume."""
    from sharpscape.study.config import read_study
    from sharpscape.study.cost_estimate import estimate_study_cost
    from sharpscape.study.outputs import require_study_directory
    from sharpscape.study.runner import run_study

    output_directory = out or Path("out", file.stem)
    study = read_study(file, data)
    device = device or study.device
    if dry_run:
        print_result(estimate_study_cost(study, output_directory, device), as_json)
        return
    require_study_directory(output_directory, study.list_input_paths())
    with connect_cluster(ray, cpus, gpus, device) as cluster:
        results = run_study(file, output_directory, data, device, cluster)
    print_results(results, output_directory, as_json)
    runs = results.record.runs if results.record else ()
    failed_runs = [run for run in runs if run.is_failed]
    if failed_runs:
        first_path = StudyDirectory(output_directory).get_run(failed_runs[0].run_id).path
        raise InputError(
            f"{len(failed_runs):,} of {len(runs):,} runs failed, and the same command tries them again. "
            f"The first is {first_path}: {failed_runs[0].cause}"
        )


def show_status(
    directory: Annotated[Path, typer.Argument(help="The study's --out.")], as_json: JsonOption = False
) -> None:
    """Show a study's progress, also while it runs."""
    from sharpscape.results.status import read_status

    print_result(read_status(directory), as_json)


def predict_classes(
    run: Annotated[
        Path,
        typer.Argument(help="A run's directory; or a study's, for its best run on the validation split."),
    ],
    files: Annotated[list[Path], typer.Argument(help="Recordings or images, or directories of them.")],
    out: Annotated[
        Path | None, typer.Option(help="Also write every class's probability to this new CSV file.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Classify new files. A file that cannot be read gives exit status 1, after the others."""
    from sharpscape.storage.csv_writing import write_csv
    from sharpscape.study.prediction import predict

    if out:
        if out.exists(follow_symlinks=False):
            raise InputError(f"{out} exists; choose another --out")
        require_writable(out)
    predictions = predict(run, files, device or "auto")
    if out:
        write_csv(predictions.table(), out)
    print_result(predictions, as_json, table=out)
    if not all(prediction.predicted for prediction in predictions.recordings):
        raise typer.Exit(1)
