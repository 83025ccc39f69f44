"""On a first run, compile a command's loops on a second core while it imports and reads."""

import gc
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import stablegd as sg

Command = Literal["fit", "analyse"]


def warming_up(command: Command, jobs: int | None) -> AbstractContextManager[None]:
    """Run `warm_up` in another process, if the cache is empty and a core may be spared."""
    import joblib

    from stablegd.backends.numba.loop import run_segment
    from stablegd.base.compiled import compiling_elsewhere

    if jobs == 1 or joblib.cpu_count() == 1:
        return nullcontext()
    # -P keeps the user's folder off the path, where a numpy.py of theirs would be run.
    return compiling_elsewhere(run_segment, [sys.executable, "-P", "-m", __name__, command])


def warm_up(command: str) -> None:
    """Call each compiled function on a tiny job, in the order that the command needs them."""
    X, y, net = [[0.0], [1.0]], [0.0, 1.0], sg.TwoLayerNet.random(1, 2)
    if command == "fit":
        import numpy as np

        from stablegd.estimators.tree_growth import grow_trees

        # No tree is grown, so only the types matter.
        bins, counts = np.zeros((1, 1), np.uint8), np.zeros(1, np.int64)
        rows = np.zeros((1, 1)), np.zeros(1)
        trees = np.zeros((0, 1), np.int32), bins[:0], np.zeros((0, 2, 1), np.float32)
        grow_trees(bins, counts, *rows, *rows, *trees, 0, 0.0, 0.0, 0)
    run = sg.train(net, X, y, step_size=0.1, steps=1, dtype="float32")
    if command == "analyse":
        sg.estimate_leave_one_out(run)
        sg.train(net, X, y, step_size=0.1, steps=1)


if __name__ == "__main__":
    gc.disable()  # a fifth of the time, in a process that is about to end
    warm_up(sys.argv[1])
