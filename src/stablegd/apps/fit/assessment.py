"""All that the fit report shows, measured on the held-out rows of a fitted estimator."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stablegd.apps.fit.baselines import Score, baseline_logits, score
from stablegd.apps.fit.calibration import Bin, coverage, reliability
from stablegd.apps.fit.importance import shuffle_columns
from stablegd.apps.scores import baseline_values
from stablegd.base.arrays import Floats, Indices
from stablegd.base.blas import single_threaded_blas
from stablegd.estimators.fitted import Fitted
from stablegd.estimators.model_file import Estimator
from stablegd.estimators.recipe import StageProgress
from stablegd.estimators.suspects import class_numbers
from stablegd.tables.task import Prepared

# With momentum the risk ripples, so a run that is still improving need not end on its lowest point.
_LATE = 0.9


@dataclass(frozen=True)
class Importance:
    """The rise in the held-out RMSE or log-loss when a column is shuffled, over the repeats."""

    column: str
    rise: float
    deviation: float


@dataclass(frozen=True, eq=False)
class Assessment:
    """A fitted estimator, the table that it learnt from, and how well it did.

    Attributes:
        half_width: For regression, that of the band which `calibration` is about.
        importances: The largest first. They come from `shuffled_rows` rows and `repeats` shuffles.
    """

    data: Prepared
    estimator: Estimator
    network: Score
    linear: Score
    constant: Score
    calibration: list[Bin]
    half_width: float | None
    importances: list[Importance]
    shuffled_rows: int
    repeats: int

    @property
    def fitted(self) -> Fitted:
        return self.estimator._fitted

    @property
    def classes(self) -> list[str]:
        """The labels, or none for regression."""
        return [] if self.fitted.classes is None else self.fitted.classes.tolist()

    @property
    def still_falling(self) -> bool:
        """Whether training reached the limit on steps with its best step near the end."""
        model = self.estimator
        return bool(model.n_iter_ >= model.max_steps and model.best_step_ >= _LATE * model.n_iter_)

    @property
    def notices(self) -> list[str]:
        """What the fit filled in, and how it treated repeated rows."""
        repeated = len(self.data.frame) - len(self.fitted.outputs)
        twins = f"{repeated:,} row(s) repeat another row, and were held out together with it."
        return self.fitted.encoder.notices + ([twins] if repeated else [])

    @property
    def confusion(self) -> Indices:
        """The number of rows of each given class (down) with each held-out prediction (across)."""
        counts = np.zeros((len(self.classes), len(self.classes)), np.intp)
        predicted = self.estimator.held_out_probabilities_.argmax(axis=1)
        np.add.at(counts, (class_numbers(_targets(self.fitted)), predicted), 1)
        return counts

    @property
    def columns(self) -> dict[str, str]:
        """What was done to each column other than the target, in the file's order."""
        aside = {
            name: f"Set aside: {why.rstrip('.')}." for name, why in self.data.set_aside.items()
        }
        done = self.fitted.encoder.descriptions | aside
        return {name: done[name] for name in self.data.precedent.columns if name in done}

    def most_suspect(self, count: int) -> NDArray[Any]:
        """Return the numbers of the rows with the highest scores, the highest first."""
        return np.argsort(-self.estimator.suspicion_, kind="stable")[:count]


@single_threaded_blas()
def assess(data: Prepared, estimator: Estimator, progress: StageProgress) -> Assessment:
    """Measure an estimator that was fitted on all of `data`, without weights."""
    fitted = estimator._fitted
    targets, folds = _targets(fitted), fitted.fold_of_row
    network = score(fitted.outputs[fitted.sample.distinct_of_row], fitted)

    progress("Fitting a linear model", 0, None)
    inputs, blocks = fitted.encoder.transform(data.frame).inputs, fitted.encoder.blocks
    # Logistic regression's default penalty suits columns of variance 1.
    columns = inputs[:, :-1] * math.sqrt(sum(c.variance for c in fitted.encoder.codes.values()))
    baselines = baseline_values if fitted.classes is None else baseline_logits
    linear, constant = (score(f, fitted) for f in baselines(columns, targets, folds))

    progress("Shuffling the columns", 0, None)
    shuffles = shuffle_columns(
        fitted.learnt.neighbours, folds, inputs, targets, blocks, fitted.loss, fitted.seed
    )
    rises = {
        name: _as_error(risks, fitted) - _as_error(np.array(shuffles.intact), fitted)
        for name, risks in shuffles.shuffled.items()
    }
    unit = 1.0 if fitted.target_scale is None else fitted.target_scale.spread
    importances = [
        Importance(name, unit * float(rise.mean()), unit * float(rise.std(ddof=1)))
        for name, rise in rises.items()
    ]
    importances.sort(key=lambda importance: -importance.rise)

    half_width = None
    if fitted.classes is None:
        half_width, bins = coverage(estimator.held_out_predictions_, np.asarray(data.y, float))
    else:
        bins = reliability(estimator.held_out_probabilities_, class_numbers(targets))
    scores, plan = (network, linear, constant), (shuffles.rows, len(next(iter(rises.values()))))
    return Assessment(data, estimator, *scores, bins, half_width, importances, *plan)


def _targets(fitted: Fitted) -> Floats:
    return fitted.sample.targets[fitted.sample.distinct_of_row]


def _as_error(risks: Floats, fitted: Fitted) -> Floats:
    """Turn risks into the standardised RMSE. A log-loss stays as it is."""
    return risks if fitted.target_scale is None else np.sqrt(2 * risks)
