"""The checks of Richards & Rabbat's results for networks, and the derivatives that they rest on."""

import numpy as np
import oracles
import pytest

from stablegd.models.losses import as_loss
from stablegd.theory.exact import Problem
from stablegd.theory.weak.checks import counterexamples


@pytest.mark.parametrize(
    ("build", "printed", "corrected"),
    [
        (counterexamples.sparse_hidden_norm, (1032 / 360, 37 / 60), (1032 / 360, 1032 / 360)),
        (counterexamples.sparse_short_run, (75 / 36, 1), (25 / 36, 1)),
        (counterexamples.unlimited_step, (np.hypot(1, 50**0.5 - 1) - 1, 0.05), (0.2952593, 2)),
    ],
)
def test_counterexamples(build, printed, corrected):
    example = build()
    assert example.reproduced
    assert example.printed == pytest.approx(printed)
    assert example.corrected == pytest.approx(corrected)


@pytest.mark.parametrize("trained", oracles.TRAINED)
@pytest.mark.parametrize("loss", oracles.LOSSES)
def test_dense_derivatives_and_descent_match_autograd(loss, trained):
    net, (X, y) = oracles.network(2, 3, "gelu", trained), oracles.sample(4, 2, loss)
    task = Problem.of(net, as_loss(oracles.library_loss(loss)), X, y)
    path = task.descend(0.3, 2)
    oracles.assert_close(path, oracles.descend(net, X, y, loss, [0.3, 0.3]))
    rows, risk = task.weighted(np.eye(4)), oracles.risk_function(net, X[[1]], y[[1]], loss)
    oracles.assert_close(task.losses(path)[2], oracles.row_losses(net, path[2], X, y, loss))
    oracles.assert_close(rows.gradient(path[:, None])[2, 1], oracles.gradient(risk, path[2]))
    oracles.assert_close(rows.hessian(path[:, None])[2, 1], oracles.dense_hessian(risk, path[2]))
