"""One seed gives one result, bit for bit, however the work is divided."""

import dataclasses

import joblib
import numpy as np
import pytest
import threadpoolctl
from oracles import sample

import stablegd as sg
from stablegd.base.workers import Workers
from stablegd.training import engine

CASES = {
    "float32": (sg.TwoLayerNet.random(5, 38, activation="gelu", trained="both"), "float32"),
    "float64": (sg.TwoLayerNet.random(5, 38, activation="softplus"), "float64"),
    "linear": (sg.LinearModel.zeros(5), "float32"),
}


def measure(case, **options):
    """Return every number in a run that stops early."""
    model, dtype = CASES[case]
    run = sg.train(
        model,
        *sample(30, 5),
        "log_cosh",
        1.5,
        4000,
        sg.KFold(7),
        patience=12,
        test=sample(9, 5, seed=1),
        checkpoints=[5],
        dtype=dtype,
        **options,
    )
    assert run.stop_reason == "no improvement"
    values = {field.name: getattr(run, field.name) for field in dataclasses.fields(run)}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return arrays | {"last": run.model.parameters, "best": run.best_model.parameters}


@pytest.mark.parametrize("n_jobs", [2, 3, -1])
@pytest.mark.parametrize("case", CASES)
def test_any_number_of_threads(case, n_jobs):
    np.testing.assert_equal(measure(case, n_jobs=n_jobs), measure(case, n_jobs=1))


@pytest.mark.parametrize("length", [1, 3, 7])
@pytest.mark.parametrize("case", CASES)
def test_any_round_length(case, length, monkeypatch):
    expected = measure(case)
    monkeypatch.setattr(engine.Engine, "_round_length", lambda *_: length)
    np.testing.assert_equal(measure(case), expected)


def test_worker_processes():
    expected = {case: measure(case, n_jobs=1) for case in CASES}

    # Defined here so that it is sent by value, and the workers need not import this module.
    def blas_threads(_):
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if "numpy" in pool["filepath"]}

    with joblib.parallel_config(backend="loky", n_jobs=2, inner_max_num_threads=2):
        np.testing.assert_equal({case: measure(case) for case in CASES}, expected)
        with Workers(None, at_most=2) as workers:
            assert workers.count == 2
            assert set().union(*workers.map(blas_threads, range(4))) <= {1}


def test_the_callers_blas_threads_are_restored():
    def counts():
        return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]

    measure("linear")
    with threadpoolctl.threadpool_limits(2, user_api="blas"):
        before = counts()
        measure("linear")
        assert counts() == before
