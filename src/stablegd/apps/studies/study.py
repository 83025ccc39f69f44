"""What a study is, and the loop that repeats its cases over seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import pandas as pd
from matplotlib.figure import Figure

from stablegd.base.arrays import as_count
from stablegd.theory.bound import Bound
from stablegd.training.workers import Workers

Case = TypeVar("Case")
Row = dict[str, float | bool | str]


@dataclass(frozen=True)
class Study(Generic[Case]):
    """An experiment, with the figure and the reading of its table.

    Attributes:
        cases: The settings to run with each seed.
        quick_cases: Tiny ones, which show the outputs and nothing about the theory.
        measure: Takes a case and a seed, and returns rows of the table. A column of results ends
            in its kind: _measured or _bound.
        draw: Sees only the table, so the CSV file holds all that the figure shows.
        read: Likewise, and returns a few paragraphs.
    """

    cases: Sequence[Case]
    quick_cases: Sequence[Case]
    measure: Callable[[Case, int], list[Row]]
    draw: Callable[[pd.DataFrame], Figure]
    read: Callable[[pd.DataFrame], list[str]]

    def run(
        self,
        seeds: int,
        first_seed: int = 0,
        *,
        quick: bool = False,
        n_jobs: int | None = None,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> pd.DataFrame:
        """Return the rows of every case with every seed. They do not depend on the workers."""
        seeds = as_count(seeds, "The number of seeds", 2)
        first_seed = as_count(first_seed, "The seed", 0)
        cases = self.quick_cases if quick else self.cases
        tasks = [(case, seed) for seed in range(first_seed, first_seed + seeds) for case in cases]
        rows: list[Row] = []
        progress(0, len(tasks))
        with Workers(n_jobs, at_most=len(tasks)) as workers:
            for done, found in enumerate(workers.map(self._rows, tasks), 1):
                rows += found
                progress(done, len(tasks))
        return pd.DataFrame(rows)

    def _rows(self, task: tuple[Case, int]) -> list[Row]:
        return [{"seed": task[1], **row} for row in self.measure(*task)]


def bound_columns(column: str, bound: Bound, step: int) -> Row:
    """Record a bound at one step, and whether it applies there or is only a formula's value."""
    return {
        column: float(bound.curve[step]),
        f"{column}_applies": bool(step <= bound.applies_through),
        f"{column}_vacuous": bound.vacuous_at(step),
    }


def by_name(bounds: Sequence[Bound]) -> dict[str, Bound]:
    return {bound.name: bound for bound in bounds}
