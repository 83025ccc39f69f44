"""Every public function that takes a run, on runs that are not plain descent."""

from functools import cache

import numpy as np
import pytest
import torch
from plain_loops import convolutional, images
from torch import nn

import stablegd as sg

X = np.cos(np.arange(36.0) ** 2).reshape(12, 3)
IMAGES, LABELS = images(12)
ADAM = sg.Algorithm(lambda module: torch.optim.Adam(module.parameters(), 0.05), batch_size=5)
DESCENT = sg.Algorithm(step_size=0.1)


def built_in(model, algorithm=DESCENT, **options):
    return sg.train(model, X, X[:, 0], steps=7, algorithm=algorithm, **options)


def module(X, y, algorithm):
    model, loss = sg.from_torch(convolutional()), nn.CrossEntropyLoss()
    return sg.train(model, X, y, loss, steps=7, algorithm=algorithm, evaluate_every=3)


# Each with what it must be declined for
RUNS = {
    "first": ("evaluate_every", lambda: built_in(sg.TwoLayerNet.random(3, 4), evaluate_every=3)),
    "both": (
        "evaluate_every",
        lambda: built_in(sg.TwoLayerNet.random(3, 4, trained="both"), evaluate_every=3),
    ),
    "three": ("evaluate_every", lambda: built_in(sg.ThreeLayerNet.random(3, 4), evaluate_every=3)),
    "adam": ("a PyTorch optimiser", lambda: built_in(sg.TwoLayerNet.random(3, 4), ADAM)),
    "module": ("a PyTorch optimiser", lambda: module(IMAGES, LABELS, ADAM)),
    "dataset": (
        "a Dataset",
        lambda: module(torch.utils.data.TensorDataset(IMAGES, LABELS), None, DESCENT),
    ),
}


@cache
def trained(name):
    return RUNS[name][1]()


@pytest.mark.parametrize("name", RUNS)
def test_no_bound_has_a_value_and_no_constant_is_refuted(name):
    run, constants = trained(name), sg.Constants(1e-9, 1e-9, 1e-9, 1e-9)
    everything = {"comparator": run.model, "noise_variance": 0.1, "nonconvexity": np.linalg.norm}
    for options in ({}, {"constants": constants, **everything}):
        for bound in sg.bounds(run, **options):
            assert bound.applies_through == -1
            assert bound.curve.shape == (8,)
            assert np.isinf(bound.curve).all()
            assert RUNS[name][0] in bound.hypotheses[0].detail
            assert not any("declare a larger" in h.detail for h in bound.hypotheses)


@pytest.mark.parametrize("name", RUNS)
def test_the_other_derivations_refuse_and_say_why(name):
    for function in (sg.certify, sg.oracle, sg.decompose_error, sg.estimate_leave_one_out):
        with pytest.raises(sg.InputError, match=RUNS[name][0]):
            function(trained(name))


@pytest.mark.parametrize("name", ["first", "adam", "dataset"])
def test_curvature_is_still_measured_at_each_checkpoint(name):
    run = trained(name)
    inputs, targets = (IMAGES, LABELS) if name == "dataset" else (X, X[:, 0])
    found = sg.curvature_along(run, tolerance=1e-3)
    wanted = sg.curvature(run.model, inputs, targets, run.loss, tolerance=1e-3)
    assert len(found) == len(run.checkpoints)
    assert found[-1].largest == pytest.approx(wanted.largest, rel=1e-2)
