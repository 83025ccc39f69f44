"""What the commands that train share: threads, a cluster, checkpoints and the forecast."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from stablegd.base.errors import InputError
from stablegd.cli.terminal import say

_SECONDS_TO_CONNECT = 5.0

Jobs = Annotated[int | None, Option(min=1, help="The number of threads.", show_default="all cores")]
Scheduler = Annotated[
    str | None,
    Option(
        "--scheduler",
        metavar="ADDRESS",
        help="Train the neighbours on this Dask cluster, such as tcp://host:8786.",
    ),
]
Checkpoint = Annotated[
    Path | None,
    Option(
        "--checkpoint",
        metavar="DIR",
        help="Save training there as it goes. The same command then resumes it.",
    ),
]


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
