"""The shortcuts in a round change no result: joined and halved segments, and subspace iteration."""

from functools import partial

import numpy as np
import pytest
from oracles import network, sample

from stablegd.backends.numba.stepper import KernelStepper
from stablegd.backends.stepper import NumpyStepper, Rows, Segment, Split
from stablegd.base.workers import Workers
from stablegd.models.losses import Squared
from stablegd.optim.optimizers import GradientDescent
from stablegd.training.distances import largest_eigenvalues
from stablegd.training.segments import map_segments, timed_segment


@pytest.mark.parametrize("kind", [KernelStepper, NumpyStepper])
@pytest.mark.parametrize("evaluated", [None, [], [0, 5, 11], [2], [7]])
@pytest.mark.parametrize(
    ("runs", "threads", "halved"), [(5, 2, 1), (6, 4, 2), (7, 4, 0), (3, 4, 0)]
)
def test_halved_segments_give_the_whole_ones_results(kind, evaluated, runs, threads, halved):
    net, (X, y) = network(3, 6), sample(12, 3)
    rows = Rows(X, y[:, None], np.full(12, 1 / 12), Squared())
    stepper, lengths = kind(net, rows, GradientDescent("auto")), []
    offsets = None if evaluated is None else np.array(evaluated, np.intp)
    segment, start = Segment(4, np.linspace(0.3, 0.1, 11), offsets), net.parameters
    splits = [Split(12, out, watched=out) for out in np.arange(runs)[:, None]]
    tasks = [(segment, [split], [stepper.initial_state(start)]) for split in splits]

    def work(task):
        lengths.append(len(task[0].step_sizes))
        return timed_segment(stepper, task)

    with Workers(threads, at_most=threads) as workers:
        shared = [vars(result) for (result,), _ in map_segments(work, tasks, workers)]
    np.testing.assert_equal(shared, [vars(stepper.advance(*task)[0]) for task in tasks])
    assert sorted(lengths) == [5] * halved + [6] * halved + [11] * (runs - halved)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("per_call", [2, 100])
def test_runs_that_share_a_call_give_their_own_results(threads, per_call):
    net, (X, y), generator = network(3, 6, trained="both"), sample(120, 3), np.random.default_rng(0)
    rows = Rows(X, y[:, None], np.full(120, 1 / 120), Squared())
    stepper, segment = KernelStepper(net, rows, GradientDescent(0.5)), Segment(0, np.full(9, 0.1))
    tasks = []
    for run, size in enumerate([0, 1, 50, 3, 48, 0, 97]):
        out = generator.permutation(110)[:size]
        split = Split(110, out, 110 + np.arange(run), out, run % 3 == 0, scored=run % 2 == 0)
        tasks.append((segment, [split], [stepper.initial_state(net.parameters + run / 10)]))
    with Workers(threads, at_most=threads) as workers:
        calls = list(map_segments(partial(timed_segment, stepper), tasks, workers, per_call))
    assert 1 < max(len(results) for results, _ in calls) <= per_call
    shared = [vars(result) for results, _ in calls for result in results]
    np.testing.assert_equal(shared, [vars(stepper.advance(*task)[0]) for task in tasks])


@pytest.mark.parametrize("tolerance", [1e-7, 1e-15])
def test_largest_eigenvalues_of_any_spectrum(tolerance, monkeypatch):
    generator, size = np.random.default_rng(0), 60
    spectra = [ratio ** np.arange(size) for ratio in (0, 0.1, 0.5, 0.7, 0.9, 0.999, 1)]
    spectra += [np.r_[1, 1 - gap, np.zeros(size - 2)] for gap in (0, 1e-6, 1e-3, 0.2)]
    turns = np.linalg.qr(generator.standard_normal((len(spectra), size, size))).Q
    grams = [turn * spectrum @ turn.T for turn, spectrum in zip(turns, spectra, strict=True)]
    grams, dense, left = np.array([*grams, np.zeros((size, size))]), np.linalg.eigvalsh, []
    monkeypatch.setattr(np.linalg, "eigvalsh", lambda some: left.append(len(some)) or dense(some))
    found = largest_eigenvalues(grams, tolerance)
    np.testing.assert_allclose(found, [1] * (len(grams) - 1) + [0], rtol=tolerance + 1e-14)
    assert 0 < left[0] <= len(grams) - 2
