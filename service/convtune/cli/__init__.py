"""The `convtune` command. Each command imports what it needs when it runs, to start quickly."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from convtune.bench.command import bench
from convtune.cli.answers import best, results
from convtune.cli.doctor import doctor
from convtune.cli.exchange import export, import_
from convtune.cli.options import flattened
from convtune.cli.processes import serve, worker
from convtune.cli.rules import ban, pin
from convtune.cli.run import run
from convtune.cli.tune import tune
from convtune.terminal import note

FAILED, BAD_INPUT = 1, 2

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for panel, commands in {
    "Run the service": (serve, worker, doctor),
    "Tune and ask": (tune, best, results, run, bench),
    "Manage what is known": (pin, ban, export, import_),
}.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(flattened(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"convtune {version('convtune')}")
        raise typer.Exit


@app.callback()
def convtune(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find, remember and run the fastest correct algorithm for each convolution.

    Examples:
      convtune serve
      convtune tune resnet50 --dtype bf16 --layout nhwc
      convtune best resnet50 --dtype bf16 --layout nhwc

    The exit code is 0 on success, 2 for bad input, and 1 for any other failure.
    """


def _skip_the_last_collection() -> None:
    """It would take a tenth of a short command's time."""
    if "cudnn" not in sys.modules:  # The frontend reports each plan that is left as a leak.
        gc.freeze()


def main() -> None:
    gc.set_threshold(20_000)  # Imports allocate much and leave no garbage.
    atexit.register(_skip_the_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A layer's name may not fit the locale.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="convtune")
    except Exception as error:
        from convkernels.errors import ConvtuneError, InvalidProblem, Refusal
        from convtune.connection import Unreachable

        if not isinstance(error, ConvtuneError | OSError):
            raise
        message = str(error)
        if isinstance(error, Refusal):
            message = f"{error.code}: {message}"
        elif isinstance(error, Unreachable):
            message += ". Start one with `convtune serve`, or name another with --server"
        elif isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        note(f"error: {message}")
        bad_input = isinstance(error, InvalidProblem | FileNotFoundError | IsADirectoryError)
        sys.exit(BAD_INPUT if bad_input else FAILED)
