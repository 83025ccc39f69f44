"""The monitor itself. PyTorch, pandas and Matplotlib are imported only when they are needed."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate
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

# PyTorch's allocators for the CPU and for Apple's GPUs raise a plain RuntimeError.
_NO_MEMORY = re.compile(r"MemoryError|DefaultCPUAllocator|out of memory|allocate memory|bad_alloc")


class Monitor:
    """Record both extreme Hessian eigenvalues along your own PyTorch loop, without changing it.

    Call `step` after each `optimiser.step()`, and `table` or `plot` at any time. Step 0 is measured
    at once. Measurements are made on a private copy of the module, and on probe rows that are
    drawn once. Dropout is off, and BatchNorm in training uses each probe batch's statistics.

    The global random generators are restored, as are those that the loader and the loss function
    reach through attributes, bound methods, closures and global variables.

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
        from stablegd.monitor.snapshot import Risk
        from stablegd.monitor.update import updates

        if optimiser is not None and optimizer is not None:
            raise InputError("optimiser and optimizer are the same argument. Pass one of them.")
        self._optimiser: Any = optimizer if optimiser is None else optimiser
        self._top, self._samples = as_count(top, "top", 0), as_samples(trace)
        self._every, self._seed = as_count(every, "every"), as_count(seed, "The seed", 0)
        self._tolerance = as_positive(tolerance, "tolerance")
        self._max_products = as_count(max_products, "max_products")
        self._steps = as_count(first_step, "first_step", 0)
        rows = as_count(probe_rows, "probe_rows")
        self._risk = Risk(module, self._optimiser, loss_function, loader, rows, self._seed)
        self._last: dict[str, float] | None = None  # the last row that was measured
        self._rows: list[dict[str, float]] = []
        self._unmeasured: list[list[Update]] = []  # each step's groups, since then
        self._vectors: list[Floats] = []
        self._eigenvectors: dict[str, Floats] = {}
        self._record(updates(self._optimiser))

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
            self._risk.before_step()
        return self.latest if due else None

    @property
    def latest(self) -> dict[str, float]:
        """The last row of `table`, as a dict of plain numbers."""
        return dict(self._rows[-1])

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

        return pd.DataFrame(self._rows)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the table, and return the figure.

        Args:
            path: Where to save it too. The suffix chooses the format.
        """
        from stablegd.monitor.figure import draw
        from stablegd.report.drawing import save

        return save(draw(self.table()), path)

    def _blank(self, groups: list[Update]) -> dict[str, float]:
        """Return a row in which nothing has been measured."""
        row = {"step": self._steps, "learning_rate": max(group.learning_rate for group in groups)}
        row |= dict.fromkeys(["loss", "smallest", "largest", "margin"], math.nan)
        row["threshold"] = min(group.threshold for group in groups)
        row |= dict.fromkeys(["estimated_growth", "estimated_total_growth"], math.nan)
        row |= dict.fromkeys(["smallest_residual", "largest_residual"], math.nan)
        row.update(smallest_converged=False, largest_converged=False, diverged=False, products=0)
        row.update(margin_residual=math.nan, margin_converged=False, batch_statistics=False)
        if self._top:
            row |= {f"eigenvalue_{rank + 1}": math.nan for rank in range(self._top)}
            row["top_converged"] = False
        if self._samples:
            row.update(estimated_trace=math.nan, trace_standard_error=math.nan)
        return row

    def _record(self, groups: list[Update]) -> None:
        row, self._eigenvectors = self._blank(groups), {}
        try:
            # NumPy's idle threads would take cores from PyTorch's.
            with self._risk.snapshot() as found, single_threaded_blas(), np.errstate(all="ignore"):
                self._measure(row, found, all(group.is_sgd for group in groups))
        except FloatingPointError:
            row["diverged"] = True
        except Exception as error:
            ours = isinstance(error, InputError)
            cause = str(error) if ours else f"{type(error).__name__}: {error}"
            if _NO_MEMORY.search(cause):
                cause = f"It ran out of memory, so lower probe_rows. ({cause})"
            elif self._risk.reruns_step:
                cause = f"If the step cannot be run on a copy, pass loss_function. ({cause})"
            elif not self._rows:
                raise InputError(cause) from error
            # Hours of training are worth more than one row.
            self._rows.append(self._blank(groups))
            warnings.warn(f"Step {self._steps} was not measured. {cause}", MeasurementWarning, 3)
            return
        row["estimated_growth"] = max(group.growth(row["smallest"]) for group in groups)
        row["estimated_total_growth"] = self._total_growth(row["smallest"])
        self._rows.append(row)
        self._last, self._unmeasured = row, []

    def _measure(self, row: dict[str, float], snapshot: Any, is_sgd: bool) -> None:
        from stablegd.monitor.update import margin_operator

        hessian, weights = snapshot.hessian, snapshot.weights
        *ends, size = accumulate(weight.numel() for weight in weights.values())
        row.update(loss=snapshot.loss, batch_statistics=snapshot.batch_statistics)
        # A new random part each time, so that no direction is slighted twice
        seed, tolerance = self._seed + self._steps, tolerance_for(snapshot, self._tolerance)
        settings: Any = {"tolerance": tolerance, "max_products": self._max_products, "seed": seed}
        # Unfreezing a layer changes the size.
        start = [vector for vector in self._vectors if len(vector) == size]
        low, high, row["products"] = extreme_eigenvalues(hessian, size, start=start, **settings)
        self._vectors = [low.vector, high.vector]
        row["smallest"], row["largest"] = without_rounding(snapshot, low.value, high.value)
        row.update(smallest_residual=low.residual, smallest_converged=low.converged)
        row.update(largest_residual=high.residual, largest_converged=high.converged)

        if is_sgd:
            row["margin"] = row["learning_rate"] * row["largest"]
            row["margin_residual"] = row["learning_rate"] * high.residual
            row["margin_converged"] = high.converged
        elif scaled := margin_operator(hessian, self._optimiser, list(weights.values())):
            _, edge, products = extreme_eigenvalues(scaled, size, only_largest=True, **settings)
            row.update(margin=edge.value, margin_converged=edge.converged)
            row.update(margin_residual=edge.residual, products=row["products"] + products)

        leading, products = top_eigenvalues(hessian, (low, high), self._top, **settings)
        row["products"] += products + self._samples
        if self._samples:
            trace, error = estimate_trace(hessian, size, self._samples, seed, leading)
            row.update(estimated_trace=trace, trace_standard_error=error)
        if leading:
            row.update({f"eigenvalue_{k + 1}": pair.value for k, pair in enumerate(leading)})
            row["top_converged"] = all(pair.converged for pair in leading)
            parts = np.split(np.array([pair.vector for pair in leading]), ends, axis=1)
            self._eigenvectors = {
                name: part.reshape(len(leading), *weight.shape)
                for (name, weight), part in zip(weights.items(), parts, strict=True)
            }

    def _total_growth(self, smallest: float) -> float:
        """Multiply the steps' growths, at their own settings and with λmin interpolated."""
        if (last := self._last) is None:
            return math.nan if self._rows else 1.0
        total, change = last["estimated_total_growth"], smallest - last["smallest"]
        for taken, groups in enumerate(self._unmeasured):
            between = last["smallest"] + change * taken / len(self._unmeasured)
            total *= max(group.growth(between) for group in groups)
        return total
