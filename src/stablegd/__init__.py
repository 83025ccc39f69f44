"""Train neural networks by gradient descent, and see how well they generalise.

Only the names listed here are public. Each is imported on first use, so that the command line
starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stablegd.base.errors import DivergenceError, InputError, TooLargeError
    from stablegd.descent.neighbours import KFold, LeaveGroupOut, LeaveOneOut, ReplaceOne
    from stablegd.descent.run import Run
    from stablegd.descent.training import train
    from stablegd.models.linear import LinearModel
    from stablegd.models.losses import LogCosh, PseudoHuber
    from stablegd.models.protocol import Model
    from stablegd.models.two_layer import TwoLayerNet
    from stablegd.spectrum.hessian import Curvature, curvature
    from stablegd.stability.along_run import curvature_along
    from stablegd.theory.bound import Bound, Hypothesis
    from stablegd.theory.evaluate import bounds

__version__ = "0.1.0"

__all__ = [
    "Bound",
    "Curvature",
    "DivergenceError",
    "Hypothesis",
    "InputError",
    "KFold",
    "LeaveGroupOut",
    "LeaveOneOut",
    "LinearModel",
    "LogCosh",
    "Model",
    "PseudoHuber",
    "ReplaceOne",
    "Run",
    "TooLargeError",
    "TwoLayerNet",
    "bounds",
    "curvature",
    "curvature_along",
    "train",
]

_MODULES = {
    "models.two_layer": ["TwoLayerNet"],
    "models.linear": ["LinearModel"],
    "models.protocol": ["Model"],
    "models.losses": ["LogCosh", "PseudoHuber"],
    "descent.training": ["train"],
    "descent.run": ["Run"],
    "descent.neighbours": ["KFold", "LeaveGroupOut", "LeaveOneOut", "ReplaceOne"],
    "spectrum.hessian": ["Curvature", "curvature"],
    "stability.along_run": ["curvature_along"],
    "theory.evaluate": ["bounds"],
    "theory.bound": ["Bound", "Hypothesis"],
    "base.errors": ["DivergenceError", "InputError", "TooLargeError"],
}

if not TYPE_CHECKING:  # hidden from type checkers, which would accept any misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"stablegd.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'stablegd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
