import csv
import io

import pytest

from stablegd.report.folder import sheet


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1", "-x"])
def test_a_formula_is_written_as_text(text):
    assert cells(sheet([(text, [text])])) == [[f"'{text}"], [f"'{text}"]]


@pytest.mark.parametrize("text", ["-1", "+1", "-1.5", "-1,5", "-2e-3", "-", "+", "NA", 'a,"b"\r=1'])
def test_numbers_and_ordinary_labels_are_unchanged(text):
    assert cells(sheet([("label", [text])])) == [["label"], [text]]


def test_numbers_keep_every_digit_and_an_id_column_keeps_a_name_of_its_own():
    values = [-1.5, 1 / 3, 1e300, 20.0]
    header, *rows = cells(sheet([("line", values)], ("Line", ["007", "b", None, "d"])))
    assert header == ["id_Line", "line"]
    assert [(name, float(x)) for name, x in rows] == list(
        zip(["007", "b", "", "d"], values, strict=True)
    )
