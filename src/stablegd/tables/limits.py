"""The largest tables that are taken. Each limit is checked before the work that it guards."""

from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory

MAX_MEGABYTES, MAX_CELLS, MAX_COLUMNS = 500, 50_000_000, 10_000
MAX_ROWS, MAX_TRAINING_ROWS = 2_000_000, 200_000
MAX_CATEGORIES, MAX_CLASSES = 1000, 100


def check_limit(source: str, count: float, limit: int, unit: str) -> None:
    if count > limit:
        found = f"{source} has at least {count:,.0f} {unit}"
        raise InputError(f"{found}, and the limit is {limit:,}. Use fewer {unit}.")


def check_shape(source: str, rows: int, columns: int, training: bool) -> None:
    check_limit(source, rows if training else 0, MAX_TRAINING_ROWS, "rows to train on")
    check_limit(source, rows, MAX_ROWS, "rows")
    check_limit(source, columns, MAX_COLUMNS, "columns")
    check_limit(source, rows * columns, MAX_CELLS, "cells")
    # A short cell is a Python string, with its places in a row's list and in the frame.
    require_memory(120 * rows * columns, f"Reading {source}", "Use fewer rows.")
