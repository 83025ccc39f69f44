"""Tell totals by their arithmetic, wherever they stand. A label alone proves nothing."""

import re

import numpy as np
import pandas as pd

from stablegd.base.arrays import Floats, Mask
from stablegd.report.words import listed
from stablegd.tables.cells import read_numbers
from stablegd.tables.spelling import each
from stablegd.tables.table import Table

# Each group is named after the pandas method that gives the statistic.
_LABEL = re.compile(
    r"(?i)(?:(?P<sum>(?:.{1,30} |sub-?)?totals?\b.{0,20}|sum)|(?P<mean>mean|average|avg)|"
    r"(?P<median>median)|(?P<min>min(?:imum)?)|(?P<max>max(?:imum)?)|(?P<count>count|n)|"
    r"(?P<std>sd|std|std?\.? ?dev))[.:]?"
)


def drop_totals(table: Table) -> None:
    """Skip rows that sum the others or a block of them, or that give the statistic they name."""
    lines, columns, named = table.lines, [], np.full(len(table.lines), "", object)
    typed = table.cells.select_dtypes("number", exclude="timedelta")
    for texts in map(table.text, table.cells.columns.drop(typed.columns)):
        columns.append(numbers := read_numbers(texts, table.options.decimal or ".")[0])
        words = np.where(np.isnan(numbers), texts, "")
        found = each(lambda cell: getattr(_LABEL.fullmatch(cell), "lastgroup", ""), words, object)
        # Among categories, `max` and `average` are real ones, which recur.
        real = pd.Series(found).duplicated(keep=False) & (found != "sum")
        named = np.where((found == "") | real, named, found)
    values, sums = np.column_stack([typed.to_numpy(float), *columns]), named == "sum"
    values[np.abs(values) > 1e150] = np.nan
    if not (values := values[:, np.isfinite(values).sum(axis=0) > 3]).size:
        return
    totals = _subtotals(values, sums) | _subtotals(values[::-1], sums[::-1])[::-1]
    plain = pd.DataFrame(values[~totals & (named == "")])
    for row in np.flatnonzero((named != "") & ~totals & (len(plain) > 2))[-30:]:
        # A row of totals often has the means of some columns, and is rounded.
        wanted = [plain.agg(how) for how in (("sum", "mean") if sums[row] else [named[row]])]
        match = np.isclose(values[row], [np.round(wanted, n) for n in range(4)], 1e-3, 0)
        share = match.any(axis=(0, 1)).sum() / max(1, np.isfinite(values[row]).sum())
        summed = sums[row] and (match[:, 0] & (values[row] != 0)).any()
        totals[row] = share >= 0.5 if summed else share == 1 and (named == named[row]).sum() < 3
    rest = np.where(totals[:, None], np.nan, values)
    agree = np.isclose(rest, np.nansum(rest, axis=0) - rest, 1e-3, 0) & (rest != 0)
    # With no label, it must dwarf the other rows. The top of a twofold dilution series does not.
    dwarfs = agree & (np.abs(rest) > 2.1 * np.sort(np.abs(np.nan_to_num(rest)), axis=0)[-2])
    totals |= dwarfs.any(axis=1) & (2 * agree.sum(axis=1) >= np.isfinite(rest).sum(axis=1))
    if totals.any():
        table.notices.append(f"Skipped line(s) {listed(lines[totals])} as totals or statistics.")
    if 0 < len(kept := lines[(named != "") & ~totals]) < len(lines) / 5:
        table.notices.append(f"Kept line(s) {listed(kept)}: named like totals, they do not add up.")
    table.cells = table.cells[~totals]


def _subtotals(values: Floats, named: Mask) -> Mask:
    """Find rows that each sum the block above. They must reach the end, which chance cannot do."""
    found, start = np.zeros(len(values), bool), 0
    while len(block := values[start : start + 2000]) > 1:
        above = np.nancumsum(block, axis=0) - np.nan_to_num(block)
        agree = (np.isclose(block, above, 1e-3, 0) & (block != 0)).sum(axis=1)
        likely = named[start : start + len(block)] | ((agree > 1) & (np.arange(len(block)) > 1))
        if not (sums := likely & (2 * agree > np.isfinite(block).sum(axis=1))).any():
            break
        start += int(np.argmax(sums)) + 1
        found[start - 1] = True
    return found & (len(block) < 2 <= found.sum())
