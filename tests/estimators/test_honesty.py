"""Under default settings, claims hold on fresh rows. benchmarks/honesty.py repeats these draws."""

import re
import threading
import warnings
from itertools import product

import designs
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge

import stablegd as sg
from stablegd.estimators import distillation

pytestmark = pytest.mark.filterwarnings("ignore::stablegd.DataWarning")
QUICK = {"width": 16, "max_steps": 300, "neighbours": 5, "n_jobs": 1, "random_state": 0}


def fit(X, y, **options):
    kind = sg.StableRegressor if np.asarray(y).dtype.kind == "f" else sg.StableClassifier
    return kind(**QUICK).fit(X, y, **options)


def glance(X, y, **options):
    """The least training that shows which rows were held out together."""
    kind = sg.StableRegressor if np.asarray(y).dtype.kind == "f" else sg.StableClassifier
    return kind(**QUICK | {"activation": "tanh", "max_steps": 1}).fit(X, y, **options)


def covered(model, X, y):
    if isinstance(model, sg.StableClassifier):
        return (model.predict_set(X) & (np.asarray(y)[:, None] == model.classes_)).any(axis=1)
    lower, upper = model.predict_interval(X).T
    return (lower <= y) & (y <= upper)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", designs.DESIGNS)
def test_the_claimed_range_holds_the_error_on_new_subjects_or_later_rows(name, rng):
    found = []
    # The later rows of one draw share one wander, so their error is a single observation.
    for _ in range(3 if name == "drift" else 1):
        X, y, X_new, y_new = designs.DESIGNS[name](rng)
        predicted = (model := fit(X, y)).predict(X_new)
        errors = predicted != y_new if y.dtype == bool else (predicted - y_new) ** 2
        hits = covered(model, X_new, y_new)
        found.append((*model.held_out_.score.range, errors.mean(), hits.mean()))
    low, high, error, coverage = np.mean(found, axis=0)
    assert low < error ** (1 if y.dtype == bool else 0.5) < high < 4 * low
    assert coverage > 0.7


def test_the_sentence_has_both_errors_and_the_search_can_be_turned_off(rng, monkeypatch):
    # The second error is of the exact kernels.
    monkeypatch.setattr(distillation, "_NEGLIGIBLE", np.inf)
    X, y = designs.replicates(rng)
    with pytest.warns(sg.DataWarning, match=r"equal inputs belong together, in 60 groups") as told:
        model = fit(X, y)
    new, known = map(float, re.findall(r"(\d\.\d+) for", str(told[0].message)))
    assert new == pytest.approx(model.held_out_rmse_, rel=0.01)
    # It is measured with the main members alone.
    assert known == pytest.approx(fit(X, y, groups=False).held_out_rmse_, rel=0.05)
    assert known < new / 2


def test_independent_rows_are_left_alone():
    tables = [designs.independent(np.random.default_rng(seed)) for seed in range(20)]
    assert [glance(*table).held_out_.neighbours for table in tables] == ["5 folds"] * 20


def test_columns_that_describe_a_subject_or_number_it_in_turn_give_the_groups(rng):
    hull, speed = np.array([*product(range(22), range(8))]).T
    shapes = rng.choice([1.5, 2.5, 4.0, 4.5], (22, 6))
    y = np.exp(speed / 3) * (1 + 0.2 * rng.normal(size=22)[hull])
    assert glance(np.c_[shapes[hull], speed], y).held_out_.folds.units.max() == 21
    patient = np.arange(200) // 4
    model = glance(pd.DataFrame({"a": 501 + patient, "x": rng.normal(size=200)}), patient < 25)
    assert (list(model.column_kinds_), model.held_out_.folds.units.max()) == (["x"], 49)


