"""The three-layer network against its definition, differentiated by PyTorch."""

import pickle

import numpy as np
import oracles
import pytest
from oracles import ACTIVATIONS, LOSSES, assert_close, library_loss, sample, tensor

import stablegd as sg
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.theory.declared import Declared
from stablegd.theory.setting import Setting
from stablegd.theory.weak.network_bounds import network_bounds


def network(first_width=4, width=3, activation="tanh", outputs=1, d=2):
    generator = np.random.default_rng(1)
    shapes = (first_width, d), (width, first_width), (width, outputs) if outputs > 1 else width
    return ThreeLayerNet(*map(generator.standard_normal, shapes), activation, 0.6)


def forward(net, w, X):
    first, output = w[: net.first.size].reshape(net.first.shape), w[net.first.size :]
    sums = (tensor(X) @ first.T) @ tensor(net.middle).T / len(net.first) ** net.scaling
    neurons = ACTIVATIONS[net.activation](sums)
    return neurons @ output.reshape(len(net.middle), -1) / len(net.middle) ** net.scaling


def risk(net, X, y, loss, weights=None):
    shares = tensor(np.full(len(X), 1 / len(X)) if weights is None else weights)
    targets = tensor(y).reshape(len(X), -1)
    return lambda w: shares @ LOSSES[loss](forward(net, w, X), targets).sum(dim=1)


def eigenvalues(net, X, y, loss):
    return np.linalg.eigvalsh(oracles.dense_hessian(risk(net, X, y, loss), net.parameters))


def theorem_6(run):
    with np.errstate(over="ignore", invalid="ignore"):
        found = {bound.name: bound for bound in network_bounds(Setting(run, Declared()))}
    return found["three_layer_smallest_eigenvalue"]


@pytest.mark.parametrize(
    ("activation", "loss", "outputs", "n"),
    [
        ("tanh", "squared", 1, 12),
        ("sigmoid", "logistic", 1, 5),
        ("erf", "pseudo_huber", 2, 5),
        ("softplus", "log_cosh", 2, 20),
        ("gelu", "squared", 1, 1),
    ],
)
def test_derivatives_match_autograd(activation, loss, outputs, n):
    net, (X, y) = network(activation=activation, outputs=outputs), sample(n, 2, loss, outputs)
    generator, w = np.random.default_rng(2), net.parameters
    weights, direction = generator.random(n), generator.standard_normal(w.size)
    function, named = risk(net, X, y, loss, weights), library_loss(loss)
    ahead, behind = (forward(net, tensor(w + h * direction), X).numpy() for h in (1e-6, -1e-6))
    assert_close(net.predict(X), forward(net, tensor(w), X).numpy().reshape(y.shape))
    assert_close(net.jacobian_product(X, direction), (ahead - behind).reshape(y.shape) / 2e-6, 1e-7)
    assert_close(net.gradient(X, y, named, weights), oracles.gradient(function, w))
    assert_close(
        net.hessian_operator(X, y, named, weights)(direction),
        oracles.dense_hessian(function, w) @ direction,
    )
    measured, truth = sg.curvature(net, X, y, named), eigenvalues(net, X, y, loss)
    assert_close([measured.smallest, measured.largest], truth[[0, -1]], 1e-7)
    assert -np.inf < measured.lower_bound <= truth[0]


def test_an_identity_middle_layer_gives_the_two_layer_network_and_its_exact_floor():
    two, (X, y) = oracles.network(2, 4, trained="both", scaling=0.5), sample(9, 2)
    three = ThreeLayerNet(two.hidden, 2 * np.eye(4), two.output)
    assert_close(three.predict(X), two.predict(X))
    assert three.curvature_floor(X, y) == pytest.approx(two.curvature_floor(X, y))
    assert ThreeLayerNet(two.hidden, np.zeros((4, 4)), two.output).curvature_floor(X, y) == 0


@pytest.mark.parametrize(
    ("neighbours", "left_out"),
    [
        (sg.LeaveOneOut(), [[row] for row in range(4)]),
        (sg.KFold(4), [[row] for row in range(4)]),
        (sg.LeaveGroupOut([0, 0, 1, 1]), [[0, 1], [2, 3]]),
    ],
)
def test_training_matches_separate_refits(neighbours, left_out):
    net, (X, y) = network(), sample(4, 2)

    def refit(rows):
        w, function = net.parameters, risk(net, X, y, "squared", np.isin(range(4), rows) / 4)
        for _ in range(3):
            w = w - 0.3 * oracles.gradient(function, w)
        return w

    run = sg.train(net, X, y, step_size=0.3, steps=3, neighbours=neighbours)
    full, others = refit(range(4)), [refit(np.delete(range(4), rows)) for rows in left_out]
    held_out = [
        float(risk(net, X[rows], y[rows], "squared")(tensor(w)))
        for rows, w in zip(left_out, others, strict=True)
    ]
    assert_close(run.model.parameters, full)
    assert np.array_equal(run.model.middle, net.middle)
    assert run.held_out_risk[-1] == pytest.approx(np.mean(held_out))
    distances = np.square(others - full).sum(axis=1)
    assert run.mean_squared_distance[-1] == pytest.approx(distances.mean())


