"""`decompose_error`, against risks recomputed from each step's model."""

import gc

import numpy as np
import pytest
from oracles import Product, sample

import stablegd as sg
from stablegd.theory.declared import Constants, Declared
from stablegd.theory.setting import Setting
from stablegd.theory.weak import comparison
from stablegd.theory.weak.bounds import optimisation_bounds
from stablegd.theory.weak.decomposition import decompose_error

NET, TRAIN, TEST = sg.TwoLayerNet.random(3, 4096), sample(20, 3), sample(50, 3, seed=1)


def risk(model, X, y):
    return np.mean((model.predict(X) - y) ** 2) / 2


def test_the_terms_sum_to_the_test_error_of_a_random_step():
    run = sg.train(NET, *TRAIN, steps=6, neighbours=sg.KFold(2), test=TEST, checkpoints=range(6))
    parts = decompose_error(run)
    tested = [risk(model, *TEST) for model in run.checkpoint_models]
    expected = [tested[0]] + [np.mean(tested[1 : t + 1]) for t in range(1, 7)]
    assert parts.gap_source == "test data"
    np.testing.assert_allclose(parts.test_error, expected)
    total = parts.generalisation + parts.optimisation + parts.approximation
    np.testing.assert_allclose(total, expected)
    np.testing.assert_allclose(parts.approximation, risk(parts.comparator, *TRAIN))
    assert "penalised minimiser for step 6" in parts.notes[0]

    assert parts.test_error_bound.applies
    assert np.all(parts.optimisation <= parts.optimisation_bound.curve)
    total = parts.generalisation_bound.curve + parts.optimisation_bound.curve + parts.approximation
    np.testing.assert_allclose(parts.test_error_bound.curve, total)


def test_the_solve_is_shared_with_the_bounds_and_freed_with_the_run(monkeypatch):
    run = sg.train(NET, *TRAIN, steps=6)
    true_risk = optimisation_bounds(Setting(run, Declared()))[2]
    monkeypatch.setattr(comparison, "minimise", None)
    assert decompose_error(run).test_error_bound.value == true_risk.value
    held = len(comparison._solved)
    del run
    gc.collect()
    assert len(comparison._solved) < held


def test_a_run_outside_the_theorem_is_still_measured():
    run = sg.train(NET, *TRAIN, step_size=1.0, steps=9, neighbours=sg.KFold(4), dtype="float32")
    parts = decompose_error(run)
    assert (parts.gap_source, parts.comparator) == ("neighbours", run.model)
    assert parts.test_error[-1] == pytest.approx(run.held_out_risk[1:].mean())
    assert np.all(parts.optimisation > 0)
    assert parts.optimisation_bound.applies_through == 0


def test_a_vacuous_bound_does_not_choose_the_comparator():
    run = sg.train(sg.TwoLayerNet.random(3, 32), *TRAIN, steps=9)
    parts = decompose_error(run)
    assert parts.comparator is run.model
    assert (parts.optimisation_bound.applies, parts.optimisation_bound.vacuous) == (True, True)


def test_a_comparator_is_used_at_every_step():
    run, u = sg.train(sg.LinearModel.zeros(3), *TRAIN, step_size=0.1, steps=4), [0.3, 0.0, 0.4]
    parts = decompose_error(run, sg.LinearModel(u))
    np.testing.assert_allclose(parts.approximation, risk(sg.LinearModel(u), *TRAIN))
    np.testing.assert_allclose(parts.optimisation_bound.curve[1:], 0.25 / (0.2 * np.arange(1, 5)))
    assert (parts.generalisation, parts.test_error, parts.gap_source) == (None, None, None)
    assert "not measured" in parts.notes[1]
    assert "generalisation=None" in repr(parts)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_users_model_needs_constants_only_for_the_bounds(steps):
    run = sg.train(Product(1.0, 1.0), [1.0, 1.0], [2.0, 1.5], step_size=0.02, steps=steps)
    plain, declared = (decompose_error(run, constants=c) for c in (None, Constants(5, 10)))
    assert plain.optimisation.shape == (steps + 1,)
    assert (plain.test_error_bound.applies, declared.test_error_bound.applies) == (False, True)


def test_bad_input():
    with pytest.raises(sg.InputError, match="Expected a Run"):
        decompose_error(NET)
    with pytest.raises(sg.InputError, match="Pass Constants"):
        decompose_error(sg.train(NET, *TRAIN, steps=1), constants={"L": 1})
