"""One Algorithm drives training, replay, checkpoints and what theory accepts."""

import pickle
from dataclasses import dataclass

import numpy as np
import oracles
import pytest
import torch
from long_jobs import contents, stop_at
from oracles import assert_close, network, sample

import stablegd as sg
from stablegd.optim.optimizers import GradientDescent, Optimizer
from stablegd.training.replay import Replay

NET, (X, Y) = network(3, 6), sample(12, 3)


@dataclass(frozen=True)
class Adam(Optimizer):
    """A new optimiser, with no change anywhere else."""

    beta2: float = 0.999

    def initial_state(self, weights):
        return {"mean": np.zeros_like(weights), "square": np.zeros_like(weights)}

    def update(self, gradient, state, step):
        mean = 0.9 * state["mean"] + 0.1 * gradient
        square = self.beta2 * state["square"] + (1 - self.beta2) * gradient**2
        root = np.sqrt(square / (1 - self.beta2 ** (step + 1))) + 1e-8
        return mean / (1 - 0.9 ** (step + 1)) / root, {"mean": mean, "square": square}


def train(optimizer, **options):
    algorithm = sg.Algorithm(optimizer, step_size=0.05)
    return sg.train(NET, X, Y, steps=12, neighbours=sg.KFold(3), algorithm=algorithm, **options)


def test_a_new_optimiser_trains_and_replays_as_pytorchs_does():
    risk, w = oracles.risk_function(NET, X, Y, "squared"), oracles.tensor(NET.parameters)
    optimiser = torch.optim.Adam([w.requires_grad_()], 0.05)
    for _ in range(12):
        optimiser.zero_grad()
        risk(w).backward()
        optimiser.step()
    run = train(Adam())
    assert_close(run.model.parameters, w.detach().numpy())
    replay = Replay(run)
    for step in (5, 12):
        replay.advance_to(step)
    assert np.array_equal(replay.parameters, run.model.parameters)


def test_its_state_is_saved_and_it_identifies_the_checkpoint(tmp_path):
    with pytest.raises(sg.Interrupted):
        train(Adam(), checkpoint_folder=tmp_path, progress=stop_at(4))
    for other in (Adam(0.9), GradientDescent()):
        with pytest.raises(sg.InputError, match="the optimiser differs"):
            train(other, checkpoint_folder=tmp_path)
    np.testing.assert_equal(
        *(contents(train(Adam(), checkpoint_folder=f)) for f in (tmp_path, None))
    )


@dataclass(frozen=True)
class Doubled(GradientDescent):
    def update(self, gradient, state, step):
        return 2 * gradient, {}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: train(Adam()), "Adam"),
        (lambda: train(Doubled()), "Doubled"),
    ],
)
def test_theory_declines_whatever_is_not_known_to_be_plain_descent(make, named):
    run = make()
    assert not any(bound.applies for bound in sg.bounds(run))
    for function in (sg.certify, sg.estimate_leave_one_out, sg.decompose_error):
        with pytest.raises(sg.InputError, match=named):
            function(run)


def test_a_subclass_of_descent_is_not_handed_to_the_kernel():
    expected = oracles.descend(NET, X, Y, "squared", [0.1] * 12)[-1]
    assert_close(train(Doubled()).model.parameters, expected)


@pytest.mark.parametrize("step_size", [None, "auto", [0.1, 0.2] * 4, lambda t: 1 / (t + 2)])
def test_a_runs_algorithm_repeats_it_even_after_pickling(step_size):
    run = sg.train(NET, X, Y, step_size=step_size, steps=8, momentum=0.5, weight_decay=0.01)
    algorithm = pickle.loads(pickle.dumps(run)).algorithm
    again = sg.train(NET, X, Y, steps=8, algorithm=algorithm)
    np.testing.assert_equal(contents(again), contents(run))


@pytest.mark.parametrize("option", [{"step_size": 0.1}, {"momentum": 0.5}, {"weight_decay": 0.1}])
def test_an_algorithm_and_its_shorthand_are_not_mixed(option):
    with pytest.raises(sg.InputError, match="Leave out step_size"):
        train(Adam(), **option)
