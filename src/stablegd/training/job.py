"""One call of `train`, from a checked request to a Run: resume, announce, save and stop."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stablegd.base.blas import single_threaded_blas
from stablegd.base.errors import InputError
from stablegd.models.protocol import Model
from stablegd.training.assembly import assemble
from stablegd.training.engine import Engine
from stablegd.training.forecast import announce
from stablegd.training.identity import identify
from stablegd.training.interrupted import Interrupted
from stablegd.training.neighbours import Neighbours
from stablegd.training.rounds import Progress, last_step, run_rounds
from stablegd.training.run import Run, StopReason
from stablegd.training.workers import Workers

if TYPE_CHECKING:
    from stablegd.training.checkpoint import CheckpointFolder


@dataclass(frozen=True)
class Job:
    """An engine, and the rules for driving it.

    Attributes:
        marks: The steps at which to keep the model.
        horizon: The step at which `stop_exponent` ends the run, if it does.
        n_bytes: The estimated memory.
    """

    engine: Engine
    neighbours: Neighbours | None
    marks: set[int]
    patience: int | None
    horizon: int | None
    n_jobs: int | None
    n_bytes: float

    def complete(
        self, workers: Workers, progress: Progress | None, path: str | os.PathLike[str] | None
    ) -> Run[Model]:
        """Train to the end, from the state saved in the folder at `path` if there is one."""
        engine, folder = self.engine, None

        def after_round() -> None:
            if folder is not None:
                folder.save_if_due()
            if progress is not None:
                progress(engine.state.step, len(engine.method.step_sizes))

        with single_threaded_blas(), ExitStack() as stack:
            if path is not None:
                # Importing the file lock is slow, and most runs have no folder.
                from stablegd.training.checkpoint import CheckpointFolder

                identity = identify(engine, self.marks, self.patience)
                folder = stack.enter_context(CheckpointFolder(path, engine, identity))
            try:
                with workers:
                    if engine.state.step < last_step(engine, self.patience):
                        announce(engine, workers, self.n_bytes)
                    run_rounds(engine, workers, self.marks, self.patience, after_round)
                if folder is not None:
                    folder.save()
                return assemble(engine, self.neighbours, self._stop_reason())
            except KeyboardInterrupt:
                message = self._keep_what_was_done(folder)
                raise Interrupted(message, engine.state.step, self._run_so_far) from None

    def _stop_reason(self) -> StopReason:
        step = self.engine.state.step
        if step == len(self.engine.method.step_sizes):
            return "horizon reached" if step == self.horizon else "completed"
        return "no improvement" if step == last_step(self.engine, self.patience) else "interrupted"

    def _keep_what_was_done(self, folder: "CheckpointFolder | None") -> str:
        step, steps = self.engine.state.step, len(self.engine.method.step_sizes)
        message = f"Interrupted at step {step:,} of at most {steps:,}."
        if folder is None:
            return message
        try:
            folder.save()
        except InputError as error:
            return f"{message} That step was not saved. {error}"
        return f"{message} It is saved in {folder.path}."

    def _run_so_far(self) -> Run[Model]:
        with Workers(self.n_jobs, at_most=len(self.engine.problem.shares)) as workers:
            self.engine.finish(workers)
            return assemble(self.engine, self.neighbours, self._stop_reason())
