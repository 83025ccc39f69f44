"""`cross_fit` around a user's own function, against the loop that they would write."""

import copy
import functools
import random

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.metrics import accuracy_score, mean_absolute_error, roc_auc_score
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import stablegd as sg

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(60, 25))
Y = X[:, 0] + 1.2 * GENERATOR.normal(size=60)
COINS = GENERATOR.integers(0, 2, 60)


def iterates(X, y):
    w = np.zeros(X.shape[1])
    for _ in range(30):
        w = w - 0.25 * X.T @ (X @ w - y) / len(y)
        yield w


def descent(X, y, record):
    for w in iterates(X, y):
        if record(predict := lambda rows, w=w: rows @ w):
            break
    return predict


def curve(folds, y=Y):
    found = np.empty((30, len(y)))
    for train, test in folds.split():
        found[:, test] = [X[test] @ w for w in iterates(X[train], y[train])]
    return found


def heedless(X, y, record):
    w = np.zeros(X.shape[1])
    for w[:] in iterates(X, y):
        record(lambda rows: rows @ w)


@pytest.mark.parametrize("fit", [descent, heedless])
def test_the_curve_and_the_stopped_model_are_those_of_a_plain_loop(fit, tmp_path):
    held = sg.cross_fit(fit, X, Y)
    risks = np.square(curve(held.folds) - Y).mean(axis=1) / 2
    assert_allclose(held.risk, risks)
    assert 1 < held.best_step == risks.argmin() + 1 < 30
    assert held.score.error == pytest.approx(np.sqrt(2 * risks.min()))
    assert_allclose(held.model(X), X @ list(iterates(X, Y))[risks.argmin()])
    assert f"step {held.best_step}" in held.report(tmp_path / "page.html").read_text()


def test_what_is_done_after_the_last_record_is_a_step_of_its_own():
    def spoilt(X, y, record):
        predict = descent(X, y, record)
        return lambda rows: predict(rows) + 5

    held, plain = sg.cross_fit(spoilt, X, Y), sg.cross_fit(descent, X, Y)
    assert (len(held.risk), held.score) == (31, plain.score)
    assert_allclose(held.model(X), plain.model(X))


@pytest.mark.parametrize(
    ("metric", "sign", "form"),
    [
        (roc_auc_score, -1, np.asarray),
        (accuracy_score, -1, np.round),
        ("error", -1, np.round),
        (mean_absolute_error, 1, np.asarray),
    ],
)
def test_it_stops_on_a_metric_whichever_way_that_runs(metric, sign, form):
    def chances(X, y, record):
        return descent(X, 2.0 * y - 1, lambda f: record(lambda rows: special.expit(f(rows))))

    held = sg.cross_fit(
        lambda X, y, record: chances(X, y, record) and None, X, Y > 0, metric=metric
    )
    measure = accuracy_score if metric == "error" else metric
    scores = [sign * measure(Y > 0, form(special.expit(f))) for f in curve(held.folds, np.sign(Y))]
    assert scores[held.best_step - 1] == min(scores) < max(scores)


@pytest.mark.parametrize("y", [Y, np.where(Y > 0, "high", "low"), np.digitize(Y, [-1, 1])], ids=len)
def test_a_function_gives_what_its_estimator_gives(y):
    kind, seen = Ridge if y.dtype == float else LogisticRegression, []

    def fit(X, y):
        seen.append(len(y))
        return kind().fit(X, y)

    ours, theirs = sg.cross_fit(fit, pd.DataFrame(X), y), sg.cross_fit(kind(), X, y)
    assert seen == [48] * 5 + [60]
    assert (ours.best_step, ours.score.error) == (None, pytest.approx(theirs.score.error))
    assert_allclose(ours.predictions, theirs.predictions)
    if kind is LogisticRegression:
        labels = sg.cross_fit(lambda X, y: kind().fit(X, y).predict, X, y)
        assert labels.score.error == theirs.score.error


def network(module, X, y, record=None):
    optimiser = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(15):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(X + 0.01 * torch.randn_like(X)), y).backward()
        optimiser.step()
        if record and record(module):
            break
    return module


def fresh(X, y, record):
    return network(nn.Linear(25, 2), X, y, record)


TENSORS = torch.tensor(X).float(), torch.tensor(COINS)


def carriers():
    module, store, estimator = nn.Linear(25, 2), [], SGDRegressor(warm_start=True)
    cached = functools.cache(lambda: nn.Linear(25, 2))

    def copied(X, y):
        store.append(network(copy.deepcopy(store[-1]) if store else nn.Linear(25, 2), X, y))
        return store[-1]

    return [
        lambda X, y, record: network(module, X, y, record),
        lambda X, y: network(cached(), X, y),
        lambda X, y: estimator.partial_fit(X, y),
        copied,
    ]


@pytest.mark.parametrize("number", range(4))
def test_a_function_that_carries_a_trained_model_on_is_refused(number):
    with pytest.raises(sg.InputError, match="carries what it learnt"):
        sg.cross_fit(carriers()[number], *TENSORS, task="regression" if number == 2 else None)


