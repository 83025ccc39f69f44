"""The monitor itself. PyTorch, pandas and Matplotlib are imported only when they are needed."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from stablegd.base.arrays import Floats, as_count, as_positive, require_torch
from stablegd.base.errors import InputError, MeasurementWarning
from stablegd.base.threads import single_threaded_blas
from stablegd.spectrum.hessian import tolerance_for, without_rounding
from stablegd.spectrum.lanczos import extreme_eigenvalues, top_eigenvalues
from stablegd.spectrum.trace import as_samples, estimate_trace

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from matplotlib.figure import Figure
    from torch.utils.data import DataLoader

    from stablegd.monitor.update import Update

_NO_MEMORY = re.compile(r"DefaultCPUAllocator|out of memory|allocate memory|bad_alloc")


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
    margin_residual: float = math.nan
    margin_converged: bool = False
    batch_statistics: bool = False
    optional: dict[str, float] = field(default_factory=dict)

    def as_row(self) -> dict[str, float]:
        return {name: x for name, x in asdict(self).items() if name != "optional"} | self.optional


class Monitor:
    """Record both extreme Hessian eigenvalues along your own PyTorch loop, without changing it.

    Call `step` after each `optimiser.step()`, and `table` or `plot` at any time. Step 0 is measured
    at once. Measurements are made on a private copy of the module, and on probe rows that are
    drawn once. Dropout is off, and BatchNorm in training uses each probe batch's statistics.

    The global random generators are restored, as are those that the loader and the loss function
    reach through attributes, closures and global variables.

    Args:
        module: The network that your loop trains.
        optimiser: Its optimiser. The Hessian covers the parameters that this updates.
        loss_function: Takes (outputs, targets) and returns the batch's mean loss.
        loader: A DataLoader or a list, of (inputs, targets) batches or of dicts with `labels`.
        every: The number of steps between measurements.
        optimizer: Another spelling of `optimiser`.
        top: How many of the largest eigenvalues to record, with `eigenvectors`.
        trace: The number of random vectors to estimate the trace from. True means 100.
        first_step: The number of steps already taken, for a loop that resumes.
        probe_rows: The most rows to measure on.
        tolerance: The largest residual accepted, as a fraction of the Hessian's norm.
        max_products: The most Hessian-vector products in one iteration. There is one for both
            ends, one for an adaptive optimiser's margin, and one for each of `top`.
        seed: Draws the probe rows and the starting vectors.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimiser: torch.optim.Optimizer | None = None,
        loss_function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        loader: DataLoader[Any] | Sequence[Any] | None = None,
        every: int = 50,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        top: int = 0,
        trace: bool | int = False,
        first_step: int = 0,
        probe_rows: int = 512,
        tolerance: float = 1e-4,
        max_products: int = 300,
        seed: int = 0,
    ) -> None:
        require_torch()
        from stablegd.backends.pytorch.settings import recording
        from stablegd.monitor.modes import Modes, norm_layers
        from stablegd.monitor.probe import StepLoss, draw_batches, draw_probe
        from stablegd.monitor.snapshot import plain_module
        from stablegd.monitor.update import updates

        if optimiser is not None and optimizer is not None:
            raise InputError("optimiser and optimizer are the same argument. Pass one of them.")
        given: Any = optimizer if optimiser is None else optimiser
        self._optimiser = given
        self._loss_function: Any = loss_function
        _check(module, self._optimiser, loss_function)
        if loader is None:
            raise InputError("The loader is missing. Pass your DataLoader, or a list of batches.")
        self._module = plain_module(module)
        self._top, self._samples = as_count(top, "top", 0), as_samples(trace)
        self._every, self._seed = as_count(every, "every"), as_count(seed, "The seed", 0)
        self._tolerance = as_positive(tolerance, "tolerance")
        self._max_products = as_count(max_products, "max_products")
        self._steps = as_count(first_step, "first_step", 0)
        rows = as_count(probe_rows, "probe_rows")
        with recording():
            if isinstance(self._loss_function, StepLoss):
                self._probe: list[Any] = draw_batches(loader, rows, self._seed, self._loss_function)
            else:
                whole = bool(norm_layers(self._module))
                self._probe = draw_probe(loader, rows, self._seed, whole)
        self._modes = Modes(self._module)
        self._layouts: dict[object, dict[object, Any]] = {}
        self._last: _Record | None = None  # the last that was measured
        self._records: list[_Record] = []
        self._unmeasured: list[list[Update]] = []  # each step's groups, since then
        self._vectors: list[Floats] = []
        self._eigenvectors: dict[str, Floats] = {}
        self._record(updates(self._optimiser))
        self._modes.before_step()

    def step(self) -> dict[str, float] | None:
        """Count a step, and measure if it is time. Call it before the scheduler's step.

        Returns:
            The new row of `table` as a dict of plain numbers, or None if it was not yet time.
        """
        from stablegd.monitor.update import updates

        self._steps += 1
        self._unmeasured.append(updates(self._optimiser))
        if due := self._steps % self._every == 0:
            self._record(self._unmeasured[-1])
        if (self._steps + 1) % self._every == 0:
            self._modes.before_step()
        return self.latest if due else None

    @property
    def latest(self) -> dict[str, float]:
        """The last row of `table`, as a dict of plain numbers."""
        return self._records[-1].as_row()

    @property
    def eigenvectors(self) -> dict[str, Floats]:
        """The last row's `top` unit vectors, as (top, *its shape) for each parameter's name."""
        return dict(self._eigenvectors)

    def table(self) -> pd.DataFrame:
        """Return one row for each measurement. Whatever could not be measured is NaN.

        | Column | Kind | Meaning |
        |---|---|---|
        | `step` | | The number of calls to `step` so far |
        | `learning_rate` | | η, the largest among the parameter groups |
        | `loss` | measured | The mean loss on the probe rows, with dropout off |
        | `smallest` | measured | λmin of that loss's Hessian |
        | `largest` | measured | λmax, the sharpness |
        | `margin` | measured | η·λmax(P^−½·H·P^−½), where the preconditioner P is 1 for SGD |
        | `threshold` | | The margin above which the optimiser is unstable on a quadratic |
        | `estimated_growth` | estimated | The factor by which λmin lets a step part two runs |
        | `estimated_total_growth` | estimated | The product of those factors since step 0 |
        | `smallest_residual` | measured | A true eigenvalue lies within this of `smallest` |
        | `largest_residual` | measured | The same for `largest` |
        | `smallest_converged` | | Whether `smallest_residual` is within the tolerance |
        | `largest_converged` | | Whether `largest_residual` is within the tolerance |
        | `diverged` | | Whether a parameter, the loss or the Hessian was not finite |
        | `products` | | The number of Hessian-vector products used |
        | `margin_residual` | measured | The same as `largest_residual`, for `margin` |
        | `margin_converged` | | Whether `margin_residual` is within the tolerance |
        | `batch_statistics` | | Whether BatchNorm used each batch's own statistics |

        The margin and the threshold are NaN for an optimiser whose rule is not known. An adaptive
        one has no margin before its first step.

        `top` adds `eigenvalue_1`, `eigenvalue_2` and so on, which are measured, and
        `top_converged`. `trace` adds `estimated_trace` and its `trace_standard_error`.
        """
        import pandas as pd

        return pd.DataFrame([record.as_row() for record in self._records])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the table, and return the figure.

        Args:
            path: Where to save it too. The suffix chooses the format.
        """
        from stablegd.monitor.figure import draw
        from stablegd.report.drawing import save

        return save(draw(self.table()), path)

    def _blank(self, groups: list[Update]) -> _Record:
        optional = {f"eigenvalue_{rank + 1}": math.nan for rank in range(self._top)}
        if self._top:
            optional["top_converged"] = False
        if self._samples:
            optional |= dict.fromkeys(["estimated_trace", "trace_standard_error"], math.nan)
        rate = max(group.learning_rate for group in groups)
        threshold = min(group.threshold for group in groups)
        return _Record(self._steps, rate, threshold=threshold, optional=optional)

    def _record(self, groups: list[Update]) -> None:
        record = self._blank(groups)
        self._eigenvectors = {}
        try:
            self._measure(record, all(group.is_sgd for group in groups))
        except FloatingPointError:
            record.diverged = True
        except Exception as error:
            if not self._records and not _is_out_of_memory(error):
                raise
            # Hours of training are worth more than one row.
            cause = str(error) or type(error).__name__
            if _is_out_of_memory(error):
                cause = f"It ran out of memory, so lower probe_rows. ({cause})"
            self._records.append(self._blank(groups))
            warnings.warn(f"Step {record.step} was not measured. {cause}", MeasurementWarning, 3)
            return
        record.estimated_growth = max(group.growth(record.smallest) for group in groups)
        record.estimated_total_growth = self._total_growth(record)
        self._records.append(record)
        self._last, self._unmeasured = record, []

    def _measure(self, record: _Record, is_sgd: bool) -> None:
        from stablegd.backends.pytorch.settings import recording
        from stablegd.monitor.generators import forked_generators
        from stablegd.monitor.snapshot import Snapshot
        from stablegd.monitor.update import margin_operator

        # NumPy's idle threads would take cores from PyTorch's.
        quiet = np.errstate(all="ignore")
        with forked_generators(self._loss_function), recording(), single_threaded_blas(), quiet:
            snapshot = Snapshot(
                self._module,
                self._optimiser,
                self._loss_function,
                self._probe,
                self._modes.in_training(),
                self._layouts,
            )
            model, size = snapshot.model, snapshot.model.parameters.size
            record.loss, record.batch_statistics = snapshot.loss(), snapshot.batch_statistics
            if not math.isfinite(record.loss):
                raise FloatingPointError("The loss is not finite.")
            hessian = snapshot.hessian_operator()
            # A new random part each time, so that no direction is slighted twice
            seed = self._seed + self._steps
            settings: dict[str, Any] = {
                "tolerance": tolerance_for(model, self._tolerance),
                "max_products": self._max_products,
                "seed": seed,
            }
            # Unfreezing a layer changes the size.
            start = [vector for vector in self._vectors if len(vector) == size]
            low, high, record.products = extreme_eigenvalues(hessian, size, start=start, **settings)
            self._vectors = [low.vector, high.vector]
            record.smallest, record.largest = without_rounding(model, low.value, high.value)
            record.smallest_residual, record.largest_residual = low.residual, high.residual
            record.smallest_converged, record.largest_converged = low.converged, high.converged

            weights = snapshot.weights
            if is_sgd:
                record.margin = record.learning_rate * record.largest
                record.margin_residual = record.learning_rate * high.residual
                record.margin_converged = high.converged
            elif scaled := margin_operator(hessian, self._optimiser, list(weights.values())):
                _, edge, products = extreme_eigenvalues(scaled, size, only_largest=True, **settings)
                record.margin, record.margin_converged = edge.value, edge.converged
                record.margin_residual = edge.residual
                record.products += products

            leading, products = top_eigenvalues(hessian, (low, high), self._top, **settings)
            record.products += products + self._samples
            if self._samples:
                trace, error = estimate_trace(hessian, size, self._samples, seed, leading)
                record.optional |= {"estimated_trace": trace, "trace_standard_error": error}
        if leading:
            record.optional |= {f"eigenvalue_{k + 1}": pair.value for k, pair in enumerate(leading)}
            record.optional["top_converged"] = all(pair.converged for pair in leading)
            ends = np.cumsum([weight.numel() for weight in weights.values()])[:-1]
            parts = np.split(np.array([pair.vector for pair in leading]), ends, axis=1)
            self._eigenvectors = {
                name: part.reshape(len(leading), *weight.shape)
                for (name, weight), part in zip(weights.items(), parts, strict=True)
            }

    def _total_growth(self, record: _Record) -> float:
        """Multiply the steps' growths, at their own settings and with λmin interpolated."""
        if (last := self._last) is None:
            return math.nan if self._records else 1.0
        total, change = last.estimated_total_growth, record.smallest - last.smallest
        for taken, groups in enumerate(self._unmeasured):
            smallest = last.smallest + change * taken / len(self._unmeasured)
            total *= max(group.growth(smallest) for group in groups)
        return total


def _is_out_of_memory(error: BaseException | None) -> bool:
    """PyTorch's allocators for the CPU and for Apple's GPUs raise a plain RuntimeError."""
    import torch

    if error is None:
        return False
    said = isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return said or typed or _is_out_of_memory(error.__cause__)


def _check(module: object, optimiser: object, loss_function: object) -> None:
    import torch

    from stablegd.monitor.probe import StepLoss

    order = "Pass the module, its optimiser, the loss function and the loader, in that order."
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"The module is a {type(module).__name__}. {order}")
    if not hasattr(optimiser, "param_groups"):
        raise InputError(f"The optimiser is a {type(optimiser).__name__}. {order}")
    usable = callable(loss_function) or isinstance(loss_function, StepLoss)
    if isinstance(loss_function, type) or not usable:
        raise InputError(
            f"The loss function is {loss_function!r}. Pass the one that your loop calls, such as "
            "torch.nn.CrossEntropyLoss()."
        )
    if (reduction := getattr(loss_function, "reduction", None)) in ("sum", "none"):
        raise InputError(f"The loss has reduction={reduction!r}. Pass one with reduction='mean'.")
