"""Rows that are not independent: spot subjects and time order."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from stablegd.base.arrays import Indices
from stablegd.base.errors import DataWarning
from stablegd.report.words import in_a_command
from stablegd.tables.dtypes import kind_of, moments_of
from stablegd.tables.identifiers import names_an_id, words
from stablegd.tables.table import Table
from stablegd.tables.task import Prepared

_SUFFIX = r"(?: ?(?:id|no|nr|num|number|code|name|#))?"
_SUBJECT = re.compile(
    r"(?:subject|subj|patient|participant|respondent|person|individual|volunteer|donor|student|"
    rf"customer|client|user|player|speaker|animal|mouse|rat|specimen|household){_SUFFIX}"
)
_CLUSTER = re.compile(
    r"(?:site|batch|lot|plot|school|hospital|clinic|cent(?:re|er)|farm|herd|litter|family|firm|"
    rf"company|store|station|device|machine|sensor|plate|session|cluster|sample){_SUFFIX}"
)
_CLOCK = re.compile(r"year|date|time|timestamp|datetime|day|week|month|quarter|period")
# Fewer values than these are more likely to be categories, which new rows will share.
_FEWEST_SUBJECTS, _FEWEST_CLUSTERS = 3, 8
_FEWEST_STEPS, _MOSTLY = 8, 0.9
# A table of repeated measurements starts with the columns that say whose they are, and when.
_LEADING_COLUMNS = 30


def dependence_warnings(table: Table, data: Prepared, time_flag: str) -> list[DataWarning]:
    """Warn if shuffled folds look too kind to this table, and name the flag that would help."""
    if data.groups is not None or data.times is not None:
        return []
    # A column that is no input still says which rows belong together.
    aside = table.cells.loc[data.lines, list(data.set_aside)]
    frame = pd.concat([data.frame, aside.mask(aside == "")], axis=1)
    return _warnings(
        frame[[name for name in table.names if name in frame]],
        lambda name: f"--groups {_typed(name)}",
        lambda name: f"{time_flag} {_typed(name)}",
    )


def frame_warnings(frame: pd.DataFrame) -> list[DataWarning]:
    """The same for a caller's X. A command has already looked, at more columns than X has."""
    if in_a_command():
        return []
    typed = {
        name: moments_of(cells) if kind_of(cells) == "date" else cells.map(str, "ignore").array
        for name, cells in frame.items()
        if cells.dtype.kind == "O"
    }
    return _warnings(
        frame.assign(**{str(name): cells for name, cells in typed.items()}),
        lambda name: "that column as `groups`",
        lambda name: "an estimator `neighbours=TimeSeriesSplit(5)`, and the rows oldest first",
    )


def _warnings(
    frame: pd.DataFrame, for_groups: Callable[[str], str], for_time: Callable[[str], str]
) -> list[DataWarning]:
    found = []
    if (name := _subject_column(frame)) is not None:
        found.append(
            f"{name!r} looks like a subject: its {frame[name].nunique():,} values recur over "
            f"{len(frame):,} rows. The error here is for more rows of those same subjects. For "
            f"new ones, which may be much harder to predict, give {for_groups(name)}."
        )
    if (name := next((n for n in frame.columns if _in_time_order(frame[n])), None)) is not None:
        found.append(
            f"The rows are in order of {name!r}. The error here is for rows from the same period, "
            "since later rows helped to predict earlier ones. For the future, which may be much "
            f"harder to predict, give {for_time(name)}."
        )
    return [DataWarning(text) for text in found]


def _typed(name: str) -> str:
    return name if re.fullmatch(r"[\w.]+", name) else f'"{name}"'


def _subject_column(frame: pd.DataFrame) -> str | None:
    leading = [pd.factorize(cells)[0] + 1 for _, cells in frame.iloc[:, :_LEADING_COLUMNS].items()]
    for place, name in enumerate(frame.columns):
        said = words(name)
        named = _SUBJECT.fullmatch(said) or _CLUSTER.fullmatch(said) or names_an_id(name)
        if not named and (place >= _LEADING_COLUMNS or _CLOCK.fullmatch(said)):
            continue
        counts = frame[name].value_counts()
        fewest = _FEWEST_SUBJECTS if _SUBJECT.fullmatch(said) else _FEWEST_CLUSTERS
        if len(counts) < fewest or counts[counts > 1].sum() < len(frame) / 2:
            continue
        if named:
            return name
        others = leading[:place] + leading[place + 1 :]
        if _are_labels(counts.index) and _signs_of_a_panel(leading[place], others) >= 2:
            return name
    return None


def _are_labels(values: pd.Index) -> bool:
    """Whether they are text, or whole numbers that fill most of their range."""
    if values.dtype.kind not in "iuf":
        return values.dtype.kind != "M"
    numbers = values.to_numpy()
    return bool((numbers % 1 == 0).all() and 2 * len(numbers) > numbers.max() - numbers.min())


def _signs_of_a_panel(codes: Indices, others: list[Indices]) -> int:
    """Count the signs that a column names subjects who were each measured several times.

    Its rows lie together; another column is fixed for each subject, like a treatment; and another
    takes the same few values once for each subject, like a visit.
    """
    n, subjects = len(codes), len(np.unique(codes))
    together = np.count_nonzero(np.diff(codes)) + 1 == subjects
    fixed = once_each = False
    for other in others:
        sizes, pairs = np.bincount(other), len(np.unique(codes * (n + 1) + other))
        levels, commonest = int(np.count_nonzero(sizes)), int(sizes.max())
        fixed |= pairs == subjects and 2 * levels <= subjects and commonest < _MOSTLY * n
        once_each |= pairs == n and levels * subjects <= 2 * n
    return int(together) + int(fixed) + int(once_each)


def _in_time_order(column: pd.Series) -> bool:
    """Whether dates mostly run one way, or numbers that are named like a time always do."""
    dated = column.dtype.kind == "M"
    if not dated and not _CLOCK.fullmatch(words(str(column.name))):
        return False
    present = column.dropna() if dated else column.dropna().astype(object)
    steps = np.diff(pd.to_numeric(present, errors="coerce").dropna().to_numpy(float))
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    share = _MOSTLY if dated else 1
    return bool(rises + falls >= _FEWEST_STEPS and max(rises, falls) >= share * (rises + falls))
