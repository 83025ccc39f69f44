"""Each bad input gets an InputError that names its cause."""

import re

import numpy as np
import pytest
from oracles import Product, network, sample

import stablegd as sg
from stablegd.base import memory

NET, (X, Y) = network(2, 3), sample(4, 2)
RAGGED = [[1, 2], [3]]


def train(**changes):
    return sg.train(**{"model": NET, "X": X, "y": Y, "steps": 3} | changes)


def with_entry(array, position, value):
    array = array.copy()
    array[position] = value
    return array


CASES = [
    ("y has NaN in row 1 ", lambda: train(y=[0, np.nan, 1, 0])),
    ("infinite value in row 2, column 1", lambda: train(X=with_entry(X, (2, 1), np.inf))),
    ("X must be a dense, rectangular", lambda: train(X=RAGGED)),
    ("Encode text as numbers", lambda: train(y=list("abcd"))),
    ("complex values", lambda: train(X=X * 1j)),
    ("y must be a dense, rectangular", lambda: train(y=[10**400, 1, 2, 3])),
    ("X has shape (2, 4), but the model takes (rows, 2)", lambda: train(X=X.T)),
    ("X has no rows", lambda: train(X=X[:0], y=Y[:0])),
    ("y has shape (3,), but 4 rows", lambda: train(y=Y[:3])),
    ("y has shape (4, 2)", lambda: train(y=X)),
    ("y has 2 in row 3", lambda: train(y=[0, 1, 1, 2], loss="logistic")),
    ("y has 0 in row 1", lambda: train(y=[-1, 0, 1, 1], loss="logistic")),
    ("too large for float32", lambda: train(X=X * 1e25, dtype="float32")),
    ("Expected a model, but got str", lambda: train(model="net")),
    ("Unknown loss 'hinge'. Choose one of: squared", lambda: train(loss="hinge")),
    ("number of steps is -1", lambda: train(steps=-1)),
    ("number of steps is 2.5", lambda: train(steps=2.5)),
    ("step size is 0", lambda: train(step_size=0)),
    ("step size is nan", lambda: train(step_size=np.nan)),
    ("step size is 'fast'", lambda: train(step_size="fast")),
    ("shape (2,), but there are 3 steps", lambda: train(step_size=[0.1, 0.1])),
    ("at step 1 is negative", lambda: train(step_size=[0.1, -0.1, 0.1])),
    ("schedule has NaN in row 0", lambda: train(step_size=lambda step: np.nan)),
    ("schedule must be a dense", lambda: train(step_size=RAGGED)),
    ("no constants for a Product", lambda: train(model=Product(1, 1), X=Y)),
    ("patience is 0", lambda: train(patience=0, neighbours=sg.KFold(2))),
    ("needs neighbours", lambda: train(patience=5)),
    ("checkpoints is 5", lambda: train(checkpoints=5)),
    ("A checkpoint is -2", lambda: train(checkpoints=[-2])),
    ("dtype is 'float16'", lambda: train(dtype="float16")),
    ("dtype is 'fast'", lambda: train(dtype="fast")),
    ("n_jobs is 0", lambda: train(n_jobs=0)),
    ("n_jobs is 1.5", lambda: train(n_jobs=1.5)),
    ("progress is True", lambda: train(progress=True)),
    ("Pass test=(X_test, y_test)", lambda: train(test=X)),
    ("The test y has shape (2,)", lambda: train(test=(X, Y[:2]))),
    ("neighbours is 0.5", lambda: train(neighbours=0.5)),
    ("at least 2 rows", lambda: train(X=X[:1], y=Y[:1], neighbours=sg.LeaveOneOut())),
    ("no row 4 among 4", lambda: train(neighbours=sg.LeaveOneOut([0, 4]))),
    ("no row -1 among 4", lambda: train(neighbours=sg.ReplaceOne(X[:1], Y[:1], [-1]))),
    ("names a row twice", lambda: sg.LeaveOneOut([1, 1])),
    ("flatnonzero", lambda: sg.LeaveOneOut([True, False])),
    ("at least one row", lambda: sg.LeaveOneOut([])),
    ("by its whole number", lambda: sg.LeaveOneOut(RAGGED)),
    ("number of folds is 1", lambda: sg.KFold(1)),
    ("seed is -1", lambda: sg.KFold(2, -1)),
    ("5 distinct rows, and there are only 4", lambda: train(neighbours=sg.KFold(5))),
    ("3 separate groups", lambda: train(neighbours=sg.KFold(3, groups=[0, 0, 1, 1]))),
    ("2 labels for 4 rows", lambda: train(neighbours=sg.LeaveGroupOut([0, 1]))),
    ("All rows are in one group", lambda: train(neighbours=sg.LeaveGroupOut([7] * 4))),
    ("groups has shape (4, 2)", lambda: sg.LeaveGroupOut(X)),
    ("no label in row 1", lambda: sg.LeaveGroupOut([1, np.nan])),
    ("no label in row 2", lambda: sg.LeaveGroupOut(["a", "b", None])),
    ("no label in row 0", lambda: sg.LeaveGroupOut(RAGGED)),
    ("4 example(s) for 1 row(s)", lambda: sg.ReplaceOne(X, Y, [0])),
    ("ReplaceOne's X has shape (2, 4)", lambda: train(neighbours=sg.ReplaceOne(X.T, Y[:2]))),
    ("ReplaceOne's y has shape (2,)", lambda: train(neighbours=sg.ReplaceOne(X, Y[:2]))),
    ("hidden has shape (4, 2) and output (3,)", lambda: sg.TwoLayerNet(X, Y[:3])),
    ("Unknown activation 'relu'", lambda: sg.TwoLayerNet(X, Y, "relu")),
    ("scaling is -1", lambda: sg.TwoLayerNet(X, Y, scaling=-1)),
    ("Unknown trained layers 'last'", lambda: sg.TwoLayerNet(X, Y, trained="last")),
    ("even width, such as 8", lambda: sg.TwoLayerNet.random(2, 7)),
    ("n_features is 0", lambda: sg.TwoLayerNet.random(0)),
    ("parameters has shape (4,)", lambda: NET.with_parameters(Y)),
    ("weights has shape (2,)", lambda: NET.gradient(X, Y, weights=[1, 1])),
    ("coefficients has shape ()", lambda: sg.LinearModel(1.0)),
    ("scale is 0", lambda: sg.LogCosh(0)),
    ("Expected a model, but got ndarray", lambda: sg.curvature(X, X, Y)),
    ("tolerance is 0", lambda: sg.curvature(NET, X, Y, tolerance=0)),
    ("max_products is 0", lambda: sg.curvature(NET, X, Y, max_products=0)),
    ("chunk_rows is 0", lambda: sg.curvature(NET, X, Y, chunk_rows=0)),
    ("Hessian overflows", lambda: sg.curvature(sg.LinearModel.zeros(2), X * 1e200, Y)),
    ("Expected a Run, but got TwoLayerNet", lambda: sg.bounds(NET)),
    ("Expected a Run, but got TwoLayerNet", lambda: sg.curvature_along(NET)),
    ("max_input_norm is -1", lambda: sg.bounds(train(), max_input_norm=-1)),
    ("max_target is inf", lambda: sg.bounds(train(), max_target=np.inf)),
]


@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_the_message_names_the_cause(message, call):
    with pytest.raises(sg.InputError, match=re.escape(message)):
        call()


def many_neighbours():
    return sg.train(network(2, 5000), *sample(3000, 2), neighbours=sg.LeaveOneOut())


TOO_LARGE = {
    "A network of width": lambda: sg.TwoLayerNet.random(10, 10**12),
    "1,000,000,000,000 steps": lambda: train(steps=10**12),
    "Training 3,001 run": many_neighbours,
    "Pass chunk_rows": lambda: sg.curvature(network(2, 3000), *sample(2000, 2)),
    "The curvature of 100,000": lambda: sg.curvature(network(2, 50_000), X, Y),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_a_job_that_would_not_fit_is_refused(message, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**8)
    with pytest.raises(sg.TooLargeError, match=message) as info:
        TOO_LARGE[message]()
    assert "0.1 GB is free" in str(info.value)
