import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_fits import mixed

from stablegd import DataWarning, ExtrapolationWarning, InputError
from stablegd.base.weighted import weighted_median
from stablegd.estimators.encoding.encoder import Encoder, TextEncoder


def fit(columns, weights=None):
    frame = pd.DataFrame(columns)
    return Encoder.fit(frame, np.ones(len(frame)) if weights is None else weights)


def cautions(encoder):
    return [str(notice) for notice in encoder.notices if isinstance(notice, DataWarning)]


def inputs(columns, **options):
    return fit(columns, **options).transform(pd.DataFrame(columns)).inputs


def test_numbers_are_standardised_and_indicators_only_centred():
    x, text = np.array([1.0, 2, 4, 8, 16, 32]), np.array(list("aabbbb"))
    indicators = 1.0 * (text[:, None] == np.array(["a", "b"]))
    plain = np.column_stack([(x - x.mean()) / x.std(), indicators - indicators.mean(axis=0)])
    expected = np.column_stack([plain / np.sqrt(plain.var(axis=0).sum()), np.full(6, 0.5)])
    assert_allclose(inputs({"x": x, "text": text}), expected, atol=1e-14)


def test_weighted_training_rows_are_centred_with_a_mean_squared_norm_of_one():
    frame, weights = mixed()[0], np.random.default_rng(0).random(60)
    encoded = inputs(frame, weights=weights)[:, :-1]
    assert_allclose(np.average(encoded, axis=0, weights=weights), 0, atol=1e-12)
    assert np.average((encoded**2).sum(axis=1), weights=weights) == pytest.approx(1)


def test_every_column_is_described_and_the_used_ones_have_blocks():
    encoder = fit(mixed()[0])
    assert encoder.kinds == {"size": "number", "colour": "text", "day": "date", "coated": "number"}
    assert list(encoder.blocks.values()) == [slice(0, 2), slice(2, 5), slice(5, 6), slice(6, 7)]
    assert encoder.descriptions["site"] == "Set aside: it is constant."
    assert "9 missing cell(s) with the median, and marked" in encoder.descriptions["size"]
    assert cautions(encoder) == []


@pytest.mark.parametrize("seed", range(5))
def test_whole_weights_equal_repeated_rows(seed):
    frame, weights = mixed(30, seed)[0], np.random.default_rng(seed).integers(0, 4, 30)
    repeated = frame.loc[frame.index.repeat(weights)].sample(frac=1, random_state=0)
    assert fit(frame, weights).columns == fit(repeated).columns
    values = np.random.default_rng(seed).normal(size=30)
    for scale in (1, 0.1):
        assert weighted_median(values, scale * weights) == np.median(values.repeat(weights))


def test_a_constant_is_set_aside_despite_rounding_and_a_tiny_column_is_scaled():
    tiny = np.array([1e-12, 2e-12, 3e-12])
    columns = {"same": [0.1] * 3, "rounded": [0.3, 0.1 + 0.2, 0.3], "tiny": tiny, "none": None}
    assert np.std(columns["same"]) > 0
    assert list(fit(columns).kinds) == ["tiny"]
    assert_allclose(inputs(columns)[:, 0], np.sqrt(1.5) * np.array([-1, 0, 1]), atol=1e-12)


def test_a_few_missing_cells_get_the_median_and_no_indicator():
    assert_allclose(inputs({"x": [1, 2, np.nan, 10]}), inputs({"x": [1, 2, 2, 10]}))


def test_a_column_that_is_constant_where_present_keeps_its_indicator():
    assert_allclose(inputs({"x": [7.0] * 5 + [np.nan] * 5})[:, 0], [-1] * 5 + [1] * 5)


DAYS = pd.Series(pd.to_datetime(["2020-01-01", "2020-01-02", None, "2020-01-04", "2020-01-01"]))


@pytest.mark.parametrize(
    "column",
    [
        pd.array([0, 1, None, 3, 0], "Int64"),
        pd.array([0, 1, None, 3, 0], "Float32"),
        pd.Series([False, Decimal(1), pd.NA, np.int8(3), 0.0], dtype=object),
        DAYS,
        DAYS.astype("datetime64[s]").dt.tz_localize("Asia/Tokyo"),
        DAYS.dt.to_period("D"),
        DAYS.dt.date,
        DAYS - DAYS[0],
        DAYS.dt.strftime("%Y-%m-%d"),
        DAYS.dt.strftime(" %Y-%m-%d %H:%M ").fillna(""),
        pd.Series(
            [
                "2020-01-01T09:00+09:00",
                datetime.date(2020, 1, 2),
                None,
                "2020-01-04T00:00Z",
                "2020-01-01",
            ]
        ),
    ],
    ids=lambda column: str(column.dtype),
)
def test_quantities_of_every_dtype_agree(column):
    assert_allclose(inputs({"x": column}), inputs({"x": [0, 1, np.nan, 3, 0]}), atol=1e-9)


