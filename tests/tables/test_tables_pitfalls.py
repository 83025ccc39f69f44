"""Ordinary files that are easy to misread: each gives the right value, or names its line."""

import io
import warnings
from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from commands import QUICK, command, read_csv, refusal
from pyarrow import parquet

import stablegd as sg
from stablegd.estimators.model_file import read_model
from stablegd.tables.options import ReadOptions
from stablegd.tables.reading import read_file
from stablegd.tables.table import LIMITS
from stablegd.tables.task import new_rows, prepare

N = 30
GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.uniform(1, 9, (2, N)).round(2)
PETS = pd.DataFrame({"name": [f"pet{i}" for i in range(N)], "x": X, "y": Y})


@pytest.fixture
def write(tmp_path):
    def write(content):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        path = tmp_path / "table"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def load(write):
    def load(content, target=None, **arguments):
        return prepare(
            read_file(write(content), ReadOptions(target=target)), target=target, **arguments
        )

    return load


def beside(cells, name="c"):
    """The cells at the top of a column, and then repeated."""
    return pd.DataFrame({"x": X, "y": Y}).assign(**{name: np.resize(cells, N)})[
        list(dict.fromkeys([name] * (name != "y") + ["x", "y"]))
    ]


def with_row(place, *row):
    rows = PETS.to_numpy().tolist()
    return pd.DataFrame([*rows[:place], row, *rows[place:]], columns=PETS.columns)


def said(found, *texts):
    return any(all(text in notice for text in texts) for notice in found.notices)


