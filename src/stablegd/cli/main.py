"""The `stablegd` command: its subcommands, and the one place where errors become messages."""

import atexit
import gc
import os
import sys
import threading
from typing import Annotated

import typer

from stablegd import __version__
from stablegd.base.errors import InputError
from stablegd.cli.analyse import analyse
from stablegd.cli.fit import fit
from stablegd.cli.interrupts import INTERRUPTED, interruptible
from stablegd.cli.papers import study, verify
from stablegd.cli.predict import predict
from stablegd.cli.streams import lenient_streams, require_output_written
from stablegd.cli.terminal import say
from stablegd.report.words import arguments_as_flags

# What messages call a Python name on the command line, where that is not --name.
_FLAGS = {
    "checkpoint_folder": "--checkpoint",
    "compare_without": "--compare-without",
    "folder": "--out",
    "max_steps": "--steps",
    "n_jobs": "--jobs",
    "step_size": "--step",
    "times": "--time",
    "y": "--target",
    "StableClassifier": "stablegd fit",
}
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_SECONDS_BETWEEN_SWITCHES = 2e-4


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (fit, predict, analyse, verify, study):
    app.command()(interruptible(command))


def _print_version(asked: bool) -> None:
    if asked:
        say(f"stablegd {__version__}")
        require_output_written()
        raise typer.Exit


@app.callback(result_callback=lambda *_, **__: require_output_written())
def _options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train neural networks by gradient descent, and see how well they generalise."""
    from stablegd.cli.memory_cap import within_ulimit

    context.with_resource(within_ulimit())


@lenient_streams()
def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input exits with status 1, a bad command line with 2, Ctrl-C with 130."""
    if arguments is None:
        # The process is ours. Searching the libraries' objects for cycles, as they are imported and
        # again at exit, would add a second to every command.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
        # A thread that returns from NumPy would wait 5 ms for one that runs Python.
        sys.setswitchinterval(_SECONDS_BETWEEN_SWITCHES)
    try:
        with arguments_as_flags(_FLAGS):
            typed = sys.argv[1:] if arguments is None else arguments
            app(arguments, prog_name="stablegd", obj=("stablegd", *typed))
    except SystemExit as stop:
        busy = any(thread.name.startswith("stablegd") for thread in threading.enumerate())
        if stop.code == INTERRUPTED and busy and arguments is None:
            # Python would wait for threads whose results nobody wants. All files are closed.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(INTERRUPTED)
        raise
    except InputError as error:
        say(f"Error: {error}", sys.stderr)
        sys.exit(1)
    except MemoryError:
        remedy = "Use fewer rows or, if it was training, a smaller --width or fewer --jobs."
        say(f"Error: out of memory. {remedy}", sys.stderr)
        sys.exit(1)