def test_booleans_are_zero_and_one():
    expected = inputs({"x": [1, 0, np.nan, 1]})
    assert_array_equal(inputs({"x": pd.array([True, False, None, True], "boolean")}), expected)


def test_dates_outside_the_nanosecond_range_are_read():
    days = [datetime.date(1500, 1, day) for day in (1, 2, 4)]
    assert_allclose(inputs({"x": days}), inputs({"x": [1, 2, 4]}), atol=1e-9)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_texts_of_every_dtype_agree_and_missing_is_a_category(dtype):
    encoder = fit({"x": pd.Series(["NA", "None", None] * 2, dtype=dtype)})
    assert encoder.columns["x"].categories == ("", "NA", "None")


def test_numeric_categories_match_whether_integers_or_floats():
    encoder = fit({"x": pd.Categorical([1, 2, 3] * 2)})
    assert encoder.kinds == {"x": "text"}
    (notice,) = encoder.transform(pd.DataFrame({"x": [1.0, 3.0, 4.0]})).notices
    assert "'x' has 1 cell(s) with a category unseen" in str(notice)


def test_too_many_texts_keep_their_commonest_or_are_set_aside():
    names = [f"row {number}" for number in range(40)]
    encoder = fit({"id": names, "town": ["Ely"] * 8 + ["Hull"] * 5 + names[:27]})
    assert encoder.columns.keys() == {"town"}
    assert encoder.columns["town"].categories == ("Ely", "Hull")
    assert_allclose(encoder.columns["town"].shares, np.array([8, 5, 27]) / 40)
    assert "40 different texts are too many" in cautions(encoder)[0]
    assert "the commonest of 29 texts" in cautions(encoder)[1]
    crowded = fit({"x": [f"town {number % 150}" for number in range(900)]})
    assert len(crowded.columns["x"].categories) == 100


def test_strings_are_what_they_would_be_in_a_file():
    ages = [*map(str, range(20, 62)), "?", " 7 "]
    assert_array_equal(inputs({"x": ages}), inputs({"x": [*range(20, 62), np.nan, 7]}))
    times = [datetime.time(hour, 30) for hour in range(6)]
    assert_allclose(inputs({"x": times}), inputs({"x": range(6)}))
    days = pd.date_range("2020-01-05", periods=20)
    encoder = fit({"x": days.strftime("%d/%m/%Y")})
    later = encoder.transform(pd.DataFrame({"x": ["05/01/2020"]})).inputs
    assert_array_equal(later, inputs({"x": days})[:1])
    for cells, cause in [
        ([*ages, "old"], "'old' in row 44"),
        (["2020-01-01", "2020-01-02"] * 5 + ["soon"], "'soon' in row 10"),
        (["01/02/2020", "03/04/2020"], "the day or the month first"),
        ([f"{kg} kg" for kg in range(30)] + ["5 g"], "'5 g' in row 30"),
    ]:
        with pytest.raises(InputError, match=cause):
            fit({"x": cells})


def test_new_rows_report_what_training_did_not_prepare_for():
    encoder = fit({"x": [0.0, 1, 2, 3], "text": list("aabb")})
    new = encoder.transform(pd.DataFrame({"text": ["c", None, "a"], "x": [3.5, np.nan, -1.7e308]}))
    assert "'text' has 1 cell(s) with a category unseen" in str(new.notices[1])
    assert new.far_rows.tolist() == [False, False, True]
    assert_array_equal(new.inputs[:2, 1:3], 0)
    assert np.isfinite(new.inputs).all()
    assert [type(notice) for notice in new.notices] == [DataWarning, ExtrapolationWarning] * 2


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"x": [1, "many"], "day": DAYS[:2]}, "'x' has 'many' in row 1 .* a number"),
        ({"x": [1, np.inf], "day": DAYS[:2]}, "'x' has 'inf' in row 1"),
        ({"x": [1, 2], "day": [20200101, 20200102]}, "'day' has '20200101' in row 0 .* a date"),
        ({"x": [1, 2], "day": ["2020-01-01", "soon"]}, "'day' has 'soon' in row 1"),
        ({"x": DAYS[:2], "day": DAYS[:2]}, "'x' has .* in row 0 .* a number"),
        ({"x": [1, 2]}, "no column 'day'"),
    ],
)
def test_a_cell_of_the_wrong_kind_is_named(new, message):
    with pytest.raises(InputError, match=message):
        fit({"x": range(5), "day": DAYS}).transform(pd.DataFrame(new))


