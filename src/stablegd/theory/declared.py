"""What a user may declare about a problem, beyond what a run shows."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from stablegd.base.arrays import Floats, as_nonnegative, as_positive
from stablegd.base.errors import InputError
from stablegd.models.examples import ReadsOwnRows
from stablegd.models.protocol import Model
from stablegd.spectrum.hessian import Curvature
from stablegd.training.trajectory import Trajectory


@dataclass(frozen=True)
class Constants:
    """Richards & Rabbat's constants for one row's loss ℓ(w), on a convex set that holds every run.

    Attributes:
        lipschitz: L ≥ ‖∇ℓ‖.
        smoothness: β ≥ ‖∇²ℓ‖.
        hessian_lipschitz: ρ ≥ ‖∇³ℓ‖. The default claims nothing.
        weak_convexity: ε, with ∇²ℓ ⪰ −εI. The default claims nothing, and then β serves.
    """

    lipschitz: float
    smoothness: float
    hessian_lipschitz: float = math.inf
    weak_convexity: float = math.inf

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            unclaimed = isinstance(value, numbers.Real) and value == field.default == math.inf
            number = math.inf if unclaimed else as_nonnegative(value, field.name)
            object.__setattr__(self, field.name, number)
        object.__setattr__(self, "weak_convexity", min(self.weak_convexity, self.smoothness))


@dataclass(frozen=True)
class Declared:
    """The optional arguments of `bounds`, which documents them."""

    max_input_norm: float | None = None
    max_target: float | None = None
    comparator: Model | None = None
    noise_variance: float | None = None
    constants: Constants | None = None
    nonconvexity: Callable[[Floats], float] | None = None
    curvatures: Sequence[Curvature] | None = None

    def __post_init__(self) -> None:
        if self.noise_variance is not None and self.noise_variance != 0:
            as_positive(self.noise_variance, "noise_variance")
        if self.curvatures is not None and self.constants is None:
            raise InputError(
                "curvatures needs declared constants. Pass constants=Constants(...) too."
            )
        if self.nonconvexity is not None and not callable(self.nonconvexity):
            raise InputError("nonconvexity must be G, a function of a parameter vector. Pass one.")


def checked_comparator(run: Trajectory[Any], comparator: Model) -> Model:
    """Return the run's model at the comparator's parameters, if that is what the comparator is."""
    remedy = "Pass the run's model at other parameters: run.start.with_parameters(...)."
    if not isinstance(comparator, Model):
        raise InputError(f"comparator is a {type(comparator).__name__}, not a model. {remedy}")
    if isinstance(comparator, ReadsOwnRows):
        comparator = comparator.read(run.X, "The run's X")[0]
    shapes = [(m.n_features, m.n_outputs, m.parameters.size) for m in (comparator, run.start)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"The comparator has (inputs, outputs, parameters) = {shapes[0]}, but the run's model "
            f"has {shapes[1]}. {remedy}"
        )
    model: Model = run.start.with_parameters(comparator.parameters)
    if not np.allclose(model.predict(run.X).ravel(), comparator.predict(run.X).ravel()):
        raise InputError(
            "The comparator differs from the run's model in something that is not trained, such "
            f"as the activation or frozen output weights. {remedy}"
        )
    return model
