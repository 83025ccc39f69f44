"""Each way of writing a table gives the table that was written, or a message with the remedy."""

import csv
import io
import json
from dataclasses import asdict
from datetime import date, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest

from stablegd import InputError
from stablegd.tables.options import ReadOptions, TrainingSchema
from stablegd.tables.reading import read_file
from stablegd.tables.table import LIMITS
from stablegd.tables.task import new_rows, prepare

GENERATOR = np.random.default_rng(0)
TRUTH = pd.DataFrame(
    {
        "site": ["Zürich", "São Paulo, SP", "Oslo"] * 5,
        "day": [date(2024, 1, 2) + timedelta(17 * i) for i in range(15)],
        "mass": GENERATOR.normal(0, 5, 15).round(2),
        "price": GENERATOR.integers(900, 9000, 15),
        "yield": GENERATOR.uniform(0, 2, 15).round(3),
    }
)
NAMES, ROWS = list(TRUTH), TRUTH.astype(object).to_numpy().tolist()
KINDS = {"site": "text", "day": "date", "mass": "number", "price": "number"}


def written(rows=(NAMES, *ROWS), separator=",", cell=str, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", **dialect)
    writer.writerows([cell(value) for value in row] for row in rows)
    return text.getvalue()


def german(value):
    if isinstance(value, date):
        return f"{value:%d.%m.%Y}"
    return value if isinstance(value, str) else f"{value:,}".translate(str.maketrans(",.", ".,"))


def american(value):
    if isinstance(value, date):
        return f"{value.month}/{value.day}/{value:%y}"
    return f"${value:,}" if isinstance(value, int) else value


@pytest.fixture
def read(tmp_path):
    def read(content, schema=None, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_file(path, ReadOptions(**options), schema)

    return read


def assert_inputs(frame, rows=slice(None)):
    truth = TRUTH[rows]
    assert frame.iloc[:, 0].tolist() == truth["site"].tolist()
    assert frame.iloc[:, 1].dt.date.tolist() == truth["day"].tolist()
    np.testing.assert_array_equal(frame.iloc[:, 2:], truth[["mass", "price"]])


def assert_truth(table, first_line, names=NAMES):
    prepared = prepare(table)
    assert [*prepared.frame, prepared.target_name] == names
    assert_inputs(prepared.frame)
    np.testing.assert_array_equal(prepared.y, TRUTH["yield"])
    assert prepared.lines[0] == first_line
    return prepared


CLEAN = written()
TOTALS = [TRUTH[name].sum().round(3) for name in NAMES[2:]]
FORMS = {
    "clean": (CLEAN, 2),
    "tabs": (written(separator="\t"), 2),
    "bars": (written(separator="|"), 2),
    "padded": (
        written(separator="\t").replace("São Paulo, SP", '"São Paulo, SP"').replace("\t", ",  "),
        2,
    ),
    "runs of spaces": (written(separator=" ").replace(" ", "   "), 2),
    "all quoted": (written(quoting=csv.QUOTE_ALL), 2),
    "single quotes": (written(quotechar="'"), 2),
    "german": (written(separator=";", cell=german), 2),
    "german with tabs": (written(separator="\t", cell=german), 2),
    "german with commas": (written(cell=german), 2),
    "american": (written(cell=american), 2),
    "declared separator": ("sep=^\n" + written(separator="^"), 3),
    "trailing separators": (CLEAN.replace("\n", ",,\n"), 2),
    "trailing on rows only": (written([NAMES, *([*row, ""] for row in ROWS)]), 2),
    "mark and crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n"), 2),
    "carriage returns": (CLEAN.replace("\n", "\r"), 2),
    "empty rows": (CLEAN.replace("\n", "\n\n,,,,\n"), 4),
    "utf-16": (CLEAN.encode("utf-16"), 2),
    "utf-16 unmarked": (CLEAN.encode("utf-16-be"), 2),
    "windows": (CLEAN.encode("cp1252"), 2),
    "title": ('"Field" survey, spring\n\n' + CLEAN, 4),
    "padded title": ("Field survey,,,,\nOperator,Ann,,,\nSamples,15,,,\n" + CLEAN, 5),
    "grouped names": ("Where,,Measured,,Result\n" + CLEAN, 3),
    "comments": ("# one, two\n# a, b, c, d, e\n" + CLEAN.replace("\nOslo", "\n# ok\nOslo"), 4),
    "commented header": ("# " + CLEAN, 2),
    "commented header and spaces": ("# " + written(separator=" "), 2),
    "units": (written([NAMES, ["", "", "kg", "EUR", "t/ha"], *ROWS]), 3),
    "repeated header": (written([NAMES, *ROWS[:7], NAMES, *ROWS[7:]]), 2),
    "total": (written([NAMES, *ROWS, ["Total", "", *TOTALS]]), 2),
    "bare total": (written([NAMES, *ROWS, ["", "", *TOTALS]]), 2),
    "footnotes": (CLEAN + "\nSource: our own work,,,,\n(15 rows)\n", 2),
    "row names": (written([NAMES, *([i, *row] for i, row in enumerate(ROWS, 1))]), 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_table_and_its_lines(read, form):
    content, first_line = FORMS[form]
    assert_truth(read(content), first_line)


@pytest.mark.parametrize("form", ["title", "units", "total", "footnotes", "comments", "windows"])
def test_what_was_skipped_or_guessed_has_a_notice(read, form):
    assert not read(CLEAN).notices
    assert read(FORMS[form][0]).notices


def test_a_line_break_in_a_cell_moves_the_later_lines(read):
    table = read(CLEAN.replace("Zürich", '"Zü\nrich"', 1))
    assert table.lines[:3].tolist() == [2, 4, 5]


@pytest.mark.parametrize("title", ["", "Field survey\n"])
def test_a_file_with_no_header_keeps_its_first_row(read, title):
    names = [f"column {place}" for place in range(1, 6)]
    assert_truth(read(title + written(ROWS)), 1 + bool(title), names)


@pytest.mark.parametrize(
    "names", [["0", "1", "2", "3"], ["400", "410", "420", "protein"], ["a", "2019", "b", "y"]]
)
def test_numbers_can_name_columns(read, names):
    rows = np.random.default_rng(1).normal(size=(12, 4)).round(2)
    assert read(written([names, *rows])).names == names


@pytest.mark.parametrize(
    ("content", "first_row", "rows"),
    [
        ("a b y\n" + "1,5 2,5 3,25\n" * 12, ["1,5", "2,5", "3,25"], 12),
        ("0,1\n1,1\n" * 6, ["0", "1"], 12),
        ("1,2,3\n" + "2,4,9\n" * 11, ["1", "2", "3"], 12),
        (",,y\n" + "2.5,1.5,4\n" * 12, ["2.5", "1.5", "4"], 12),
        ("Operator,Ann\nRows,12\na,b,y\n" + "2.5,1.5,4\n" * 12, ["2.5", "1.5", "4"], 12),
        ("a,b,y\nm,1,s\n" + "2.5,1.5,4\n" * 12, ["2.5", "1.5", "4"], 12),
        ("colour,y\n" + "".join(f"#f{i}a,k{i}\n" for i in range(12)), ["#f0a", "k0"], 12),
    ],
    ids=range(7),
)
def test_no_row_is_lost_or_gained_in_a_narrow_table(read, content, first_row, rows):
    table = read(content)
    assert (table.cells.iloc[0].tolist(), len(table.lines)) == (first_row, rows)


def test_a_table_of_text_alone_is_told_from_its_header(read):
    rows = [["red", "big", "yes"], ["blue", "small", "no"]] * 8
    assert len(read(written(rows)).lines) == 16
    assert read(written([["colour", "size", "sold"], *rows])).names == ["colour", "size", "sold"]


def test_two_columns_below_settings(read):
    rows = [["dose", "effect"], *TRUTH[["mass", "yield"]].to_numpy()]
    for settings in ("Operator,Ann\nSamples,15\n\n", "Operator:,Ann\nSamples:,15\n"):
        table = read(settings + written(rows))
        assert (table.names, len(table.lines)) == (["dose", "effect"], 15)


def test_repeated_and_blank_names_are_made_unique(read):
    table = read(written([["site", "", "x", "x", "y"], *ROWS]))
    assert table.names == ["site", "column 2", "x", "x (2)", "y"]
    assert len(table.notices) == 2


def test_another_script_in_a_windows_encoding(read):
    rows = [["город", "температура"], *[["Москва", 1.5], ["Новосибирск", 2.5]] * 8]
    assert read(written(rows).encode("cp1251")).names == rows[0]
    assert read("łąka,y\n1,2\n".encode("cp1250"), encoding="cp1250").names == ["łąka", "y"]


def test_a_last_row_with_a_real_label_is_no_total(read):
    rows = [["grade", "y"], *[["good", 1.5], ["poor", 2.5]] * 8, ["average", 7]]
    assert len(read(written(rows)).lines) == 17


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_sheet_is_found_behind_a_cover_and_keeps_its_row_numbers(read):
    rows = [[], ["Field survey"], [], *([None, *row] for row in [NAMES, *ROWS])]
    content = workbook(Cover=[["Read me"]], Data=rows, Again=[NAMES, *ROWS])
    assert "--sheet" in assert_truth(read(content), 5).notices[0]
    assert_truth(read(content, sheet="again"), 2)
    with pytest.raises(InputError, match=r"no sheet 'x'.*'Cover'"):
        read(content, sheet="x")


def test_a_sheet_s_own_numbers_keep_their_point_beside_text_with_commas(read):
    rows = ([site, day, german(mass), german(price), y] for site, day, mass, price, y in ROWS)
    assert_truth(read(workbook(Data=[NAMES, *rows])), 2)


def test_a_cell_merged_downwards_fills_its_rows(read):
    book = openpyxl.load_workbook(io.BytesIO(workbook(Data=[NAMES, *ROWS])))
    book.active.merge_cells("A2:A4")
    book.save(content := io.BytesIO())
    assert read(content.getvalue()).text("site")[:5].tolist() == [*["Zürich"] * 4, "São Paulo, SP"]


def test_parquet_with_an_index_and_narrow_types(read):
    assert prepare(read(TRUTH.astype({"mass": "f4"}).to_parquet())).frame["mass"].tolist() == [
        float(np.float32(mass)) for mass in TRUTH["mass"]
    ]
    frame = TRUTH.astype({"site": "category", "price": "int16", "day": "datetime64[ns]"})
    prepared = assert_truth(read(frame.set_axis(GENERATOR.permutation(15)).to_parquet()), 1)
    assert prepared.id_name == "column 1"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("a,y\n", {}, "no rows"),
        (CLEAN + "Oslo,2024-01-01,3\n", {}, "line 17: 3 cell"),
        (CLEAN.replace("Oslo", "Oslo,NO", 1), {}, "line 4: 6 cell"),
        ('a,y\n1,"2\n', {}, "line 2.*quotes"),
        ('a,y\n1,"b\n2,"c"\n3,"d"\n', {}, "line 2.*quotes"),
        ("1,oops,3\n" + "2.5,1.5,4\n" * 12, {}, "--header 1 or --header none"),
        ("oops,3\n" + "2.5,4\n" * 12, {}, "--header 1 or --header none"),
        ("1,5 2,5 3,25\n" * 12, {}, "two ways.*--separator"),
        ("a,b,y\n" + "2,5,1,5,4,5\n" * 12, {}, "line 2: 6 cell"),
        (CLEAN, {"header": 99}, "nothing on line 99"),
        (CLEAN, {"encoding": "klingon"}, "not klingon text.*--encoding"),
        (CLEAN, {"encoding": "ascii"}, "line 2: this is not ascii"),
        (CLEAN, {"sheet": "Data"}, "not a workbook"),
        ('[{"a": 1}]', {}, "JSON"),
        (b"\x1f\x8b\x08\x00\x01", {}, "uncompressed"),
        (workbook(Data=[NAMES, *ROWS])[:900], {}, "not a workbook that can be read"),
        (TRUTH.to_parquet()[:900], {}, "not a Parquet file that can be read"),
        ("1," * LIMITS["columns"] + "1\n", {}, "10,001 columns, and the limit is 10,000"),
        ("1\n" * (LIMITS["rows"] + 1), {}, "2,000,001 rows, and the limit"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_the_header_option_settles_the_first_line(read):
    content = "1,oops,3\n" + "2.5,1.5,4\n" * 12
    assert read(content, header=1).names == ["1", "oops", "3"]
    assert len(read(content, header=0).lines) == 13


def schema_of(table, **arguments):
    return TrainingSchema(**json.loads(json.dumps(asdict(prepare(table, **arguments).schema))))


def test_new_rows_are_matched_by_name(read):
    other = TRUTH[["price", "mass", "day", "site"]].rename(columns=str.upper).assign(note="x")
    other["SITE"] = other["SITE"].str.lower()
    table = read(other.to_csv(index=False), schema_of(read(CLEAN)))
    assert_inputs(new_rows(table, KINDS))
    assert "'oslo' as 'Oslo'" in table.notices[0]
    with pytest.raises(InputError, match="no column 'depth'"):
        new_rows(table, {"depth": "number"})


@pytest.mark.parametrize("rows", [[NAMES[:4], ROWS[0][:4]], [ROWS[0][:4]], [ROWS[0]]])
@pytest.mark.parametrize("style", [{"cell": american}, {"cell": german, "separator": ";"}])
def test_one_ambiguous_row_is_read_as_in_training(read, rows, style):
    schema = schema_of(read(written(**style)))
    assert_inputs(new_rows(read(written(rows, **style), schema), KINDS), slice(1))


def test_rows_with_no_header_skip_the_place_of_the_target(read):
    schema = schema_of(read(written([row[-1], *row[:-1]] for row in ROWS)), target="1")
    table = read(written(row[:-1] for row in ROWS), schema)
    assert_inputs(new_rows(table, {f"column {i}": k for i, k in enumerate(KINDS.values(), 2)}))


def test_one_column_is_not_split_at_its_commas_or_spaces(read):
    training = written([["body mass", "y"], *(row[2::2] for row in ROWS)], ";", german)
    schema = schema_of(read(training))
    for content in ("body mass\n1,5\n2,25\n", "1,5\n2,25\n"):
        frame = new_rows(read(content, schema), {"body mass": "number"})
        assert frame["body mass"].tolist() == [1.5, 2.25]


def test_new_rows_keep_missing_cells_and_unseen_categories(read):
    content = "id,site,day,mass,price\nA,Lima,?,NA,\nB,NA,,,\nC,,,,\n"
    frame = new_rows(read(content, schema_of(read(CLEAN))), KINDS)
    assert frame["site"].tolist() == ["Lima", np.nan, np.nan]
    assert frame.iloc[:, 1:].isna().all(axis=None)
    assert [dtype.kind for dtype in frame.dtypes] == ["O", "M", "f", "f"]


def test_an_empty_row_to_predict_is_a_missing_cell_or_has_a_notice(read):
    schema = schema_of(read(CLEAN))
    table = read('mass\n1.5\n""\n2\n3\n', schema)
    np.testing.assert_array_equal(new_rows(table, {"mass": "number"})["mass"], [1.5, np.nan, 2, 3])
    table = read("mass,price\n1.5,2\n,\n2,3\n", schema)
    assert table.notices == ["Line(s) 3 hold no data, and get no prediction."]
