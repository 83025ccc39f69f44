"""A folder in which the engine's state outlives the process, and the format of its file.

Every key is spelt out, so that no rename can change the format. Format 2 adds whatever else is in a
run's state, the distances between outputs, and more parts of the job. Every later version must read
both.
"""

import logging
import os
import time
import weakref
import zipfile
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from stablegd.base.errors import CheckpointWarning, InputError, warn
from stablegd.base.files import NO_ROOM, locked, remove_partial_files, write_atomically
from stablegd.base.signals import ctrl_c_held
from stablegd.heldout.schemes import KFold
from stablegd.heldout.splitting import stored_k_folds
from stablegd.optim.optimizers import RunState
from stablegd.training.distances import Distances
from stablegd.training.engine import Best, Engine, State
from stablegd.training.identity import first_difference, identify, neighbours_digest
from stablegd.training.recipe import Recipe

FILE_NAME = "checkpoint.npz"
FORMAT_VERSION = 2
# The next save waits this many times as long as the last one took.
_WORK_PER_SAVE = 10
_STACKED = ("weights", "velocity")
_RECORDS = ("train_risk", "held_out_risk", "test_risk", "gap", "largest_slope", "step_lengths")
# Either format may lack this. `error_bound` then says nothing of the steps that were saved.
_MISTAKES = "records/fold_mistakes"

Arrays = Mapping[str, NDArray[Any]]


class CheckpointFolder:
    """Entering locks the folder, and puts the engine in the state that was saved there, if any."""

    def __init__(self, folder: str | os.PathLike[str], engine: Engine) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise InputError(f"checkpoint_folder is {folder!r}. Give the path of a folder.")
        self.path = Path(folder).absolute()
        self._file, self._engine = self.path / FILE_NAME, engine
        self._identity = identify(engine)
        self._due, self._failed = 0.0, False

    def __enter__(self) -> Self:
        busy = (
            f"Another run is using the checkpoint folder {self.path}. Wait for it to end, or "
            "choose another folder."
        )
        with ExitStack() as stack:
            with self._explained("write to"):
                try:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(self._file.with_suffix(".lock"), busy))
                    remove_partial_files(self.path)
                except OSError as error:
                    if error.errno not in NO_ROOM:  # The first save tells of a full disk.
                        raise
            with self._explained("read"):
                if self._file.exists():
                    self._resume()
            # A weak reference, or the weights of an old round would stay in memory.
            self._saved = weakref.ref(self._engine.state)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def save_if_due(self) -> None:
        """Save, unless that would bring saving above a tenth of the time."""
        if (began := time.perf_counter()) >= self._due:
            self.try_to_save()
            ended = time.perf_counter()
            self._due = ended + _WORK_PER_SAVE * (ended - began)

    def try_to_save(self) -> None:
        """Save, or else say once that it cannot be done. A full disk must not cost the training."""
        try:
            self.save()
        except InputError as error:
            if not self._failed:
                warn([CheckpointWarning(f"{error} Training goes on, and will try again.")])
            self._failed = True

    def save(self) -> None:
        """Replace the checkpoint in one step, so that a crash leaves the old one or the new."""
        if (state := self._engine.state) is self._saved():
            return
        arrays = _to_arrays(self._engine)
        arrays |= {f"job/{part}": value for part, value in self._identity.items()}
        arrays["members"] = len(arrays) + 2  # so that the loss of any one is noticed
        arrays["format_version"] = FORMAT_VERSION
        # Ctrl-C wants this save anyway, and a zip writer that is cut short raises its own error.
        with ctrl_c_held() as pressed, self._explained("write to"):
            write_atomically({self._file: lambda stream: np.savez(stream, **arrays)})
            self._saved = weakref.ref(state)
        if pressed:
            raise KeyboardInterrupt

    def _resume(self) -> None:
        with self._file.open("rb") as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    if (member := archive.testzip()) is not None:
                        raise ValueError(f"{member} fails its checksum")
                with NpzFile(stream, allow_pickle=False) as arrays:
                    self._require_same_job(arrays)
                    _restore(self._engine, arrays)
            except (InputError, MemoryError):
                raise
            # A zip reader raises a dozen kinds of error, by which byte is wrong.
            except Exception as error:
                raise InputError(
                    f"{self._file} is damaged, or is not a stablegd checkpoint ({error}). Delete "
                    "it to start afresh, or choose another checkpoint folder."
                ) from error
        logging.getLogger("stablegd").info(
            "Resuming from step %s, saved in %s.", f"{self._engine.state.step:,}", self.path
        )

    def _require_same_job(self, arrays: NpzFile) -> None:
        if (version := int(arrays["format_version"])) > FORMAT_VERSION:
            raise InputError(
                f"{self._file} has format {version}, and this stablegd reads up to "
                f"{FORMAT_VERSION}. Upgrade stablegd, or choose another checkpoint folder."
            )
        if version > 1 and (members := int(arrays["members"])) != len(arrays):
            raise ValueError(f"it has {len(arrays)} of its {members} arrays")
        saved = {key[4:]: arrays[key] for key in arrays if key.startswith("job/")}
        if difference := first_difference(saved, self._identity):
            raise InputError(
                f"The checkpoint in {self.path} is of another job: {difference}. Repeat that job "
                "to resume it, or choose another checkpoint folder."
            )

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"Cannot {action} the checkpoint folder {self.path}: {cause or error}. Choose a "
                "folder that you can write to, with space to spare."
            ) from None


