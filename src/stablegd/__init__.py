"""Train neural networks by gradient descent, and see how well they generalise.

Only the names listed here are public. Each is imported on first use, so that the command line
starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stablegd.base.errors import DivergenceError, InputError, TooLargeError
    from stablegd.descent.interrupted import Interrupted
    from stablegd.descent.neighbours import KFold, LeaveGroupOut, LeaveOneOut, ReplaceOne
    from stablegd.descent.run import Run
    from stablegd.descent.training import train
    from stablegd.estimators.classifier import StableClassifier
    from stablegd.estimators.model_file import load_model, save_model
    from stablegd.estimators.regressor import StableRegressor
    from stablegd.models.linear import LinearModel
    from stablegd.models.losses import LogCosh, PseudoHuber
    from stablegd.models.protocol import Model
    from stablegd.models.pytorch.entry import from_torch
    from stablegd.models.three_layer import ThreeLayerNet
    from stablegd.models.two_layer import TwoLayerNet
    from stablegd.spectrum.hessian import Curvature, curvature
    from stablegd.spectrum.limit import limit_kernel
    from stablegd.spectrum.tangent import tangent_kernel
    from stablegd.stability.along_run import curvature_along
    from stablegd.stability.estimate import estimate_leave_one_out
    from stablegd.studies.teacher import Teacher
    from stablegd.theory.bound import Bound, Hypothesis
    from stablegd.theory.certificate import certify
    from stablegd.theory.declared import Constants
    from stablegd.theory.evaluate import bounds
    from stablegd.theory.shallow.interpolation import interpolant
    from stablegd.theory.shallow.linearisation import linearise
    from stablegd.theory.shallow.oracle import oracle
    from stablegd.theory.shallow.planning import Plan
    from stablegd.theory.weak.complexity import complexity
    from stablegd.theory.weak.decomposition import decompose_error
    from stablegd.theory.weak.from_constants import bounds_from_constants
    from stablegd.watch.monitor import Monitor

__version__ = "0.1.0"

__all__ = [
    "Bound",
    "Constants",
    "Curvature",
    "DivergenceError",
    "Hypothesis",
    "InputError",
    "Interrupted",
    "KFold",
    "LeaveGroupOut",
    "LeaveOneOut",
    "LinearModel",
    "LogCosh",
    "Model",
    "Monitor",
    "Plan",
    "PseudoHuber",
    "ReplaceOne",
    "Run",
    "StableClassifier",
    "StableRegressor",
    "Teacher",
    "ThreeLayerNet",
    "TooLargeError",
    "TwoLayerNet",
    "bounds",
    "bounds_from_constants",
    "certify",
    "complexity",
    "curvature",
    "curvature_along",
    "decompose_error",
    "estimate_leave_one_out",
    "from_torch",
    "interpolant",
    "limit_kernel",
    "linearise",
    "load_model",
    "oracle",
    "save_model",
    "tangent_kernel",
    "train",
]

_MODULES = {
    "base.errors": ["DivergenceError", "InputError", "TooLargeError"],
    "descent.interrupted": ["Interrupted"],
    "descent.neighbours": ["KFold", "LeaveGroupOut", "LeaveOneOut", "ReplaceOne"],
    "descent.run": ["Run"],
    "descent.training": ["train"],
    "estimators.classifier": ["StableClassifier"],
    "estimators.model_file": ["load_model", "save_model"],
    "estimators.regressor": ["StableRegressor"],
    "models.linear": ["LinearModel"],
    "models.losses": ["LogCosh", "PseudoHuber"],
    "models.protocol": ["Model"],
    "models.pytorch.entry": ["from_torch"],
    "models.three_layer": ["ThreeLayerNet"],
    "models.two_layer": ["TwoLayerNet"],
    "spectrum.hessian": ["Curvature", "curvature"],
    "spectrum.limit": ["limit_kernel"],
    "spectrum.tangent": ["tangent_kernel"],
    "stability.along_run": ["curvature_along"],
    "stability.estimate": ["estimate_leave_one_out"],
    "studies.teacher": ["Teacher"],
    "theory.bound": ["Bound", "Hypothesis"],
    "theory.certificate": ["certify"],
    "theory.declared": ["Constants"],
    "theory.evaluate": ["bounds"],
    "theory.shallow.interpolation": ["interpolant"],
    "theory.shallow.linearisation": ["linearise"],
    "theory.shallow.oracle": ["oracle"],
    "theory.shallow.planning": ["Plan"],
    "theory.weak.complexity": ["complexity"],
    "theory.weak.decomposition": ["decompose_error"],
    "theory.weak.from_constants": ["bounds_from_constants"],
    "watch.monitor": ["Monitor"],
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
