"""Each bound's curve, against its formula written out afresh with sums in place of recursions."""

from math import e, exp, hypot, inf, sqrt

import numpy as np
import oracles
import pytest
from oracles import LOSSES, SCALE, TRAINED, library_loss, named_bounds, sample

import stablegd as sg

B0, B1, B2, B3 = 1, 1, 4 / sqrt(27), 2  # of tanh
LOSS_SUPREMA = {
    "squared": (inf, 1, 0),
    "logistic": (1, 1 / 4, 1 / sqrt(108)),
    "pseudo_huber": (SCALE, 1, 48 / (sqrt(3125) * SCALE)),
    "log_cosh": (SCALE, 1, 4 / (sqrt(27) * SCALE)),
}
CX, CY, N, STEPS = 2.5, 1.8, 30, 6


def assert_curve(bound, expected):
    np.testing.assert_allclose(bound.curve, expected, rtol=1e-10, equal_nan=False)


def top(a, b):
    return np.linalg.eigvalsh([[a, b], [b, 0]])[-1]


@pytest.mark.parametrize("width", [2, 400])
def test_shallow_network_results(width):
    (X, y), eta, steps = sample(N, 3), 0.01, range(STEPS + 1)
    net = sg.TwoLayerNet.random(3, width)
    run = sg.train(net, X, y, "squared", eta, STEPS, sg.LeaveOneOut([0, 1]), checkpoints=steps)
    bounds, risk = named_bounds(run, max_input_norm=CX, max_target=CY), run.train_risk
    G, H, C0 = CX * B1, CX**2 * B2 / sqrt(width), CY**2 / 2
    kappa = H * sqrt(2 * C0)
    rho = min(G**2 + H * (sqrt(width) * B0 + CY), G**2 + 2 * kappa)
    assert bounds["shallow_gap"].constants == pytest.approx(
        {"G": G, "H": H, "C0": C0, "kappa": kappa, "rho": rho}
    )

    def gap(T):
        s = G**2 * eta * T / N
        return (4 * e**1.5 * s + 4 * e**3 * s**2) * np.mean(risk[:T]) if T else 0

    def stability(T):
        growth = (1 - 2 * eta * kappa) ** (1 - T)
        return 4 * e * eta**2 * T / N**2 * growth * 2 * G**2 * sum(risk[:T])

    P = run.spectral_stability
    assert_curve(bounds["shallow_gap"], [gap(T) for T in steps])
    assert_curve(bounds["shallow_stability"], [stability(T) for T in steps])
    assert_curve(bounds["shallow_gap_from_stability"], G * np.sqrt(2 * P * risk) + G**2 * P / 2)
    assert_curve(bounds["shallow_width"], [18 * (eta * T) ** 2 * CX**4 * B2**2 * C0 for T in steps])

    # The eigenvalues belong to this sample, so its own maxima serve.
    G = np.linalg.norm(X, axis=1).max()
    H = G**2 * B2 / sqrt(width)
    largest = G**2 + H * np.minimum(sqrt(width) * B0 + np.abs(y).max(), np.sqrt(2 * risk))
    assert_curve(bounds["shallow_smallest_eigenvalue"], -H * np.sqrt(2 * risk))
    assert_curve(bounds["shallow_largest_eigenvalue"], largest)


def weak_constants(net, loss, horizon):
    """Return L, β, ρ, ε and F2 for a tanh network that starts at f = 0 with |v| = 1."""
    (G1, G2, G3), m, root = LOSS_SUPREMA[loss], net.width**-net.scaling, sqrt(net.width)
    if net.trained == "first":
        F1, F2, F3 = m * root * B1 * CX, m * B2 * CX**2, m * B3 * CX**3
    else:
        v = 1 + m * B0 * horizon * (CY if loss == "squared" else G1)
        F1 = m * root * hypot(v * B1 * CX, B0)
        F2 = m * top(v * B2 * CX**2, B1 * CX)
        F3 = m * (v * B3 * CX**3 + 2 / sqrt(3) * B2 * CX**2)
    if loss == "squared":
        G1 = CY + F1 * CY * sqrt(horizon)
    return G1 * F1, G2 * F1**2 + G1 * F2, G3 * F1**3 + 3 * G2 * F1 * F2 + G1 * F3, G1 * F2, F2


