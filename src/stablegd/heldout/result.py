"""`HeldOut`: what predictions of left-out rows show, whoever trained."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from stablegd.base.arrays import Floats, Indices, Mask
from stablegd.base.errors import InputError, MissingRowsError
from stablegd.base.weighted import mean_of_steps, weighted_median
from stablegd.heldout.calibration import LEVEL, coverage, reliability
from stablegd.heldout.comparison import Comparison, compare
from stablegd.heldout.conformal import Scores, as_level
from stablegd.heldout.folds import Folds
from stablegd.heldout.score import Score, clustered_mean, root_range, share_range
from stablegd.heldout.target import Target

if TYPE_CHECKING:
    import pandas as pd

# Of the target's deviation. Smaller residuals are rounding error.
LEAST_SPREAD = 1e-6
_MOST_CODES = 20
# As in typeshed: None is possible, but a caller who knows what was trained need not check.
MaybeNone: TypeAlias = Any


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeldOut:
    """How a model does on rows that it never saw. All the numbers are of one kind.

    It is `run.held_out`, an estimator's `held_out_`, and what `cross_fit` returns. A model that
    is not trained in steps, such as a blend, has one entry in `risk`, and None for other curves.

    Attributes:
        kind: "measured" on real neighbours, or "estimated" from the full run alone.
        description: The kind and where the numbers came from, as the report words it.
        folds: The splits. Give them as `neighbours` to use them again.
        model: The model of all rows at `best_step`, from `train` or `cross_fit`.
        predictions: For each of `rows`, at `best_step`. From `train` and `analyse` they are the
            outputs, of the target as trained on. Else they are numbers or class probabilities.
        losses: The loss of each of those.
        best_step: The best step, by `risk` or a metric. The score there is slightly optimistic.
        steps: The evaluated steps, each with one entry in the next three.
        risk: The mean loss on left-out rows.
        train_risk: The full run's mean loss on its training rows.
        gap: `risk` less the full run's mean loss on the same rows.
        mean_squared_distance: At each checkpoint, from the neighbours' weights to the full run's.
        stability: At each checkpoint, as a `Run` defines it. Folds give None.
        target: That of `rows`, as trained on. The next seven have one entry for each row too.
        outputs: The predictions as the loss takes them.
        weights: The rows' weights.
        chosen: The predicted class's number, if that need not be the likeliest.
        spreads: The expected size of the residual, if the model has one.
        intervals: The model's own 90% interval, if it has one.
        unlearnt: Whether the row's class is too small to have been learnt, and so scores 0.
        tokens: The number of tokens that the row's loss is summed over, if it is such a sum.
        fold_mistakes: (steps, folds), the number of wrong classes, if they were counted.
        first_model: The first fold's model at the last step, which `error_bound` is about.
        event: The place in `classes` of the `outcome`, if other rows than these decide it.
        origin: Internal: how the result came about.
    """

    kind: Literal["measured", "estimated"] = "measured"
    description: str
    folds: Folds
    model: Any = None
    predictions: Floats
    losses: Floats
    best_step: int | MaybeNone = None
    steps: Indices | None = None
    risk: Floats
    train_risk: Floats | None = None
    gap: Floats | MaybeNone = None
    mean_squared_distance: Floats | MaybeNone = None
    stability: Floats | None = None
    target: Target
    outputs: Floats
    weights: Floats
    chosen: Indices | None = None
    spreads: Floats | None = None
    intervals: Floats | None = None
    unlearnt: Mask | None = None
    tokens: Floats | None = None
    fold_mistakes: Floats | None = None
    first_model: Any = None
    event: int | None = None
    origin: Any = None

    @classmethod
    def of(
        cls, folds: Folds, target: Target, outputs: Floats, weights: Floats | None, **known: Any
    ) -> Self:
        """Build one from all n rows' targets and weights, and the outputs of the left-out rows."""
        rows = np.sort(np.concatenate(folds.tests))
        target, weights = target[rows], np.ones(len(rows)) if weights is None else weights[rows]
        if "losses" not in known:
            known["losses"] = target.loss.value(outputs, target.values)
        if "predictions" not in known:
            numbers = target.classes is None
            found = target.in_units(outputs) if numbers else target.probabilities(outputs)
            known["predictions"] = _flat(found)
        known.setdefault("risk", np.array([np.average(known["losses"], weights=weights)]))
        known.setdefault("description", f"measured by {folds.name}")
        return cls(folds=folds, target=target, outputs=outputs, weights=weights, **known)

    @property
    def neighbours(self) -> str:
        """The folds in words, such as "10 folds" or "leave-one-out"."""
        return self.folds.name

    @cached_property
    def rows(self) -> Indices:
        """The numbers of the rows that were left out, sorted."""
        return np.sort(np.concatenate(self.folds.tests))

    @property
    def classes(self) -> NDArray[Any] | None:
        """The labels, in the order of the probabilities, or None if there are no classes."""
        return self.target.classes

    @property
    def generalisation_error(self) -> Floats | MaybeNone:
        """For each of `steps`, the mean `gap` over the evaluated steps from the first to it."""
        return None if self.gap is None else mean_of_steps(self.gap)

    @property
    def test_error(self) -> Floats | MaybeNone:
        """The same mean of `train_risk` plus `gap`."""
        if self.gap is None or self.train_risk is None:
            return None
        return mean_of_steps(self.train_risk) + mean_of_steps(self.gap)

    @cached_property
    def score(self) -> Score:
        """The risk and the error at `best_step`, their standard errors, and the error's range."""
        target, risk = self.target, self.mean(self.losses)
        if target.classes is not None:
            errors = 1.0 * (self.predicted_classes != target.class_numbers)
        elif target.scale is not None:
            errors = np.square(self.outputs - target.values).mean(axis=1)
        else:
            return Score(*risk, math.nan, math.nan, (math.nan, math.nan))

        def by(units: Indices) -> tuple[float, float, tuple[float, float]]:
            (mean, se), count = (
                clustered_mean(errors, units, self.weights),
                len(set(units[self.weights > 0])),
            )
            if target.scale is None:
                return mean, se, share_range(mean, se, count)
            # The delta method: √R has the slope 1/(2√R).
            unit, root = target.scale.spread, math.sqrt(mean)
            error, se = unit * root, unit * (se / (2 * root)) if root else 0.0
            return error, se, root_range(error, se, count)

        error, se, (low, high) = by(self.folds.units[self.rows])
        if len(self.folds) > 2 and any(map(len, self.folds.unused)):
            # Rows within a window of time are not independent, and the windows' errors show it.
            spread = by(self.folds.of_row[self.rows])[1] * special.stdtrit(
                len(self.folds) - 1, 0.975
            )
            low, high = max(0.0, min(low, error - spread)), max(high, error + spread)
        return Score(*risk, error, se, (float(low), float(high if target.scale else min(1, high))))

    def table(self) -> pd.DataFrame:
        """Return a line for each evaluated `step`, with the risks that are known."""
        import pandas as pd

        curves = {"step": self.steps, "train_risk": self.train_risk}
        curves |= {"held_out_risk": self.risk, "gap": self.gap}
        table = pd.DataFrame({name: curve for name, curve in curves.items() if curve is not None})
        table.attrs["kind"] = self.kind
        return table

    def suspects(self) -> pd.DataFrame:
        """Return the left-out rows, worst first: those whose targets to check again.

        The columns are `row`, its `target`, its held-out `prediction`, and a `score`, which
        `attrs["score"]` explains. For classes it is 1 − the probability of the given class, and for
        numbers the residual's size in robust standard deviations. For other targets it is the loss.
        """
        import pandas as pd

        target, (scores, meaning) = self.target, self.suspicion
        if target.classes is None:
            given, predicted = target.in_units(target.values), target.in_units(self.outputs)
        else:
            given, predicted = target.classes[[target.class_numbers, self.predicted_classes]]
        given = given if target.given is None else target.given
        columns = {"row": self.rows, "target": _cells(given), "prediction": _cells(predicted)}
        table = pd.DataFrame(columns | {"score": scores}, index=self.rows)
        # The loss still tells rows apart whose probability has rounded to 0.
        table = table.iloc[np.lexsort((-self.losses, -scores))]
        table.attrs.update(kind=self.kind, score=meaning, step=self.best_step)
        return table

    def calibration(self) -> pd.DataFrame:
        """Return whether probabilities come true, or 90% intervals cover, by bins of predictions.

        Each bin runs from `low` to `high`. It has its `rows`, the share of hits that was `claimed`,
        the measured `share`, and that share's estimated 95% `share_range`. For numbers, the
        intervals have the median `width`. Every row that has weight counts once.

        Raises:
            InputError: The predictions are neither one number nor probabilities.
        """
        import pandas as pd

        target, used = self.target, self.weights > 0
        if target.classes is not None and target.link != "margins":
            chances = target.probabilities(self.outputs[used]).clip(0, 1)
            return pd.DataFrame(reliability(chances, target.class_numbers[used]))
        if target.scale is None or self.outputs.shape[1] > 1:
            raise InputError(
                "Calibration is of one number, or of class probabilities, and this model gives "
                "neither. Read its score, or use a classifier that has predict_proba."
            )
        if (ends := self.intervals) is None:
            sizes = np.abs(self.outputs - target.values)[used, 0]
            count = len(np.unique(self.folds.units[self.rows[used]]))
            margin = Scores(sizes, self.weights[used], len(sizes), count).quantile(as_level(LEVEL))
            ends = target.in_units(self.outputs + margin * np.array([-1, 1]))
        given = target.in_units(target.values) if target.given is None else target.given
        predicted = target.in_units(self.outputs[used, 0])
        bins, widths = coverage(predicted, given.ravel()[used], ends[used])
        return pd.DataFrame(bins).assign(width=widths)

    def compare(self, other: HeldOut, metric: Literal["loss", "error"] = "loss") -> Comparison:
        """Say whether this model is better or worse than another, on the same folds.

        Args:
            other: The result of any model that was given `neighbours=held.folds`.
            metric: Numbers are compared by RMSE. Classes are compared by log-loss, or by the share
                wrong if this is "error" or either model gives no probabilities.

        Raises:
            InputError: The folds or the targets differ.
        """
        if not isinstance(other, HeldOut):
            raise InputError("other must be a HeldOut, such as model.held_out_ or run.held_out.")
        return compare(self, other, metric)

    def metrics(self) -> dict[str, float]:
        """Return the usual measures beside the error. All are measured, and ranges are estimated.

        For numbers they are `r2`, `mae` and `bias`. For classes they are the `auc`, with its 95%
        range from `auc_low` to `auc_high`, the `brier` score, the `calibration_slope` and the
        `calibration_intercept`. Those are of the class `outcome`, against all others.
        """
        from stablegd.heldout import metrics

        target, used = self.target, self.weights > 0
        if target.classes is None and target.scale is not None:
            rows = self.outputs[used], target.values[used], self.weights[used]
            return metrics.of_numbers(*rows, target.scale.spread)
        return metrics.of_outcome(*self._of_outcome(), self.folds.units[self.rows[used]])

    def net_benefit(self) -> pd.DataFrame:
        """Return a decision curve for the class `outcome`: the measured net benefit for each row.

        At each `threshold` it is that of acting where the `model`'s probability reaches it, and
        that of `treat_all`. Acting on no row has 0.
        """
        from stablegd.heldout import metrics

        return metrics.net_benefit(*self._of_outcome())

    def by(self, labels: ArrayLike) -> pd.DataFrame:
        """Return each subgroup's `rows`, `error`, 95% range from `low` to `high`, and `metrics`.

        Args:
            labels: One for each of the n rows, by position, such as its site. A quantity is cut
                into quarters.
        """
        import pandas as pd

        if np.shape(labels) != (n := self.folds.n,):
            raise InputError(f"labels has shape {np.shape(labels)}. Give one for each of {n} rows.")
        cells = in_quarters(pd.Series(labels if hasattr(labels, "dtype") else np.asarray(labels)))
        lines, (codes, names) = {}, pd.factorize(cells, sort=True, use_na_sentinel=False)
        for code, name in enumerate(names):
            if (weights := self.weights * (codes[self.rows] == code)).any():
                score = (part := replace(self, weights=weights)).score
                line = {"rows": np.count_nonzero(weights), "error": score.error}
                line |= dict(zip(("low", "high"), score.range, strict=True))
                plain = self.target.link == "margins" or math.isnan(score.error)
                lines["missing" if pd.isna(name) else name] = line | (
                    {} if plain else part.metrics()
                )
        return pd.DataFrame.from_dict(lines, orient="index")

    @property
    def outcome(self) -> Any:
        """The rarest class, or of equally rare ones the last, such as 1 or yes."""
        if self.event is not None:
            return self._labels[self.event]
        sizes = np.bincount(self.target.class_numbers.clip(0), minlength=len(self._labels))
        return self._labels[::-1][sizes[::-1].argmin()]

    @property
    def _labels(self) -> NDArray[Any]:
        if self.classes is None or self.target.link == "margins":
            raise InputError("This is for class probabilities, and the model gives none.")
        return self.classes

    def _of_outcome(self) -> tuple[Floats, Mask, Floats]:
        place, used = int(np.argmax(self._labels == self.outcome)), self.weights > 0
        chances = self.target.probabilities(self.outputs[used])[:, place].clip(0, 1)
        return chances, self.target.class_numbers[used] == place, self.weights[used]

    def report(self, path: str | os.PathLike[str] = "held-out.html") -> Path:
        """Write one page with the error, the curve, the calibration and the suspects.

        Args:
            path: The HTML file, which needs no other. An earlier such page is replaced.

        Returns:
            The path.
        """
        from stablegd.report.page import write_page

        self.suspects()  # A template would hide the error of a result without rows.
        return write_page(path, "HeldOut.report", "held_out.html", lambda: {"held": self})

    def __repr__(self) -> str:
        low, high = self.score.range
        step = "" if self.best_step is None else f", best_step={self.best_step}"
        error = (
            ""
            if math.isnan(self.score.error)
            else f", error={self.score.error:.4g}, range=({low:.3g}, {high:.3g})"
        )
        return f"HeldOut({self.description}{step}, risk={self.score.risk:.4g}{error})"

    def mean(self, values: Floats) -> tuple[float, float]:
        """Return the weighted mean of one value for each of `rows`, and its standard error."""
        return clustered_mean(values, self.folds.units[self.rows], self.weights)

    @property
    def predicted_classes(self) -> Indices:
        """For each of `rows`, the place in `classes` of its predicted class."""
        return self.target.chosen(self.outputs) if self.chosen is None else self.chosen

    @cached_property
    def suspicion(self) -> tuple[Floats, str]:
        """For each of `rows` its score as a suspect, and what those scores are in words."""
        target, outputs = self.target, self.outputs
        if target.classes is not None:
            chances = target.probabilities(outputs)[np.arange(len(outputs)), target.class_numbers]
            scores = 1 - chances.clip(0, 1)
            what = "softmax of the margin" if target.link == "margins" else "probability"
            scores = scores if self.unlearnt is None else np.where(self.unlearnt, 0.0, scores)
            return scores, f"1 − the held-out {what} of the given class"
        if self.tokens is not None:
            return self.losses / np.maximum(self.tokens, 1), "the held-out loss of a mean token"
        if target.scale is None:
            return self.losses, "the held-out loss"
        # |residual|/spread, where the spread is constant unless the model has one for each row
        spreads = np.ones((len(outputs), 1)) if self.spreads is None else self.spreads[:, None]
        sizes, used = np.abs(outputs - target.values) / spreads, self.weights > 0
        # median|r|/0.6745 estimates the deviation of normal residuals.
        medians = [weighted_median(column[used], self.weights[used]) for column in sizes.T]
        deviations = target.values[used].std(axis=0)
        least = LEAST_SPREAD * np.where(deviations > 0, deviations, 1.0) / spreads
        scaled = sizes / np.maximum(np.divide(medians, special.ndtri(0.75)), least)
        meaning = "the held-out residual's size, in robust standard deviations"
        return np.sqrt(np.square(scaled).mean(axis=1)), meaning


class StoredHeldOut(HeldOut):
    """The `score` and `description` of a result whose rows were not stored."""

    def __init__(self, score: Score, description: str) -> None:
        vars(self).update(score=score, description=description, risk=np.array([score.risk]))

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingRowsError(name)


def in_quarters(cells: pd.Series[Any]) -> pd.Series[Any]:
    """Cut a quantity into quarters, and leave labels as they are."""
    import pandas as pd

    is_quantity = cells.dtype.kind in "fiuM" and cells.nunique() > _MOST_CODES
    return pd.qcut(cells, 4, duplicates="drop") if is_quantity else cells


def _flat(values: NDArray[Any]) -> NDArray[Any]:
    return values.ravel() if values.size == len(values) else values


def _cells(values: NDArray[Any]) -> Any:
    return values.ravel() if values.size == len(values) else list(values)
