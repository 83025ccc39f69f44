"""Remember which rows each trained model has seen, so that none is used to hold them out."""

from collections import deque
from typing import Any

import numpy as np

from stablegd.base.errors import InputError
from stablegd.base.rows import columns_of, digest_of
from stablegd.training.problem import Problem
from stablegd.training.recipe import Missing
from stablegd.training.trajectory import Trajectory

# For each recent run of this process: its models' fingerprints, and its rows' hashes or X's own.
_RUNS: deque[tuple[set[bytes], Any]] = deque(maxlen=200)
# A few equal rows may be chance.
_LEAST_SHARE = 0.05


def remember(run: Trajectory[Any]) -> None:
    models = [*run.checkpoint_models, run.best_model, *(run.best_neighbours or ())]
    prints = {_fingerprint(model) for model in models if model is not None}
    rows = run.later.get("inputs") if isinstance(run.X, Missing) else _hashes(run.X)
    _RUNS.append((prints - {_fingerprint(run.start)}, rows))


def require_unseen(problem: Problem) -> None:
    """Refuse neighbours whose start was trained on the rows that they leave out."""
    start = _fingerprint(problem.start)
    for rows in (rows for prints, rows in list(_RUNS) if start in prints and problem.folds):
        if isinstance(rows, np.ndarray):
            ours = _hashes(problem.X)
            # In a table of few distinct rows, new ones equal old ones too.
            distinct = len(set(ours)) > 0.5 * len(ours)
            shared = np.isin(ours[problem.held_rows], rows).mean() > _LEAST_SHARE
            seen = np.array_equal(np.sort(ours), np.sort(rows)) or (distinct and shared)
        else:
            seen = rows == digest_of(problem.X)
        if seen:
            raise InputError(
                "The start has seen these rows: it is the result of training on them, so no "
                "neighbour could leave one out. Use run.resume(steps), or begin from run.start."
            )


def _fingerprint(model: Any) -> bytes:
    """Some of the weights, rounded so that they survive a change of precision."""
    weights = model.parameters
    with np.errstate(over="ignore"):
        return bytes(weights[:: 1 + len(weights) // 256].astype(np.float32).tobytes())


def _hashes(inputs: Any) -> Any:
    with np.errstate(over="ignore"):
        cells = np.hstack([part[:, :: 1 + part.shape[1] // 256] for part in columns_of(inputs)])
        bits = cells.astype(np.float32).view(np.uint32)
    return bits @ np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype=np.uint64)
