"""The command line. Commands import what they need when they run, so that --help is quick."""

import signal
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from sharpscape import __version__
from sharpscape.cli import data, landscape, measure, report, study, train
from sharpscape.cli.log_handler import configure_logging
from sharpscape.core.errors import InputError, is_disk_full
from sharpscape.core.interrupts import STOP_SIGNALS, preserve_interrupts

app = typer.Typer(
    help="Measure how sharp a network's minimum is, and whether that predicts its accuracy.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print("sharpscape", __version__)
        raise typer.Exit


@app.callback()
def _prepare_command(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    configure_logging()


# By panel and name, in the order of --help.
_COMMANDS: dict[str, dict[str, Callable[..., None] | typer.Typer]] = {
    "Studies": {
        "demo": study.run_demo,
        "init": data.write_study_file,
        "study": study.run_study_file,
        "status": study.show_status,
        "report": report.create_report,
        "predict": study.predict_classes,
        "data": data.create_data_app(),
    },
    "Measuring": {
        "sharpness": measure.measure_sharpness,
        "compare": measure.compare_models,
        "hessian": measure.measure_hessian,
        "landscape": landscape.compute_landscape,
        "surface": landscape.show_surfaces,
    },
    "Training": {
        "tune": train.tune_recipe,
        "train": train.train_model,
    },
}


def _register_commands() -> None:
    for panel, commands in _COMMANDS.items():
        for name, command in commands.items():
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, rich_help_panel=panel)
            else:
                app.command(name, rich_help_panel=panel)(command)


_register_commands()


class _SignalInterrupt(BaseException):
    """Raised for SIGINT and SIGTERM in place of KeyboardInterrupt, which typer would catch."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number  # the convention of POSIX shells


def _raise_interrupt(signal_number: int, frame: object) -> NoReturn:
    raise _SignalInterrupt(signal_number)


def main() -> None:
    """Run the command line. Signals, input errors and OS errors end it with one line on standard error."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, _raise_interrupt)
    try:
        with preserve_interrupts():
            app()
    except _SignalInterrupt as interrupt:
        print("Stopped. Results saved under --out are kept; run the same command to resume.", file=sys.stderr)
        sys.exit(interrupt.exit_code)
    except InputError as error:
        _exit_with_error(str(error))
    except OSError as error:
        _exit_with_error(_format_os_error(error))


def _format_os_error(error: OSError) -> str:
    message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if is_disk_full(error):
        message += "; free disk space, and run the same command to resume"
    return message


def _exit_with_error(message: str) -> NoReturn:
    print("error:", *message.splitlines(), file=sys.stderr)
    sys.exit(1)
