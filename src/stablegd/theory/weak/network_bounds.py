"""Richards & Rabbat's results for networks, on a run."""

from typing import Any

import numpy as np

from stablegd.base.arrays import Floats
from stablegd.models.smoothness import top_second_moment
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.bound import Bound
from stablegd.theory.setting import Result, Setting
from stablegd.theory.weak import formulas
from stablegd.theory.weak.both_layers import both_layers_bounds
from stablegd.theory.weak.conditions import PAPER, known_loss
from stablegd.theory.weak.network_formulas import three_layer_smallest_eigenvalue
from stablegd.training.run import Run

_TWO_LAYERS = Result(
    "two_layer_smallest_eigenvalue",
    f"{PAPER}, Theorem 3",
    "smallest eigenvalue",
    "−(a + √(a² + 4b²))/2",
)
_THREE_LAYERS = Result(
    "three_layer_smallest_eigenvalue",
    f"{PAPER}, Theorem 6",
    "smallest eigenvalue",
    "−(a + √(a² + 4b²))/2, with ‖S‖·‖A2‖²/m1^2c for ‖S‖",
)


def network_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorems 3, 6 and 4."""
    hessians = _two_layer_hessian(setting), _three_layer_hessian(setting)
    return [*hessians, *both_layers_bounds(setting)]


def _two_layer_hessian(setting: Setting) -> Bound:
    run, net = setting.run, setting.run.start
    form = [
        setting.fact("The model is a two-layer network", isinstance(net, TwoLayerNet)),
        setting.one_output(),
        known_loss(setting),
    ]
    if any(hypothesis.status == "failed" for hypothesis in form):
        return setting.bound(_TWO_LAYERS, None, form)

    layers, second_moment, output_size = net.layers, top_second_moment(run.X), _output_size(run)
    curve = formulas.two_layer_smallest_eigenvalue(
        run.largest_slope,
        output_size,
        scale=layers.scale,
        max_first=layers.activation.max_first,
        max_second=layers.activation.max_second,
        second_moment=second_moment,
        both=layers.both,
    )
    return setting.bound(_TWO_LAYERS, curve, form, _named(run, output_size, second_moment))


def _three_layer_hessian(setting: Setting) -> Bound:
    run, net = setting.run, setting.run.start
    form = [
        setting.fact("The model is a three-layer network", isinstance(net, ThreeLayerNet)),
        setting.one_output(),
        known_loss(setting),
    ]
    if any(hypothesis.status == "failed" for hypothesis in form):
        return setting.bound(_THREE_LAYERS, None, form)

    second_moment, output_size = top_second_moment(run.X), _output_size(run)
    curve = three_layer_smallest_eigenvalue(
        run.largest_slope,
        output_size,
        first_width=net.first_width,
        width=net.width,
        scaling=net.scaling,
        activation=net.layers.activation,
        second_moment=second_moment,
        middle_moment=net.middle_moment,
    )
    named = {**_named(run, output_size, second_moment), "P": second_moment * net.middle_moment}
    return setting.bound(_THREE_LAYERS, curve, form, named)


def _output_size(run: Run[Any]) -> Floats:
    """Bound ‖v‖∞ at each step. After a checkpoint it moves no further than the run does."""
    at_checkpoints = np.array([np.abs(model.output).max() for model in run.checkpoint_models])
    latest = np.searchsorted(run.checkpoints, np.arange(run.steps + 1), side="right") - 1
    travelled = np.concatenate([[0.0], np.cumsum(run.step_lengths)])
    since = travelled - run.path_length[latest] if run.start.layers.both else 0.0
    return np.asarray(at_checkpoints[latest] + since)


def _named(run: Run[Any], output_size: Floats, second_moment: float) -> dict[str, float]:
    slope, largest = float(run.largest_slope[-1]), float(output_size[-1])
    return {"G1": slope, "max_output": largest, "S": second_moment}
