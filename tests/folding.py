"""Folds without training, for tests of what uses them."""

import numpy as np

from stablegd.heldout.splitting import make_folds


def left_out(scheme, inputs, targets):
    """The rows that each neighbour of a scheme is scored on."""
    return list(make_folds(scheme, inputs, targets).tests)


def numbered(numbers):
    """Folds in which each row is held out by the fold of its number."""
    rows = np.arange(len(numbers))
    pairs = [(rows[numbers != k], rows[numbers == k]) for k in np.unique(numbers)]
    return make_folds(pairs, rows, rows)
