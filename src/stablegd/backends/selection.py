"""Choose the fastest stepper for a model, a loss and an algorithm."""

from stablegd.backends.stepper import NumpyStepper, Rows, Stepper
from stablegd.models.examples import ReadsOwnRows
from stablegd.models.protocol import Model
from stablegd.models.two_layer import TwoLayerNet
from stablegd.optim.algorithm import Algorithm


def choose_stepper(model: Model, rows: Rows, algorithm: Algorithm) -> Stepper:
    """Numba and PyTorch are slow to import, so each is loaded only for a model that may use it."""
    if isinstance(model, TwoLayerNet):
        from stablegd.backends.numba.stepper import KernelStepper

        if KernelStepper.supports(algorithm.optimizer, rows.loss):
            return KernelStepper(model, rows, algorithm.optimizer)
    elif isinstance(model, ReadsOwnRows):
        from stablegd.backends.pytorch.stepper import FullBatchStepper

        if FullBatchStepper.supports(model):
            return FullBatchStepper(model, rows, algorithm.optimizer)
    return NumpyStepper(model, rows, algorithm.optimizer)
