"""Everything that `train` measures, against a separate autograd refit for each neighbour."""

from itertools import combinations

import numpy as np
import oracles
import pytest
from folding import left_out
from oracles import LOSSES, TRAINED, assert_close, library_loss, network, sample

import stablegd as sg


def make_scheme(name, X, y, loss):
    """Return a scheme and the rows that each of its neighbours must go without."""
    n, d = X.shape
    groups = np.arange(n) * 7 % 5
    fresh = sample(3, d, loss, y.size // n, seed=8)
    if name in ("folds", "grouped folds"):
        scheme = sg.KFold(3, seed=4, groups=groups if name == "grouped folds" else None)
        return scheme, left_out(scheme, X, y.reshape(n, -1))
    return {
        "every row": (sg.LeaveOneOut(), [[row] for row in range(n)]),
        "some rows": (sg.LeaveOneOut([7, 0, 4]), [[7], [0], [4]]),
        "groups": (sg.LeaveGroupOut(groups), [np.flatnonzero(groups == g) for g in range(5)]),
        "replace": (sg.ReplaceOne(*fresh, rows=[5, 2, 5]), [[5], [2], [5]]),
    }[name]


SCHEMES = ["every row", "some rows", "folds", "grouped folds", "groups", "replace"]


def refit_neighbours(model, X, y, loss, sizes, scheme, left_out):
    paths = []
    for index, rows in enumerate(left_out):
        inputs, targets = np.delete(X, rows, axis=0), np.delete(y, rows, axis=0)
        if isinstance(scheme, sg.ReplaceOne):
            inputs = np.concatenate([inputs, scheme.X[[index]]])
            targets = np.concatenate([targets, scheme.y[[index]]])
        paths.append(oracles.descend(model, inputs, targets, loss, sizes, divisor=len(X)))
    return np.array(paths)


def assert_distances(run, full, paths, name):
    def mean_square(norm, pairs):
        return [np.mean([norm(a[step] - b[step]) ** 2 for a, b in pairs]) for step in marks]

    def spectral(w):
        return oracles.spectral_norm(run.start, w)

    marks, to_full = run.checkpoints, [(full, path) for path in paths]
    assert_close(run.mean_squared_distance, mean_square(np.linalg.norm, to_full))
    assert_close(run.mean_squared_spectral_distance, mean_square(spectral, to_full))
    kept = paths[:, marks]
    squared = sum(np.square(kept - one).sum(axis=(0, 2)) for one in kept)
    assert_close(run.pairwise_squared_distance, squared / (len(paths) * (len(paths) - 1)))
    # Above 12 neighbours, the spectral norm is taken round a ring of pairs.
    ring = zip(paths, np.roll(paths, 1, axis=0), strict=True)
    pairs = list(combinations(paths, 2) if len(paths) <= 12 else ring)
    assert_close(run.pairwise_squared_spectral_distance, mean_square(spectral, pairs))

    if name == "replace":
        assert run.stability is run.mean_squared_distance
        assert run.spectral_stability is run.mean_squared_spectral_distance
    elif name in ("every row", "some rows"):
        assert run.stability is run.pairwise_squared_distance
        assert run.spectral_stability is run.pairwise_squared_spectral_distance
    else:
        assert run.stability is None
        assert run.spectral_stability is None


def assert_matches_refits(model, n, loss, name, sizes, **options):
    X, y = sample(n, model.n_features, loss, model.n_outputs)
    test = sample(6, model.n_features, loss, model.n_outputs, seed=9)
    scheme, left_out = make_scheme(name, X, y, loss)
    run = sg.train(model, X, y, library_loss(loss), sizes, len(sizes), scheme, test=test, **options)
    full = oracles.descend(model, X, y, loss, sizes)
    paths = refit_neighbours(model, X, y, loss, sizes, scheme, left_out)

    def losses(path, inputs, targets):
        return np.array([oracles.row_losses(model, w, inputs, targets, loss) for w in path])

    rows, owned = np.concatenate(left_out), list(zip(paths, left_out, strict=True))
    trained = losses(full, X, y)
    held_out = np.hstack([losses(path, X[own], y[own]) for path, own in owned]).mean(axis=1)
    assert_close(run.train_risk, trained.mean(axis=1))
    assert_close(run.held_out_risk, held_out)
    assert_close(run.gap, held_out - trained[:, rows].mean(axis=1))
    assert_close(run.test_risk, losses(full, *test).mean(axis=1))

    marks, lengths = run.checkpoints, np.linalg.norm(np.diff(full, axis=0), axis=1)
    assert_close(run.model.parameters, full[-1])
    assert_close([kept.parameters for kept in run.checkpoint_models], full[marks])
    assert_close(run.path_length, [lengths[:step].sum() for step in marks])
    assert_close(run.distance_from_start, np.linalg.norm(full[marks] - full[0], axis=1))
    assert_distances(run, full, paths, name)

    best, order = np.argmin(held_out), np.argsort(rows, kind="stable")
    predicted = np.vstack([oracles.predictions(model, path[best], X[own]) for path, own in owned])
    assert run.best_step == best
    assert_close(run.best_model.parameters, full[best])
    assert np.array_equal(run.held_out_rows, rows[order])
    assert_close(run.held_out_predictions, predicted[order].reshape(y[rows].shape))
    return run


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme(name, trained):
    assert_matches_refits(network(3, 9, "tanh", trained), 11, "squared", name, [0.5] * 9)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_with_2000_parameters_and_200_rows(name, trained):
    net = network(20 if trained == "first" else 19, 100, "tanh", trained, scaling=0.5)
    assert net.parameters.size == 2000
    sizes = [1.0] * (3 if name == "every row" else 12)
    assert_matches_refits(net, 200, "squared", name, sizes, checkpoints=[2])


@pytest.mark.parametrize("name", ["some rows", "replace"])
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_with_two_outputs_and_a_schedule(loss, name):
    net = network(3, 5, "gelu", "both", outputs=2)
    assert_matches_refits(net, 10, loss, name, [0.5, 0.1, 0.0, 0.3, 0.2])


@pytest.mark.parametrize("name", SCHEMES)
def test_linear_model(name):
    assert_matches_refits(sg.LinearModel(np.ones((4, 2))), 10, "logistic", name, [1.0] * 5)


def test_a_best_step_inside_a_round_is_replayed():
    net = sg.TwoLayerNet.random(3, 10, trained="both")
    run = assert_matches_refits(net, 12, "squared", "folds", [1.0] * 40, checkpoints=[])
    assert 1 < run.best_step < run.steps


def test_float32_is_close_to_float64():
    net, (X, y) = sg.TwoLayerNet.random(4, 50, trained="both"), sample(40, 4)
    single, double = (
        sg.train(net, X, y, "squared", 1.0, 50, sg.KFold(4), dtype=dtype)
        for dtype in ("float32", "float64")
    )
    assert single.dtype == "float32"
    assert not np.array_equal(single.train_risk, double.train_risk)
    for name in ("train_risk", "held_out_risk", "mean_squared_distance", "path_length"):
        assert_close(getattr(single, name), getattr(double, name), 1e-4)
