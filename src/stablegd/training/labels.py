"""Whether a run's targets are classes or numbers. `train` takes any loss, and is not told."""

from dataclasses import dataclass

import numpy as np

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.models.losses import Loss


@dataclass(frozen=True)
class Classes:
    """Each row's `given` class (n,), and the output above which a single one means class 1."""

    given: Indices
    threshold: float

    def predicted(self, outputs: Floats) -> Indices:
        """Return the class that outputs (..., k) choose, or −1 where they are not finite."""
        chosen = outputs[..., 0] > self.threshold if outputs.shape[-1] == 1 else outputs.argmax(-1)
        return np.where(np.isfinite(outputs).all(axis=-1), chosen, -1)


def classes_of(
    loss: Loss, targets: Floats, n_outputs: int, in_units: bool | None = None
) -> Classes | None:
    """Return the classes of targets (n, k), or None. `in_units` is found unless it is given."""
    in_units = in_target_units(loss, targets, n_outputs) if in_units is None else in_units
    given = class_numbers(targets, n_outputs, in_units)
    return None if given is None else Classes(given, 0.5 * (in_units and targets.min() >= 0))


def in_target_units(loss: Loss, targets: Floats, n_outputs: int) -> bool:
    """Say whether outputs that equal the targets (n, k) have no loss. Logits, for one, do not."""
    if targets.shape[1] != n_outputs:
        return False
    try:
        with np.errstate(all="ignore"):
            return bool(np.allclose(loss.value(targets.astype(np.float64), targets), 0))
    except InputError:  # a user's loss may refuse such outputs
        return False


def class_numbers(targets: Floats, n_outputs: int, in_units: bool) -> Indices | None:
    """Return each row's class (n,), or None if the targets (n, k) are not classes.

    Classes are 0 and 1 or ±1 for one output. For several they are output numbers, rows of
    indicators, or rows of probabilities that the outputs do not estimate directly.
    """
    binary = any(np.isin(targets, (low, 1)).all() for low in (0, -1))
    if n_outputs == 1:
        return (targets[:, 0] == 1).astype(np.intp) if binary and targets.shape[1] == 1 else None
    if targets.shape[1] == 1:
        numbered = np.isin(targets, np.arange(n_outputs)).all()
        return targets[:, 0].astype(np.intp) if numbered else None
    indicators = binary and ((targets == 1).sum(axis=1) == 1).all()
    chances = not in_units and (targets >= 0).all() and np.allclose(targets.sum(axis=1), 1)
    by_output = targets.shape[1] == n_outputs and (indicators or chances)
    return targets.argmax(axis=1) if by_output else None
