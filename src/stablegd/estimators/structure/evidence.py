"""Whether holding out whole parts, or the future, makes the quick model's error rise."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from stablegd.base.arrays import Floats, Indices
from stablegd.estimators.quick_model import MOST_ROWS, QuickModel
from stablegd.heldout.copies import ranks
from stablegd.heldout.folds import members
from stablegd.heldout.forward import forward_folds

_WINDOWS = 5


@dataclass(frozen=True, eq=False)
class Evidence:
    """What rows' residuals say, when their whole part is held out.

    Attributes:
        new: (n, k), those residuals.
        known: The same, once the rest of the row's part has corrected them by a random intercept.
        chance: The p-value of their agreement within parts, by analysis of variance on ranks.
    """

    new: Floats
    known: Floats
    chance: float

    @property
    def rise(self) -> float:
        """The error for a new part, over that for a known one."""
        return float(np.linalg.norm(self.new) / (np.linalg.norm(self.known) + 1e-100))


def agreement(residuals: Floats, parts: Indices) -> Evidence:
    """Weigh residuals (n, k) by parts (n,), which are numbered from 0 with no gaps."""
    sizes, means, within = _summary(residuals, parts)
    others, spread = (sizes - 1)[parts, None], means.var(axis=0).sum() - np.mean(within / sizes)
    # The others' mean residual, shrunk by how few they are
    shrinking = within / spread + 1e-9 if spread > 0 else np.inf
    known = residuals - (means[parts] * (others + 1) - residuals) / (others + shrinking)
    company = sizes[parts] > 1
    ranked = np.column_stack([ranks(column) for column in residuals[company].T])
    sizes, means, within = _summary(ranked - ranked.mean(axis=0), ranks(parts[company]))
    if len(sizes) < 2:
        return Evidence(residuals, known, 1.0)
    ratio = sizes @ np.square(means).sum(axis=1) / (len(sizes) - 1) / max(within, 1e-9)
    return Evidence(
        residuals, known, special.fdtrc(len(sizes) - 1, len(ranked) - len(sizes), ratio)
    )


def roughness(residuals: Floats, parts: Indices, values: Floats) -> float:
    """Return the share of the parts' variance about a line that nearby values do not explain.

    It is near 1 for a label, and near 0 for a quantity such as an age. It compares each part's mean
    residual with the line between its neighbours' (Gasser, Sroka & Jennen-Steinmetz 1986).
    """
    sizes, means, within = _summary(residuals, parts)
    x = np.bincount(parts, values) / sizes
    order = np.argsort(x)
    x, means, noise = (x[order] - x.mean()) / x.std(), means[order], within / sizes[order]
    means = means - np.outer(x, x @ means) / len(x)
    a = (x[2:] - x[1:-1]) / (x[2:] - x[:-2])
    gaps = a[:, None] * means[:-2] + (1 - a[:, None]) * means[2:] - means[1:-1]
    excess = (
        np.square(gaps).sum(axis=1) - a**2 * noise[:-2] - (1 - a) ** 2 * noise[2:] - noise[1:-1]
    )
    total = means.var(axis=0, ddof=1).sum() - noise.mean()
    return float(np.mean(excess / (1 + a**2 + (1 - a) ** 2)) / total) if total > 0 else 0.0


def some_parts(parts: Indices) -> Indices:
    """Return few enough rows for the quick model: those of whole parts, each cut short if large."""
    generator, groups = np.random.default_rng(0), members(parts)
    if len(parts) <= MOST_ROWS:
        return np.arange(len(parts))
    most = max(6, MOST_ROWS // len(groups))
    chosen = [
        generator.permutation(groups[part])[:most] for part in generator.permutation(len(groups))
    ]
    chosen.sort(key=lambda rows: len(rows) == 1)
    return np.concatenate(chosen)[:MOST_ROWS]


def drifts(inputs: Floats, y: Floats, times: Floats, groups: Indices | None) -> bool:
    """Say whether later rows are clearly harder to predict from earlier rows than from others.

    The two training sets have one size, or the smaller ones of early windows would look like drift.
    """
    generator = np.random.default_rng(0)
    rows = generator.permutation(len(y))[:MOST_ROWS]
    if len(np.unique(times := times[rows])) < 2 * _WINDOWS:
        return False
    model, units = (
        QuickModel(inputs[rows], y[rows], times),
        rows if groups is None else groups[rows],
    )
    forward, shuffled = [], []
    for earlier, window in forward_folds(times, _WINDOWS, "time").split():
        # In thirds, so that the shuffled training sets can hold the window's other rows
        for test in (window[ranks(units[window]) % 3 == third] for third in range(3)):
            allowed = np.flatnonzero(~np.isin(units, units[test]))
            train = np.intersect1d(earlier, allowed)
            drawn = (generator.permutation(allowed)[: len(train)] for _ in range(2))
            forward.append(np.square(model.residuals(train, test)).sum(axis=1))
            shuffled.append(np.mean([np.square(model.residuals(d, test)).sum(1) for d in drawn], 0))
    ahead, within = np.concatenate(forward), np.concatenate(shuffled)
    certain = (ahead - within).mean() > 2.5 * (ahead - within).std() / np.sqrt(len(ahead))
    return bool(certain and ahead.sum() > 1.1**2 * within.sum())


def _summary(residuals: Floats, parts: Indices) -> tuple[Indices, Floats, float]:
    """Return the parts' sizes, their mean residuals (parts, k), and the variance within them."""
    sizes = np.bincount(parts)
    means = np.column_stack([np.bincount(parts, column) for column in residuals.T]) / sizes[:, None]
    return (
        sizes,
        means,
        float(np.square(residuals - means[parts]).sum()) / max(1, len(parts) - len(sizes)),
    )
