"""The reader loses no information to a name or a spelling, and long files read as short ones do."""

import warnings

import numpy as np
import pandas as pd
import pytest

import stablegd as sg
from stablegd.base import memory
from stablegd.tables import delimited, regular

GENERATOR = np.random.default_rng(0)
N = 60
X, Y = GENERATOR.uniform(1, 9, (2, N)).round(2)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        if isinstance(content, dict):
            content = pd.DataFrame(content | {"x": X, "y": Y}).to_csv(index=False)
        (path := tmp_path / "table").write_bytes(getattr(content, "encode", lambda: content)())
        with warnings.catch_warnings(record=True, action="always") as caught:
            frame = sg.read_table(path, **options)
        return frame, " ".join(str(warning.message) for warning in caught)

    return read


@pytest.mark.parametrize(
    ("counts", "levels"),
    [
        ({"AA": 20, "Aa": 20, "aa": 20}, 3),
        ({"AA": 38, "Aa": 20, "aa": 2}, 3),
        ({"AABB": 20, "AaBb": 20, "aabb": 20}, 3),
        ({"CO": 30, "Co": 30}, 2),
        ({"mPa": 30, "MPa": 30}, 2),
        ({"AA": 29, "aa": 1, "BB": 30}, 2),
        ({"Male": 15, "male": 15, "FEMALE": 15, "female": 15}, 2),
        ({"no": 15, "NO": 15, "yes": 30}, 2),
    ],
    ids=str,
)
def test_case_is_kept_where_it_may_be_the_information(read, counts, levels):
    cells = np.repeat(list(counts), list(counts.values()))
    assert read({"kind": cells})[0]["kind"].nunique() == levels


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("NO", GENERATOR.choice(400, N, replace=False)),
        ("index", GENERATOR.choice(400, N, replace=False)),
        ("at", [f"00:{minute:02}" for minute in range(N)]),
        ("notes", np.resize(["seen by nurse", "seen by doctor"], N)),
    ],
)
def test_a_name_alone_sets_nothing_aside(read, name, cells):
    assert name in read({name: cells})[0]


def test_a_column_that_counts_the_rows_is_still_set_aside(read):
    assert "NO" not in read({"NO": 3 * np.arange(N)})[0]


@pytest.mark.parametrize(
    ("cells", "amounts"),
    [
        (["$6.1 million", "532000"], [6_100_000, 532_000]),
        (["$6.1M", "$850K"], [6_100_000, 850_000]),
        (["€2bn", "€40m", "€900"], [2e9, 4e7, 900]),
        (["1.5 million", "700 thousand"], [1_500_000, 700_000]),
    ],
)
def test_amounts_of_money_have_their_scale(read, cells, amounts):
    assert read({"price": np.resize(cells, N)})[0]["price"].tolist() == [*np.resize(amounts, N)]


def test_a_letter_with_no_currency_is_no_scale(read):
    assert set(read({"room": np.resize(["4B", "2K", "7M"], N)})[0]["room"]) == {"4B", "2K", "7M"}


def test_a_header_of_numbers_beside_a_name_is_told_by_the_target(read):
    rows = "".join(f"{'ab'[i % 2]},{i % 4},{i % 3},{i % 5},{i % 7}\n" for i in range(N))
    frame, _ = read("team,0,1,2,3\n" + rows, target="3")
    assert (list(frame), len(frame)) == (["team", "0", "1", "2", "3"], N)


@pytest.mark.parametrize("code", [-999, -9900, -7999, -99.99])
def test_a_code_for_a_gap_is_pointed_out(read, code):
    column = {"depth": np.where(np.arange(N) % 3, 40 * X, code)}
    assert f"--missing={code}" in read(column)[1]
    assert read(column, missing=[str(code)])[0]["depth"].isna().sum() == N / 3


def test_a_common_value_among_the_others_is_no_code(read):
    assert read({"gain": np.where(np.arange(N) % 3, 10 * X - 50, -40)})[1] == ""


ROWS = [f"site{i % 2},{x},{y},{i % 3}\n" for i, (x, y) in enumerate(zip(X, Y, strict=True))]
HEADER = "site,x,y,k\n"


