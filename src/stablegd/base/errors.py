"""The errors that a user can cause, and the warnings. Each names the cause and the remedy."""

import math
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The remedy for whatever the PyTorch adapter cannot serve
OWN_LOOP = "Or keep your own training loop, and give it to cross_fit."

_SILENCED: ContextVar[tuple[type, ...]] = ContextVar("silenced", default=())


class InputError(ValueError):
    """The data or the settings cannot be used as given."""


class DivergenceError(InputError):
    """Descent blew up, because its step was too large.

    Attributes:
        step: The first step at which a run had diverged.
        safe_step_size: A step size to try instead, or NaN where none can be derived.
    """

    def __init__(self, step: int, safe_step_size: float) -> None:
        super().__init__(step, safe_step_size)
        self.step = step
        self.safe_step_size = safe_step_size

    def __str__(self) -> str:
        if math.isnan(self.safe_step_size):
            return (
                f"Training diverged at step {self.step}. Use a smaller learning rate or clip_norm, "
                "or scale the inputs and the target down."
            )
        return (
            f"Descent diverged at step {self.step}: the step size is too large for this data. "
            f"Use a smaller one (a safe step size is {self.safe_step_size:.3g}), "
            "or scale the inputs and the target down."
        )


class TooLargeError(InputError, MemoryError):
    """The job would not fit in memory, so it was not started."""


class MissingRowsError(InputError, AttributeError):
    """Something needs the training rows, and the model's file did not hold them."""

    def __str__(self) -> str:
        return (
            f"`{self.args[0]}` needs the training rows, and this model's file holds none. Use the "
            "estimator that was fitted, or save it with rows=True (`stablegd fit --rows`)."
        )


class InterruptedAfterTraining(KeyboardInterrupt):
    """Ctrl-C came when there was no training left to resume. Its text says what was kept."""


class Notice(Warning):
    """The base of every stablegd warning. Filter by class, since the wording may change."""


class DataWarning(Notice, UserWarning):
    """Something in the data was set aside, or limits what the result can say."""


class DuplicateRowsWarning(DataWarning):
    """Rows repeat, so a left-out row's copy is still trained on and flatters the held-out risk."""


class ExtrapolationWarning(DataWarning):
    """A row to predict lies outside what the model was trained on."""


class StepSizeWarning(Notice, RuntimeWarning):
    """The step size was too large to lower the risk, or does not suit the stopping rule."""


class ConvergenceWarning(Notice, RuntimeWarning):
    """An iteration ended before it reached its tolerance. The result says so too."""


class CheckpointWarning(Notice, RuntimeWarning):
    """A checkpoint could not be saved, and training went on without it."""


class MeasurementWarning(Notice, RuntimeWarning):
    """A measurement was skipped, or an estimate was used beyond the steps that its audit passed."""


@contextmanager
def warnings_into(notices: list[Notice]) -> Iterator[None]:
    """Add each different warning about the data or the numbers to `notices`, and show none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in caught:
        notice = warning.message
        if warning.category in (UserWarning, RuntimeWarning):
            notice = Notice(str(notice))
        # Deprecations and the like are for a programmer, and say nothing about the result.
        if isinstance(notice, Notice) and str(notice) not in map(str, notices):
            notices.append(notice)


@contextmanager
def silenced(*kinds: type[Notice]) -> Iterator[None]:
    """Make `warn` skip some kinds. Unlike a filter, this does not reach other threads."""
    token = _SILENCED.set((*_SILENCED.get(), *kinds))
    try:
        yield
    finally:
        _SILENCED.reset(token)


def warn(notices: Iterable[Notice]) -> None:
    """Warn of all but the routine notices, at the user's line that called into stablegd."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("stablegd."):
        frame, level = frame.f_back, level + 1
    for notice in notices:
        if type(notice) is not Notice and not isinstance(notice, _SILENCED.get()):
            # A copy, since a warning that a filter raises would keep its traceback.
            warnings.warn(type(notice)(*notice.args), stacklevel=level)
