"""Extreme values: which they are, and how far to draw them in. Their order is always kept."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stablegd.base.arrays import Floats, Mask
from stablegd.base.weighted import rounded_range, totals, weighted_median
from stablegd.estimators.quick_model import MOST_ROWS, QuickModel

# An extreme cell is over this many times as far from the median as any cell that is not.
_JUMP = 7
# Of the cells that differ from the median, at most one or this share are extreme, and at least this
# many are not. So the few other values of a column that is mostly zero are left alone.
_EXTREME_SHARE, _FEWEST_USUAL = 0.05, 10
# A milder taming must lower the held-out risk to this share.
_CLEARLY = 0.9
# A row is astray if its residual is this many times a typical one.
_ASTRAY = 3


@dataclass(frozen=True)
class Taming:
    """Leaves [low − w, high + w] alone, and turns a distance of u·w beyond it into g(u)·w.

    w is (high − low)/4. g(u) is ln(1 + u) for the `form` "log", and u/(1 + u) for "bounded".
    """

    low: float
    high: float
    form: Literal["bounded", "log"] = "bounded"

    def beyond(self, values: Floats) -> Mask:
        return (values < self.low) | (values > self.high)

    def apply(self, values: Floats) -> Floats:
        width = self.high / 4 - self.low / 4
        inside = values.clip(self.low - width, self.high + width)
        with np.errstate(over="ignore"):
            u = np.minimum(np.abs(values - inside) / width, 1e300)
        drawn = np.log1p(u) if self.form == "log" else u / (1 + u)
        return np.asarray(inside + np.where(values < inside, -width, width) * drawn)


def choose_taming(
    strongest: Taming, values: Floats, others: Floats, y: Floats
) -> tuple[Taming | None, Floats]:
    """Return the taming, if any, under which a quick model's held-out risk is least.

    Also return the extreme values that the target plainly does not follow, which are likely slips.

    Args:
        values: (n,), a column with no missing cell.
        others: (n, d), the other columns' inputs.
        y: (n, k).
    """
    shuffled = np.random.default_rng(0).permutation(len(y))
    extreme = strongest.beyond(values[shuffled])
    rows = np.append(shuffled[extreme][: MOST_ROWS // 10], shuffled[~extreme])[: MOST_ROWS // 2]
    best, least = None, np.array([np.inf])
    for taming in (strongest, Taming(strongest.low, strongest.high, "log"), None):
        column = values[rows] if taming is None else taming.apply(values[rows])
        inputs = np.column_stack([column / np.abs(column).max(), others[rows]])
        losses = np.square(QuickModel(inputs, y[rows]).left_out).sum(axis=1)
        if losses.sum() < _CLEARLY * least.sum():
            best, least = taming, losses
    extreme = strongest.beyond(values[rows])
    slips = extreme & (least > _ASTRAY**2 * least[~extreme].mean())
    # Where the target is extreme too, it follows them, however poorly the quick model does.
    usual = y[rows][~extreme]
    slips &= (np.abs(y[rows] - usual.mean(axis=0)) <= 2 * np.ptp(usual, axis=0)).all(axis=1)
    return best, values[rows][slips]


def varies(low: float, high: float) -> bool:
    """Say whether they differ by more than 0.1 + 0.2 and 0.3 do, which scaling would blow up."""
    return bool(high - low > 4 * np.spacing(max(-low, high)))


def find_extremes(values: Floats, counts: Floats) -> Taming | None:
    """Return the strongest taming of a column, if it has extreme values.

    Walk outwards from the median. The last few values are extreme if the distance jumps many
    times over to reach them. The longer the tail already is, the larger that jump must be, which
    spares a column that is merely skewed.
    """
    distinct, place = np.unique(values, return_inverse=True)
    sizes = totals(place, counts)
    median = weighted_median(distinct, sizes)
    others = distinct != median
    if sizes[others].sum() > _FEWEST_USUAL:
        with np.errstate(over="ignore"):
            order = np.argsort(np.abs(distinct[others] - median), kind="stable")
            outwards, sizes = distinct[others][order], sizes[others][order]
            distances, within = np.abs(outwards - median), np.cumsum(sizes)
            lows = np.minimum.accumulate(np.minimum(outwards, median))
            highs = np.maximum.accumulate(np.maximum(outwards, median))
            tails = distances / min(weighted_median(distances, sizes), np.finfo(np.float64).max)
            jumps = np.maximum(_JUMP, tails / 3) * distances
        few = within[-1] - within <= max(1, _EXTREME_SHARE * within[-1])
        cuts = (few & (within >= _FEWEST_USUAL))[:-1] & (distances[1:] > jumps[:-1])
        for cut in np.flatnonzero(cuts):
            if varies(lows[cut], highs[cut]):
                usual = (values >= lows[cut]) & (values <= highs[cut])
                low, high = rounded_range(np.unique(values[usual]))
                return Taming(float(low), float(high))
    return None
