"""What `prepare` makes of each kind of column."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from stablegd import InputError
from stablegd.tables.cells import read_dates, read_number
from stablegd.tables.options import ReadOptions
from stablegd.tables.reading import read_file
from stablegd.tables.task import prepare

N = 60
GENERATOR = np.random.default_rng(0)
NOISE = GENERATOR.normal(size=(2, N)).round(4)
WHOLE = GENERATOR.integers(5, 30, size=(2, N))


@pytest.fixture
def load(tmp_path):
    def load(columns, options=None, *, separator=",", others=NOISE, **arguments):
        rows = max(N, *map(len, columns.values()))
        columns = columns | {"other": others[0]}
        columns["y"] = columns.pop("y", others[1])
        frame = pd.DataFrame({name: np.resize(cells, rows) for name, cells in columns.items()})
        frame.to_csv(path := tmp_path / "table.csv", index=False, sep=separator)
        return prepare(read_file(path, ReadOptions(**options or {})), **arguments)

    return load


def said(prepared, text):
    return any(text in notice for notice in prepared.notices)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_grouped_numbers_are_read_back(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert read_number(text, marks[1])[0] == cents / 100


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["12.5%", "7 %", "0"], [0.125, 0.07, 0]),
        (["$1,200.50", "-$3", "($4.00)", "5"], [1200.5, -3, -4, 5]),
        (["1.200,5 €", "−3 €"], [1200.5, -3]),
        (["12 kg", "3.5 kg"], [12, 3.5]),
        (["1,23,456", "1e3", "４．５"], [123456, 1000, 4.5]),
        (["1.5", "?", "NA", "#DIV/0!", "-", "2"], [1.5, *[np.nan] * 4, 2]),
    ],
)
def test_dressed_numbers_are_read_with_a_notice(load, cells, values):
    prepared = load({"x": cells})
    np.testing.assert_array_equal(prepared.frame["x"].iloc[: len(values)], values)
    assert said(prepared, "In 'x', read")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("oops", "'oops' is not a number.*--missing 'oops'"),
        ("<LOD", "is not a number.*a limit like <0.5"),
        ("1,5", "decimal point"),
        ("5%", "sign or unit"),
        ("5 kg", "sign or unit"),
        ("inf", "infinite"),
    ],
)
@pytest.mark.parametrize("row", [0, 7, N - 1])
@pytest.mark.parametrize("name", ["x", "y"])
def test_a_stray_cell_is_reported_by_its_line(load, name, row, cell, message):
    cells = NOISE[1].astype(object)
    cells[row] = cell
    with pytest.raises(InputError, match=f"line {row + 2}, column '{name}'.*{message}"):
        load({name: cells})


def test_declared_words_and_codes_are_missing(load):
    cells = [*NOISE[1][:-3], "oops", "-999", "-999.0"]
    assert load({"x": cells}, {"missing": ["oops", "-999"]}).frame["x"].isna().sum() == 3
    assert said(load({"x": cells}, {"missing": ["oops"]}), "--missing=-999")


def test_codes_with_a_common_word_are_categories_with_a_notice(load):
    prepared = load({"rooms": ["1", "2", "3", "4+"]})
    assert prepared.frame["rooms"].iloc[3] == "4+"
    assert said(prepared, "'4+' on line 5")


@pytest.mark.parametrize(("cell", "separator"), [("1,234", ","), ("1,234", "\t"), ("1.234", ";")])
def test_three_digits_after_a_mark_need_evidence_or_the_option(load, cell, separator):
    table = {"columns": {"x": [cell, "987"]}, "separator": separator, "others": WHOLE}
    with pytest.raises(InputError, match=r"line 2, column 'x'.*--decimal"):
        load(**table)
    for mark in ".,":
        value = load(**table, options={"decimal": mark}).frame["x"].iloc[0]
        assert value == (1.234 if mark in cell else 1234)


@pytest.mark.parametrize(
    "cell",
    [
        "2024/3/14 13:05",
        "14.03.2024 13:05:00",
        "14-Mar-24 1:05 PM",
        "March 14th, 2024 13:05",
        "Thu, 14 Mar 2024 13:05:00 GMT",
        "2024-03-14T11:35:00-01:30",
    ],
)
def test_forms_of_one_moment(cell):
    assert read_dates(np.array([cell], object), "day-first")[0] == pd.Timestamp("2024-03-14 13:05")


def test_ambiguous_dates_need_evidence_or_the_option(load):
    dates = {"day": ["01/02/2024", "03/04/2024"]}
    with pytest.raises(InputError, match=r"line 2, column 'day'.*--dates"):
        load(dates)
    assert load(dates, {"dates": "day-first"}).frame["day"].iloc[0].month == 2
    assert load(dates | {"end": ["12/31/2024", "1/1/2025"]}).frame["day"].iloc[0].month == 1
    assert "day" not in load(dates, drop=["DAY"]).frame
    with pytest.raises(InputError, match=r"line 61.*not a date"):
        load({"day": ["2024-02-28"] * 59 + ["2024-02-30"]})


def test_spellings_of_one_category_are_merged_unless_it_is_kept(load):
    cells = ["Café Noir", "Café Noir", "café  noir", "Cafe\u0301\u00a0Noir.", "Tea"]
    prepared = load({"x": cells, "y": ["TRUE", "TRUE", "yes", "False", "False", "0"]})
    assert set(prepared.frame["x"]) == {"Café Noir", "Tea"}
    assert prepared.y[:6].tolist() == ["TRUE"] * 3 + ["False"] * 3
    assert said(prepared, "In 'x', merged")
    assert load({"x": ["AA", "Aa", "aa"]}, keep=["x"]).frame["x"].nunique() == 3


@pytest.mark.parametrize(
    ("labels", "x", "missing", "classes"),
    [
        (["NA", "None"], [1.5, "NA", 2], [], {"NA", "None"}),
        (["NA", "EU", "AS"], [1.5, "NA", 2], [], {"NA", "EU", "AS"}),
        (["None", "mild", "severe"], [1.5, 2], [], {"None", "mild", "severe"}),
        (["cat", "dog", "NA"], [1.5, 2], [], {"cat", "dog", "NA"}),
        (["cat", "dog", "NA"], [1.5, "NA", 2], [], {"cat", "dog"}),
        (["cat", "dog"] * 14 + ["NA", "?"], [1.5, 2], [], {"cat", "dog"}),
        (["cat", "dog"] * 14 + ["NA"], [1.5, 2], [""], {"cat", "dog", "NA"}),
        (["cat", "dog", "None"], [1.5, 2], ["none"], {"cat", "dog"}),
    ],
)
def test_na_and_none_are_labels_or_missing_and_never_silently(load, labels, x, missing, classes):
    prepared = load({"x": x, "y": labels}, {"missing": missing})
    assert set(prepared.y) == classes
    assert said(prepared, "In 'y'")


SHUFFLED = GENERATOR.permutation(N) + 1
THINNED = GENERATOR.permutation(3 * N)[:N]
SPREAD = GENERATOR.choice(np.arange(2000, 6000), N, replace=False)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("anything", SHUFFLED),
        ("lfd", np.delete(np.arange(1, N + 6), [0, 4, 9, 30, 31])),
        ("", THINNED),
        ("Unnamed: 0", THINNED),
        ("custid", THINNED + 70_000),
        ("PassengerId", SPREAD),
        ("invoice no.", SPREAD),
        ("name", [f"P-{i}" for i in SHUFFLED]),
    ],
)
def test_row_numbers_and_ids_are_set_aside_and_name_the_rows(load, name, cells):
    prepared = load({name: cells})
    assert list(prepared.frame) == ["other"]
    assert prepared.ids.tolist() == [str(cell) for cell in cells]
    assert prepared.id_name in load({name: cells}, keep=["1"]).frame


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("income", SPREAD),
        ("paid", np.sort(SPREAD)),
        ("Reynolds number", SPREAD),
        ("pulse", SHUFFLED + 50),
        ("year", np.arange(1960, 1960 + N)),
        ("age_days", np.arange(N)),
        ("ID", NOISE[1]),
    ],
)
def test_a_measurement_with_all_different_values_is_used(load, name, cells):
    np.testing.assert_array_equal(load({name: cells}).frame[name], cells)


def test_roles_and_useless_columns(load):
    notes = [f"Seen again on visit {i}" if i % 9 == 0 else "" for i in range(N)]
    columns = {"flat": [0.1], "void": [""], "seen": notes, "site_id": [7, 8, 9], "batch": ["a", ""]}
    prepared = load(
        columns | {"tag": NOISE[1], "u": NOISE[0]},
        groups="batch",
        id_column="tag",
        drop=["u,other"],
    )
    assert list(prepared.frame) == ["seen", "site_id"]
    assert prepared.frame["site_id"].tolist() == ["7", "8", "9"] * 20
    assert set(prepared.set_aside) == {"flat", "void", "batch", "tag", "u", "other"}
    assert len(set(prepared.groups)) == 1 + N // 2
    assert prepared.ids[0] == str(NOISE[1][0])


@pytest.mark.parametrize(
    ("counts", "task"),
    [
        ({3: 4, 4: 20, 5: 90, 6: 80, 7: 25, 8: 3}, "regression"),
        ({0: 90, 1: 50, 2: 30, 3: 12, 4: 6, 5: 2, 7: 1}, "regression"),
        ({10: 30, 20: 30, 50: 30}, "regression"),
        ({0.5: 30, 1: 30, 1.5: 30}, "regression"),
        ({1: 40, 2: 45, 3: 10, 5: 9, 6: 7, 7: 20}, "classification"),
        ({0: 50, 1: 20, 2: 12, 3: 11, 4: 5}, "classification"),
        (dict.fromkeys(range(10), 12), "classification"),
        ({2: 40, 4: 30}, "classification"),
    ],
)
def test_the_task_is_inferred_stated_and_can_be_overridden(load, counts, task):
    columns = {"y": np.repeat(list(counts), list(counts.values()))}
    prepared = load(columns)
    assert prepared.task == task
    assert task in prepared.task_reason
    np.testing.assert_array_equal(load(columns, task="regression").y, columns["y"])
    assert load(columns, task="classification").y.tolist() == [str(y) for y in columns["y"]]


def test_rows_without_a_target_are_skipped(load):
    prepared = load({"y": [1, "1.0", "?", 2, "", 2]})
    assert prepared.lines[:4].tolist() == [2, 3, 5, 7]
    assert prepared.y[:4].tolist() == ["1", "1", "2", "2"]
    assert said(prepared, "Skipped 20 row(s)")


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"y": ["a", "b"]}, {"task": "regression"}, "regression needs numbers"),
        ({"y": [f"P-{i}" for i in range(N)]}, {}, "free text or names"),
        ({"y": ["2024-01-01", "2024-01-02"]}, {}, "holds dates"),
        (
            {"y": np.arange(101)},
            {"task": "classification"},
            "101 classes in 'y', and the limit is 100",
        ),
        ({"x": np.arange(1001)}, {"categorical": ["x"]}, "1,001 categories in 'x', and the limit"),
        ({"y": [""]}, {}, "too few rows: 0"),
        ({"x": [1, 2]}, {"target": "x", "drop": ["x"]}, "cannot be the target"),
        ({"x": [1, 2]}, {"task": "ranking"}, "Unknown --task"),
    ],
)
def test_a_bad_choice_is_refused(load, columns, arguments, message):
    with pytest.raises(InputError, match=message):
        load(columns, **arguments)


@pytest.mark.parametrize(
    ("cells", "arguments", "classes", "notice"),
    [
        (["1.10", "1.1", "01"], {"task": "classification"}, {"1.10", "1.1", "01"}, None),
        (["1", "1.0", "2"], {"task": "classification"}, {"1", "2"}, "merged '1.0' as '1'"),
        (["1", "1.0", "2"], {"keep": ["y"]}, {"1", "1.0", "2"}, None),
        (["0.5", "0.50", "2"], {}, {"0.5", "2"}, "merged '0.50' as '0.5'"),
    ],
)
def test_classes_that_are_equal_as_numbers(load, cells, arguments, classes, notice):
    prepared = load({"y": cells}, **arguments)
    assert set(prepared.y) == classes
    assert said(prepared, notice or "merged") == bool(notice)
