"""A study's table: how its rows are recorded, and the means, slopes and sentences drawn from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import special

from stablegd.base.arrays import Floats
from stablegd.report.words import number
from stablegd.theory.bound import Bound

Row = dict[str, float | bool | str]
Case = Callable[[int], list[Row]]


@dataclass(frozen=True)
class Study:
    """An experiment, with the figure and the reading of its table.

    Attributes:
        cases: The settings to run with each seed. Each takes the seed, and returns rows of the
            table. A column of results ends in its kind: _measured or _bound.
        quick_cases: Tiny ones, which show the outputs and nothing about the theory.
        draw: Sees only the table, so the CSV file holds all that the figure shows.
        read: Likewise, and returns a few paragraphs.
    """

    cases: Sequence[Case]
    quick_cases: Sequence[Case]
    draw: Callable[[pd.DataFrame], Figure]
    read: Callable[[pd.DataFrame], list[str]]


def bound_columns(column: str, bound: Bound, step: int) -> Row:
    """Record a bound at one step, and whether it applies there or is only a formula's value."""
    return {
        column: float(bound.curve[step]),
        f"{column}_applies": bool(step <= bound.applies_through),
        f"{column}_vacuous": bound.vacuous_at(step),
    }


def by_name(bounds: Sequence[Bound]) -> dict[str, Bound]:
    return {bound.name: bound for bound in bounds}


def by_seed(table: pd.DataFrame, x: str, y: str) -> tuple[Floats, Floats]:
    """Return the distinct values of x in order, and y as (seeds, values of x)."""
    grid = table.pivot(index="seed", columns=x, values=y)
    return grid.columns.to_numpy(float), grid.to_numpy(float)


def standard_error(values: Floats) -> Floats:
    """Return the standard error of the mean over the first axis."""
    return np.asarray(values.std(axis=0, ddof=1) / np.sqrt(len(values)))


@dataclass(frozen=True)
class Slope:
    """The exponent p of a fit mean(y) ∝ x^p, with its standard error over seeds."""

    value: float
    error: float
    seeds: int

    def __str__(self) -> str:
        decimals = 3 if self.error < 0.005 else 2
        return f"{self.value:.{decimals}f} ± {self.error:.{decimals}f}".replace("-", "−")

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% interval."""
        reach = float(special.stdtrit(self.seeds - 1, 0.975)) * self.error
        return self.value - reach, self.value + reach


def fit_slope(table: pd.DataFrame, x: str, y: str, sign: float = 1.0) -> Slope | None:
    """Fit a line to log(sign·mean y) against log x, or return None where none exists.

    The error is the jackknife's over seeds. A seed's points share their data, so the fit's own
    residuals would not give it.
    """
    positions, values = by_seed(table, x, y)
    seeds = len(values)
    if len(positions) < 2 or not np.isfinite(values).all():
        return None
    total = values.sum(axis=0)
    means = sign * np.vstack([total / seeds, (total - values) / (seeds - 1)])
    if (means <= 0).any():
        return None
    slopes = np.polyfit(np.log(positions), np.log(means).T, 1)[0]
    return Slope(float(slopes[0]), float(np.sqrt((seeds - 1) * slopes[1:].var())), seeds)


def verdict(what: str, slope: Slope | None, predicted: float | None = None) -> str:
    """Set a fitted slope beside the predicted one, and say whether they agree."""
    if slope is None:
        return f"{what}: no slope, as a fit needs two or more means, all clearly above 0."
    if predicted is None:
        return f"{what}: slope {slope}."
    low, high = slope.interval
    if low <= predicted <= high:
        agreement = f"That is inside the 95% interval, {low:.2f} to {high:.2f}"
    else:
        side = "below" if slope.value < predicted else "above"
        agreement = f"They disagree: the fit is {_two_digits(abs(slope.value - predicted))} {side}"
    return f"{what}: slope {slope}, " + f"predicted {predicted:g}. {agreement}.".replace("-", "−")


def applying(table: pd.DataFrame, keys: list[str], bound: str) -> pd.DataFrame:
    """Keep the settings at which a bound applies with every seed."""
    return table[table.groupby(keys)[f"{bound}_applies"].transform("all")]


def looseness(what: str, table: pd.DataFrame, keys: list[str], measured: str, bound: str) -> str:
    """Say how many times larger than the measured mean a bound's mean is, where it applies."""
    valid = applying(table, keys, bound)
    means = valid.groupby(keys)[[measured, bound]].mean()
    if means.empty:
        return f"{what} applies at no setting."
    total = table.groupby(keys).ngroups
    where = "every setting" if len(means) == total else f"{len(means)} of {total} settings"
    # A lower bound on an eigenvalue is negative, and says nothing about a positive one.
    ratios = (means[bound] / means[measured])[means[bound] * means[measured] > 0]
    if ratios.empty:
        return f"{what} applies at {where}, where the measured mean has the other sign."
    text = f"{what} applies at {where}, and is {number(ratios.min())} to {number(ratios.max())} "
    text += "times the measured mean."
    if broken := int((ratios < 1).sum()):
        text += f" The measured mean breaks it at {broken} of them."
    if vacuous := int(valid[f"{bound}_vacuous"].sum()):
        text += f" It is vacuous in {vacuous} of the {len(valid)} results there."
    return text


def mean_phrase(values: "pd.Series[float]") -> str:
    """Write a mean over seeds with its standard error."""
    error = float(standard_error(values.to_numpy(float)))
    return f"{number(values.mean())} ± {_two_digits(error)}".replace("-", "−")


def unconverged(table: pd.DataFrame, column: str, what: str) -> list[str]:
    """Return a note if a solver stopped early anywhere."""
    failures = int((~table[column]).sum())
    note = f"Note: {what} did not converge in {failures} of {len(table)} rows; see {column}."
    return [note] if failures else []


def _two_digits(value: float) -> str:
    return np.format_float_positional(value, 2, fractional=False, trim="-")
