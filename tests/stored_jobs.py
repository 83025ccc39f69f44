"""Jobs on rows that repeat by chance. Files in tests/fixtures are of these, so they never change.

Releases up to 6a17e84 held such rows out together, so their folds are not those of today.
"""

import numpy as np
from long_jobs import eighths

import stablegd as sg

X = 1.0 * (eighths((96, 3), 7) > 0)
Y = np.where((X[:, 0] > 0) != (eighths(96, 900) > 0.5), 1.0, -1.0)


def repeats(**options):
    """checkpoint-repeats-*.npz and format-1-repeats.run"""
    options = {"steps": 12, "neighbours": sg.KFold(4), **options}
    return sg.train(sg.LinearModel.zeros(3), X, Y, "logistic", 0.5, **options)