def sheet(rows, far=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if far:
        book.active[far].number_format = "0.00"
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize("name", [None, "patient"])
def test_a_stored_index_names_the_rows_and_is_no_input(load, name):
    frame = pd.DataFrame({"x": GENERATOR.normal(size=900), "y": np.arange(900) // 450})
    frame = frame.sample(frac=0.1, random_state=0).rename_axis(name)
    prepared = load(frame.to_parquet())
    assert list(prepared.frame) == ["x"]
    assert prepared.ids.tolist() == frame.index.astype(str).tolist()
    assert said(prepared, "it is the index")
    assert len(load(frame.to_parquet(), keep=["1"]).frame.columns) == 2


def test_parquet_keeps_its_types(load):
    frame = pd.DataFrame(
        {
            "grade": pd.Categorical(["1", "2", "3"] * 10),
            "size": pd.Categorical([7, None, 9] * 10),
            "raw": [b"a", b"\xff"] * 15,
            "quarter": pd.period_range("2020Q2", periods=N, freq="Q"),
            "zip": ["02116", "10001", None] * 10,
            "took": pd.to_timedelta(X * 100, "h"),
            "when": pd.date_range("2020-01-01", periods=N, tz="Asia/Tokyo"),
            "cost": [Decimal(f"{x:.3f}") for x in X],
            "count": pd.array([4, None, 7] * 10, "Int32"),
            "ok": [True, False] * 15,
            "tags": [[1, 2], [3]] * 15,
            "y": Y,
        }
    )
    found = load(frame.to_parquet()).frame
    assert found["grade"].tolist() == ["1", "2", "3"] * 10
    assert found["size"].cat.categories.tolist() == ["7", "9"]
    assert found["raw"].iloc[0] == "a"
    assert found["quarter"].iloc[0] == pd.Timestamp("2020-04-01")
    assert found["zip"].cat.categories.tolist() == ["02116", "10001"]
    np.testing.assert_allclose(found["took"], X * 360_000)
    assert found["when"].iloc[0] == pd.Timestamp("2019-12-31 15:00")
    np.testing.assert_array_equal(found[["cost", "count"]].T, [X, [4, np.nan, 7] * 10])
    assert found["ok"].tolist() == ["True", "False"] * 15
    assert found["tags"].nunique() == 2


def test_a_sheet_keeps_its_types_and_ignores_a_far_empty_cell(load):
    rows = [
        [date(1947, 3, 1 + i), timedelta(hours=20 + i), time(1, 41, i), x if i else "<2,5", y]
        for i, (x, y) in enumerate(zip(X // 1 + 0.125, Y, strict=True))
    ]
    found = load(sheet([["born", "took", "lap", "x", "y"], *rows], far="XFD1048576")).frame
    assert found.iloc[-1].tolist() == [
        pd.Timestamp("1947-03-30"),
        49 * 3600,
        6089,
        X[-1] // 1 + 0.125,
    ]
    assert found["x"].iloc[0] == 1.25


@pytest.mark.parametrize("label", ["Total", "Insgesamt", ""])
@pytest.mark.parametrize("place", [0, 11, N])
def test_a_row_that_sums_the_others_is_skipped_wherever_it_stands(load, label, place):
    prepared = load(with_row(place, label, X.sum().round(1), Y.sum().round(1)))
    np.testing.assert_array_equal(prepared.y, Y)
    assert said(prepared, f"Skipped line(s) {place + 2} as totals")


@pytest.mark.parametrize("label", ["Subtotal", "Zwischensumme"])
@pytest.mark.parametrize("above", [False, True])
def test_subtotals_and_their_total_are_skipped(load, label, above):
    rows = []
    for block in (PETS[:8], PETS[8:19], PETS[19:]):
        rows += [*block.to_numpy().tolist(), [label, block["x"].sum(), block["y"].sum()]]
    rows.append(["All", X.sum(), Y.sum()])
    prepared = load(pd.DataFrame(rows[::-1] if above else rows, columns=PETS.columns))
    np.testing.assert_array_equal(prepared.y, Y[::-1] if above else Y)


def test_statistics_are_skipped_if_they_follow_from_the_rows(load):
    foot = PETS[["x", "y"]].agg(["mean", "std", "max"]).round(2).set_axis(["Mean", "SD", "Max"])
    np.testing.assert_array_equal(load(pd.concat([PETS, foot.reset_index(names="name")])).y, Y)


@pytest.mark.parametrize("name", ["Max", "Min", "Total"])
def test_a_real_row_named_like_a_total_is_kept(load, name):
    prepared = load(with_row(N, name, 3.3, 4.4))
    assert prepared.y[-1] == 4.4
    assert said(prepared, f"Kept line(s) {N + 2}")


def test_a_category_named_total_is_no_total_even_where_a_row_is_the_mean(load):
    assert (
        len(
            load(
                pd.DataFrame({"c": ["total", "part"] * 15, "y": [2.5, 1, 2.5, 4] * 7 + [2.5] * 2})
            ).y
        )
        == N
    )


def test_the_top_of_a_dilution_series_is_no_total(load):
    assert len(load(pd.DataFrame({"dose": 2.0 ** np.arange(N), "y": Y})).y) == N


@pytest.mark.parametrize(
    ("names", "target"), [(["state", "2020", "2022"], "2022"), (["0", "1", "2", "3"], "2")]
)
def test_a_line_that_holds_the_target_s_name_is_the_header(load, names, target):
    frame = pd.DataFrame(np.sort(GENERATOR.integers(0, 99, (N, len(names)))), columns=names)
    frame = frame.assign(state=PETS["name"])[names]
    np.testing.assert_array_equal(load(frame, target).y, frame[target])


def test_years_as_names_are_not_guessed_and_a_column_s_number_is_no_name(load):
    with pytest.raises(sg.InputError, match="--header 1 or --header none"):
        load(PETS.set_axis(["state", "2020", "2022"], axis=1))
    assert len(load(beside([1, 2, 3]).to_csv(index=False, header=False), "1").y) == N


@pytest.mark.parametrize("second", [",Response,Response", "ID,Open-Ended,Response", "-,-,-"])
def test_a_second_header_line_is_skipped(load, second):
    rows = "".join(f"{i},{'ab'[i % 2]},{'uvw'[i % 3]}\n" for i in range(N))
    prepared = load(f"who,colour,y\n{second}\n{rows}")
    assert (set(prepared.y), len(prepared.y)) == ({"u", "v", "w"}, N)
    assert said(prepared, "Skipped line(s) 2 ")


def test_of_two_rows_of_names_the_target_chooses(load):
    content = "Survey,spring,final\n" + PETS.to_csv(index=False)
    assert said(load(content), "Skipped line(s) 2 ", "--header")
    assert said(load(content, "y"), "Skipped line(s) 1 ")


@pytest.mark.parametrize("units", ["-,-", "-,kg", "(m),(kg)"])
def test_units_do_not_shift_the_rows_to_predict(load, write, units):
    schema = load(beside(Y)).schema
    table = read_file(write(f"c,x\n{units}\n1.5,2\n3,4\n5,6\n"), ReadOptions(), schema)
    assert new_rows(table, {"c": "number"})["c"].to_dict() == {3: 1.5, 4: 3, 5: 5}
    assert said(table, "Skipped line(s) 2 ")


@pytest.mark.parametrize("cell", ["6.1k", "2 M", "1.2 kg"])
@pytest.mark.parametrize("odd_one_is_bare", [False, True])
def test_a_scale_beside_bare_numbers_names_its_line(load, cell, odd_one_is_bare):
    cells = [cell] * (N - 1) + ["850"] if odd_one_is_bare else ["850"] * (N - 1) + [cell]
    with pytest.raises(sg.InputError, match=f"line {N + 1}, column 'c'.*unit"):
        load(beside(cells))


def test_a_scale_that_training_lacked_names_its_line(load, write):
    schema = load(beside(Y)).schema
    table = read_file(write("c,x\n6.1k,2\n7k,3\n"), ReadOptions(), schema)
    with pytest.raises(sg.InputError, match=r"line 2.*training file"):
        new_rows(table, {"c": "number"})


@pytest.mark.parametrize("name", ["c", "y"])
@pytest.mark.parametrize("share", [1, 20])
def test_detection_limits_are_low_or_high_numbers(load, name, share):
    prepared = load(beside([">9", *["<2.0"] * share, *X[share + 1 :]], name))
    values = prepared.y if name == "y" else prepared.frame[name]
    np.testing.assert_array_equal(values, [9, *[1] * share, *X[share + 1 :]])
    assert said(prepared, "'<2.0' on line 3 as 1, half")


@pytest.mark.parametrize(
    "cells",
    [
        ["<=50K", ">50K"],
        ["1", "2", ">2"],
        ["0", "+", "++"],
        ["1:10", "1:40"],
        ["Mark-12", "Mayo-13"],
    ],
)
def test_bands_and_grades_stay_categories(load, cells):
    assert set(load(beside(cells)).frame["c"]) == set(cells)


@pytest.mark.parametrize("mark", ["..", "…", "*", "/", ":"])
def test_a_cell_with_no_letter_or_digit_is_a_missing_number(load, mark):
    prepared = load(beside([1, 2, mark]))
    np.testing.assert_array_equal(prepared.frame["c"], [1, 2, np.nan] * 10)
    assert said(prepared, f"{mark!r} as missing")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1:41:40", "0:00:05.5", "26:00:00"], [6100, 5.5, 93600]),
        (["59:30", "1:02:10", "58.5"], [3570, 3730, 58.5]),
        (["1h 30min", "2m 5s", "1 day, 0:00:01"], [5400, 125, 86401]),
        (["1749-01", "1750-12"], pd.to_datetime(["1749-01-01", "1750-12-01"])),
        (["Jan-24", "Dec-99"], pd.to_datetime(["2024-01-01", "1999-12-01"])),
        (["03/2021", "11/2020"], pd.to_datetime(["2021-03-01", "2020-11-01"])),
        (["03/14/47", "07/04/03"], pd.to_datetime(["1947-03-14", "2003-07-04"])),
    ],
)
def test_durations_months_and_short_years(load, cells, values):
    assert load(beside(cells)).frame["c"].tolist()[: len(cells)] == list(values)


def test_dates_that_run_on_from_today_stay_together_and_name_their_century(load):
    years = date.today().year + np.array([-1, 4])
    prepared = load(beside([f"03/14/{year % 100}" for year in years]))
    assert set(prepared.frame["c"].dt.year) == set(years)
    assert said(prepared, f"to {years[1]}-03-14")


def test_a_target_in_minutes_and_seconds_is_a_quantity(load):
    prepared = load(beside([f"{3 + i % 3}:{7 + i:02}" for i in range(N)], "y"))
    assert (prepared.task, prepared.y[0]) == ("regression", 187)


@pytest.mark.parametrize("cells", [["10001", "02116"], ["2", "1,3"]])
def test_codes_that_look_like_numbers_offer_categorical(load, cells):
    assert said(load(beside(cells)), f"{cells[1]!r} on line 3", "--categorical")
    assert set(load(beside(cells), categorical=["c"]).frame["c"]) == set(cells)


def test_a_label_on_its_block_s_first_row_has_a_notice(load):
    cells = [f"plot {i}" if i % 5 == 0 else "" for i in range(N)]
    assert said(load(beside(cells)), "'c'", "fill it down")
    assert not said(load(beside(["a", "b", "b", ""])), "fill it down")


def test_nul_bytes_and_a_very_long_cell_are_read(load):
    padded = load(beside(["a", "b"]).to_csv(index=False).replace("a,", "a\0\0,"))
    assert set(padded.frame["c"]) == {"a", "b"}
    assert said(padded, "NUL")
    np.testing.assert_array_equal(load(PETS.replace("pet3", "word, " * 25_000)).y, Y)


def test_serial_dates_to_predict_are_named_as_such(load, write):
    schema = load(beside(["2024-01-01", "2024-02-01"])).schema
    with pytest.raises(sg.InputError, match=r"line 2.*serial numbers as dates"):
        new_rows(read_file(write("c,x\n45321,2\n"), ReadOptions(), schema), {"c": "date"})


def test_fit_names_a_wild_cell_s_line_and_its_model_keeps_the_century(write, tmp_path, capsys):
    frame = beside([f"2047-03-{1 + i:02}" for i in range(N)])
    frame.loc[4, "x"] *= 1000
    assert command("fit", write(frame), "--out", tmp_path, *QUICK) == 0
    assert "on line 6, far beyond" in capsys.readouterr().out
    assert read_csv(tmp_path / "rows.csv")["line"][4] == "6"
    schema = read_model(tmp_path / "model.stablegd")[1][0][0]
    found = new_rows(read_file(write("c,x\n03/14/47,2\n"), ReadOptions(), schema), {"c": "date"})
    assert found["c"].tolist() == [pd.Timestamp("2047-03-14")]


@pytest.mark.parametrize("kind", ["text", "list"])
def test_a_small_parquet_file_that_unpacks_to_gigabytes_is_refused(write, kind, monkeypatch):
    monkeypatch.setitem(LIMITS, "MB", 50)
    repeated = pa.DictionaryArray.from_arrays(np.zeros(9000, np.int32), ["x" * 10**6])
    column = repeated if kind == "text" else pa.ListArray.from_arrays(np.arange(9001), repeated)
    parquet.write_table(pa.table({"c": column}), content := io.BytesIO(), store_schema=False)
    assert len(content.getvalue()) < 200_000
    with pytest.raises(sg.InputError, match=r"table has at least .* MB once unpacked"):
        sg.read_table(write(content.getvalue()))


@pytest.mark.parametrize("form", ["to_csv", "to_parquet"])
def test_too_many_training_rows_are_refused_before_they_are_read(write, tmp_path, capsys, form):
    content = getattr(pd.DataFrame({"x": np.arange(300_000) % 7, "y": 1}), form)(index=False)
    # Reading as far as the last line would find another fault.
    path = write(content + "1,2,3" if form == "to_csv" else content)
    line = refusal(capsys, "fit", path, "--out", tmp_path / "out")
    assert "table has at least 300,00" in line
    assert "the limit is 200,000" in line


def test_a_value_far_out_in_a_sheet_is_refused_before_the_sheet_is_laid_out(write):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["BZ1048576"] = "x"
    book.save(content := io.BytesIO())
    with pytest.raises(sg.InputError, match="81,788,928 cells as far as its farthest value"):
        sg.read_table(write(content.getvalue()))


def test_the_header_option_reaches_past_a_long_preamble(write):
    path = write("words, and more words\n" * 499 + beside(Y).to_csv(index=False, sep=";"))
    assert read_file(path, ReadOptions(header=500)).cells.shape == (N, 3)


def test_the_limit_counts_rows_of_data_alone(write, monkeypatch):
    monkeypatch.setitem(LIMITS, "rows", 500)
    top, row = "Survey\n\nnote,x\n(text),(m)\n", '"two\nlines",2.5\n,\n'
    assert len(read_file(write(top + row * 500), ReadOptions()).lines) == 500
    with pytest.raises(sg.InputError, match="501 rows, and the limit is 500"):
        read_file(write(top + row * 501), ReadOptions())


def test_python_users_get_what_the_commands_get(load, write):
    frame = beside(["1,5 kg", "<2 kg"]).assign(name=PETS["name"], kind=["a", "B", "b"] * 10)
    content = "Survey\n" + frame.to_csv(index=False, sep=";", decimal=",")
    with pytest.warns(sg.DataWarning) as caught:
        found = sg.read_table(write(content), target="y")
    prepared = load(content, "y")
    pd.testing.assert_frame_equal(found.drop(columns="y"), prepared.frame)
    assert found["y"].to_dict() == dict(enumerate(Y, 3))
    assert sorted(str(warning.message) for warning in caught) == sorted(prepared.notices)
    with warnings.catch_warnings(action="error"):
        found = sg.read_table(str(write(PETS)), keep=["name"], separator=",")
    assert found["name"].tolist() == PETS["name"].tolist()
