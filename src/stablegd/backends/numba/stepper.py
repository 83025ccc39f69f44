"""The stepper that hands each segment to the compiled loop."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stablegd.backends.numba import loop
from stablegd.backends.numba.workspace import Workspace, new_workspace
from stablegd.backends.stepper import Rows, Segment, SegmentResult, Split, Stepper
from stablegd.base.arrays import Floats
from stablegd.models import losses
from stablegd.models.two_layer import TwoLayerNet
from stablegd.optim.optimizers import GradientDescent, RunState

_LOSS_CODES: dict[type[losses.Loss], int] = {
    losses.Squared: loop.SQUARED,
    losses.Logistic: loop.LOGISTIC,
    losses.PseudoHuber: loop.PSEUDO_HUBER,
    losses.LogCosh: loop.LOG_COSH,
    losses.Softmax: loop.SOFTMAX,
}
# Steps × rows × parameters that take about twenty milliseconds
_WORK_PER_CALL = 800_000_000


@dataclass(frozen=True, eq=False)
class KernelStepper(Stepper):
    """Gradient descent on a two-layer network, in the precision of the run's weights."""

    model: TwoLayerNet
    rows: Rows
    optimizer: GradientDescent
    # Building a workspace holds the GIL for longer than a short segment takes, so they are reused.
    _idle: defaultdict[np.dtype[Any], list[Workspace]] = field(
        default_factory=lambda: defaultdict(list), init=False, repr=False
    )

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a workspace would lose its alignment, and the links between its views.
        return type(self), (self.model, self.rows, self.optimizer)

    @staticmethod
    def supports(optimizer: object, loss: losses.Loss) -> TypeGuard[GradientDescent]:
        """Say whether the kernel has both. A subclass may differ, so the types must be exact."""
        return type(loss) in _LOSS_CODES and type(optimizer) is GradientDescent

    def initial_state(self, weights: Floats) -> RunState:
        return {"weights": weights, **self.optimizer.initial_state(weights)}

    def runs_per_call(self, steps: int) -> int:
        # Each row also has a fixed cost, of about a thousand parameters.
        per_run = (steps + 1) * len(self.rows.inputs) * (self.model.parameters.size + 1000)
        return max(1, _WORK_PER_CALL // per_run)

    def advance(
        self, segment: Segment, splits: Sequence[Split], states: Sequence[RunState]
    ) -> list[SegmentResult]:
        keys = [key for key in ("weights", "velocity") if key in states[0]]
        vectors = np.array([[state[key] for key in keys] for state in states])
        with self._workspace(vectors.dtype) as work:
            runs = self._launch(work, segment, splits, vectors, last_gradient=False)
        predictions = runs.predictions[segment.offsets]
        return [
            SegmentResult(
                dict(zip(keys, vectors[run], strict=True)),
                runs.risks[run],
                runs.largest_slopes[run],
                predictions[:, first:last],
                runs.step_lengths[run],
            )
            for run, (first, last) in enumerate(pairwise(runs.prediction_starts.tolist()))
        ]

    def gradient(self, split: Split, weights: Floats) -> Floats:
        with self._workspace(weights.dtype) as work:
            self._launch(work, Segment(0, np.zeros(0)), [split], np.array([[weights]]), True)
            return work.gradient.take(work.places)

    @contextmanager
    def _workspace(self, dtype: np.dtype[Any]) -> Iterator[Workspace]:
        try:
            work = self._idle[dtype].pop()
        except IndexError:
            work = new_workspace(self.model.layers, self.model.activation, dtype)
        yield work
        self._idle[dtype].append(work)

    def _launch(
        self,
        work: Workspace,
        segment: Segment,
        splits: Sequence[Split],
        vectors: Floats,
        last_gradient: bool,
    ) -> loop.Runs:
        rows, steps, count = self.rows, len(segment.step_sizes), len(splits)
        data = loop.Data(
            _read_only(rows.inputs, vectors.dtype),
            _read_only(rows.targets, np.float64),
            _read_only(rows.weights, np.float64),
            _LOSS_CODES[type(rows.loss)],
            float(rows.loss.scale) if isinstance(rows.loss, losses.RobustLoss) else 1.0,
            float(self.model.layers.scale),
        )
        lists = [part for split in splits for part in (split.watched, split.trained())]
        predicted = [0, *accumulate(split.n_predicted for split in splits)]
        score_all = segment.may_be_last or not steps
        runs = loop.Runs(
            vectors,
            np.concatenate(lists, dtype=np.intp),
            np.array([0, *accumulate(map(len, lists))], np.intp),
            np.array(predicted, np.intp),
            np.array([split.scored or split.watch_trained or score_all for split in splits]),
            np.empty((count, steps + 1)),
            np.empty((count, steps + 1)),
            np.empty((steps + 1, predicted[-1], rows.targets.shape[1])),
            np.empty((count, steps)),
        )
        sizes = _read_only(segment.step_sizes, np.float64)
        momenta = _read_only(self.optimizer.momenta(segment.first + np.arange(steps)), np.float64)
        decay = float(self.optimizer.weight_decay)
        loop.run_segment(work, data, runs, sizes, momenta, decay, last_gradient)
        return runs


def _read_only(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Give every argument one Numba type; writable and read-only arrays would compile apart."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