def test_so_is_one_that_resumes_from_a_file(tmp_path):
    def fit(X, y, record):
        known = np.load(path) if (path := tmp_path / "rows.npy").exists() else np.zeros((1, 26))
        np.save(path, known := np.vstack([known, np.column_stack([X, y])]))
        return lambda rows: known[np.square(rows[:, None] - known[:, :-1]).sum(2).argmin(1), -1]

    with pytest.raises(sg.InputError, match="carries what it learnt"):
        sg.cross_fit(fit, X, Y)


def test_a_shared_module_that_is_reset_is_accepted_and_so_is_noise_of_its_own():
    module = nn.Linear(25, 2)

    def reset(X, y, record):
        module.reset_parameters()
        return network(module, X, y, record)

    held = sg.cross_fit(reset, *TENSORS)
    assert held.score.range[0] < 0.5 < held.score.range[1]
    assert not sg.error_bound(held).applies
    noise = np.random.default_rng(0)
    sg.cross_fit(lambda X, y: Ridge().fit(X, y + noise.normal(size=len(y))), X, Y)


def test_each_call_is_seeded_alike_wherever_it_runs_and_the_callers_generators_are_kept():
    states = random.getstate(), torch.get_rng_state().tolist()
    told = []
    held = sg.cross_fit(fresh, *TENSORS, progress=lambda *counts: told.append(counts))
    assert states == (random.getstate(), torch.get_rng_state().tolist())
    assert told == [(done, 6) for done in range(1, 7)]
    assert held.score != sg.cross_fit(fresh, *TENSORS, seed=1).score

    def noisy(X, y):
        shift = random.random() + np.random.rand()  # noqa: NPY002
        return lambda rows: rows[:, 0] + shift

    with parallel_config("loky"):
        apart = sg.cross_fit(noisy, X, Y, n_jobs=2)
    assert_array_equal(apart.predictions, sg.cross_fit(noisy, X, Y).predictions)
    assert apart.first_model(X).shape == (60,)


@pytest.mark.parametrize(
    ("rows", "unpack"),
    [
        (TensorDataset(torch.tensor(X)), lambda part: np.array([row for (row,) in part])),
        ({"a": X[:, :9], "b": X[:, 9:]}, lambda part: np.hstack([part["a"], part["b"]])),
        ([" ".join(map(str, row)) for row in X], np.loadtxt),
    ],
    ids=["dataset", "dict", "texts"],
)
def test_rows_of_any_kind(rows, unpack):
    def fit(part, y):
        return lambda new: Ridge().fit(unpack(part), y).predict(unpack(new))

    held = sg.cross_fit(fit, rows, Y)
    assert_allclose(held.predictions, sg.cross_fit(Ridge(), X, Y, held.folds).predictions)


class Jittered(Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, row):
        return X[row] + random.random()


@pytest.mark.parametrize(
    ("fit", "rows", "y", "message"),
    [
        (lambda X, y: None, X, Y, "returned or recorded None"),
        (lambda X, y: lambda rows: rows[1:, 0], X, Y, "one for each row"),
        (lambda X, y: lambda rows: rows[:, :2], X, Y, "Return 1 number"),
        (lambda X, y: lambda rows: rows[:, 0], X, COINS, "Return 2 probabilities"),
        (lambda X, y: lambda rows: rows[:, 0] * np.nan, X, Y, "not finite"),
        (descent, Jittered(), Y, "augment inside fit"),
        (nn.Linear(25, 1), X, Y, "trains a new model"),
    ],
)
def test_bad_requests_name_the_remedy(fit, rows, y, message):
    with pytest.raises(sg.InputError, match=message):
        sg.cross_fit(fit, rows, y)


@pytest.mark.parametrize("fit", [fresh, LogisticRegression()])
def test_the_bound_is_about_the_model_that_it_returns(fit):
    inputs, labels = TENSORS[0], (TENSORS[0][:, 0] > 0).long()
    held = sg.cross_fit(fit, inputs, labels)
    bound, rows = sg.error_bound(held), held.folds.tests[0]
    chosen = (
        bound.model(inputs).argmax(1) if fit is fresh else torch.tensor(bound.model.predict(inputs))
    )
    assert bound.applies
    assert bound.constants["mistakes"] == (chosen != labels)[rows].sum()
    whole = sg.error_bound(held, unlabelled=-inputs)
    assert (whole.model, whole.applies, whole.value > bound.value) == (held.model, True, True)
    assert not sg.error_bound(held, unlabelled=inputs[:9]).applies


def test_a_shared_estimator_that_predicts_the_same_labels_is_not_the_first_folds():
    shared, rows = LogisticRegression(), np.r_[-20:-10:0.5, 10:20:0.5][:, None]
    held = sg.cross_fit(lambda X, y: shared.fit(X, y).predict, rows, rows[:, 0] > 0)
    assert sg.error_bound(held).model is None