def as_saved(recipe: Recipe, folder: str | os.PathLike[str]) -> Recipe:
    """Return the recipe with the folds of the folder's checkpoint, if an earlier rule made them.

    A checkpoint holds only a hash of its folds, and `KFold` once kept all equal rows together.
    """
    problem = recipe.problem
    if not isinstance(problem.neighbours, KFold):
        return recipe
    # Whatever is wrong with the folder or its file is explained when it is opened.
    with suppress(Exception), np.load(Path(folder) / FILE_NAME) as arrays:
        if (saved := str(arrays["job/neighbours"])) != neighbours_digest(problem):
            folds = stored_k_folds(problem.neighbours, problem.X, problem.targets)
            earlier = replace(problem, folds=folds)
            if saved == neighbours_digest(earlier):
                return replace(recipe, problem=earlier)
    return recipe


def _to_arrays(engine: Engine) -> dict[str, Any]:
    """Return all that is needed to go on from the engine's state."""
    state, best = engine.state, engine.state.best
    distances = np.reshape([astuple(entry) for entry in state.distances], (-1, 5))
    values: dict[str, Any] = {
        **_pack_runs("runs", state.runs),
        "attempt": state.attempt,
        "step": state.step,
        "start_risk": state.start_risk,
        "probe_step": state.probe_step,
        "step_sizes": engine.records.step_sizes[: state.probe_step],
        "kept_steps": np.array(list(state.snapshots), np.int64),
        "distances": distances[:, :4],
    }
    for step, model in state.snapshots.items():
        values |= {f"kept/{step}" + ("" if k == "weights" else f"/{k}"): model[k] for k in model}
    if engine.stepper.measures_outputs:
        values["output_distances"] = distances[:, 4]
    values |= {key: record[: state.step + 1] for key, record in _records(engine).items()}
    if state.sharpest is not None:
        values["sharpest"] = state.sharpest
    if best is not None:
        values |= {
            "best/step": best.step,
            "best/predictions": best.predictions,
            "best/replay_step": best.replay_step,
            **_pack_runs("best/replay_runs", best.replay_runs),
        }
    return values


def _pack_runs(name: str, runs: tuple[RunState, ...]) -> Arrays:
    """Return weights and any velocities as (runs, 1 or 2, p), and other state by its key."""
    arrays = {name: np.array([[run[key] for key in _STACKED if key in run] for run in runs])}
    for number, run in enumerate(runs):
        arrays |= {f"{name}/{number}/{key}": run[key] for key in run if key not in _STACKED}
    return arrays


def _records(engine: Engine) -> Arrays:
    named = {f"records/{name}": getattr(engine.records, name) for name in _RECORDS}
    mistakes = engine.records.fold_mistakes
    return named | ({_MISTAKES: mistakes} if mistakes.size else {})


def _restore(engine: Engine, arrays: Arrays) -> None:
    """Put a new engine of the same job into the saved state, or raise KeyError or ValueError."""
    recipe, step_sizes, first = engine.recipe, engine.records.step_sizes, engine.state.runs[0]
    problem, count, like = recipe.problem, len(engine.state.runs), first["weights"]

    def array(name: str, shape: tuple[int, ...], dtype: Any = np.float64) -> NDArray[Any]:
        if (found := arrays[name]).shape != shape or not np.can_cast(found.dtype, dtype, "equiv"):
            raise ValueError(f"{name} is {found.dtype} {found.shape}")
        return found.astype(dtype, copy=False)

    def runs(name: str, count: int) -> tuple[RunState, ...]:
        stacked = [key for key in _STACKED if key in first]
        table = array(name, (count, len(stacked), len(like)), like.dtype)
        return tuple(
            dict(zip(stacked, run, strict=True)) | below(f"{name}/{number}/")
            for number, run in enumerate(table)
        )

    keys = sorted(arrays)

    def below(prefix: str) -> dict[str, NDArray[Any]]:
        found = takewhile(lambda key: key.startswith(prefix), keys[bisect_left(keys, prefix) :])
        return {key.removeprefix(prefix): arrays[key] for key in found}

    def whole(name: str, most: float = np.inf) -> int:
        if not 0 <= (number := int(array(name, (), np.int64))) <= most:
            raise ValueError(f"{name} is {number}")
        return number

    step, probe_step, best = whole("step", len(step_sizes)), whole("probe_step"), None
    if recipe.algorithm.automatic and probe_step < step:
        raise ValueError(f"probe_step is {probe_step}")
    if "best/step" in arrays or (step and count > 1):
        best = Best(
            best_step := whole("best/step", step),
            array("best/predictions", (len(problem.held_rows), problem.n_kept)),
            whole("best/replay_step", best_step),
            runs("best/replay_runs", count if recipe.keep_neighbours else 1),
        )
    kept = {
        int(at): {"weights": array(f"kept/{at}", like.shape, like.dtype), **below(f"kept/{at}/")}
        for at in arrays["kept_steps"]
    }
    distances = array("distances", (len(kept) if count > 1 else 0, 4))
    if "output_distances" in arrays:
        distances = np.column_stack([distances, array("output_distances", distances.shape[:1])])
    for key, record in _records(engine).items():
        if key in arrays or key != _MISTAKES:
            record[: step + 1] = array(key, record[: step + 1].shape)
    step_sizes[:probe_step] = array("step_sizes", step_sizes[:probe_step].shape)
    engine.state = State(
        runs=runs("runs", count),
        attempt=whole("attempt"),
        step=step,
        best=best,
        start_risk=float(array("start_risk", ())),
        probe_step=probe_step,
        sharpest=array("sharpest", like.shape) if probe_step else None,
        snapshots=kept,
        distances=tuple(Distances(*row) for row in distances.tolist()),
    )
