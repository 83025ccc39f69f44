"""Quick estimators and synthetic tables. Every setting is given, so no default matters."""

import numpy as np
import pandas as pd

import stablegd as sg
from stablegd.estimators.members.networks import Network
from stablegd.estimators.predictor import Function, Predictor

SETTINGS = {
    "width": 16,
    "activation": "tanh",
    "weight_decay": 0.0,
    "max_steps": 60,
    "neighbours": 5,
    "n_jobs": 1,
    "random_state": 0,
}


def regressor(**changes):
    return sg.StableRegressor(**SETTINGS | changes)


def classifier(**changes):
    return sg.StableClassifier(**SETTINGS | changes)


def networks(n_folds, n_inputs, generator, gains=1):
    """A predictor of random networks."""
    nets = [
        sg.TwoLayerNet(gains * generator.normal(size=(6, n_inputs)), generator.normal(size=6))
        for _ in range(n_folds)
    ]
    return Predictor(Network(nets[0]), tuple(map(Network, nets)), None)


class Line(Function):
    def __init__(self, slopes):
        self.slopes = slopes

    def predict(self, inputs):
        return inputs @ self.slopes


def Lines(n_folds, n_inputs, generator):
    """A predictor that is no network: a random linear function for each fold."""
    lines = tuple(map(Line, generator.normal(size=(n_folds, n_inputs, 1))))
    return Predictor(lines[0], lines, None)


def curve(n=60, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + noise * rng.normal(size=n)


def blobs(n=60, classes=3, seed=0):
    y = np.arange(n) % classes
    angles = 2 * np.pi * y / classes
    centres = 4 * np.column_stack([np.cos(angles), np.sin(angles)])
    return centres + np.random.default_rng(seed).normal(size=(n, 2)), y


def mixed(n=60, seed=0):
    """A number with missing cells, a text, a date, a boolean and a constant, and a target."""
    rng = np.random.default_rng(seed)
    size, days = rng.uniform(1, 9, n).round(2), rng.integers(0, 700, n)
    colour = rng.choice(["red", "green", "blå"], n)
    frame = pd.DataFrame(
        {
            "size": np.where(np.arange(n) % 7 == 0, np.nan, size),
            "colour": colour,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
            "coated": rng.random(n) < 0.5,
            "site": 4.0,
        }
    )
    return frame, size / 4 + 2 * (colour == "red") + days / 350 + 0.1 * rng.normal(size=n)


def notes(n, seed=0):
    """A number and a sentence, one word of which gives the class."""
    rng = np.random.default_rng(seed)
    failed = rng.random(n) < 0.5
    filler = [
        "the",
        "sample",
        "left",
        "furnace",
        "early",
        "after",
        "cooling",
        "in",
        "oil",
        "under",
        "load",
        "near",
        "its",
        "edge",
    ]
    words = np.where(
        failed, rng.choice(["cracked", "warped"], n), rng.choice(["polished", "sound"], n)
    )
    texts = [" ".join(rng.permutation([word, *rng.choice(filler, 5)])) for word in words]
    return pd.DataFrame({"size": rng.normal(size=n), "note": texts}), failed