@pytest.mark.parametrize("lasting", [False, True])
def test_with_groups_and_times_a_fold_sees_neither_its_groups_nor_the_future(lasting, rng):
    times = np.arange(180)
    groups = times % 15 if lasting else times // 4
    model = glance(rng.normal(size=(180, 2)), rng.normal(size=180), groups=groups, times=times)
    assert model.held_out_.rows.tolist() == list(range(60, 180))
    for train, test in model.held_out_.folds.split():
        assert times[train].max() < times[test].min()
        assert set(groups[train]).isdisjoint(groups[test])
        assert len(train) >= 30


@pytest.mark.parametrize("count", [4, 12, 30])
def test_a_price_list_is_learnt(count, rng):
    product, prices = rng.integers(0, count, 200), 5.0 * (1 + rng.permutation(count))
    X = pd.DataFrame({"product": [f"p{n}" for n in product], "kg": rng.random(count)[product]})
    for inputs in (X[["product"]], X):
        model = fit(inputs, prices[product])
        assert_allclose(model.predict(inputs), prices[product], atol=0.02 * prices.max())
        assert np.isfinite(model.predict_interval(inputs)).all()


def test_a_rule_on_yes_no_columns_is_learnt(rng):
    X = rng.integers(0, 2, (200, 3))
    assert_array_equal(fit(X, X.sum(axis=1) % 2).predict(X), X.sum(axis=1) % 2)
    y = (X[:, 0] > 0) == (rng.random(200) < 0.8)
    ours, line = (
        m.predict(X) for m in (fit(X[:40], y[:40]), LogisticRegression().fit(X[:40], y[:40]))
    )
    assert np.mean(ours != y) <= np.mean(line != y) + 0.03


def test_true_extreme_values_are_learnt(rng):
    usage = np.r_[rng.uniform(50, 150, 194), rng.uniform(2900, 3100, 6)]
    assert_allclose(fit(usage[:, None], 2 * usage).predict([[105], [3000]]), [210, 6000], rtol=0.03)

    fraud = np.arange(1000) % 50 == 0
    X = np.c_[np.where(fraud, 5000, 100) * rng.lognormal(0, 0.1, 1000), rng.normal(size=1000)]
    assert_array_equal(fit(X[:500], fraud[:500]).predict(X[500:]), fraud[500:])

    level = np.r_[rng.lognormal(0, 0.25, 299), 12]
    sick = rng.random(300) < 1 / (1 + np.exp(-8 * (level - 1.2)))
    assert fit(level[:, None], sick).predict_proba([[4], [6], [12]])[:, 1].min() > 0.95


def test_a_rare_class_is_covered_and_no_set_is_empty(rng):
    y = rng.random(12_000) < 0.04
    X = rng.normal(size=(12_000, 3)) + y[:, None]
    model = fit(X[:1000], y[:1000])
    assert min(covered(model, X[y == c], y[y == c]).mean() for c in (0, 1)) > 0.82
    assert model.predict_set(X, 0.5).any(axis=1).all()


def test_new_ground_is_named_and_allowed_for(rng):
    levels, site = 3 * rng.normal(size=212), np.r_[rng.integers(0, 12, 400), 12 + np.arange(200)]
    X = pd.DataFrame({"dose": rng.uniform(0, 3, 600), "site": [f"s{n}" for n in site]})
    y = 2 * X["dose"] + levels[site] + 0.3 * rng.normal(size=600)
    model = fit(X[:400], y[:400])
    assert "known values of 'site'" in str(model.notices_[0])
    assert set(model.encode(X[400:]).new_ground) == {"site is unseen"}
    assert covered(model, X[400:], y[400:]).mean() > 0.85
    assert model.encode(X[:400]).new_ground == [""] * 400

    blank = X[:400].assign(dose=np.nan)
    assert set(model.encode(blank).new_ground) == {"dose is blank"}
    assert covered(model, blank, y[:400]).mean() > 0.85
    assert np.diff(model.predict_interval(blank)).mean() < 10

    far = X[:2].assign(dose=[1.5, 1000], site="s0")
    assert model.encode(far).new_ground == ["", "dose is far outside the training range"]
    assert covered(model, far, levels[0] + 2 * far["dose"]).all()


