"""Forward validation: each window of time is predicted from the rows before it."""

import numpy as np

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.base.errors import InputError
from stablegd.heldout.folds import Folds
from stablegd.heldout.schemes import KFold
from stablegd.report.words import argument

# The earliest rows are only trained on, since a model of fewer would say little about the last.
_NEVER_HELD_OUT = 1 / 3
_FEWEST_TIMES = 3
_GROUP_FOLDS = 3


def forward_folds(
    times: Floats,
    count: int,
    name: str,
    groups: Indices | None = None,
    used: Mask | None = None,
    seed: int = 0,
) -> Folds:
    """Cut the later rows into about `count` windows of similar size. Equal times stay together.

    With groups (n,), no fold trains on one that it is scored on. If groups last so long that this
    would leave few rows, there are a third as many windows, each with three folds of groups.

    Args:
        name: That of the times.
        used: The rows that have weight, if not all.
    """
    used = np.ones(len(times), bool) if used is None else used
    units = np.arange(len(times)) if groups is None else groups

    def split(window: Indices, side: Indices) -> list[tuple[Mask, Mask]]:
        cells = np.unique(np.column_stack([window, side])[used & (window >= 0)], axis=0)
        tests = [(number, (window == number) & (side == part)) for number, part in cells]
        return [((window < number) & ~np.isin(units, units[test]), test) for number, test in tests]

    window = _windows(times, used, count, name)
    pairs = split(window, 0 * units)
    if any(2 * train.sum() < (window < number).sum() for number, (train, _) in enumerate(pairs)):
        window = _windows(times, used, count // _GROUP_FOLDS, name)
        pairs = split(window, KFold(min(_GROUP_FOLDS, int(units.max()) + 1), seed).assign(units))
    if not (pairs := [(train, test) for train, test in pairs if (train & used).any()]):
        raise InputError(f"No group has rows before another's, by {name}. Give groups or a time.")
    text = f"forward validation over {window.max() + 1:,} windows of {name}"
    return Folds(
        tuple(np.flatnonzero(test) for _, test in pairs),
        units,
        text + ", on new groups" * (groups is not None),
        tuple(np.flatnonzero(~train & ~test) for train, test in pairs),
        grouped=groups is not None,
        shuffled=False,
    )


def _windows(times: Floats, used: Mask, count: int, name: str) -> Indices:
    """Return each row's window, or −1 for the earliest rows."""
    distinct, sizes = np.unique(times[used], return_counts=True)
    if len(sizes) < _FEWEST_TIMES:
        raise InputError(
            f"{argument('times')} needs at least {_FEWEST_TIMES} different times, and {name!r} has "
            f"{len(sizes)}. Name a finer column, or hold out its values with {argument('groups')}."
        )
    wanted = used.sum() * np.linspace(
        _NEVER_HELD_OUT, 1, np.clip(count, 1, used.sum()), endpoint=False
    )
    nearest = np.rint(np.interp(wanted, np.cumsum(sizes) - sizes, np.arange(len(sizes))))
    starts = np.unique(np.maximum(nearest.astype(np.intp), 1))
    if len(starts) < 2:
        starts = np.clip(starts[0], 1, len(sizes) - 2) + np.arange(2)
    return np.searchsorted(distinct[starts], times, "right") - 1
