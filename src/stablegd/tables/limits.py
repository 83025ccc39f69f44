"""The largest tables that are taken. Each limit is checked before the work that it guards."""

from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory

MAX_BYTES = 500_000_000
MAX_ROWS = 2_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 50_000_000
MAX_TRAINING_ROWS = 200_000
MAX_CATEGORIES = 1000
MAX_CLASSES = 100

# A short cell as a Python string, with its places in a row's list and in the frame.
_BYTES_PER_CELL = 120


def check_bytes(source: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{source} holds {size / 1e6:,.0f} MB, and the limit is {MAX_BYTES / 1e6:,.0f} MB. "
            "Use fewer rows or columns."
        )


def check_shape(source: str, rows: int, columns: int) -> None:
    for count, limit, unit in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(
                f"{source} has {count:,} {unit}, and the limit is {limit:,}. Use fewer {unit}."
            )
    require_memory(_BYTES_PER_CELL * rows * columns, f"Reading {source}", "Use fewer rows.")