def test_an_interval_widens_with_the_time_past_the_last_date(rng):
    X, y, *_ = designs.drift(rng)
    model = sg.StableRegressor(**QUICK | {"activation": "tanh"}).fit(X[:150], y[:150])
    new = pd.DataFrame({"date": X["date"].max() + pd.to_timedelta([9, 900, 9000], "D"), "month": 6})
    assert set(model.encode(new).new_ground) == {"date is past the last date"}
    soon, later, last = np.diff(model.predict_interval(new))[:, 0]
    assert 2 * soon < 2 * later < last


@pytest.mark.parametrize("activation", ["auto", "tanh"])
def test_shares_stay_between_0_and_100_and_other_numbers_are_free(activation, rng):
    X = rng.normal(size=(1200, 2))
    y = (50 + 35 * X[:, 0] + 10 * rng.normal(size=1200)).clip(0, 100)
    model = sg.StableRegressor(**QUICK | {"activation": activation}).fit(X[:200], y[:200])
    found = np.c_[model.predict(X), model.predict_interval(X)]
    assert (found.min(), found.max()) == pytest.approx((0, 100))
    assert 0 <= found.min() < found.max() <= 100
    assert model.fit(X[:200], 500 + 100 * X[:200, 0]).predict([[-9, 0]]) < 250


def test_no_mistakes_is_no_certainty():
    X, y = np.linspace(-1, 1, 60)[:, None] + np.repeat([-2, 2], 30)[:, None], np.arange(60) < 30
    for groups, least in [(None, 3.6 / 60), (np.arange(60) // 3, 3 / 20)]:
        score = sg.cross_fit(LogisticRegression(), X, y, groups=groups).score
        assert score.error == score.range[0] == 0
        assert least < score.range[1] < 2.5 * least


def test_the_range_covers_the_true_error_of_a_line():
    hits = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(30, 3))
        held = sg.cross_fit(Ridge(), X, X[:, 0] + rng.normal(size=30))
        truth = np.sqrt(1 + np.sum((held.model.coef_ - [1, 0, 0]) ** 2) + held.model.intercept_**2)
        hits.append(held.score.range[0] <= truth <= held.score.range[1])
    assert np.mean(hits) >= 0.92


def test_a_target_in_another_order_is_refused(rng):
    X = designs.normal(rng, 30, 2)
    for way_in in (fit, sg.analyse, lambda X, y: sg.cross_fit(Ridge(), X, y)):
        with pytest.raises(sg.InputError, match=r"y.loc\[X.index\]"):
            way_in(X.sort_values("x0"), X["x1"])


def test_fits_in_threads_leave_the_warning_filters_alone(rng):
    X, seen = designs.normal(rng, 30, 2), []
    glance(X, X["x0"]), sg.analyse(X, X["x0"], width=4, steps=2)  # imports may add filters
    before, watch = list(warnings.filters), lambda *_: seen.append(list(warnings.filters))
    jobs = [
        lambda: glance(X, X["x0"], progress=watch),
        lambda: sg.analyse(X, X["x0"], width=4, steps=2, progress=watch),
    ]
    for job in jobs:
        (thread := threading.Thread(target=job)).start()
        thread.join()
    assert len(seen) > 2
    assert all(filters == before for filters in [*seen, warnings.filters])


def test_the_error_for_a_known_group_is_near_that_of_a_whole_fit(rng):
    """For new specimens a line is best, so the main members alone would not do."""
    X = rng.normal(size=(40, 3)).repeat(3, axis=0)
    y = 4 * X.sum(axis=1) + rng.normal(size=40).repeat(3) + 0.05 * rng.normal(size=120)
    model = sg.StableRegressor(width=16, max_steps=100, neighbours=4, random_state=0).fit(X, y)
    known = float(re.findall(r"(\d\.\d+) for", str(model.notices_[0]))[1])
    whole = model.set_params(neighbours=5).fit(X, y, groups=False).held_out_rmse_
    assert known == pytest.approx(whole, rel=0.2)
