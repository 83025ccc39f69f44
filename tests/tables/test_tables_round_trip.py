"""A random table, written in any usual way, comes back whole or is refused with its cause."""

import csv
import io
import random
import re
import warnings
from datetime import datetime, timedelta

import pandas as pd

import stablegd as sg

NAMES = ["mass", "größe", "site name", "temp (°C)", "dose, mg", "made", "kind", "rate", "pH"]
LABELS = ["red", "Zürich", "New York", "a;b", "x, y", 'the "best"', "O'Neil", "two\nlines", "a|b"]
DATES = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%Y-%m-%d %H:%M:%S"]
ENCODINGS = ["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]
CASES = 150


def random_column(draw, kind, rows):
    if kind == "text":
        labels = draw.sample(LABELS, 2)
        return labels * 2 + draw.choices(labels, k=rows - 4)
    if kind == "date":
        return [datetime(1990, 1, 1) + timedelta(draw.randrange(9000)) for _ in range(rows)]
    digits, size = draw.choice([0, 1, 2, 4]), draw.choice([90, 9000])
    return [round(draw.uniform(-size, size), digits) for _ in range(rows)]


def random_file(draw):
    """Return a file's bytes and the table in it, indexed by line."""
    kinds = [*draw.choices(["number", "number", "text", "date"], k=draw.randint(1, 5)), "number"]
    names, n = draw.sample(NAMES, len(kinds)), draw.randint(12, 40)
    columns = [random_column(draw, kind, n) for kind in kinds]
    columns[0][draw.randrange(5, n)] = None
    separator, dates = draw.choice(",;\t|"), draw.choice(DATES)
    marks = draw.choice([",.", ".,"])
    # With no decimal comma in sight, 1.234 is a fraction, except between semicolons.
    grouping = draw.choice(["", ","]) if marks == ",." or separator == ";" else ""

    def spelt(cell):
        if isinstance(cell, float):
            return f"{cell:{grouping}}".removesuffix(".0").translate(str.maketrans(",.", marks))
        return f"{cell:{dates}}" if isinstance(cell, datetime) else cell or ""

    text, lines = io.StringIO(), []
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
    text.write(draw.choice(["", "", "Field survey\n\n", "# made by: Ann\n# version 2\n"]))
    if has_header := draw.random() < 0.8:
        writer.writerow(names)
        if draw.random() < 0.2:
            writer.writerow(["(unit)"] * len(names))
    for row in zip(*columns, strict=True):
        text.write("\n" if draw.random() < 0.03 else "")
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow(map(spelt, row))
    if draw.random() < 0.2 and kinds[0] == "text":
        sums = [
            round(sum(c), 4) if k == "number" else ""
            for k, c in zip(kinds, columns, strict=True)
            if c is not columns[0]
        ]
        writer.writerow(["Total", *map(spelt, sums)])
    text.write(draw.choice(["", "", "\nSource: our own work\n"]))
    content = text.getvalue().replace("\n", draw.choice(["\n", "\r\n", "\r"]))
    names = names if has_header else [f"column {j + 1}" for j in range(len(names))]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)), lines)
    return content.encode(draw.choice(ENCODINGS)), table.replace("two\nlines", "two lines")


def test_random_tables_come_back_whole_or_name_the_option_that_settles_them(tmp_path):
    refused = []
    for seed in range(CASES):
        content, table = random_file(random.Random(seed))
        (path := tmp_path / f"{seed}.csv").write_bytes(content)
        try:
            with warnings.catch_warnings(action="ignore", category=sg.DataWarning):
                found = sg.read_table(path)
        except sg.InputError as error:
            refused.append(str(error))
            continue
        expected, found = (t.astype(object).where(t.notna(), None) for t in (table, found))
        assert found.to_dict("split") == expected.to_dict("split"), seed
    assert [text for text in refused if not re.search("--(decimal|dates|separator)", text)] == []
    assert len(refused) < CASES / 10
