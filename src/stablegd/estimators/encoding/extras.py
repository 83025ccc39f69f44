"""Inputs that a table only offers: its free text, and its timestamps' hour, weekday and season.

Each is used if it lowers the quick model's held-out error.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.linear_model import RidgeCV

from stablegd.base.arrays import Floats
from stablegd.estimators.encoding.columns import CYCLES, NumberEncoder
from stablegd.estimators.encoding.encoder import Encoder
from stablegd.estimators.encoding.words import WordsEncoder
from stablegd.estimators.quick_model import MOST_ROWS, QuickModel
from stablegd.heldout.copies import row_ids
from stablegd.tables.dtypes import kind_of, texts_of

_HARMONICS = np.arange(1, 4)
_FEWEST_ROWS = 20


def add_extras(encoder: Encoder, frame: pd.DataFrame, y: Floats, weights: Floats) -> None:
    """Add to the encoder those that help. All rows have weight, and no column is set aside."""
    for name, cells in frame.items() if len(frame) >= _FEWEST_ROWS else ():
        coder = encoder.columns.get(name := str(name))
        if isinstance(coder, NumberEncoder) and coder.kind == "date":
            _add_cycles(encoder, name, coder, frame, y, weights)
        elif not isinstance(coder, NumberEncoder) and _is_free_text(cells):
            block = (words := WordsEncoder.fit(texts_of(cells))).apply(cells)[0]
            if _helps(encoder, name, frame, y, block):
                encoder.use(
                    name, words, f"Read {name!r} as free text, in {words.width} components."
                )
            elif coder is None:
                encoder.set_aside(name, "it is free text, which does not lower the held-out error")


def _is_free_text(cells: pd.Series) -> bool:
    """Say whether many texts have several words, and are too rare to be categories."""
    if kind_of(cells) != "text":
        return False
    counts = pd.Series(texts_of(cells)).value_counts().drop("", errors="ignore")
    rare = counts[counts < 5]
    return (
        len(rare) >= 10
        and rare.sum() > counts.sum() / 5
        and rare.index.str.count(r"\S\s+\S").to_numpy().mean() >= 0.8
    )


def _add_cycles(
    encoder: Encoder,
    name: str,
    date: NumberEncoder,
    frame: pd.DataFrame,
    y: Floats,
    weights: Floats,
) -> None:
    seconds, used = np.nan_to_num(date.read(frame[name]), nan=date.median), np.ones((len(y), 1))
    trend = np.vander((seconds - seconds.mean()) / (seconds.std() or 1), 3)
    zone = getattr(frame[name].dtype, "tz", None)
    # dateutil's zones have no name that can be stored.
    zone = None if zone is None or "dateutil" in type(zone).__module__ else str(zone)
    for part, (period, unit) in CYCLES.items():
        values = replace(date, part=part, zone=zone).read(frame[name])
        if np.ptp(seconds) < 1.3 * period or len(set(np.floor(values[values >= 0]))) < 2:
            continue
        angles = np.nan_to_num(values)[:, None] * (2 * np.pi * unit / period) * _HARMONICS
        waves = np.hstack([np.sin(angles), np.cos(angles)])
        # A weekend may change only the shape of the day.
        features = np.hstack([waves, (waves[:, :, None] * used[:, None, 1:7]).reshape(len(y), -1)])
        if _helps(encoder, name, frame, y, features, trend):
            coder = NumberEncoder.fit("number", values, weights, weights, None, date.order)
            derived = replace(coder, part=part, source=name, zone=zone)
            derived = replace(derived, low=0.0, high=period / unit)
            encoder.use(f"{name} ({part})", derived, f"Used the {part} of {name!r} too.")
            used = np.hstack([used, waves])


def _helps(
    encoder: Encoder,
    name: str,
    frame: pd.DataFrame,
    y: Floats,
    features: Floats,
    trend: Floats | None = None,
) -> bool:
    """Say whether a line in the features predicts what the other columns leave unexplained."""
    others = [
        coder.apply(frame[encoder.source_of(key)])[0]
        for key, coder in encoder.columns.items()
        if key != name
    ]
    inputs = np.hstack([np.empty((len(y), 0)), *others])
    # Distinct and sorted, so that neither copies nor the rows' order can matter
    rows = np.unique(row_ids(np.hstack([inputs, features]), y), return_index=True)[1]
    rows = np.random.default_rng(0).permutation(rows)[: 2 * MOST_ROWS]
    left = QuickModel(inputs[rows], y[rows]).left_out if others else y[rows] - y[rows].mean(axis=0)
    if trend is not None:
        left = left - trend[rows] @ np.linalg.lstsq(trend[rows], left)[0]
    line = RidgeCV(np.logspace(-1, 4, 6), store_cv_results=True).fit(features[rows], left)
    squares = line.cv_results_.reshape(*left.shape, -1).sum(axis=1)
    gains = np.square(left).sum(axis=1) - squares[:, squares.sum(axis=0).argmin()]
    return bool(gains.mean() > stats.sem(gains))
