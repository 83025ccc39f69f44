"""The options that the commands share, and what they do: read a table, and train on a cluster."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from stablegd.base.errors import InputError
from stablegd.cli.terminal import say
from stablegd.tables.options import ReadOptions, TrainingSchema

if TYPE_CHECKING:
    from stablegd.tables.table import Table

# Every one of these defaults to None. A flag is named after its parameter, unless given here.
# Those that name one column or sheet are lists all the same, so that `only` can refuse a second.
File = Annotated[
    Path | None,
    Argument(metavar="[FILE]", help="A CSV, TSV, xlsx or Parquet file.", show_default=False),
]
Example = Annotated[
    str | None, Option(metavar="NAME", help="In place of a file: diabetes or breast_cancer.")
]

Target = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="What to predict.", show_default="the last free column"),
]
Task = Annotated[str | None, Option(help="regression or classification.", show_default="inferred")]
Drop = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="A column not to use. Can be repeated.")
]
IdColumn = Annotated[
    list[str] | None, Option("--id", metavar="COLUMN", help="The column that names the rows.")
]
Groups = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN",
        help="A subject, site or batch, or none. Its rows are held out together. It is no input.",
        show_default="found",
    ),
]
Time = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN",
        help="Dates or numbers, or none. Each row is predicted from earlier rows only.",
        show_default="found",
    ),
]
Categorical = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Read its numbers as categories. Can be repeated."),
]
Keep = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN",
        help="Use it as written, even if it looks like an ID or free text. Can be repeated.",
    ),
]

Separator = Annotated[
    str | None,
    Option(help="comma, semicolon, tab, space or one character.", show_default="detected"),
]
Encoding = Annotated[str | None, Option(help="Such as utf-8 or cp1250.", show_default="detected")]
Sheet = Annotated[
    list[str] | None,
    Option("--sheet", metavar="NAME", help="A workbook's sheet.", show_default="the first table"),
]
Header = Annotated[
    str | None,
    Option(metavar="LINE", help="The line of the column names, or none.", show_default="detected"),
]
Decimal = Annotated[
    str | None, Option(help="The decimal mark: point or comma.", show_default="detected")
]
Dates = Annotated[str | None, Option(help="day-first or month-first.", show_default="detected")]
Missing = Annotated[
    list[str] | None,
    Option(
        metavar="WORD",
        help="Marks a missing cell; other words in text columns are then labels. Can be repeated.",
    ),
]

Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a model, or files that this command did not write.")
]
Jobs = Annotated[int | None, Option(min=1, help="The number of threads.", show_default="all cores")]
Scheduler = Annotated[
    str | None,
    Option(
        metavar="ADDRESS",
        help="Train the neighbours on this Dask cluster, such as tcp://host:8786.",
    ),
]
Checkpoint = Annotated[
    Path | None,
    Option(metavar="DIR", help="Save training there as it goes. The same command then resumes it."),
]

_INSTEAD = {
    "--target": "Run the command once for each, and name the other with --drop.",
    "--groups": "Name the one with the larger groups, or join them into one column.",
}
_SECONDS_TO_CONNECT = 5.0


def only(flag: str, names: list[str] | None) -> str | None:
    """Return the one name that a flag was given. Keeping the last of two would hide a mistake."""
    different = list(dict.fromkeys(names or ()))
    if len(different) > 1:
        raise InputError(
            f"{flag} was given {different[0]!r} and {different[1]!r}, and takes only one. "
            + _INSTEAD.get(flag, "Choose one.")
        )
    return different[0] if different else None


def read_options(
    separator: str | None = None,
    encoding: str | None = None,
    sheet: list[str] | None = None,
    header: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    missing: list[str] | None = None,
) -> ReadOptions:
    """Gather the reading options as they were typed."""
    line = "0" if header is not None and header.lower() == "none" else header
    if line is not None and not line.isdecimal():
        raise InputError(f"--header is {header!r}. Give the line of the column names, or none.")
    return ReadOptions(
        separator,
        encoding,
        only("--sheet", sheet),
        None if line is None else int(line),
        decimal,
        dates and dates.lower(),
        tuple(missing or ()),
    )


def load_table(
    file: Path | None,
    example: str | None,
    options: ReadOptions,
    schema: TrainingSchema | None = None,
    target: str | None = None,
) -> "Table":
    """Read the file or the example. The target's name helps to find the header.

    For a file to predict, pass the training table's schema.
    """
    if (file is None) == (example is None):
        raise InputError("Give either a file or --example NAME, such as --example diabetes.")
    if file is not None:
        from stablegd.tables.reading import read_file

        return read_file(file, replace(options, target=target, training=schema is None), schema)
    from stablegd.tables.reading import example_table

    return example_table(example or "")


@contextmanager
def training_on(scheduler: str | None) -> Iterator[None]:
    """Print what the library logs, and send training to the cluster if there is one."""
    with ExitStack() as stack:
        logger, printer = logging.getLogger("stablegd"), _Printer()
        stack.enter_context(_level(logger, logging.INFO))
        logger.addHandler(printer)
        stack.callback(logger.removeHandler, printer)
        if scheduler is not None:
            stack.enter_context(_cluster(scheduler))
        yield


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up now, since the progress bar replaces the stream to keep its own line last.
        say(record.getMessage(), sys.stderr)


@contextmanager
def _level(logger: logging.Logger, level: int) -> Iterator[None]:
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)


@contextmanager
def _cluster(address: str) -> Iterator[None]:
    import asyncio

    import joblib

    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask. Run: pip install 'stablegd[dask]'") from None
    # Given no address, Dask would start a cluster of its own.
    if not address.strip():
        raise InputError("--scheduler is empty. Give an address, such as tcp://host:8786.")

    # Dask logs a traceback for each failure that we report in one line.
    with _level(logging.getLogger("distributed"), logging.CRITICAL + 1):
        try:
            # A Client's timeout does not cover its handshake, so a silent port would hang it.
            asyncio.run(asyncio.wait_for(_greet(address), _SECONDS_TO_CONNECT))
            client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except Exception as error:  # what answers may be anything
            cause = str(error) or f"no answer in {_SECONDS_TO_CONNECT:g} s"
            raise InputError(
                f"Cannot connect to a Dask scheduler at {address} ({cause}). Check that it is "
                "running, and give its address as tcp://HOST:PORT."
            ) from None
        with client:
            try:
                client.wait_for_workers(1, timeout=_SECONDS_TO_CONNECT)
            except TimeoutError:
                raise InputError(
                    f"The Dask scheduler at {address} has no workers. Start some with: "
                    f"dask worker {address}"
                ) from None
            with joblib.parallel_config(backend="dask", client=client):
                yield


async def _greet(address: str) -> None:
    import distributed

    security = distributed.Security().get_connection_args("client")
    async with distributed.rpc(address, connection_args=security) as peer:
        if (kind := (await peer.identity())["type"]) != "Scheduler":
            raise ValueError(f"it is a {kind}")
