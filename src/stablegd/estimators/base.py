"""What the regressor and the classifier share: the settings, and the course of a fit."""

import numbers
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from stablegd.base.arrays import Floats, as_count
from stablegd.base.errors import InputError
from stablegd.estimators.arguments import as_frame, as_row_weights, as_target
from stablegd.estimators.fitted import Fitted, outputs_by_fold
from stablegd.estimators.recipe import DEFAULT_STEPS, DEFAULT_WIDTH, Recipe, StageProgress, learn
from stablegd.estimators.sample import Sample
from stablegd.models.losses import as_loss
from stablegd.tables.encoder import Encoder
from stablegd.tables.scaling import NumericScale

# With this many copies of the average row, the held-out rows no longer resemble new ones.
_MANY_COPIES = 5


@dataclass(frozen=True, eq=False)
class Target:
    """The target as trained on, (n, k), with its loss and the way back to the user's terms."""

    values: Floats
    loss: str
    scale: NumericScale | None = None
    classes: NDArray[Any] | None = None


class StableEstimator(BaseEstimator):  # type: ignore[misc]
    """Subclasses say how to encode the target, and what to publish about a fit."""

    def __init__(
        self,
        *,
        width: int = DEFAULT_WIDTH,
        activation: str = "auto",
        weight_decay: float | Literal["auto"] = "auto",
        max_steps: int = DEFAULT_STEPS,
        neighbours: int | Literal["loo"] = 10,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.width = width
        self.activation = activation
        self.weight_decay = weight_decay
        self.max_steps = max_steps
        self.neighbours = neighbours
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train on all rows, and stop where the neighbours' held-out risk is lowest.

        Args:
            X: An array or DataFrame (n, columns). It may hold text, dates and missing cells.
            y: (n,).
            sample_weight: (n,). A whole weight acts as that many copies of its row.
            groups: (n,). Rows with one label are held out together.
        """
        return self._fit(X, y, sample_weight, groups, lambda stage, done, total: None)

    def _fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        progress: StageProgress,
        checkpoint_folder: Path | None = None,
    ) -> Self:
        # If this fit fails, the last one must not live on beside the new column names.
        for name in [name for name in vars(self) if name.endswith("_") or name == "_fitted"]:
            delattr(self, name)
        recipe, neighbours = self._recipe(), self._neighbours()
        frame = as_frame(self, X, reset=True)
        given, weights = as_target(y, len(frame)), as_row_weights(sample_weight, len(frame))
        if np.count_nonzero(weights) < 2:
            raise InputError("There is only 1 sample to learn from. Give at least 2 rows.")
        target = self._encode_target(given, weights)
        encoder = Encoder.fit(frame, weights)
        sample, inputs, scheme = Sample.split(
            encoder.transform(frame).inputs,
            target.values,
            weights,
            groups,
            neighbours,
            target.classes is not None,
            recipe.seed,
        )
        warn([*encoder.cautions, *self._cautions(sample, target)])
        rows = inputs[sample.used], sample.targets[sample.used], sample.weights[sample.used]
        learnt = learn(*rows, target.loss, scheme, recipe, progress, checkpoint_folder)
        outputs = outputs_by_fold(learnt.neighbours, sample.folds, inputs)
        way_back = target.scale, target.classes
        self._adopt(
            Fitted(encoder, learnt, as_loss(target.loss), sample, outputs, *way_back, recipe.seed)
        )
        return self

    def _encode_target(self, y: NDArray[Any], weights: Floats) -> Target:
        raise NotImplementedError

    def _cautions(self, sample: Sample, target: Target) -> list[str]:
        rows, distinct = sample.used[sample.distinct_of_row].sum(), sample.used.sum()
        if rows < _MANY_COPIES * distinct:
            return []
        return [
            f"Only {distinct:,} of the {rows:,} rows are distinct. Copies are held out together, "
            "so the held-out error is that of rows never seen, and training may stop too early."
        ]

    def _adopt(self, fitted: Fitted) -> None:
        """Set the fitted attributes, after a fit or from a model file."""
        self._fitted = fitted
        self.best_step_ = fitted.learnt.trials[0].best_step
        self.n_iter_ = len(fitted.learnt.train_risk) - 1
        self.held_out_risk_, self.held_out_risk_se_ = fitted.held_out_risk()

    def _inputs(self, X: Any) -> Floats:
        """Encode new rows, and warn of what training did not prepare for."""
        check_is_fitted(self)
        encoder = self._fitted.encoder
        frame = as_frame(self, X, reset=False).set_axis(list(encoder.descriptions), axis=1)
        encoded = encoder.transform(frame)
        warn(encoded.notices)
        return encoded.inputs

    def _recipe(self) -> Recipe:
        decay = self.weight_decay
        if not (isinstance(decay, numbers.Real) and 0 <= decay < np.inf) and str(decay) != "auto":
            raise InputError(f"weight_decay is {decay!r}. Use 'auto' or a number of at least 0.")
        if isinstance(self.random_state, np.random.RandomState | None):
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        else:
            seed = as_count(self.random_state, "random_state", 0)
        return Recipe(
            width=as_count(self.width, "width", 2),
            activation=self.activation,
            weight_decay="auto" if isinstance(decay, str) else float(decay),
            max_steps=as_count(self.max_steps, "max_steps"),
            seed=seed,
            n_jobs=self.n_jobs,
        )

    def _neighbours(self) -> int | Literal["loo"]:
        if isinstance(self.neighbours, numbers.Integral):
            return as_count(self.neighbours, "neighbours", 2)
        if str(self.neighbours) != "loo":
            raise InputError(
                f"neighbours is {self.neighbours!r}. Use a number of folds, such as 10, or 'loo'."
            )
        return "loo"

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def warn(sentences: Iterable[str]) -> None:
    """Warn from two calls below a public method, at the line that called that method."""
    for sentence in sentences:
        warnings.warn(sentence, UserWarning, stacklevel=4)