@pytest.mark.parametrize(
    ("lines", "rows", "skipped"),
    [
        ([HEADER, "5s,15s,20d,4n\n", *ROWS], N, 2),
        ([HEADER, *ROWS[:9], "probe changed here\n", *ROWS[9:]], N, 11),
        (["# a note on the data\n"] * 68 + [HEADER, *ROWS[:4]], 4, 1),
    ],
)
def test_lines_that_are_no_data_are_skipped_and_named(read, lines, rows, skipped):
    frame, said = read("".join(lines))
    assert frame["x"].tolist() == X[:rows].tolist()
    assert f"Skipped line(s) {skipped}" in said


def test_a_compact_date_with_a_time_is_a_date(read):
    moments = pd.date_range("2021-08-05 14:12", periods=N, freq="37h")
    assert read({"at": moments.strftime("%Y%m%d %H:%M:%S")})[0]["at"].tolist() == list(moments)


def test_stata_and_spss_files_are_to_be_saved_as_csv(read, tmp_path):
    for version in (114, 118):
        pd.DataFrame({"x": X}).to_stata(tmp_path / "stata", version=version)
        for content in ((tmp_path / "stata").read_bytes(), b"$FL2@(#) SPSS DATA FILE"):
            with pytest.raises(sg.InputError, match="Save it as CSV"):
                read(content)


def test_marks_can_be_given_by_name(read):
    frame, _ = read("a;b\n1,234;2\n2,345;5\n", decimal="comma", separator="semicolon")
    assert frame["a"].tolist() == [1.234, 2.345]


def test_parquet_that_would_not_fit_is_refused_by_name(read, monkeypatch):
    content = pd.DataFrame({"text": ["a" * 2000, "b" * 2000] * 5000}).to_parquet()
    monkeypatch.setattr(memory, "available_bytes", lambda: 100e6)
    with pytest.raises(sg.TooLargeError, match="Reading table"):
        read(content)


def long_file(generator):
    """Some kinds of column, in one of several dialects, and perhaps with a flaw somewhere."""
    n, pick = 300, generator.choice
    columns = {
        "real": generator.normal(size=n).round(4),
        "small": generator.normal(size=n) / 1e6,
        "count": generator.integers(0, 9, n),
        "gaps": np.where(generator.random(n) < 0.2, np.nan, generator.normal(size=n).round(2)),
        "code": pick(["007", "012", "150"], n),
        "word": pick(["red", "dark, blue", "NA"], n),
        "flag": generator.random(n) < 0.5,
        "day": pd.date_range("2020", periods=n),
        "row": np.arange(n),
        "depth": np.where(generator.random(n) < 0.2, -999, generator.uniform(1, 9, n).round(1)),
    }
    names = [*pick(list(columns), 6, replace=False)]
    sep, decimal = [",.", ";,", "\t.", ";."][pick(4)]
    frame = pd.DataFrame(columns)[names]
    lines = frame.to_csv(index=False, sep=sep, decimal=decimal).splitlines()
    flaws = ["", lines[0], "# a note", sep * 5, lines[5].rpartition(sep)[0], lines[5] + sep + "1"]
    if generator.random() < 0.4:
        lines.insert(pick(np.arange(2, n)), pick(flaws))
    return (
        "A title\n\n" * pick(2) + "\n".join(lines) + "\nSource: the lab" * pick(2) + "\n" * pick(3)
    )


def test_pandas_and_our_own_loop_read_a_long_file_alike(read, monkeypatch):
    monkeypatch.setattr(regular, "_HEAD", 1000)
    monkeypatch.setattr(regular, "_FOOT", 300)
    fast = []

    def outcome(text, parser):
        monkeypatch.setattr(delimited, "read_regular", parser)
        try:
            return read(text)
        except sg.InputError as error:
            return pd.DataFrame(), str(error)

    def counted(*arguments):
        fast.append(regular.read_regular(*arguments))
        return fast[-1]

    for seed in range(40):
        text = long_file(np.random.default_rng(seed))
        (ours, said), (theirs, told) = outcome(text, lambda *_: False), outcome(text, counted)
        pd.testing.assert_frame_equal(theirs, ours, check_index_type=False, rtol=1e-14)
        assert told == said
    assert sum(fast) > 20
