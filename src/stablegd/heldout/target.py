"""The target as a model learns it, and how the model's outputs are read against it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from stablegd.base.arrays import Floats, Indices
from stablegd.base.errors import InputError
from stablegd.base.memory import require_memory
from stablegd.models.losses import Logistic, Loss, Softmax
from stablegd.report.words import listed

# A target counts as skewed if its third standardised moment is above this.
_SKEWED = 0.3
# In standard deviations
_CLOSE = 0.4


@dataclass(frozen=True)
class NumericScale:
    """x ↦ (x − centre)/spread.

    Evening out skew by rank helps some tables a little, and ruins those that are nearly linear.
    """

    centre: float
    spread: float

    @classmethod
    def standard(cls, values: Floats, weights: Floats) -> Self:
        """Scale finite values to mean 0 and variance 1. A constant keeps the spread 1."""
        if values.min() == values.max():
            return cls(float(values[0]), 1.0)
        # Dividing by the largest value first keeps the squares within range.
        largest = float(np.abs(values).max())
        centre = float(np.average(values / largest, weights=weights))
        spread = float(np.sqrt(np.average((values / largest - centre) ** 2, weights=weights)))
        return cls(centre * largest, spread * largest)

    def apply(self, values: Floats) -> Floats:
        return values / self.spread - self.centre / self.spread


@dataclass(frozen=True, eq=False)
class Target:
    """The target as trained on, with its loss and the way back to the user's terms.

    It is numbers, classes, or neither, such as counts under a Poisson loss.

    Attributes:
        values: (n, k), as the loss takes them: for classes, ±1, class numbers or indicators.
        scale: For numbers that the outputs estimate, what standardised them.
        classes: The labels, in the order of their numbers.
        link: What the outputs for classes are: "logits"; "direct" estimates of `values`, as in
            least squares; or "margins", which choose a class but give no probability.
        given: The user's own values, where `values` would round them.
    """

    values: Floats
    loss: Loss
    scale: NumericScale | None = None
    classes: NDArray[Any] | None = None
    link: Literal["logits", "direct", "margins"] = "logits"
    given: NDArray[Any] | None = None

    @classmethod
    def of_labels(cls, y: NDArray[Any], weights: Floats | None = None) -> Self:
        """Return ±1 for two classes, and indicators for more. A class needs some weight."""
        try:
            labels, codes = np.unique(y, return_inverse=True)
        except TypeError:
            raise InputError(
                "y mixes types of label. Give all as text, or all as numbers."
            ) from None
        present = np.flatnonzero(np.bincount(codes, weights))
        if len(present) < 2:
            raise InputError(
                f"y has only one class, {listed(labels[present].tolist())}, among the rows that "
                "have weight. Give at least 2 classes."
            )
        require_memory(
            8 * 8 * len(y) * len(present),
            f"Learning {len(present):,} classes from {len(y):,} rows",
            "Merge some classes, or use a regressor if y is a quantity.",
        )
        indicators = 1.0 * (codes[:, None] == present)
        if len(present) > 2:
            return cls(indicators, Softmax(), classes=labels[present], given=y)
        return cls(np.diff(indicators), Logistic(), classes=labels[present], given=y)

    @classmethod
    def inferred(cls, values: Floats, loss: Loss, n_outputs: int, direct: bool) -> Self:
        """Tell the kind from the values (n, k), since `train` takes any loss and is not told.

        Classes are 0 and 1 or ±1 for one output. For several they are output numbers, rows of
        indicators, or rows of probabilities that the outputs do not estimate directly.

        Args:
            direct: What `estimates_directly` says.
        """
        binary, columns = any(np.isin(values, (low, 1)).all() for low in (0, -1)), values.shape[1]
        if n_outputs == 1:
            classified = binary and columns == 1
        elif columns == 1:
            classified = bool(np.isin(values, np.arange(n_outputs)).all())
        else:
            indicators = binary and ((values == 1).sum(axis=1) == 1).all()
            chances = not direct and (values >= 0).all() and np.allclose(values.sum(axis=1), 1)
            classified = columns == n_outputs and bool(indicators or chances)
        if not classified:
            return cls(values, loss, NumericScale(0.0, 1.0) if direct else None)
        labels = np.arange(n_outputs) if n_outputs > 1 else np.array([min(0, int(values.min())), 1])
        return cls(values, loss, None, labels, "direct" if direct else "logits")

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: NDArray[Any]) -> Self:
        given = None if self.given is None else self.given[rows]
        return replace(self, values=self.values[rows], given=given)

    @property
    def class_numbers(self) -> Indices:
        """(n,). Each row's place in `classes`, or −1 if its class had no weight."""
        if self.values.shape[1] > 1:
            return np.where(self.values.any(axis=1), self.values.argmax(axis=1), -1)
        column = self.values[:, 0]
        unknown = (column == 0) & isinstance(self.loss, Logistic)
        return np.where(unknown, -1, column.clip(0).astype(np.intp))

    @property
    def strata(self) -> Indices | None:
        """The class numbers, if there are classes."""
        return None if self.classes is None else self.class_numbers

    @property
    def zero(self) -> float:
        """Where a number of 0 lies, once standardised."""
        assert self.scale is not None
        return float(self.scale.apply(np.zeros(1))[0])

    def is_skewed(self, weights: Floats) -> bool:
        """Say whether this is a number that is never negative, and has a long upper tail."""
        if self.scale is None or self.values.min() < self.zero:
            return False
        return bool(np.average(self.values[:, 0] ** 3, weights=weights) > _SKEWED)

    def limits(self, weights: Floats) -> tuple[float | None, float | None]:
        """Return the least and the greatest output to give, where a number plainly stops.

        That is at 0 if it is skewed or comes close, and then at 1 or 100 if it comes close to that.
        """
        if self.scale is None or not np.ptp(self.values) or (low := self.values.min()) < self.zero:
            return None, None
        if low > self.zero + _CLOSE and not self.is_skewed(weights):
            return None, None
        tops = self.scale.apply(np.array([1.0, 100.0]))
        near = tops[(self.values.max() <= tops) & (self.values.max() > tops - _CLOSE / 2)]
        # The margins keep rounding from passing a limit in the target's units.
        return self.zero + 1e-14 * abs(self.zero), float(near[0] - 1e-14) if len(near) else None

    def in_units(self, outputs: Floats) -> Floats:
        """Undo the standardising of a number."""
        return outputs if self.scale is None else self.scale.centre + self.scale.spread * outputs

    def probabilities(self, outputs: Floats) -> Floats:
        """Turn outputs (n, 1 or classes) into (n, classes). Direct estimates may overshoot."""
        assert self.classes is not None
        single = outputs.shape[1] == 1
        if self.link != "direct" and single:
            return np.asarray(special.expit(np.hstack([-outputs, outputs])))
        if self.link != "direct":
            return np.asarray(special.softmax(outputs, axis=1))
        low = self.classes[0] if single else min(0, self.values.min())
        chances = (outputs - low) / (1 - low)
        return np.asarray(np.hstack([1 - chances, chances]) if single else chances)

    @staticmethod
    def log_probabilities(logits: Floats) -> Floats:
        """Return (n, classes), which keeps apart the probabilities that round to 1."""
        if logits.shape[1] == 1:
            return np.asarray(special.log_expit(np.hstack([-logits, logits])))
        return np.asarray(special.log_softmax(logits, axis=1))

    def chosen(self, outputs: Floats) -> Indices:
        """Return the class number that outputs (..., k) choose, or −1 where they are not finite."""
        assert self.classes is not None
        threshold = 0.5 * (self.link == "direct" and self.classes[0] == 0)
        chosen = outputs[..., 0] > threshold if outputs.shape[-1] == 1 else outputs.argmax(axis=-1)
        return np.where(np.isfinite(outputs).all(axis=-1), chosen, -1)


def estimates_directly(loss: Loss, values: Floats, n_outputs: int) -> bool:
    """Say whether outputs estimate the targets (n, k), or their probabilities. Logits do not.

    They do if outputs that equal the targets have no loss. For classes they also do if the loss
    stops rising where the right class's output falls below 0.
    """
    try:
        with np.errstate(all="ignore"):
            same = values.shape[1] == n_outputs
            if same and np.allclose(loss.value(values.astype(np.float64), values), 0):
                return True
            if (target := Target.inferred(values, loss, n_outputs, False)).classes is None:
                return False
            row = [int(target.class_numbers.argmax())]
            right = np.arange(n_outputs)[None] == min(target.class_numbers[row[0]], n_outputs - 1)
            at, below = (loss.value(np.where(right, f, 0.5), values[row]) for f in (0.0, -3.0))
            return bool(target.class_numbers.any() and not below > at)
    except InputError:  # a user's loss may refuse such outputs
        return False
