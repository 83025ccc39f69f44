"""The monitor itself. PyTorch, pandas and Matplotlib are imported only when they are needed."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stablegd.base.arrays import Floats, as_count, as_positive, require_torch
from stablegd.base.errors import InputError, MeasurementWarning
from stablegd.base.threads import single_threaded_blas
from stablegd.spectrum.hessian import tolerance_for, without_rounding
from stablegd.spectrum.lanczos import extreme_eigenvalues

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from matplotlib.figure import Figure
    from torch.utils.data import DataLoader


@dataclass
class _Record:
    """A row of the table. Whatever could not be measured stays NaN."""

    step: int
    learning_rate: float
    loss: float = math.nan
    smallest: float = math.nan
    largest: float = math.nan
    margin: float = math.nan
    threshold: float = math.nan
    estimated_growth: float = math.nan
    estimated_total_growth: float = math.nan
    smallest_residual: float = math.nan
    largest_residual: float = math.nan
    smallest_converged: bool = False
    largest_converged: bool = False
    diverged: bool = False
    products: int = 0


class Monitor:
    """Record both extreme Hessian eigenvalues along your own PyTorch loop, without changing it.

    Call `step` after each `optimiser.step()`, and `table` or `plot` at any time. Step 0 is measured
    at once. Measurements are made in evaluation mode, on a private copy of the module and on probe
    rows that are drawn once.

    The global random generators are restored, as are those in the attributes of the data set, the
    collate function and the loss function. If one of these draws from a generator in a closure or
    a global variable, that generator moves on.

    Args:
        module: The network that your loop trains.
        optimiser: Its optimiser. The Hessian covers the parameters that this updates.
        loss_function: Takes (outputs, targets) and returns the batch's mean loss.
        loader: A DataLoader or a list, of (inputs, targets) batches.
        every: The number of steps between measurements.
        probe_rows: The most rows to measure on.
        tolerance: The largest residual accepted, as a fraction of the Hessian's norm.
        max_products: The most Hessian-vector products in one measurement's iteration.
        seed: Draws the probe rows and the starting vectors.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimiser: torch.optim.Optimizer,
        loss_function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        loader: DataLoader[Any] | Sequence[Any],
        every: int = 50,
        *,
        probe_rows: int = 512,
        tolerance: float = 1e-4,
        max_products: int = 300,
        seed: int = 0,
    ) -> None:
        require_torch()
        from stablegd.backends.pytorch.settings import recording
        from stablegd.monitor.probe import draw_probe

        _check(module, optimiser, loss_function)
        self._module, self._optimiser, self._loss_function = module, optimiser, loss_function
        self._every, self._seed = as_count(every, "every"), as_count(seed, "The seed", 0)
        self._tolerance = as_positive(tolerance, "tolerance")
        self._max_products = as_count(max_products, "max_products")
        with recording():
            self._probe = draw_probe(loader, as_count(probe_rows, "probe_rows"), self._seed)
        self._steps = 0
        self._records: list[_Record] = []
        self._unmeasured: list[list[Update]] = []  # each step's groups, since the last record
        self._vectors: list[Floats] = []
        self._record(updates(optimiser))

    def step(self) -> None:
        """Count a step, and measure if it is time. Call it before the scheduler's step."""
        self._steps += 1
        self._unmeasured.append(updates(self._optimiser))
        if self._steps % self._every == 0:
            self._record(self._unmeasured[-1])

    def table(self) -> pd.DataFrame:
        """Return one row for each measurement. Whatever could not be measured is NaN.

        | Column | Kind | Meaning |
        |---|---|---|
        | `step` | | The number of calls to `step` so far |
        | `learning_rate` | | η, the largest among the parameter groups |
        | `loss` | measured | The mean loss on the probe rows, in evaluation mode |
        | `smallest` | measured | λmin of that loss's Hessian |
        | `largest` | measured | λmax, the sharpness |
        | `margin` | measured | η·λmax |
        | `threshold` | | The margin above which SGD is unstable on a quadratic, or NaN if not SGD |
        | `estimated_growth` | estimated | The factor by which λmin lets a step part two runs |
        | `estimated_total_growth` | estimated | The product of those factors since step 0 |
        | `smallest_residual` | measured | A true eigenvalue lies within this of `smallest` |
        | `largest_residual` | measured | The same for `largest` |
        | `smallest_converged` | | Whether `smallest_residual` is within the tolerance |
        | `largest_converged` | | Whether `largest_residual` is within the tolerance |
        | `diverged` | | Whether a parameter, the loss or the Hessian was not finite |
        | `products` | | The number of Hessian-vector products used |
        """
        import pandas as pd

        return pd.DataFrame([asdict(record) for record in self._records])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the table, and return the figure.

        Args:
            path: Where to save it too. The suffix chooses the format.
        """
        from stablegd.monitor.figure import draw

        figure = draw(self.table())
        if path is not None:
            try:
                figure.savefig(path)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"The plot cannot be saved as {path} ({error}). Name a .png, .svg or .pdf "
                    "file in a folder that exists."
                ) from error
        return figure

    def _record(self, groups: list[Update]) -> None:
        import torch

        record = _Record(self._steps, max(group.learning_rate for group in groups))
        try:
            self._measure(record)
        except FloatingPointError:
            record.diverged = True
        except (InputError, torch.OutOfMemoryError) as error:
            if not self._records:
                raise
            # Hours of training are worth more than one row.
            warnings.warn(f"Step {record.step} was not measured. {error}", MeasurementWarning, 3)
        record.margin = record.learning_rate * record.largest
        record.threshold = min(group.threshold for group in groups)
        record.estimated_growth = max(group.growth(record.smallest) for group in groups)
        record.estimated_total_growth = self._total_growth(record)
        self._records.append(record)
        self._unmeasured = []

    def _measure(self, record: _Record) -> None:
        from stablegd.backends.pytorch.settings import recording
        from stablegd.monitor.probe import forked_generators
        from stablegd.monitor.snapshot import Snapshot

        # NumPy's idle threads would take cores from PyTorch's.
        quiet = np.errstate(all="ignore")
        with forked_generators(self._loss_function), recording(), single_threaded_blas(), quiet:
            snapshot = Snapshot(self._module, self._optimiser, self._loss_function, self._probe)
            model, size = snapshot.model, snapshot.model.parameters.size
            record.loss = snapshot.loss()
            if not math.isfinite(record.loss):
                raise FloatingPointError("The loss is not finite.")
            low, high, record.products = extreme_eigenvalues(
                snapshot.hessian_operator(),
                size,
                tolerance=tolerance_for(model, self._tolerance),
                max_products=self._max_products,
                # A new random part each time, so that no direction is slighted twice
                seed=self._seed + self._steps,
                # Unfreezing a layer changes the size.
                start=[vector for vector in self._vectors if len(vector) == size],
            )
        self._vectors = [low.vector, high.vector]
        record.smallest, record.largest = without_rounding(model, low.value, high.value)
        record.smallest_residual, record.largest_residual = low.residual, high.residual
        record.smallest_converged, record.largest_converged = low.converged, high.converged

    def _total_growth(self, record: _Record) -> float:
        """Multiply the steps' growths, at their own settings and with λmin interpolated."""
        if not self._records:
            return 1.0
        last = self._records[-1]
        total, change = last.estimated_total_growth, record.smallest - last.smallest
        for taken, groups in enumerate(self._unmeasured):
            smallest = last.smallest + change * taken / len(self._unmeasured)
            total *= max(group.growth(smallest) for group in groups)
        return total


