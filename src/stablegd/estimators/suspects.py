"""Score each distinct row by how much the network that never saw it disagrees with it."""

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.estimators.sample import Sample
from stablegd.tables.codes import weighted_median
from stablegd.tables.spelling import Mask

# A class with fewer distinct rows is not expected to have been learnt.
MIN_CLASS_ROWS = 5
# The median of |z| for a standard normal z.
_NORMAL_MEDIAN = 0.6744897501960817
# On the standardised target. Smaller residuals are rounding error.
_LEAST_SPREAD = 1e-6


def residual_scores(residuals: Floats, weights: Floats) -> Floats:
    """Return |r|/s, where s = median|r|/0.6745 estimates the deviation of normal residuals."""
    sizes, used = np.abs(residuals), weights > 0
    spread = weighted_median(sizes[used], weights[used]) / _NORMAL_MEDIAN
    return sizes / max(spread, _LEAST_SPREAD)


def label_scores(probabilities: Floats, sample: Sample) -> Floats:
    """Return 1 − the probability (m, classes) of the given class, or 0 if that was not learnt."""
    codes = class_numbers(sample.targets)
    given = probabilities[np.arange(len(codes)), codes]
    return np.where((codes < 0) | unlearnt_classes(sample)[codes], 0.0, 1 - given)


def unlearnt_classes(sample: Sample) -> Mask:
    """Mark the classes that have too few distinct rows, or that lie wholly within one fold."""
    codes, folds = class_numbers(sample.targets[sample.used]), sample.folds[sample.used]
    classes_by_fold = np.unique(np.column_stack([codes, folds]), axis=0)[:, 0]
    return np.asarray((np.bincount(codes) < MIN_CLASS_ROWS) | (np.bincount(classes_by_fold) < 2))


def class_numbers(targets: Floats) -> Indices:
    """Undo the coding as ±1 or as indicators. Zeros, for a class without weight, give −1."""
    numbers = targets[:, 0] > 0 if targets.shape[1] == 1 else targets.argmax(axis=1)
    return np.where(targets.any(axis=1), numbers, -1).astype(np.intp)
