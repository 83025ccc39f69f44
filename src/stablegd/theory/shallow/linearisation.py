"""A model against its first-order expansion at the start."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from stablegd.base.arrays import Floats, as_inputs
from stablegd.base.errors import InputError
from stablegd.models.linear import LinearModel
from stablegd.models.protocol import Model, require_model
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.shallow.kernel_formulas import remainder_bound


@dataclass(frozen=True, eq=False)
class Linearisation:
    """Three arrays, each shaped like the model's predictions.

    Attributes:
        predictions: f(x; w₀) + J₀·(w − w₀).
        remainder: The measured f(x; w) minus `predictions`.
        bound: A bound on the remainder's size, rounding apart. It is infinite for a model whose
            curvature is not known.
    """

    predictions: Floats
    remainder: Floats
    bound: Floats


def linearise(start: Model, model: Model, X: ArrayLike) -> Linearisation:
    """Expand `model` to first order about `start`, which is the same model at other parameters.

    For a two-layer network with output weights u, whose hidden weights moved by D, the bound is
    ½·max|u|·B2·‖x‖²·‖D‖op² (Richards & Kuzborskij 2021, Lemma 8, corrected). Output weights that
    moved by δu add B1·‖x‖·‖D‖op·‖δu‖. Here u includes the factor width^−scaling.
    """
    require_model(start)
    require_model(model)
    if _architecture(start) != _architecture(model):
        raise InputError(
            "start and model differ in more than their trained parameters. "
            "Pass two points of one run, such as run.start and run.model."
        )
    inputs, move = as_inputs(X, start.n_features), model.parameters - start.parameters
    predictions = start.predict(inputs) + start.jacobian_product(inputs, move)
    remainder = model.predict(inputs).reshape(predictions.shape) - predictions
    if isinstance(start, TwoLayerNet):
        bound = _network_bound(start, move, inputs).reshape(predictions.shape)
    else:
        bound = np.full(predictions.shape, 0.0 if isinstance(start, LinearModel) else np.inf)
    return Linearisation(predictions, remainder, bound)


def _architecture(model: Model) -> tuple[object, ...]:
    shared = (type(model), model.n_features, model.n_outputs, model.parameters.size)
    if not isinstance(model, TwoLayerNet):
        return shared
    frozen = model.output.ravel().tolist() if model.trained == "first" else None
    return (*shared, model.activation, model.scaling, frozen)


def _network_bound(start: TwoLayerNet, move: Floats, inputs: Floats) -> Floats:
    layers, phi = start.layers, start.layers.activation
    hidden, output = layers.split(move)
    distance, norms = float(np.linalg.norm(hidden, 2)), np.linalg.norm(inputs, axis=1)[:, None]
    curvatures = layers.scale * np.abs(layers.output).max(axis=0) * phi.max_second * norms**2
    bound = remainder_bound(curvatures, distance)
    if layers.both:
        bound += layers.scale * phi.max_first * norms * distance * np.linalg.norm(output, axis=0)
    return bound