def printed_theorem_1(L, beta, rho, negativity, eta, n):
    best, t = inf, len(eta)
    for alpha in (1 / 8, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 1, 3 / 2, 2, 4):
        a = 2 * eta * (negativity + 2 * beta / n) + eta ** (1 / alpha)
        cubic = sum(eta[j] ** (1 - 1 / (2 * alpha)) * sum(eta[:j]) for j in range(1, t))
        if np.all(a < 0.5) and n >= 24 * rho * L * exp(sum(a[1:])) * cubic:
            best = min(best, 4 * L**2 / n * sum(eta[j] * exp(sum(a[j + 1 :])) for j in range(t)))
    return best


@pytest.mark.parametrize("sizes", [np.full(STEPS, 0.02), np.linspace(0.05, 0.01, STEPS)])
@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.parametrize("loss", LOSSES)
def test_weak_convexity_results(loss, trained, sizes):
    net = sg.TwoLayerNet.random(3, 16, scaling=0.75, trained=trained)
    run = sg.train(net, *sample(N, 3, loss), library_loss(loss), sizes, STEPS)
    bounds = named_bounds(run, max_input_norm=CX, max_target=CY)
    G1, G2, _ = LOSS_SUPREMA[loss]

    def at(t):
        eta = sizes[:t]
        L, beta, rho, epsilon, F2 = weak_constants(net, loss, eta.sum())
        b = 0.0
        for s in range(t):
            local = F2 * min(G1, sqrt(2 * G2 * run.train_risk[s]))
            b += eta[s] * (min(epsilon, local + rho * b / 2) * b + 2 * L / N)
        growth = sum(eta[j] * np.prod(1 + epsilon * eta[j + 1 :]) for j in range(t))
        negativity = F2 * (CY if loss == "squared" else G1)
        return {
            "smoothness_constant": beta,
            "weak_convexity_constant": -epsilon,
            "weakly_convex_gap": 2 * L**2 / N * growth,
            "pointwise_gap_recursion": L * b,
            "pointwise_stability": b**2,
            "pointwise_gap": printed_theorem_1(L, beta, rho, negativity, eta, N),
        }

    expected = [at(t) for t in range(STEPS + 1)]
    for name in expected[0]:
        assert_curve(bounds[name], [values[name] for values in expected])
    assert np.isfinite(bounds["pointwise_gap"].curve[2])
    for looser in ("pointwise_gap", "weakly_convex_gap"):
        assert np.all(bounds["pointwise_gap_recursion"].curve <= bounds[looser].curve * (1 + 1e-12))


@pytest.mark.parametrize("trained", TRAINED)
def test_two_layer_hessian_bound(trained):
    net, (X, y) = oracles.network(3, 7, trained=trained), sample(N, 3)
    run = sg.train(net, X, y, "squared", 0.5, STEPS, checkpoints=range(STEPS))
    S, expected = np.linalg.norm(X.T @ X / N, 2), []
    for model in run.checkpoint_models:
        slope = np.abs(model.predict(X) - y).max() / 7**net.scaling
        a, b = slope * B2 * np.abs(model.output).max() * S, slope * B1 * sqrt(S)
        expected.append(-top(a, b) if trained == "both" else -a)
    assert_curve(named_bounds(run)["two_layer_smallest_eigenvalue"], expected)


def test_a_linear_model_gets_the_convex_bound():
    run = sg.train(sg.LinearModel.zeros(3), *sample(N, 3, "logistic"), "logistic", 0.5, STEPS)
    bounds = named_bounds(run, max_input_norm=CX)
    for name in ("weakly_convex_gap", "pointwise_gap_recursion"):
        assert bounds[name].applies
        assert_curve(bounds[name], 2 * 0.5 * CX**2 * np.arange(STEPS + 1) / N)


def test_two_layer_hessian_bound_allows_for_growth_between_checkpoints():
    net, (X, y) = sg.TwoLayerNet.random(3, 4, trained="both"), sample(N, 3)
    sparse, exact = (
        named_bounds(sg.train(net, X, 5 * y, "squared", 0.3, STEPS, checkpoints=marks))[
            "two_layer_smallest_eigenvalue"
        ].curve
        for marks in ([3], range(STEPS))
    )
    assert np.array_equal(sparse[[0, 3, 6]], exact[[0, 3, 6]])
    assert np.all(sparse[[1, 2, 4, 5]] < exact[[1, 2, 4, 5]])
