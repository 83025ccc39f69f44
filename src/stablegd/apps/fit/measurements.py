"""What is measured of a fitted estimator. The sentences and the files are made from this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from stablegd.apps.fit.effects import Effect
from stablegd.base.arrays import Indices
from stablegd.base.errors import Notice
from stablegd.estimators.base import fitted_state, inference_model
from stablegd.estimators.model_file import Estimator
from stablegd.heldout.comparison import Comparison
from stablegd.heldout.result import HeldOut
from stablegd.heldout.score import Score
from stablegd.tables.task import Prepared

# With momentum the risk ripples, so a run that is still improving need not end on its lowest point.
_LATE = 0.9
# Classes are uneven if the rarest has under this share of the commonest's rows.
_UNEVEN = 0.5
_SUSPECTS_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Measurements:
    """The fields of an `Assessment`, which describes them."""

    estimator: Estimator
    target_name: str
    score: Score
    train_risk: float
    baselines: dict[str, Score]
    importance: pd.DataFrame
    shuffled_rows: int
    repeats: int
    rows: pd.DataFrame
    calibration: pd.DataFrame
    half_width: float | None
    notices: list[Notice]
    table: Prepared | None
    metrics: pd.DataFrame
    joint_importance: pd.DataFrame
    comparisons: dict[str, Comparison]
    learning_curve: pd.DataFrame | None = None
    without: tuple[list[str], HeldOut] | None = None
    test: HeldOut | None = None
    subgroups: pd.DataFrame | None = None
    effects: list[Effect] = field(default_factory=list)
    by_class: pd.DataFrame | None = None
    thresholds: pd.DataFrame | None = None
    inputs: pd.DataFrame | None = None
    places: Indices | None = None
    command: tuple[str, ...] | None = None

    @property
    def suspects(self) -> pd.DataFrame:
        """`rows` by falling suspicion: the first are those to check again."""
        return self.rows.iloc[np.argsort(-self.estimator.suspicion_, kind="stable")]

    @property
    def confusion(self) -> Indices | None:
        """Rows of each given class (down) by held-out prediction (across). None for numbers."""
        if (held := self.estimator.held_out_).classes is None:
            return None
        counts = np.zeros((len(held.classes),) * 2, np.intp)
        np.add.at(counts, (held.target.class_numbers, held.predicted_classes), 1)
        return counts

    @property
    def still_falling(self) -> bool:
        """Whether the leading network reached the limit on steps with its best near the end."""
        model = self.estimator
        return bool(model.n_iter_ >= model.max_steps and model.best_step_ >= _LATE * model.n_iter_)


def has_uneven_classes(found: Measurements) -> bool:
    if found.by_class is None:
        return False
    shares = inference_model(found.estimator).shares
    return bool(shares.min() < _UNEVEN * shares.max())


def rarest_label(found: Measurements) -> str:
    return str(found.estimator.classes_[inference_model(found.estimator).rarest_class])


def listed_suspects(found: Measurements) -> list[Indices]:
    """Return the places of the most suspect rows: one list for numbers, and one for each class.

    A rare class is hard to predict, so its rows would crowd all others out of a single list.
    """
    scores = found.estimator.suspicion_
    order = np.argsort(-scores, kind="stable")
    order = order[scores[order] > 0]
    if found.by_class is None:
        return [order[:_SUSPECTS_SHOWN]]
    fitted = fitted_state(found.estimator)
    given = fitted.target.class_numbers[fitted.distinct_of_row[order]]
    classes = pd.unique(given)[:_SUSPECTS_SHOWN]
    each = max(2, _SUSPECTS_SHOWN // max(1, len(classes)))
    return [order[given == place][:each] for place in np.sort(classes)]


def row_names(found: Measurements) -> tuple[tuple[str, Any], tuple[str, Any] | None]:
    """Name the rows by their lines and IDs in a file, or else by their positions and index."""
    table, index = found.table, found.rows.index
    if table is not None:
        return ("line", table.lines), None if table.id_name is None else (table.id_name, table.ids)
    positions = pd.RangeIndex(len(index)) if found.places is None else pd.Index(found.places)
    labels = str(index.name or "index"), [str(label) for label in index]
    return ("row", positions), None if index.equals(positions) else labels
