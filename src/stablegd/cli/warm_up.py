"""On a first run, compile the training kernel on a second core while a command does the rest."""

import gc
import sys
from contextlib import AbstractContextManager, nullcontext

import stablegd as sg


def warming_up(jobs: int | None, *dtypes: str) -> AbstractContextManager[None]:
    """Train a tiny network in each precision elsewhere, if the cache is empty."""
    import joblib

    from stablegd.backends.numba.loop import run_segment
    from stablegd.base.compiled import compiling_elsewhere

    if jobs == 1 or joblib.cpu_count() == 1:
        return nullcontext()
    # -P keeps the user's folder off the path, where a numpy.py of theirs would be run.
    return compiling_elsewhere(run_segment, [sys.executable, "-P", "-m", __name__, *dtypes])


if __name__ == "__main__":
    gc.disable()  # a fifth of the time, in a process that is about to end
    for dtype in sys.argv[1:]:
        sg.train(sg.TwoLayerNet.random(1, 2), [0, 1], [0, 1], step_size=0.1, steps=1, dtype=dtype)