def test_tables_that_cannot_be_encoded_are_refused():
    with pytest.raises(InputError, match=r"no usable input column.*'x' aside: it is constant"):
        inputs({"x": [1, 1]})
    with pytest.raises(InputError, match="Two columns are named 'x'"):
        fit(pd.DataFrame(np.eye(2), columns=["x", "x"]))


def test_iso_months_are_dates():
    assert_allclose(inputs({"x": ["1749-01", "1749-02", "1749-03"]}), inputs({"x": [0, 31, 59]}))


@pytest.mark.parametrize(
    "cells",
    [
        ["02116", "10001"],
        ["2018-19", "2019-20"],
        ["4711-01", "4711-02"],
        ["now", "today"],
        ["", " "],
        pd.Categorical(["2020-01-01", "2020-01-02"]),
    ],
    ids=str,
)
def test_codes_that_resemble_dates_and_declared_categories_stay_text(cells):
    assert fit({"x": cells}).kinds == {"x": "text"}


def test_dates_that_a_model_stored_as_categories_stay_categories():
    days = ("2020-01-01", "2020-01-02")
    encoder = Encoder({"x": TextEncoder(days, (0.5, 0.5))}, {"x": ""}, [])
    new = encoder.transform(pd.DataFrame({"x": [*days, "2020-01-03"]}))
    assert_array_equal(np.sign(new.inputs[:, :2]), [[1, -1], [-1, 1], [0, 0]])


NORMAL = np.random.default_rng(0).normal(size=200)


@pytest.mark.parametrize(
    ("x", "wild"),
    [
        (NORMAL, {7: 1000 * NORMAL[7]}),
        (NORMAL[:15], {7: -1.7e308}),
        (NORMAL, {3: 900.0, 7: -4e4, 50: 1e9, 51: 1e9}),
        (1e-12 * np.exp(NORMAL), {7: 1e-9}),
        (1000 + NORMAL, {7: 1.0}),
        (1.0 * (NORMAL > 1), {7: 1000.0}),
    ],
)
def test_extreme_cells_keep_their_order_and_are_named(x, wild):
    spoilt = x.copy()
    spoilt[[*wild]] = [*wild.values()]
    found = inputs({"x": spoilt})[:, 0]
    assert_array_equal(*(np.unique(v, return_inverse=True)[1] for v in (found, spoilt)))
    assert np.corrcoef(*(np.delete(v, [*wild]) for v in (found, x)))[0, 1] == pytest.approx(1)
    (caution,) = cautions(fit({"x": spoilt}))
    assert caution.startswith("'x' has ")
    assert f"{wild[7]} in row 7" in caution


@pytest.mark.parametrize(
    "x",
    [
        NORMAL,
        np.exp(2 * NORMAL),
        10.0 ** np.arange(30),
        np.r_[np.zeros(199), 5000],
        np.r_[np.zeros(195), 1, 2, 3, 4, 5000],
        np.r_[NORMAL[:180], 1000 + NORMAL[180:]],
        np.r_[np.full(100, 0.3), np.full(99, 0.1 + 0.2), 1],
        np.array([1.0, 2, 3, 5000]),
    ],
)
def test_skewed_sparse_clustered_and_short_columns_have_no_wild_cells(x):
    assert cautions(fit({"x": x})) == []
    assert_allclose(inputs({"x": x})[:, 0], (x - x.mean()) / x.std(), atol=1e-9)


@pytest.mark.parametrize(("weight", "warned"), [(0, False), (1, True), (4, True), (40, False)])
def test_wild_cells_depend_on_neither_order_nor_weights_standing_for_copies(weight, warned):
    frame, weights = pd.DataFrame({"x": NORMAL}), np.arange(200) % 3
    frame.loc[7, "x"], weights[7] = 1e4, weight
    repeated = frame.loc[frame.index.repeat(weights)].sample(frac=1, random_state=0)
    encoder = fit(frame, weights)
    assert encoder.columns == fit(repeated).columns
    assert ["10000.0 in row 7 " in text for text in cautions(encoder)] == [True] * warned
