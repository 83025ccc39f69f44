"""The forms that X and the weights may take, through the estimators' public methods."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import root_mean_squared_error
from sklearn.preprocessing import OneHotEncoder
from small_fits import curve, mixed, regressor

import stablegd as sg
from stablegd.base import memory
from stablegd.base.errors import TooLargeError
from stablegd.estimators.encoding.frames import weight_warnings

X, Y = curve()


def named(names):
    return pd.DataFrame(X, columns=names)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [[400, 500, 600], [0, 1, 2], [2, 1, 0], [0.5, 1.5, 2.5]], ids=str)
def test_columns_named_by_numbers_are_matched_by_name(names, tmp_path):
    frame = named(names)
    model = regressor().fit(frame, Y)
    sg.save_model(model, tmp_path / "model")
    expected, swapped = model.predict(X), frame[names[::-1]]
    for each in (model, sg.load_model(tmp_path / "model")):
        assert_array_equal(each.predict(swapped), expected)
        assert_array_equal(each.predict(swapped.rename(columns=str)), expected)


@pytest.mark.filterwarnings("error")
def test_names_that_were_text_in_training_match_the_same_numbers():
    model = regressor().fit(frame := named(["400", "500", "600"]), Y)
    assert_array_equal(model.predict(named([400, 500, 600]).iloc[:, ::-1]), model.predict(frame))


def test_columns_without_names_on_one_side_are_matched_by_position():
    model = regressor().fit(named([400, 500, 600]), Y)
    assert_array_equal(model.predict(pd.DataFrame(X)), model.predict(X))
    assert_array_equal(regressor().fit(X, Y).predict(named([7, 8, 9])), model.predict(X))


@pytest.mark.parametrize(
    ("names", "remedy"),
    [
        ([400, 500, 700], "Drop '700' from X.* Add '600'"),
        ([1, 2, 3], "Pass the 3 column"),
        ([400, 400, 500], "Add '600'"),
    ],
)
def test_other_numbers_for_names_are_refused(names, remedy):
    with pytest.raises(sg.InputError, match=remedy):
        regressor().fit(named([400, 500, 600]), Y).predict(named(names))


@pytest.mark.parametrize("names", [["a", "b", "c"], [400, 500, 600]], ids=str)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_target_left_in_the_table_gets_a_remedy(names):
    model = regressor().fit(named(names), Y)
    with pytest.raises(sg.InputError, match=r"Drop 'price' from X.* without the target"):
        model.predict(named(names).assign(price=Y))
    with pytest.raises(sg.InputError, match=r"Pass the 3 column.* without the target"):
        model.encode(np.column_stack([X, Y]))


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.coo_array])
def test_a_sparse_matrix_gives_the_dense_result(form):
    frame, y = mixed()
    matrix = form(OneHotEncoder().fit_transform(frame[["colour", "coated"]]))
    dense = matrix.toarray()
    expected = regressor().fit(dense, y).predict(dense)
    assert_array_equal(regressor().fit(matrix, y).predict(matrix), expected)


def test_a_sparse_matrix_too_large_to_be_dense_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**9)
    with pytest.raises(TooLargeError, match=r"sparse X .* text columns"):
        regressor().fit(sparse.eye_array(100_000), np.arange(100_000.0))


def test_iso_strings_and_dates_are_interchangeable():
    frame, y = mixed()
    spelt = frame.assign(day=frame["day"].dt.strftime("%Y-%m-%d"))
    expected, model = regressor().fit(frame, y).predict(frame), regressor().fit(spelt, y)
    assert model.column_kinds_["day"] == "date"
    assert_array_equal(model.predict(spelt), expected)
    assert_array_equal(model.predict(frame), expected)


def test_one_cell_multiplied_by_a_thousand_does_not_erase_its_column():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 2)), columns=["dose", "age"])
    frame.loc[17, "dose"] = 0.75
    y = 7.5 * frame["dose"] + frame["age"] + 0.1 * rng.normal(size=400)
    frame.loc[17, "dose"] *= 1000
    with pytest.warns(sg.DataWarning, match=r"'dose' has 750\.0 in row 17 "):
        model = regressor(activation="auto", max_steps=300).fit(frame[:200], y[:200])
    assert root_mean_squared_error(y[200:], model.predict(frame[200:])) < 0.15
    assert model.held_out_rmse_ < 0.15
    assert model.suspicion_.argmax() == 17


@pytest.mark.parametrize("scale", [1, 1e-200, 1e90])
def test_uneven_weights_get_the_effective_number_of_rows(scale):
    (warning,) = weight_warnings(scale * np.r_[1e6, np.ones(299), np.zeros(50)])
    assert isinstance(warning, sg.DataWarning)
    assert "effective number of rows is 1.0, out of 300" in str(warning)
    weights = np.r_[np.full(4, 1000), np.ones(296)]
    stated = str(weight_warnings(scale * weights)[0]).split("rows is ")[1].split(",")[0]
    assert_allclose(float(stated), weights.sum() ** 2 / (weights**2).sum(), atol=0.05)


@pytest.mark.parametrize(
    "weights",
    [np.ones(300), np.r_[np.ones(5), np.zeros(295)], np.random.default_rng(0).lognormal(size=300)],
)
def test_ordinary_weights_get_no_warning(weights):
    assert weight_warnings(weights) == []
