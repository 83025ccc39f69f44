"""Read a table's column as numbers, dates or categories. Nothing doubtful is guessed."""

import re
from collections import Counter
from functools import cached_property

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, Mask
from stablegd.report.words import listed
from stablegd.tables import cells, spelling
from stablegd.tables.dtypes import Kind, kind_of, moments_of
from stablegd.tables.options import DAY_FIRST, MONTH_FIRST
from stablegd.tables.spelling import TRUTH, Texts, each, fold, tidy
from stablegd.tables.table import Table

# A bare number beside one of these is on another scale: 850 and 6.1k, or 5 and 20%.
_SCALES = ("%", "‰", "k", "K", "M", "B", "bn", "mn")
GAP_CODES = (-9999, -999, -99, 999, 9999, 99999)
_CODES = ". If these are codes, give --categorical"
# Forms that are more than a plain number. A notice shows the first cell of each.
_FORMS = {
    "[<≤].*": ", half of the limit that it lies below",
    r"0\d+": _CODES,
    r"\d\d?:\d\d": " seconds. If these are hours and minutes, write them as h:mm:ss",
    r"(?![-+]?\d*[{mark}]?\d*(?:[eE][-+]?\d+)?$|[<≤]).+": "",
}


class Column:
    """One column. In a file to predict, `trained_as` is its name in training."""

    def __init__(self, table: Table, name: str, trained_as: str = "") -> None:
        self.table, self.name, self.trained_as = table, name, trained_as
        self.given, self.declared = table.cells[name], set(map(fold, table.options.missing))
        self.unit: str | None = None
        self.marked = np.zeros(len(self.given), bool)
        if self.declared:
            self.marked = each(lambda cell: fold(cell) in self.declared, self.texts)
        self.kind = kind_of(self.given[~self.marked] if self.declared else self.given, in_file=True)

    @cached_property
    def texts(self) -> Texts:
        return self.table.text(self.name)

    def read(self, kind: Kind, as_written: bool = False) -> np.ndarray:
        if kind == "text":
            return self.categories(as_written)
        return self.numbers() if kind == "number" else self.dates()

    def numbers(self) -> Floats:
        """Return the numbers, with NaN for missing cells."""
        mark = self.table.options.decimal or "."
        # Bare numbers must still be checked against the unit of training.
        checked = self.name in self.table.written and self.table.schema.units.get(self.trained_as)
        if (kind := self.given.dtype.kind) in "iufm" and not checked:
            values = (self.given.dt.total_seconds() if kind == "m" else self.given).to_numpy(float)
            self.unit = "" if self.name in self.table.written else None
        else:
            # A sheet's own numbers stand beside text, whose decimal mark is not theirs.
            own = (self.given.to_numpy(object, na_value=np.nan) != self.texts) & (not checked)
            written = np.where(own, "", self.texts)
            if self.trained_as and all(c.casefold() in TRUTH for c in filter(None, written)):
                written = each(lambda cell: TRUTH.get(cell.casefold(), ""), written, object)
            values, units = cells.read_numbers(written, mark := self._decimal_mark(written))
            self._check_units(np.abs(values) > 0, units)
            self._tell_of_forms(values, written, mark)
            values[own] = cells.read_numbers(self.texts[own], ".")[0]
            name = "point" if mark == "." else "comma"
            values = self._checked(values, f"a number with a decimal {name}, or a limit like <0.5")
        self.refuse(np.isinf(values), "is infinite. Correct or empty the cell.")
        if self.declared:
            codes = cells.read_numbers(np.array([*self.declared], object), mark)[0]
            values = np.where(np.isin(values, codes), np.nan, values)
        known = values[~np.isnan(values)]
        for code in {known.min(), known.max()} if len(known) else ():
            others = known[known != code]
            usual = code in GAP_CODES or (abs(code) >= 9 and len(known) - len(others) > 2)
            far = len(others) >= 10 and abs(code) >= 3 * np.abs(others).max() > 0
            if usual and (far or (len(others) >= 10 and code < 0 <= others.min())):
                self.tell(f"read {code:g} as a number. If it marks a gap, give --missing={code:g}")
        return values

    def dates(self) -> np.ndarray:
        """Return the dates, with NaT for missing cells."""
        if self.given.dtype.kind == "M" or isinstance(self.given.dtype, pd.PeriodDtype):
            return moments_of(self.given)
        found, near = cells.date_orders(self.texts), self.table.schema.years.get(self.trained_as)
        order = self.table.options.dates or (found.pop() if len(found) == 1 else None)
        dates = cells.read_dates(self.texts, order or DAY_FIRST, near)
        year_first = each(lambda cell: cell[:4].isdecimal(), self.texts)
        for row in np.flatnonzero(~year_first & ~np.isnat(dates))[:1]:
            other = dates if order else cells.read_dates(self.texts, MONTH_FIRST, near)
            why = f"may have the day or the month first. Give --dates {DAY_FIRST} or {MONTH_FIRST}."
            self.refuse(dates.view(np.int64) != other.view(np.int64), why)
            span = f"{np.nanmin(days := dates.astype('M8[D]'))} to {np.nanmax(days)}"
            self.tell(f"read {self.texts[row]!r} as {days[row]}, among dates from {span}")
        return self._checked(dates, f"a {order} date" if order else "a date")

    def categories(self, as_written: bool = False, is_target: bool = False) -> Texts:
        """Return each row's category in its commonest spelling, or in training's, or None."""
        counts, known = Counter(self.texts), self.table.schema.categories.get(self.trained_as, ())
        words = (self.declared or self._missing_words(counts, is_target)) - set(map(fold, known))
        if absent := listed(cell for cell in counts if cell and fold(cell) in words):
            self.tell(f"read {absent} as missing. To keep such words as labels, give --missing ''")
        present = [cell for cell, _ in counts.most_common() if cell and fold(cell) not in words]
        if kept := [cell for cell in present if fold(cell) in spelling.MISSING_WORDS]:
            self.tell(f"kept {listed(kept)} as a label. If it is a gap, give --missing={kept[0]!r}")
        if known:
            spelt = spelling.as_trained(present, known)
        else:
            spelt = spelling.merged({cell: counts[cell] for cell in present}, is_target)
            spelt = {cell: cell for cell in present} if as_written else spelt
        shown = {c: "in training" if to.startswith("#") else repr(to) for c, to in spelt.items()}
        if merged := [f"{c!r} as {shown[c]}" for c, to in spelt.items() if tidy(c) != to != c]:
            self.tell(f"merged {', '.join(merged[:5])}. To train on them apart, give --keep")
        return each(spelt.get, self.texts, object)

    def _missing_words(self, counts: Counter[str], is_target: bool) -> set[str]:
        """Among texts, None and NA may be labels, unless the file's numbers use them too."""
        labels = set(map(fold, counts)) - spelling.MISSING_MARKS - {"", "na"}
        used = set() if self.trained_as else self.table.missing_words
        words = {word for word in spelling.LABEL_WORDS & used if len(labels - {word}) > 1}
        # Na is sodium, and NA stands beside EU or GB. A target's NA is a class if it is common.
        codes = any(re.fullmatch("(?!N[AaOo])[A-Z][A-Za-z]", cell) for cell in counts)
        common = counts["NA"] + counts["Na"] + counts["na"] >= counts.total() / 10
        label = codes or (is_target and (len(labels) < 2 or (common and "na" not in used)))
        return words | spelling.MISSING_MARKS | (set() if label and not self.trained_as else {"na"})

    def _checked(self, values: np.ndarray, wanted: str) -> np.ndarray:
        """Refuse cells that could not be read, unless they are missing."""
        absent, unread = self.marked.copy(), pd.isna(values)
        absent[unread] |= each(spelling.is_absent, self.texts[unread])
        word, dated = self.texts[np.argmax(unread & ~absent)][:40], values.dtype.kind == "M"
        remedy = f"Correct it, or give --missing {word!r},"
        if cells.is_number(word):
            remedy = "Format serial numbers as dates, or give" if dated else "Give --decimal,"
        self.refuse(unread & ~absent, f"is not {wanted}. {remedy} --categorical or --drop.")
        if (told := absent & (self.texts != "")).any():
            lines = listed(self.given.index[told])
            self.tell(f"read {listed(pd.unique(self.texts[told]))} as missing, on line(s) {lines}")
        return np.where(absent, np.array(None, values.dtype), values)

    def _decimal_mark(self, written: Texts) -> str:
        options, joined = self.table.options, "".join(written)
        # Only files with semicolons are likely to group thousands with a point.
        if options.decimal or not ("," in joined or options.separator == ";"):
            return options.decimal or "."
        point, comma = (cells.read_numbers(written, mark)[0] for mark in ".,")
        if (np.isnan(point) == np.isnan(comma)).all():
            why = "may have three decimals or a mark for thousands. Give --decimal point or comma."
            self.refuse(np.isfinite(point) & (point != comma), why)
        # Where cells disagree, the commoner way wins and the others are reported.
        return "," if np.isnan(comma).sum() < np.isnan(point).sum() else "."

    def _check_units(self, counted: Mask, units: Texts) -> None:
        """A column has one unit, that of training. Bare numbers pass only where it is clear."""
        bare, trained = units == "", self.table.schema.units.get(self.trained_as)
        usual = max(found := Counter(units[~bare]), key=found.__getitem__, default="")
        self.unit = usual if counted.any() else None
        unit, source = trained or usual, "the training file" if trained else "most cells"
        odd = (units != unit) & (~bare | (unit in _SCALES or (unit.isalpha() and not trained)))
        if trained == "" and unit in _SCALES:
            odd, source = ~bare, "the training file"
        elif not trained and 2 * (odd & counted).sum() > counted.sum():
            odd = ~odd
        self.refuse(odd & counted, f"differs from {source} in its sign or unit. Use one unit.")

    def _tell_of_forms(self, values: Floats, written: Texts, mark: str) -> None:
        lines = "\n" + "\n".join(np.where(np.isnan(values), "", written))
        options = self.table.options
        # Beside decimal points, 1,3 is more likely two ticked boxes.
        ticks = mark == "," and (options.decimal is None or options.separator == ",")
        for form, more in (_FORMS | ({r"\d+,\d+": _CODES} if ticks else {})).items():
            if found := re.search(f"(?m)\n({form.replace('{mark}', mark)})$", lines):
                line = self.given.index[row := lines.count("\n", 0, found.start())]
                self.tell(f"read {found[1]!r} on line {line} as {values[row]:.15g}{more}")

    def tell(self, text: str) -> None:
        self.table.notices.append(f"In {self.name!r}, {text}.")

    def refuse(self, bad: Mask, why: str) -> None:
        for row in np.flatnonzero(bad)[:1]:
            line, *others = self.given.index[bad]
            more = f" See also line(s) {listed(others)}." if others else ""
            place = f"{line}, column {self.name!r}"
            raise self.table.error(f"{self.texts[row][:40]!r} {why}{more}", place)


def as_frame(columns: dict[str, np.ndarray], table: Table) -> pd.DataFrame:
    """Text becomes categories, so that the estimators do not decide its type again."""
    typed = {name: pd.Categorical(v) if v.dtype == object else v for name, v in columns.items()}
    return pd.DataFrame(typed, table.cells.index.rename("line"))
