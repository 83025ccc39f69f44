"""A job that uses all of the engine's state. Other processes import this, so it needs no torch."""

import os
import signal
from pathlib import Path

import numpy as np

import stablegd as sg
from stablegd.backends.numba.stepper import KernelStepper


def eighths(shape, salt):
    """Numbers from -1 to 1 that are the same, bit for bit, on every machine."""
    whole = np.arange(np.prod(shape), dtype=np.int64).reshape(shape) + salt
    return ((whole * whole * 37 + whole * 11) % 1009 % 17 - 8) / 8


X, Y = eighths((24, 3), 1), eighths((24, 3), 1)[:, 0] + eighths(24, 500) / 2
HIDDEN, OUTPUT = eighths((6, 3), 100), eighths(6, 200)
# tests/fixtures/checkpoint-format-1.npz is of this job, so these settings must never change.
JOB = {
    "model": sg.TwoLayerNet(HIDDEN, OUTPUT, trained="both"),
    "X": X,
    "y": Y,
    "step_size": "auto",
    "steps": 400,
    "neighbours": sg.LeaveGroupOut(np.arange(24) % 4),
    "momentum": "auto",
    "weight_decay": 1 / 1024,
    "sample_weight": 1 + np.arange(24) % 3,
    "patience": 60,
    "test": (eighths((5, 3), 700), eighths(5, 800)),
    "keep_neighbours": True,
}


SETTINGS = "start", "X", "y", "sample_weight", "dtype", "momenta", "weight_decay", "evaluate_every"
HELD_OUT = (
    "best_step",
    "best_model",
    "held_out_rows",
    "held_out_predictions",
    "held_out_risk",
    "gap",
)


def train(**changes):
    return sg.train(**JOB | changes)


def contents(run, but=()):
    """Return every number and word in a run."""

    def plain(value):
        if isinstance(value, tuple):
            return np.array([model.parameters for model in value])
        return getattr(value, "parameters", value)

    parts = vars(run.history) | {name: getattr(run, name) for name in SETTINGS + HELD_OUT}
    parts["mistakes"] = run.held_out and run.held_out.fold_mistakes
    return {name: plain(value) for name, value in parts.items() if name not in but}


def stop_at(step):
    """Return a progress function that presses Ctrl-C."""

    def progress(done, total):
        if done >= step:
            raise KeyboardInterrupt

    return progress


class Spy(sg.TwoLayerNet):
    """A network that notes in a folder which process pickled it, unpickled it or stepped it.

    If the folder has a file named "kill", the process that removes it dies in mid-round.
    """

    @classmethod
    def of(cls, net, folder):
        spy = cls(net.hidden, net.output, net.activation, net.scaling, net.trained)
        vars(spy)["folder"] = Path(folder)
        return spy

    def note(self, event):
        with (self.folder / event).open("a") as file:
            file.write(f"{os.getpid()}\n")

    def seen(self, event):
        path = self.folder / event
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def __getstate__(self):
        self.note("pickled")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.note("unpickled")


class SpyStepper(KernelStepper):
    """Tells a Spy of each segment. It is pickled by name, so it reaches the workers too."""

    def runs_per_call(self, steps):
        return 1

    def advance(self, segment, splits, states):
        result, spy = super().advance(segment, splits, states), self.model
        if isinstance(spy, Spy):
            spy.note("segment")
            try:
                (spy.folder / "kill").unlink()
            except FileNotFoundError:
                return result
            spy.note("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def spy_on_segments(monkeypatch):
    monkeypatch.setattr("stablegd.backends.numba.stepper.KernelStepper", SpyStepper)