@dataclass(frozen=True)
class Update:
    """One parameter group's settings at one step. Only SGD's are modelled beyond the rate.

    On a quadratic with curvature λ, PyTorch's SGD follows w″ = a·w′ − b·w. With momentum β and
    dampening τ, a = 1 + β − (1 − τ)ηλ and b = β. With Nesterov's momentum, a = (1 + β)(1 − ηλ) and
    b = β(1 − ηλ). The larger root of z² − az + b is the growth per step.
    """

    learning_rate: float
    is_sgd: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    @property
    def threshold(self) -> float:
        """The ηλ at which a root passes −1, or NaN if the optimiser is not SGD."""
        if not self.is_sgd:
            return math.nan
        gain = 1 + 2 * self.momentum if self.nesterov else 1 - self.dampening
        return 2 * (1 + self.momentum) / gain if gain > 0 else math.inf

    def growth(self, smallest: float) -> float:
        """Return the growth per step at the eigenvalue min(smallest, 0). Plainly, it is 1 + ηε."""
        if smallest >= 0:
            return 1.0
        push, beta = -self.learning_rate * smallest, self.momentum
        if self.nesterov:
            a, b = (1 + beta) * (1 + push), beta * (1 + push)
        else:
            a, b = 1 + beta + (1 - self.dampening) * push, beta
        return (a + math.sqrt(abs(a * a - 4 * b))) / 2


def updates(optimiser: torch.optim.Optimizer) -> list[Update]:
    """Return each group's present settings. A group that has no learning rate gets NaN."""
    import torch

    found = []
    for group in optimiser.param_groups:
        rate = math.nan if group.get("lr") is None else float(group["lr"])
        if not isinstance(optimiser, torch.optim.SGD):
            found.append(Update(rate))
        elif not group["momentum"]:  # SGD then ignores the dampening
            found.append(Update(rate, True))
        else:
            beta, dampening = float(group["momentum"]), float(group["dampening"])
            found.append(Update(rate, True, beta, dampening, group["nesterov"]))
    return found


def _check(module: object, optimiser: object, loss_function: object) -> None:
    import torch

    order = "Pass the module, its optimiser, the loss function and the loader, in that order."
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"The module is a {type(module).__name__}. {order}")
    if not hasattr(optimiser, "param_groups"):
        raise InputError(f"The optimiser is a {type(optimiser).__name__}. {order}")
    if isinstance(loss_function, type) or not callable(loss_function):
        raise InputError(
            f"The loss function is {loss_function!r}. Pass the one that your loop calls, such as "
            "torch.nn.CrossEntropyLoss()."
        )
    if (reduction := getattr(loss_function, "reduction", None)) in ("sum", "none"):
        raise InputError(f"The loss has reduction={reduction!r}. Pass one with reduction='mean'.")
