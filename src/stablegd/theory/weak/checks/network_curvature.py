"""Checks of Richards & Rabbat's Theorems 3 and 6, and of Assumption 5 for two layers."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from stablegd.base.arrays import Floats
from stablegd.models.three_layer import ThreeLayerNet
from stablegd.models.two_layer import TwoLayerNet
from stablegd.theory.checking.statement import Case, Family, Statement
from stablegd.theory.weak.checks.small_networks import Task, draw_task
from stablegd.theory.weak.complexity import complexity
from stablegd.theory.weak.conditions import PAPER
from stablegd.theory.weak.formulas import two_layer_smallest_eigenvalue
from stablegd.theory.weak.network_formulas import (
    nonconvexity_by_neuron,
    nonconvexity_constant,
    three_layer_smallest_eigenvalue,
)


def _at_start(task: Task) -> tuple[Floats, Floats, Floats]:
    """Return ∇²R, the largest |g′| and ‖v‖∞."""
    f = task.model(task.net.parameters)
    slope, output_size = np.abs(task.slopes(f.values)).max(), np.abs(task.net.output).max()
    return task.losses(f).hessians.mean(axis=0), np.asarray(slope), np.asarray(output_size)


def _two_layer_case(task: Task) -> Case:
    layers, (hessian, slope, output_size) = task.net.layers, _at_start(task)
    floor = two_layer_smallest_eigenvalue(
        slope,
        output_size,
        scale=layers.scale,
        max_first=layers.activation.max_first,
        max_second=layers.activation.max_second,
        second_moment=task.second_moment,
        both=layers.both,
    )
    return Case(-np.linalg.eigvalsh(hessian)[0], -floor)


def _draw_two_layers(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    tasks = {
        "first_layer_negative_curvature": draw_task(generator, trained=("first",), most_rows=8),
        "both_layers_negative_curvature": draw_task(generator, trained=("both",), most_rows=8),
    }
    return {name: _two_layer_case(task) for name, task in tasks.items()}


def _draw_three_layers(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Factor a two-layer task's hidden weights, so that an aimed task stays aimed."""
    task = draw_task(generator, trained=("both",), most_rows=8)
    top, first_width = task.net, int(generator.integers(1, 8))
    middle = generator.standard_normal((top.width, first_width))
    if generator.random() < 0.5:
        # Equal singular values stretch every direction as much as the bound assumes.
        left, _, right = np.linalg.svd(middle, full_matrices=False)
        middle = generator.uniform(0.5, 4) * left @ right
    lift = first_width**-top.scaling * middle
    first = np.linalg.lstsq(lift, top.hidden)[0]
    net = ThreeLayerNet(first, middle, top.output, top.activation, top.scaling)

    same = TwoLayerNet(lift @ first, top.output, top.activation, top.scaling, "both")
    hessian, slope, output_size = _at_start(replace(task, net=same))
    chain = linalg.block_diag(np.kron(lift, np.eye(top.n_features)), np.eye(top.width))
    floor = three_layer_smallest_eigenvalue(
        slope,
        output_size,
        first_width=first_width,
        width=net.width,
        scaling=net.scaling,
        activation=net.layers.activation,
        second_moment=task.second_moment,
        middle_moment=net.middle_moment,
    )
    smallest = np.linalg.eigvalsh(chain.T @ hessian @ chain)[0]
    return {"three_layer_negative_curvature": Case(-smallest, -floor)}


def _draw_directions(generator: np.random.Generator, long: bool) -> dict[str, Case]:
    """Try the bottom eigenvector, and the same with its output part stretched or shrunk."""
    task = draw_task(generator, trained=("both",), most_rows=8)
    net, phi = task.net, task.net.layers.activation
    hessian, slope, output_size = _at_start(task)
    directions = np.tile(np.linalg.eigh(hessian).eigenvectors[:, 0], (4, 1))
    directions[:, net.hidden.size :] *= np.array([[0.0], [0.2], [1.0], [5.0]])
    sizes = [complexity(net.with_parameters(direction)) for direction in directions]
    constant = nonconvexity_constant(slope, output_size, phi, task.second_moment, task.trace)
    by_neuron = [
        nonconvexity_by_neuron(
            float(slope),
            float(output_size),
            phi,
            task.second_moment,
            scale=size.scale,
            squared_hidden=size.norm_term,
            total_weight=size.total_weight,
        )
        for size in sizes
    ]
    negativity = -np.einsum("ka,ab,kb->k", directions, hessian, directions)
    return {
        "nonconvexity_by_interaction": Case(
            negativity, [constant * size.nonconvexity.upper for size in sizes]
        ),
        "nonconvexity_by_neuron": Case(negativity, by_neuron),
    }


_TOP = "−λmin(∇²R) ≤ (a + √(a² + 4b²))/2"
_ASSUMPTION = f"{PAPER}, Assumption 5 for two layers"

FAMILIES = (
    Family(
        (
            Statement("first_layer_negative_curvature", f"{PAPER}, Theorem 3", "−λmin(∇²R) ≤ a"),
            Statement("both_layers_negative_curvature", f"{PAPER}, Theorem 3", _TOP),
        ),
        _draw_two_layers,
    ),
    Family(
        (Statement("three_layer_negative_curvature", f"{PAPER}, Theorem 6", _TOP),),
        _draw_three_layers,
    ),
    Family(
        (
            Statement("nonconvexity_by_interaction", _ASSUMPTION, "−uᵀ∇²R·u ≤ G_C(u)"),
            Statement(
                "nonconvexity_by_neuron", _ASSUMPTION, "−uᵀ∇²R·u ≤ a‖A‖² + 2b·Σ_j |v_j|·‖A_j‖"
            ),
        ),
        _draw_directions,
    ),
)
