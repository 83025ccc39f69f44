import numpy as np
import pytest
from refits import left_out_runs, row_losses, standard_table

import stablegd as sg
from stablegd.models.activations import ACTIVATIONS
from stablegd.models.losses import LOSSES
from stablegd.theory import certificate as module

pytestmark = pytest.mark.filterwarnings("ignore:The training risk rose")


def random_run(activation, loss, seed):
    """Vary the data, the width, the scaling and the step, with outliers and oversized steps."""
    rng = np.random.default_rng([seed, len(activation), len(loss)])
    n, d, width = rng.choice([2, 5, 12]), rng.choice([1, 2, 6]), rng.choice([1, 4, 32, 256])
    X = rng.normal(size=(n, d)) * rng.choice([0.3, 1, 3]) / np.sqrt(d)
    y = rng.choice([-1.0, 1.0], n) if loss == "logistic" else rng.normal(size=n)
    if seed % 3 == 0:
        X[0] *= 6
        y[-1] *= 1 if loss == "logistic" else 10
    output = rng.choice([-1.0, 1.0], width) * (rng.uniform(0.2, 2, width) if seed % 2 else 1)
    scaling = rng.choice([0.5, 0.5, 0.75, 1.0])
    net = sg.TwoLayerNet(rng.normal(size=(width, d)), output, activation, scaling)
    slope = ACTIVATIONS[activation].max_first * np.linalg.norm(output) * width**-scaling
    smoothness = LOSSES[loss].suprema[1] * slope**2 * np.linalg.eigvalsh(X.T @ X / n)[-1]
    sizes = rng.choice([0.05, 0.4, 1.0, 1.85, 2.5, 5]) / smoothness * np.ones(25)
    return sg.train(net, X, y, loss, sizes * (rng.uniform(0, 1, 25) if seed % 4 == 0 else 1), 25)


@pytest.mark.parametrize("loss", ["squared", "logistic", "pseudo_huber", "log_cosh"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_no_left_out_run_ever_exceeds_its_certificate(activation, loss):
    finite = 0
    for seed in range(6):
        try:
            run = random_run(activation, loss, seed)
            predictions, offsets = left_out_runs(run)
        except sg.DivergenceError:
            continue
        found = sg.certify(run)
        assert (row_losses(run, predictions) <= found.losses * (1 + 1e-9)).all()
        assert (np.linalg.norm(offsets, axis=2) <= found.distances * (1 + 1e-9) + 1e-14).all()
        np.testing.assert_array_equal(found.risk, found.losses.mean(axis=1))
        finite += np.isfinite(found.risk[5:]).sum()
    assert finite > 10


def test_no_neuron_moves_further_than_its_own_bound(monkeypatch):
    X, y, step_size = standard_table(40, 2)
    run = sg.train(sg.TwoLayerNet.random(3, 2048), X, y, step_size=step_size, steps=20)
    seen, original = [], module.OffsetBounds.neuron_distance
    monkeypatch.setattr(
        module.OffsetBounds, "neuron_distance", lambda self: seen.append(original(self)) or seen[-1]
    )
    found = sg.certify(run)
    by_neuron = np.linalg.norm(left_out_runs(run)[1].reshape(21, 40, 2048, 3), axis=3).max(axis=2)
    assert (by_neuron[:-1] <= np.array(seen) * (1 + 1e-9) + 1e-14).all()
    assert (seen[-1] < found.distances[-2] / 4).all()


def test_it_is_exact_in_distance_after_one_step_and_stays_near_the_truth():
    X, y, step_size = standard_table(200, 4)
    net = sg.TwoLayerNet.random(5, 512)
    run = sg.train(net, X, y, step_size=step_size, steps=25, neighbours=sg.LeaveOneOut())
    found = sg.certify(run)
    assert np.mean(found.distances[1] ** 2) == pytest.approx(run.mean_squared_distance[1], 1e-9)
    ratios = found.risk / run.held_out_risk
    assert ratios[0] == pytest.approx(1)
    assert 1 < ratios[10] < 1.15
    assert 1 < ratios[25] < 1.6


def test_a_long_run_ends_in_infinity_and_says_so():
    X, y, step_size = standard_table(30, 3)
    run = sg.train(sg.TwoLayerNet.random(4, 16), X, y, step_size=step_size, steps=400)
    found = sg.certify(run)
    assert np.isposinf(found.risk[100:]).all()
    assert not any(np.isnan(a).any() for a in (found.risk, found.losses, found.distances))
    assert found.risk[found.useful_through + 1] > found.risk[0] >= found.risk[found.useful_through]
    assert f"nothing useful after step {found.useful_through}" in repr(found)


def test_float32_runs_and_runs_without_steps_are_certified_in_float64():
    X, y, _ = standard_table(30, 3)
    net = sg.TwoLayerNet.random(4, 16)
    single, double = (sg.train(net, X, y, steps=5, dtype=t) for t in ("float32", "float64"))
    np.testing.assert_array_equal(sg.certify(single).risk, sg.certify(double).risk)
    assert sg.certify(sg.train(net, X, y, steps=0)).risk == pytest.approx([0.5])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (sg.TwoLayerNet.random(4, 8, trained="both"), "trains both"),
        (sg.TwoLayerNet.random(4, 8, n_outputs=2), "one output"),
        (sg.LinearModel.zeros(4), "this is a LinearModel"),
    ],
)
def test_other_settings_are_refused_with_the_reason(model, reason):
    X, y, _ = standard_table(10, 3)
    run = sg.train(model, X, np.tile(y[:, None], model.n_outputs), steps=2)
    with pytest.raises(sg.InputError, match=reason):
        sg.certify(run)
