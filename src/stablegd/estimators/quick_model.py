"""A model that is cheap to hold rows out of, for questions that are settled before the real fit.

It is kernel ridge regression on a few hundred rows. With G = K + λI and α = G⁻¹y, the residuals of
rows g under the model that never saw them are (G⁻¹)_gg⁻¹·α_g, so one factorisation gives all.
"""

import numpy as np
from scipy.spatial import distance

from stablegd.base.arrays import Floats, Indices
from stablegd.heldout.folds import members

MOST_ROWS = 400
_PENALTIES = np.logspace(-5, 2, 8)
_MOST_CURVES = 30


def standardised(inputs: Floats) -> Floats:
    """Return the columns that vary, with variance 1. An indicator's two values are 2 apart."""
    low, high = inputs.min(axis=0), inputs.max(axis=0)
    binary = ((inputs == low) | (inputs == high)).all(axis=0)
    unit = np.where(binary, (high - low) / 2, inputs.std(axis=0))
    return np.asarray((inputs - inputs.mean(axis=0))[:, unit > 0] / unit[unit > 0])


class QuickModel:
    """A line, a curve in each of the main columns and a Laplace kernel, tuned by leave-one-out.

    Attributes:
        y: The centred targets (n, k).
        left_out: Each row's residual (n, k) when it alone is left out.
    """

    def __init__(self, inputs: Floats, y: Floats, flat: Floats | None = None) -> None:
        """Learn from inputs (n, d), and from `flat` (n,), beyond whose range no trend goes on."""
        z, self.y = standardised(inputs), y - y.mean(axis=0)
        d = max(1, z.shape[1])
        main = np.argsort(-np.abs(z.T @ self.y).max(axis=1, initial=0))[:_MOST_CURVES]
        curves = z[:, main].astype(np.float32).T
        kernel = 1 + z @ z.T / d + np.exp(-distance.cdist(z, z) / np.sqrt(2 * d))
        kernel += sum(np.exp(-np.abs(x - x[:, None]) / 2) for x in curves) / max(1, len(main))
        if flat is not None:
            kernel += np.exp(-np.abs(flat - flat[:, None]) / (flat.std() or 1))
        spectrum, basis = np.linalg.eigh(kernel)
        inverses = 1 / (spectrum.clip(0) + _PENALTIES[:, None])
        projected, squares = basis.T @ self.y, basis**2
        tried = [basis @ (v[:, None] * projected) / (squares @ v)[:, None] for v in inverses]
        best = int(np.argmin([np.square(residuals).sum() for residuals in tried]))
        self.left_out: Floats = tried[best]
        self._gram = kernel + _PENALTIES[best] * np.eye(len(z))
        self._root = basis * np.sqrt(inverses[best])

    def without_parts(self, parts: Indices) -> Floats:
        """Return each row's residual (n, k) when all rows with its number are left out."""
        alpha, residuals = self._root @ (self._root.T @ self.y), np.empty_like(self.y)
        for rows in members(parts):
            residuals[rows] = np.linalg.solve(self._root[rows] @ self._root[rows].T, alpha[rows])
        return np.asarray(residuals)

    def residuals(self, train: Indices, test: Indices) -> Floats:
        """Return the residuals (rows, k) of some rows, under the model of some others."""
        alpha = np.linalg.solve(self._gram[np.ix_(train, train)], self.y[train])
        return np.asarray(self.y[test] - self._gram[np.ix_(test, train)] @ alpha)
