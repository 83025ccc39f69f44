"""One page on a run: where to stop, its error, the suspect rows, its stability, and theory."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stablegd.apps.report.drawing import render
from stablegd.apps.report.folder import protect_others
from stablegd.apps.report.words import number
from stablegd.apps.run import figures
from stablegd.apps.run.suspects import held_out_rows, suspects
from stablegd.apps.run.tables import stability_table
from stablegd.apps.run.words import described
from stablegd.base.archive import write_file
from stablegd.base.errors import InputError
from stablegd.base.files import probe
from stablegd.theory.bound import Bound
from stablegd.theory.error_bound import error_bound
from stablegd.theory.evaluate import bounds
from stablegd.training.run import Run, beyond_plain_descent

_SUSPECTS_SHOWN = 20
_ENTRIES_SHOWN = 4


def write_report(run: Run[Any], path: str | os.PathLike[str], controls: bool) -> Path:
    """Do `Run.report`."""
    path = Path(path)
    # Before the controls, which may take long.
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")
    protect_others([path], "Run.report", "Name another file.")
    try:
        probe(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    stability, held_out = stability_table(run, train=controls), run.held_out_rows is not None
    refusal, results = _theory(run)
    page = render(
        "run.html",
        run=run,
        described=described(run),
        held=held_out_rows(run) if held_out else None,
        best=int(np.searchsorted(run.evaluated_steps, run.best_step or 0)),
        suspects=suspects(run).head(_SUSPECTS_SHOWN).to_dict("records") if held_out else [],
        cell=_cell,
        rounded_up=lambda share: f"{math.ceil(1000 * share) / 10:g}%",
        risks=figures.side_by_side(partial(figures.risks, run)),
        distances=[figures.side_by_side(panel) for panel in figures.stability_panels(stability)],
        last=stability.iloc[-1].to_dict(),
        notes=stability.attrs["notes"],
        refusal=refusal,
        bounds=results,
        error_bound=_error_bound(run),
    )
    write_file(path, page, overwrite=True)
    return path


def _theory(run: Run[Any]) -> tuple[str | None, list[Bound]]:
    """Return why theory declines the run, or else its bounds."""
    if extra := beyond_plain_descent(run):
        return f"The theorems cover only plain full-batch descent, and this run uses {extra}.", []
    try:
        return None, bounds(run)
    except InputError as error:
        return str(error), []


def _error_bound(run: Run[Any]) -> Bound | None:
    """There is none without neighbours, or without classes."""
    try:
        return error_bound(run)
    except InputError:
        return None


def _cell(value: Any) -> str:
    entries = np.ravel(value)
    shown = [str(e) if entries.dtype.kind in "iub" else number(e) for e in entries[:_ENTRIES_SHOWN]]
    return ", ".join(shown + ["…"] * (len(entries) > _ENTRIES_SHOWN))
