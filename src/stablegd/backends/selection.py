"""Choose the fastest stepper for a model, a loss and an algorithm."""

from dataclasses import replace
from typing import Any

import numpy as np

from stablegd.backends.pytorch.entry import from_torch
from stablegd.backends.reversal import DescentReversal, Reversal
from stablegd.backends.stepper import NumpyStepper, Rows, Stepper
from stablegd.base.arrays import Floats
from stablegd.base.errors import InputError
from stablegd.base.rows import form_of
from stablegd.models.examples import ReadsOwnRows, read_examples
from stablegd.models.protocol import Model
from stablegd.models.two_layer import TwoLayerNet
from stablegd.optim.algorithm import Algorithm
from stablegd.optim.optimizers import GradientDescent, Optimizer


def choose_stepper(model: Model, rows: Rows, algorithm: Algorithm, steps: int) -> Stepper:
    """Numba and PyTorch are slow to import, so each is loaded only for a job that may use it."""
    optimizer = algorithm.optimizer
    whole_batch = algorithm.batch_size is None and algorithm.clip_norm is None
    if isinstance(optimizer, Optimizer) and type(optimizer) is not GradientDescent:
        alike = rows.test_inputs is None or form_of(rows.test_inputs) == form_of(rows.inputs)
        if not (whole_batch and alike) or getattr(model, "training_effects", False):
            raise InputError(f"{optimizer} takes only plain full-batch steps. Use a PyTorch one.")
        if rows.test_inputs is not None:
            rows = replace(rows, inputs=np.concatenate([rows.inputs, rows.test_inputs]))
        return NumpyStepper(model, rows, optimizer)
    if isinstance(optimizer, Optimizer) and whole_batch and not isinstance(model, ReadsOwnRows):
        if isinstance(model, TwoLayerNet):
            from stablegd.backends.numba.stepper import KernelStepper

            if KernelStepper.supports(optimizer, rows.loss):
                return KernelStepper(model, rows, optimizer)
        return NumpyStepper(model, rows, optimizer)
    module, rows = as_module(model, rows)
    from stablegd.backends.pytorch.stepper import TorchStepper

    return TorchStepper(module, rows, algorithm, steps)


def choose_reversal(
    stepper: Stepper, model: Model, rows: Rows, algorithm: Algorithm, n: int, step_sizes: Floats
) -> Reversal:
    """Return the way back through the steps of `choose_stepper`'s stepper, on the first n rows."""
    optimizer = algorithm.optimizer
    if isinstance(optimizer, Optimizer) and type(optimizer) is not GradientDescent:
        raise InputError(f"influence cannot differentiate the steps of {optimizer}. Use another.")
    whole_batch = algorithm.batch_size is None and algorithm.clip_norm is None
    is_module = isinstance(model, ReadsOwnRows)
    if isinstance(optimizer, GradientDescent) and whole_batch and not is_module:
        return DescentReversal(stepper, model, rows, optimizer, n, step_sizes)
    from stablegd.backends.pytorch.reversal import TorchReversal
    from stablegd.backends.pytorch.stepper import TorchStepper

    assert isinstance(stepper, TorchStepper)
    return TorchReversal(stepper, n, step_sizes)


def as_module(model: Model, rows: Rows) -> tuple[Any, Rows]:
    """Return the model as a TorchModel with the same parameters, and the rows for it."""
    if isinstance(model, ReadsOwnRows):
        return model, rows
    if not hasattr(model, "to_torch"):
        raise InputError(
            f"Batches, clipping and PyTorch's optimisers need a module. A {type(model).__name__} "
            "has no to_torch(). Write it as a module, and pass from_torch(module)."
        )
    module = model.to_torch()
    module = from_torch(module.float() if rows.inputs.dtype == np.float32 else module)
    shaped, loss, *_ = read_examples(module, rows.inputs, rows.targets, rows.loss)
    return shaped, replace(rows, loss=loss)
