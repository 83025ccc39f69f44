"""`influence`: which training rows made a prediction, with an audit against real neighbours."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stablegd.backends.reversal import Checkpoints
from stablegd.backends.selection import choose_reversal
from stablegd.base.arrays import Floats, Indices, as_count
from stablegd.base.errors import InputError, MeasurementWarning
from stablegd.base.memory import require_memory
from stablegd.base.threads import single_threaded_blas
from stablegd.models.examples import ReadsOwnRows, read_examples, read_inputs
from stablegd.training.problem import by_name
from stablegd.training.replay import outputs_without, watching
from stablegd.training.trajectory import Trajectory, require_run

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

TRUSTED_FROM = 0.8
# Fewer points than this have a high correlation by chance.
_FEWEST_AUDITED = 5
# The steps are taken again in other arithmetic. Their risk may differ from the run's by this share.
_DRIFT = 0.02


@dataclass(frozen=True, eq=False, repr=False)
class Influence:
    """Each training row's estimated effect on each test row, and an audit of that estimate.

    **A positive score means that the loss would rise if the row were left out, so the row helps.**
    With `output`, it means that this output would rise.

    Attributes:
        scores: (tests, n), estimated. With `mean` there is one test.
        values: (tests,). The loss or the output that is explained, measured.
        step: The step whose model is explained.
        quantity: What changes, in words: "loss", "mean loss", "output 3" and so on.
        top_rows: The audited rows that have the largest scores.
        random_rows: The audited rows that were drawn from the rest.
        measured: (tests, audited). The real change when each row is left out and the run repeated,
            for `top_rows` and then `random_rows`.
        kinks: The model's operations that are not smooth.
    """

    scores: Floats
    values: Floats
    step: int
    quantity: str
    top_rows: Indices
    random_rows: Indices
    measured: Floats
    kinks: tuple[str, ...]

    @property
    def correlations(self) -> Floats:
        """(tests, 2). Pearson's, of scores with real changes, on the top and on the random rows."""
        return np.column_stack([_correlation(*pair) for pair in self._audited()])

    @property
    def top_correlation(self) -> float:
        """The mean over tests of the correlation on `top_rows`. NaN without an audit."""
        return float(self.correlations[:, 0].mean())

    @property
    def random_correlation(self) -> float:
        """The same on `random_rows`."""
        return float(self.correlations[:, 1].mean())

    @property
    def trusted(self) -> bool:
        """Whether both are at least 0.8. False without an audit."""
        return self.top_correlation >= TRUSTED_FROM and self.random_correlation >= TRUSTED_FROM

    @property
    def verdict(self) -> str:
        """What the audit found and, if it failed, why that happens and what helps."""
        if not self.measured.size:
            return "Not audited, so not trusted. To audit the scores, leave out audit=0."
        if min(len(self.top_rows), len(self.random_rows)) < _FEWEST_AUDITED:
            return f"Not trusted: an audit needs at least {2 * _FEWEST_AUDITED} training rows."
        found = (
            "the scores' measured correlation with real neighbours is "
            f"{self.top_correlation:.2f} on {len(self.top_rows)} top-ranked rows and "
            f"{self.random_correlation:.2f} on {len(self.random_rows)} random ones"
        )
        if self.trusted:
            weak = np.count_nonzero(~(self.correlations.min(axis=1) >= TRUSTED_FROM))
            some = f" It is lower for {weak} of the {len(self.scores)} tests: see correlations."
            return f"Trusted: {found}.{some if weak else ''}"
        if not self.scores.any():
            return "Not trusted: every score is 0, so there is nothing to compare."
        kinks = (
            f"The model has kinks ({', '.join(self.kinks)}), which a derivative cannot see past: "
            "use GELU, SiLU or average pooling. "
        )
        return (
            f"Not trusted: {found}, and both must be {TRUSTED_FROM}. A score is the effect of a "
            "tiny change in a row's weight, and leaving the row out did otherwise. "
            f"{kinks if self.kinks else ''}A large step or a long run amplifies small changes: "
            "lower the learning rate, use larger batches, or explain an earlier step. For the "
            "audited rows, `helpful` and `harmful` give the `measured` change, which needs none of "
            "this. A larger `audit` measures more rows."
        )

    def helpful(self, test: int = 0, count: int = 10) -> pd.DataFrame:
        """Return the rows whose absence would raise the loss most, or with `output` that output.

        The columns are `row`, its estimated `score`, and the `measured` change if it was audited.

        Args:
            test: The number of the test row.
            count: The most rows to list. Those with a score of the other sign are never listed.
        """
        return self._ranked(test, count, 1)

    def harmful(self, test: int = 0, count: int = 10) -> pd.DataFrame:
        """Return the rows whose absence would lower it most, in the form of `helpful`.

        Args:
            test: The number of the test row.
            count: The most rows to list.
        """
        return self._ranked(test, count, -1)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the audit: each real change against its score, for the top and the random rows.

        Args:
            path: Where to save the figure too. The suffix chooses the format.
        """
        from stablegd.stability.figure import plot_audit

        if not self.measured.size:
            raise InputError("There is no audit to draw. Call influence without audit=0.")
        top, drawn = self._audited()
        panels = {
            f"Top rows: correlation {self.top_correlation:.2f}": top,
            f"Random rows: correlation {self.random_correlation:.2f}": drawn,
        }
        return plot_audit(panels, self.quantity, path)

    def _audited(self) -> list[tuple[Floats, Floats]]:
        """Return the scores and the real changes of the top rows, and then of the random ones."""
        top, drawn = np.split(self.measured, [len(self.top_rows)], axis=1)
        return [(self.scores[:, self.top_rows], top), (self.scores[:, self.random_rows], drawn)]

    def _ranked(self, test: int, count: int, sign: int) -> pd.DataFrame:
        import pandas as pd

        if as_count(test, "test", 0) >= len(self.scores):
            raise InputError(f"There is no test {test}. Choose from 0 to {len(self.scores) - 1}.")
        scores, measured = self.scores[test], np.full(self.scores.shape[1], np.nan)
        measured[np.append(self.top_rows, self.random_rows)] = self.measured[test]
        rows = np.argsort(-sign * scores, kind="stable")[: as_count(count, "count")]
        rows = rows[sign * scores[rows] > 0]
        return pd.DataFrame({"row": rows, "score": scores[rows], "measured": measured[rows]})

    def __repr__(self) -> str:
        tests, n = self.scores.shape
        helps = ", so a row with a positive score helps" if "loss" in self.quantity else ""
        return (
            f"Influence of {n:,} rows on {tests:,} test(s) at step {self.step:,}, estimated. "
            f"A score is the change in the {self.quantity} if the row is left out{helps}.\n"
            f"{self.verdict}"
        )


def influence(
    run: Trajectory[Any],
    X_test: object,
    y_test: object = None,
    *,
    output: int | None = None,
    mean: bool = False,
    step: int | None = None,
    audit: int = 24,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Influence:
    """Estimate how each test row's loss would change if each training row were left out.

    The score is minus the exact derivative in the row's weight, through every step of the run. It
    serves plain descent, SGD, Adam and AdamW, with batches, schedules, clipping, dropout and
    BatchNorm. The run needs no neighbours.

    Args:
        run: What `train` returned.
        X_test: Rows in the form of the training rows. For one row, pass `X[i : i + 1]`.
        y_test: Their targets. A dict with "labels" or a Dataset holds its own.
        output: Explain the output with this number, and not the loss. It needs no targets, and is
            the default without them for a model with one output.
        mean: Explain the mean over the test rows, which costs as little as one row.
        step: One of `run.evaluated_steps`, such as `run.best_step`. The default is the last.
        audit: How many top-ranked rows, and how many random ones, to leave out in real neighbours.
            0 skips the audit, and the result is then not trusted.
        seed: Draws the random rows.
        n_jobs: Workers for the audit, as for `train`.

    Raises:
        InputError: The run has another optimiser, or a module whose derivatives are not known.

    Warns:
        MeasurementWarning: The audit failed, or taking the steps again led somewhere else.
    """
    require_run(run, to_train=True)
    step = run.steps if step is None else as_count(step, "step", 0)
    if step not in run.evaluated_steps:
        nearest = run.evaluated_steps[np.abs(run.evaluated_steps - step).argmin()]
        raise InputError(f"Step {step} was not evaluated. The nearest that was is {nearest}.")
    if 0 < as_count(audit, "audit", 0) < _FEWEST_AUDITED:
        raise InputError(f"audit is {audit}. Use 0 for none, or at least {_FEWEST_AUDITED} rows.")
    generator, n = np.random.default_rng(as_count(seed, "seed", 0)), len(run.X)
    explained = _Explained(run, X_test, y_test, output, mean)
    m = len(explained.inputs)
    require_memory(
        32 * n * (1 if mean else m),
        f"The influence of {n:,} rows on {m:,} test rows",
        "Use fewer test rows, or mean=True.",
    )
    replay = watching(run, explained.inputs, explained.targets)
    reversal = choose_reversal(
        replay.stepper, run.start, replay.problem.rows(), run.algorithm, n, run.step_sizes
    )
    with single_threaded_blas(), reversal.working():
        saved = Checkpoints(reversal, step)
        _check_replay(run, step, reversal.predict(saved.last, tested=False))
        outputs = reversal.predict(saved.last, tested=True)
        slopes, rows = explained.slopes(outputs), np.arange(m)
        each = [(rows, slopes / m)] if mean else [(rows[[i]], slopes[[i]]) for i in rows]
        scores = -saved.derivatives(each, n)
    if not np.isfinite(scores).all():
        raise InputError(
            "The derivatives overflow on the way back, so the run is chaotic or has an operation "
            "with an infinite slope. Lower the learning rate, or explain an earlier step."
        )

    top, drawn = _rows_to_audit(scores, audit, generator)
    measured: Floats = np.empty((len(scores), 0))
    if audit:
        (real,) = outputs_without(replay, list(np.append(top, drawn)[:, None]), [step], n_jobs)
        values = explained.values(real)
        measured = (values[1:] - values[0]).T
    kinks, values = getattr(run.start, "kinks", ()), explained.values(outputs)
    found = Influence(scores, values, step, explained.name, top, drawn, measured, kinks)
    if audit and not found.trusted:
        warnings.warn(found.verdict, MeasurementWarning, stacklevel=2)
    return found


class _Explained:
    """The test rows, and the function of their outputs (..., rows, k) that is explained."""

    targets: Floats | None = None

    def __init__(self, run: Trajectory[Any], X: object, y: object, output: int | None, mean: bool):
        model, self._loss, self._mean, k = run.start, run.loss, mean, run.start.n_outputs
        X = by_name(X, run.recipe.problem.columns)
        if output is None and y is None and isinstance(model, ReadsOwnRows):
            with suppress(InputError):
                X, y = model.split_labels(X, "X_test")
        self._output = as_count(output or 0, "output", 0)
        if output is None and y is not None:
            *_, self.inputs, self.targets = read_examples(model, X, y, run.loss, "The test ")
        elif (output is None and k > 1) or self._output >= k:
            raise InputError(
                f"The model has {k} output(s). Pass y_test to explain the loss, or an output "
                f"from 0 to {k - 1}."
            )
        else:
            self.inputs = read_inputs(model, X, "X_test")[1]
        name = f"output {self._output}" if self.targets is None else "loss"
        self.name = f"mean {name}" if mean else name

    @np.errstate(all="ignore")
    def values(self, f: Floats) -> Floats:
        each = f[..., self._output] if self.targets is None else self._loss.value(f, self.targets)
        return each.mean(axis=-1, keepdims=True) if self._mean else each

    def slopes(self, f: Floats) -> Floats:
        if self.targets is None:
            return np.tile(np.arange(f.shape[1]) == self._output, (len(f), 1)).astype(float)
        return self._loss.first(f, self.targets)


def _check_replay(run: Trajectory[Any], step: int, outputs: Floats) -> None:
    """The scores are of the steps as they were taken again, which must be the run's own."""
    losses = run.loss.value(outputs, run.y.reshape(len(outputs), -1))
    risk = float(np.average(losses, weights=run.sample_weight))
    recorded = run.train_risk[np.searchsorted(run.evaluated_steps, step)]
    if not abs(risk - recorded) <= _DRIFT * abs(recorded) + 1e-6 * abs(run.train_risk[0]):
        warnings.warn(
            f"Taking the steps again gave a training risk of {risk:.4g}, where the run had "
            f"{recorded:.4g}, so the scores are of another run. Either training amplifies "
            "rounding (lower the learning rate, or use float64), or the module has hidden state.",
            MeasurementWarning,
            stacklevel=3,
        )


def _rows_to_audit(
    scores: Floats, count: int, generator: np.random.Generator
) -> tuple[Indices, Indices]:
    """The tests take turns to name their largest scores, so that none is drowned out."""
    count, sizes = min(count, scores.shape[1] // 2), np.abs(scores)
    in_turn = np.argsort(-sizes, axis=1, kind="stable")[:, :count].T.ravel()
    top = in_turn[np.sort(np.unique(in_turn, return_index=True)[1])[:count]]
    others = np.setdiff1d(np.arange(scores.shape[1]), top)
    return top, generator.choice(others, count, replace=False)


def _correlation(first: Floats, second: Floats) -> Floats:
    """Pearson's, along the last axis. It is NaN for too few points, or for a constant."""
    if first.shape[1] < _FEWEST_AUDITED:
        return np.full(len(first), np.nan)
    with np.errstate(all="ignore"):
        a, b = (x - x.mean(axis=1, keepdims=True) for x in (first, second))
        a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        return np.asarray((a * b).sum(axis=1))
