from dataclasses import replace

import numpy as np
import pytest

from stablegd import InputError
from stablegd.apps.analyse.dataset import as_dataset
from stablegd.tables.options import ReadOptions
from stablegd.tables.reading import example_table, read_file
from stablegd.tables.task import prepare


def encode(table):
    data = as_dataset(table, table.y, table.task, groups=False, times=False, neighbours=2)[0]
    return replace(data, notices=table.notices + data.notices)


def load(tmp_path, content, target=None):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return encode(prepare(read_file(path, ReadOptions()), target=target))


def csv_text(**columns):
    rows = zip(*columns.values(), strict=True)
    return "\n".join(",".join(map(str, row)) for row in [columns, *rows]) + "\n"


X = [3.5, 1, 4, 1.5, 5, 9, 2, 6, 5.5, 3, 8, 7]
Y = [2, 7, 1, 8, 2.5, 8.5, 1.5, 9, 3, 4, 5, 6]


def test_numbers_are_standardised_and_a_constant_is_appended(tmp_path):
    data = load(tmp_path, csv_text(a=X, b=Y[::-1], y=Y))
    raw = np.array([X, Y[::-1]]).T
    np.testing.assert_allclose(data.inputs[:, :2], (raw - raw.mean(0)) / raw.std(0) / np.sqrt(2))
    np.testing.assert_array_equal(data.inputs[:, 2], 0.5)
    np.testing.assert_allclose(data.target.in_units(data.target.values[:, 0]), Y)
    assert data.target.values.std() == pytest.approx(1)
    assert (data.features, data.notices, data.task) == (["a", "b"], [], "regression")


def test_a_constant_column_is_set_aside_and_tiny_and_huge_ones_are_scaled(tmp_path):
    tiny, huge = [x * 1e-12 for x in X], [x * 1e300 for x in X]
    data = load(tmp_path, csv_text(flat=[0.1] * 12, tiny=tiny, huge=huge, y=Y))
    assert data.features == ["tiny", "huge"]
    np.testing.assert_allclose(data.columns.T, [(X - np.mean(X)) / np.std(X)] * 2)
    assert "'flat' aside: it is constant" in data.notices[0]


def test_text_becomes_indicators_and_missing_numbers_the_median(tmp_path):
    data = load(tmp_path, csv_text(kind=["u", "v", ""] * 4, a=["NA", *X[1:]], y=Y))
    np.testing.assert_allclose(data.columns[:3, :3] + 1 / 3, np.eye(3)[[1, 2, 0]], atol=1e-15)
    filled = np.array([np.median(X[1:]), *X[1:]])
    np.testing.assert_allclose(data.columns[:, 3], (filled - filled.mean()) / filled.std())
    assert len(data.notices) == 3


def test_names_that_identify_rows_are_set_aside(tmp_path):
    data = load(tmp_path, csv_text(name=[f"row-{i}" for i in range(12)], a=X, y=Y))
    assert data.features == ["a"]


def test_rows_without_a_target_are_skipped_with_a_notice(tmp_path):
    data = load(tmp_path, csv_text(a=X, y=[*Y[:3], "NaN", *Y[4:]]))
    assert len(data.columns) == 11
    assert "line(s) 5" in data.notices[-1]


@pytest.mark.parametrize("labels", [("no", "yes"), ("0", "1"), ("2", "10"), ("False", "True")])
def test_two_values_are_classes_and_keep_their_spelling(tmp_path, labels):
    target = load(tmp_path, csv_text(Y=labels * 6, a=X), target="y").target
    assert tuple(target.classes) == labels
    np.testing.assert_array_equal(target.values[:, 0], [-1, 1] * 6)


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(tmp_path):
    text = csv_text(a=X, y=Y)
    clean, messy = load(tmp_path, text), load(tmp_path, "\ufeff" + text.replace("\n", "\r\n\r\n"))
    assert messy.features == clean.features
    np.testing.assert_array_equal(messy.inputs, clean.inputs)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,y\n1,2\n3,4\n", "too few rows: 2.*at least 10"),
        (csv_text(a=[*X[:4], "oops", *X[5:]], y=Y), "line 6, column 'a': 'oops' is not a number"),
        (csv_text(a=X, y=[*Y[:11], "inf"]), "line 13, column 'y': 'inf' is infinite"),
        (csv_text(a=X, y=[1] * 12), "'y' is constant"),
        (csv_text(a=[1] * 12, y=Y), "no usable input"),
        (csv_text(a=X, y=["p", "q", "r"] * 4), "3 classes"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_a_misspelt_target_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'strength'"):
        load(tmp_path, csv_text(a=X, strength=Y), target="strenght")


@pytest.mark.parametrize(
    ("name", "shape", "task"),
    [("diabetes", (442, 10), "regression"), ("breast-cancer", (569, 30), "classification")],
)
def test_examples(name, shape, task):
    data = encode(prepare(example_table(name)))
    assert (data.columns.shape, data.task) == (shape, task)
