"""Richards & Rabbat's results for networks, on a run."""

import numpy as np

from stablegd.models.smoothness import (
    top_second_moment,
)
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.bound import Bound
from stablegd.theory.setting import Result, Setting
from stablegd.theory.weak import formulas
from stablegd.theory.weak.conditions import PAPER, known_loss

_HESSIAN = Result(
    "two_layer_smallest_eigenvalue",
    f"{PAPER}, Theorem 3",
    "smallest eigenvalue",
    "−(a + √(a² + 4b²))/2",
)


def network_bounds(setting: Setting) -> list[Bound]:
    """Evaluate Theorem 3."""
    return [_two_layer_hessian(setting)]


def _two_layer_hessian(setting: Setting) -> Bound:
    run, net = setting.run, setting.run.start
    form = [
        setting.fact("The model is a two-layer network", isinstance(net, TwoLayerNet)),
        setting.one_output(),
        known_loss(setting),
    ]
    if any(hypothesis.status == "failed" for hypothesis in form):
        return setting.bound(_HESSIAN, None, form)

    layers, second_moment = net.layers, top_second_moment(run.X)
    # ‖v‖∞ is known at the checkpoints, and between them it moves no further than the run does.
    at_checkpoints = np.array([np.abs(model.output).max() for model in run.checkpoint_models])
    latest = np.searchsorted(run.checkpoints, np.arange(run.steps + 1), side="right") - 1
    output_size = at_checkpoints[latest]
    if layers.both:
        travelled = np.concatenate([[0.0], np.cumsum(run.step_lengths)])
        output_size = output_size + (travelled - run.path_length[latest])
    curve = formulas.two_layer_smallest_eigenvalue(
        run.largest_slope,
        output_size,
        scale=layers.scale,
        max_first=layers.activation.max_first,
        max_second=layers.activation.max_second,
        second_moment=second_moment,
        both=layers.both,
    )
    named = {"G1": run.largest_slope[-1], "max_output": output_size[-1], "S": second_moment}
    return setting.bound(_HESSIAN, curve, form, {k: float(v) for k, v in named.items()})