def test_replace_one_and_float32():
    net, (X, y), (fresh, labels) = network(), sample(4, 2), sample(1, 2, seed=3)
    options = {"step_size": 0.3, "steps": 3}
    neighbours = sg.ReplaceOne(fresh, labels, rows=[0])
    run = sg.train(net, X, y, neighbours=neighbours, dtype="float32", **options)
    twin = sg.train(net, np.vstack([fresh, X[1:]]), np.append(labels, y[1:]), **options)
    distance = np.square(run.model.parameters - twin.model.parameters).sum()
    assert run.stability[-1] == pytest.approx(distance, rel=1e-3)


def test_random_starts_at_zero_and_is_immutable():
    net, (X, _) = ThreeLayerNet.random(2, 6, 3, first_width=5, activation="GELU"), sample(4, 2)
    assert (net.first.shape, net.middle.shape, net.activation) == ((5, 2), (6, 5), "gelu")
    assert ThreeLayerNet.random(2, 6).middle.shape == (6, 6)
    assert np.abs(net.predict(X)).max() < 1e-14
    before, given = net.parameters, net.parameters + 1
    moved = net.with_parameters(given)
    given[:] = 0
    assert np.array_equal(net.parameters, before)
    assert np.array_equal(moved.parameters, before + 1)
    assert np.array_equal(pickle.loads(pickle.dumps(moved)).predict(X), moved.predict(X))
    for name in ("first", "middle", "output"):
        assert not getattr(moved, name).flags.writeable
        with pytest.raises(AttributeError):
            setattr(net, name, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ThreeLayerNet(np.ones((4, 2)), np.ones((4, 3)), np.ones(3)), "middle as"),
        (lambda: ThreeLayerNet([[1.0]], [[np.nan]], [1.0]), "middle has NaN"),
        (lambda: ThreeLayerNet([[1.0]], [[1.0]], [1.0], "relu"), "Unknown activation"),
        (lambda: ThreeLayerNet([[1.0]], [[1.0]], [1.0], scaling=-1), "scaling"),
        (lambda: ThreeLayerNet.random(2, 5), "even width"),
        (lambda: ThreeLayerNet.random(2, 4, first_width=0), "first_width"),
        (lambda: ThreeLayerNet.random(2, 10**7), "memory"),
        (lambda: network().with_parameters(np.ones(3)), "parameters has shape"),
        (lambda: sg.train(network(), *sample(4, 2)), "Pass step_size"),
        (lambda: sg.train(network(activation="gelu"), *sample(4, 2), step_size=1e4), "diverged"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sg.InputError, match=message):
        call()


@pytest.mark.parametrize(("first_width", "width"), [(2, 5), (5, 2)])
def test_theorem_6_holds_between_checkpoints_and_is_the_stated_formula(first_width, width):
    net, (X, y) = network(first_width, width), sample(6, 2)
    bound = theorem_6(sg.train(net, X, y, step_size=0.5, steps=3, checkpoints=[]))
    models = sg.train(net, X, y, step_size=0.5, steps=3, checkpoints=range(3)).checkpoint_models
    assert bound.applies
    assert np.all(bound.curve <= [eigenvalues(model, X, y, "squared")[0] for model in models])

    slope, c = np.abs(net.predict(X) - y).max(), net.scaling
    p = np.linalg.norm(X, 2) ** 2 / len(X) * np.linalg.norm(net.middle, 2) ** 2 / width
    a = slope * 4 / 27**0.5 * np.abs(net.output).max() * p / first_width ** (2 * c)
    a, divisor = a / width ** (c - 1), first_width**c * width ** (c - 0.5)
    assert bound.curve[0] == pytest.approx(-(a + np.hypot(a, 2 * slope * p**0.5 / divisor)) / 2)
    assert bound.curve[0] > -(a + 2 * slope * np.sqrt(p / divisor))  # the printed form


def test_theorem_6_does_not_apply_to_other_models():
    for model, outputs in (network(outputs=2), 2), (sg.LinearModel([0.0, 0.0]), 1):
        bound = theorem_6(sg.train(model, *sample(4, 2, outputs=outputs), step_size=0.1, steps=1))
        assert (bound.applies_through, bound.value) == (-1, -np.inf)
