"""`study`: repeat an experiment on teacher networks over seeds, and set it beside the theory."""

from __future__ import annotations

import io
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from stablegd.apps.studies import NAMES, QUICK_SEEDS, SEEDS
from stablegd.apps.studies.curvature import SCALING, WIDTH
from stablegd.apps.studies.risk import CONSISTENCY, ORACLE, STABILITY
from stablegd.apps.studies.summary import Row
from stablegd.base.arrays import as_count
from stablegd.base.errors import InputError
from stablegd.base.workers import Workers
from stablegd.report.drawing import as_svg
from stablegd.report.results import Makers, write_results

_STUDIES = dict(zip(NAMES, (WIDTH, SCALING, STABILITY, CONSISTENCY, ORACLE), strict=True))


@dataclass(frozen=True, eq=False)
class StudyResult:
    """A study's table, from which its figure and its reading follow.

    Attributes:
        name: The study's name.
        table: A row for each seed and setting. A result's column ends in `_measured` or `_bound`,
            and a bound is a guarantee only where its `_applies` column is true.
    """

    name: str
    table: pd.DataFrame

    def summary(self) -> str:
        """Set the fitted slopes beside the predicted ones, and say how loose each bound is."""
        return "\n\n".join(_STUDIES[self.name].read(self.table))

    def plot(self) -> Figure:
        """Draw the means over seeds, with the bounds."""
        return _STUDIES[self.name].draw(self.table)

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write NAME.svg, NAME.png and NAME.csv, replacing any that exist.

        Args:
            folder: It is made if it is missing.
        """
        figure = cache(self.plot)

        def svg() -> bytes:
            # Text is kept as text, since its outlines would be most of the file.
            with matplotlib.rc_context({"svg.fonttype": "none"}):
                return as_svg(figure())

        def png() -> bytes:
            figure().savefig(buffer := io.BytesIO(), format="png", dpi=120)
            return buffer.getvalue()

        def table() -> str:
            return self.table.to_csv(index=False, lineterminator="\n")

        makers: Makers = {"svg": svg, "png": png, "csv": table}
        write_results(Path(folder), {f"{self.name}.{kind}": makers[kind] for kind in makers})


def study(
    name: str,
    *,
    seeds: int | None = None,
    seed: int = 0,
    quick: bool = False,
    n_jobs: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> StudyResult:
    """Run an experiment on teacher networks, with every setting and every seed.

    Args:
        name: "width", "scaling", "stability", "consistency" or "oracle".
        seeds: How many seeds to average over, at least 2. The default is 12, or 3 if `quick`.
        seed: The first seed. Each draws its own teacher, sample and start.
        quick: Use tiny sizes, which show the outputs and nothing about the theory.
        n_jobs: The number of threads, which does not change the results. None is all cores.
        progress: Called with the pairs of setting and seed done, and their number.
    """
    if name not in NAMES:
        raise InputError(f"Unknown study {name!r}. Choose one of: {', '.join(NAMES)}.")
    chosen, default = _STUDIES[name], QUICK_SEEDS if quick else SEEDS
    seeds = as_count(default if seeds is None else seeds, "The number of seeds", 2)
    first, cases = as_count(seed, "The seed", 0), chosen.quick_cases if quick else chosen.cases
    tasks = [partial(case, each) for each in range(first, first + seeds) for case in cases]
    rows: list[Row] = []
    progress = progress or (lambda done, total: None)
    progress(0, len(tasks))
    with Workers(n_jobs, at_most=len(tasks)) as workers:
        for place, found in enumerate(workers.map(operator.call, tasks)):
            rows += [{"seed": first + place // len(cases), **row} for row in found]
            progress(place + 1, len(tasks))
    return StudyResult(name, pd.DataFrame(rows))
