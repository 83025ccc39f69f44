"""The teacher's declared constants are true of the rows that it draws."""

import numpy as np
import pytest
from scipy import optimize

import stablegd as sg
from stablegd.apps.studies.teacher import Teacher


def test_a_sample_has_the_declared_norm_and_noise():
    teacher = Teacher.random(3, seed=1, noise=0.6, max_input_norm=2.5)
    X, y = teacher.sample(40_000, seed=1)
    noise = y - np.tanh(X @ teacher.net.hidden.T).mean(axis=1)
    np.testing.assert_allclose(np.linalg.norm(X, axis=1), 2.5)
    np.testing.assert_allclose(X.T @ X / len(X), np.eye(3) * 2.5**2 / 3, atol=0.05)
    assert 0.599 < np.abs(noise).max() <= 0.6
    assert noise.var() == pytest.approx(teacher.noise_variance, rel=0.02)
    assert np.abs([noise.mean(), *(noise @ X / len(X))]).max() < 0.01
    assert np.abs(y).max() <= teacher.max_target <= 1.6


def test_a_seed_fixes_the_sample_and_is_independent_of_the_start_with_that_seed():
    teacher = Teacher.random(50)
    (X, y), (more_X, more_y) = teacher.sample(5, 3), teacher.sample(9, 3)
    np.testing.assert_array_equal(X, more_X[:5])
    np.testing.assert_allclose(y, more_y[:5], rtol=1e-12)
    assert not np.allclose(X, teacher.sample(5, 4)[0])
    for hidden in (sg.TwoLayerNet.random(50, 10, 3).hidden, Teacher.random(50, seed=3).net.hidden):
        assert abs(X[0] @ hidden[0]) < 0.6 * np.linalg.norm(hidden[0])


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "gelu"])
@pytest.mark.parametrize("paired", [True, False])
def test_a_near_teacher_is_at_its_distance_and_no_input_breaks_its_bound(activation, paired):
    rng = np.random.default_rng(0)
    start = sg.TwoLayerNet.random(3, 16, activation=activation, trained="both")
    if not paired:
        start = sg.TwoLayerNet(rng.normal(size=(5, 3)), rng.normal(size=5), activation, 0.75)
    teacher = Teacher.near(start, 0.7, noise=0.1, max_input_norm=1.5)
    assert np.linalg.norm(teacher.net.parameters - start.parameters) == pytest.approx(0.7)
    np.testing.assert_array_equal(teacher.net.output, start.output)

    X, y = teacher.sample(500)
    worst = optimize.minimize(
        lambda x: -abs(teacher.net.predict([1.5 * x / np.linalg.norm(x)])[0]), X[np.argmax(abs(y))]
    )
    assert 0.1 - worst.fun <= teacher.max_target


def test_a_near_teacher_keeps_its_signal_and_its_bound_as_the_width_grows():
    for width in (64, 4096):
        teacher = Teacher.near(sg.TwoLayerNet.random(4, width), 1.0, noise=0)
        assert 0.3 < np.abs(teacher.sample(200)[1]).max() <= teacher.max_target <= 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Teacher.random(3, noise=-1), "noise"),
        (lambda: Teacher.random(3, noise=float("nan")), "noise"),
        (lambda: Teacher.random(3, max_input_norm=0), "max_input_norm"),
        (lambda: Teacher.random(0), "n_features"),
        (lambda: Teacher.random(3).sample(0), "rows"),
        (lambda: Teacher.random(3).sample(5, seed=-1), "seed"),
        (lambda: Teacher(sg.TwoLayerNet.random(3, 4, n_outputs=2)), "one output"),
        (lambda: Teacher.near("net", 1), "TwoLayerNet"),
        (lambda: Teacher.near(sg.TwoLayerNet.random(3, 4), 0), "distance"),
        (lambda: Teacher.near(sg.TwoLayerNet([[1.0]], [0.0]), 1), "not all 0"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(sg.InputError, match=message):
        build()
