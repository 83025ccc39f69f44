"""A run that is stopped resumes to the result of an unbroken one, and only its own job does."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from long_jobs import HIDDEN, JOB, OUTPUT, Spy, X, Y, contents, spy_on_segments, stop_at, train

import stablegd as sg
from stablegd.backends.numba.stepper import KernelStepper
from stablegd.base.rows import digest_of
from stablegd.training import checkpoint, engine
from stablegd.training.engine import Engine

HERE = Path(__file__).parents[1]
FIXTURE = HERE / "fixtures" / "checkpoint-format-1.npz"


def interrupt(folder, step=20, **changes):
    with pytest.raises(sg.Interrupted) as stop:
        train(checkpoint_folder=folder, progress=stop_at(step), **changes)
    return stop.value


def resume(folder, **changes):
    """Return the run, and the first step that it reported."""
    steps = []
    run = train(checkpoint_folder=folder, progress=lambda done, _: steps.append(done), **changes)
    return run, steps[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")
@pytest.mark.parametrize(("name", "code"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_process_stopped_at_random_moments_resumes_to_the_same_result(tmp_path, name, code):
    command = [sys.executable, HERE / "signalled.py", tmp_path, name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    unbroken = train()
    assert unbroken.stop_reason == "no improvement"
    histories = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(histories) == 3
    for seed, lives in enumerate(histories):
        assert lives[-1][1] == 0, done.stderr
        # Each child went on from where the last had got to. A 0 means that nothing was left.
        firsts = [first for first, _ in lives if first]
        assert firsts == sorted(set(firsts))
        result = pickle.loads((tmp_path / str(seed) / "result").read_bytes())
        np.testing.assert_equal(result, contents(unbroken))
    assert sum(ended == code for lives in histories for _, ended in lives) >= 3


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "float32", "keep_neighbours": False},
        {"step_size": 0.2, "momentum": 0, "steps": 50, "neighbours": sg.ReplaceOne(X[:3], -Y[:3])},
        {"step_size": None, "neighbours": None, "patience": None, "steps": 50, "test": None},
        {"model": sg.LinearModel.zeros(3), "step_size": 0.125, "stop_exponent": 0.5},
    ],
)
def test_other_kinds_of_job_resume_on_other_threads(tmp_path, changes):
    stop = interrupt(tmp_path, 8, n_jobs=1, **changes)
    run, first = resume(str(tmp_path), n_jobs=2, **changes)
    assert first > stop.step >= 8
    np.testing.assert_equal(contents(run), contents(train(**changes)))


def test_a_later_attempt_of_the_automatic_step_resumes_as_that_attempt(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "STEP_TIMES_SHARPNESS", 6.0)
    changes = {"model": sg.LinearModel.zeros(3), "patience": None, "steps": 150}
    interrupt(tmp_path, 100, **changes)
    with np.load(tmp_path / "checkpoint.npz") as saved:
        assert saved["attempt"] > 0
    np.testing.assert_equal(contents(resume(tmp_path, **changes)[0]), contents(train(**changes)))


def test_a_finished_run_returns_without_a_step_or_a_write(tmp_path, monkeypatch):
    monkeypatch.setattr(engine.Engine, "_round_length", lambda *_: 1000)
    first = train(checkpoint_folder=tmp_path)
    monkeypatch.setattr(KernelStepper, "advance", lambda *_: pytest.fail("a segment was run"))
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("a file was written"))
    np.testing.assert_equal(contents(train(checkpoint_folder=tmp_path)), contents(first))


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copy(FIXTURE, tmp_path / "checkpoint.npz")
    run, first = resume(tmp_path)
    assert first > 20
    unbroken = contents(train())
    for name, value in contents(run).items():
        if isinstance(value, np.ndarray):
            np.testing.assert_allclose(value, unbroken[name], rtol=1e-6, atol=1e-8, err_msg=name)
        else:
            assert value == unbroken[name], name


def changed(array):
    return np.concatenate([array[:-1], np.nextafter(array[-1:], 9)])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"X": changed(X)}, "inputs X"),
        ({"y": changed(Y)}, "targets y"),
        ({"sample_weight": None}, "sample_weight"),
        ({"sample_weight": 1 + np.arange(24) % 2}, "sample_weight"),
        ({"neighbours": sg.KFold(4)}, "neighbours differ"),
        ({"test": None}, "test rows"),
        ({"model": sg.TwoLayerNet(changed(HIDDEN), OUTPUT, trained="both")}, "starting param"),
        ({"model": sg.TwoLayerNet(HIDDEN, OUTPUT, "erf", trained="both")}, "model differs"),
        ({"model": sg.TwoLayerNet(HIDDEN, OUTPUT, scaling=0.500001, trained="both")}, "model diff"),
        ({"loss": "log_cosh"}, r"loss differs \(squared there, log_cosh\(1.0\) here"),
        ({"dtype": "float32"}, "dtype"),
        ({"steps": 500}, r"steps differs \(400 there, 500 here"),
        ({"step_size": 0.1}, "step sizes"),
        ({"momentum": 0.5}, "momentum"),
        ({"weight_decay": 0}, "weight_decay"),
        ({"patience": 61}, "patience"),
        ({"checkpoints": [3]}, "listed in checkpoints"),
        ({"keep_neighbours": False}, "keep_neighbours"),
    ],
)
def test_another_job_is_refused_and_the_checkpoint_left_alone(tmp_path, changes, named):
    shutil.copy(FIXTURE, tmp_path / "checkpoint.npz")
    with pytest.raises(sg.InputError, match=f"another job: .*{named}"):
        train(checkpoint_folder=tmp_path, **changes)
    assert (tmp_path / "checkpoint.npz").read_bytes() == FIXTURE.read_bytes()
    assert resume(tmp_path)[1] > 20


class Doubled(sg.PseudoHuber):
    def value(self, f, y):
        return 2 * super().value(f, y)


@pytest.mark.parametrize(
    ("option", "values", "named"),
    [
        # Both predict 0 at the start, from the same parameters.
        ("model", [sg.TwoLayerNet.random(3, 4, activation=a) for a in ("tanh", "erf")], "model"),
        ("loss", [sg.PseudoHuber(), Doubled()], "loss"),
        ("step_size", [0.1, 0.100001], "step sizes"),
    ],
)
def test_jobs_that_look_alike_are_told_apart(tmp_path, option, values, named):
    train(checkpoint_folder=tmp_path, steps=2, **{option: values[0]})
    with pytest.raises(sg.InputError, match=f"the {named} differ"):
        train(checkpoint_folder=tmp_path, steps=2, **{option: values[1]})


def test_padding_between_the_fields_of_a_row_is_no_part_of_the_data():
    layout = np.dtype([("mask", "?"), ("x", "f8")], align=True)
    rows = [np.frombuffer(bytearray([filler] * 32), layout) for filler in (0, 255)]
    for array in rows:
        array["mask"], array["x"] = True, [1.0, 2.0]
    assert digest_of(rows[0]) == digest_of(rows[1])
    rows[1]["x"][1] = 3.0
    assert digest_of(rows[0]) != digest_of(rows[1])


def rewritten(folder, **changes):
    with np.load(FIXTURE) as saved:
        arrays = {name: a for name, a in {**saved, **changes}.items() if a is not None}
    np.savez(folder / "checkpoint.npz", **arrays)


@pytest.mark.parametrize(
    "changes",
    [
        {"runs": None},
        {"runs": np.zeros((5, 2, 23))},
        {"runs": np.array([{}], object)},
        {"step": 401},
        {"best/step": None},
        {"format_version": None},
    ],
)
def test_a_file_with_a_wrong_part_is_called_damaged(tmp_path, changes):
    rewritten(tmp_path, **changes)
    with pytest.raises(sg.InputError, match=r"is damaged.*Delete it"):
        train(checkpoint_folder=tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    rewritten(tmp_path, format_version=3, runs=None)
    with pytest.raises(sg.InputError, match=r"format 3.*Upgrade"):
        train(checkpoint_folder=tmp_path)


def test_a_cut_or_a_flipped_bit_never_changes_the_result(tmp_path):
    train(checkpoint_folder=tmp_path, steps=5)
    file, generator = tmp_path / "checkpoint.npz", np.random.default_rng(0)
    whole, expected, refusals = file.read_bytes(), contents(train(steps=5)), []
    for place in [0, *generator.integers(len(whole), size=30)]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << generator.integers(8)
        for damaged in (whole[:place], bytes(flipped)):
            file.write_bytes(damaged)
            try:
                run = train(checkpoint_folder=tmp_path, steps=5)
            except sg.InputError as error:
                refusals.append(str(error))
                assert file.read_bytes() == damaged
            else:  # a date, or another field that is never read
                np.testing.assert_equal(contents(run), expected)
    assert len(refusals) > 45
    assert all("is damaged" in refusal for refusal in refusals)


def test_a_second_process_is_refused_while_the_first_goes_on(tmp_path):
    code = "import sys, long_jobs; long_jobs.train(checkpoint_folder=sys.argv[1])"
    errors = []

    def intrude(done, total):
        if not errors:
            command = [sys.executable, "-c", code, tmp_path]
            errors.append(subprocess.run(command, cwd=HERE, capture_output=True, text=True).stderr)

    run = train(checkpoint_folder=tmp_path, progress=intrude)
    assert "InputError: Another run is using the checkpoint folder" in errors[0]
    np.testing.assert_equal(contents(train(checkpoint_folder=tmp_path)), contents(run))


def test_a_full_disk_costs_neither_the_training_nor_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    shutil.copy(FIXTURE, tmp_path / "checkpoint.npz")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(sg.CheckpointWarning, match=r"No space left.*goes on") as told:
        run = train(checkpoint_folder=tmp_path)
    assert len(told) == 1
    np.testing.assert_allclose(run.held_out_risk, train().held_out_risk)
    monkeypatch.setattr(checkpoint.CheckpointFolder, "save_if_due", lambda _: None)
    assert "was not saved" in str(interrupt(tmp_path))
    assert (tmp_path / "checkpoint.npz").read_bytes() == FIXTURE.read_bytes()
    assert not list(tmp_path.glob("*partial*"))


@pytest.mark.parametrize(("folder", "named"), [(3, "is 3"), ("", "is ''"), (FIXTURE, "is a file")])
def test_a_bad_folder(folder, named):
    with pytest.raises(sg.InputError, match=named):
        train(checkpoint_folder=folder)


def test_saving_takes_a_tenth_of_the_time_at_most(tmp_path, monkeypatch):
    """On a pretended clock, where a round takes 1 s and a save takes 3."""
    spent = {"rounds": 0, "saves": 0}

    def costing(kind, seconds):
        return lambda *_: spent.update({kind: spent[kind] + seconds})

    clock = SimpleNamespace(perf_counter=lambda: sum(spent.values()))
    monkeypatch.setattr(checkpoint, "time", clock)
    monkeypatch.setattr(checkpoint.CheckpointFolder, "save", costing("saves", 3))
    monkeypatch.setattr(engine.Engine, "_round_length", lambda *_: 1)
    train(checkpoint_folder=tmp_path, patience=None, steps=400, progress=costing("rounds", 1))
    assert 0.08 < spent["saves"] / sum(spent.values()) <= 0.105


def as_if_asked_for(step):
    return contents(train(steps=step)) | {"stop_reason": "interrupted"}


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("segment", [0, 3, 5, 17, 39])
def test_ctrl_c_within_a_round_keeps_the_whole_rounds(tmp_path, monkeypatch, segment, n_jobs):
    calls, advance = count(), KernelStepper.advance

    def pressing(self, *arguments):
        if next(calls) == segment:
            raise KeyboardInterrupt
        return advance(self, *arguments)

    monkeypatch.setattr(KernelStepper, "advance", pressing)
    monkeypatch.setattr(KernelStepper, "runs_per_call", lambda *_: 1)
    with pytest.raises(sg.Interrupted, match="Interrupted at step") as stop:
        train(checkpoint_folder=tmp_path, n_jobs=n_jobs)
    assert (stop.value.step > 0) == (segment >= 5)
    np.testing.assert_equal(contents(stop.value.run), as_if_asked_for(stop.value.step))
    run, first = resume(tmp_path)
    assert first == stop.value.step + 1
    np.testing.assert_equal(contents(run), contents(train()))


def test_ctrl_c_while_distances_are_measured(tmp_path, monkeypatch):
    keep = Engine.snapshot

    def pressing(self, workers):
        if self.state.step == 8:
            monkeypatch.undo()
            raise KeyboardInterrupt
        keep(self, workers)

    monkeypatch.setattr(Engine, "snapshot", pressing)
    assert interrupt(tmp_path).step == 8
    np.testing.assert_equal(contents(resume(tmp_path)[0]), contents(train()))


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_at_any_call_of_the_zip_writer_lets_the_save_finish(tmp_path):
    def press_at(place, folder):
        """Return the functions entered, and press Ctrl-C on first entering the one at `place`."""
        entered = {}

        def watch(frame, event, _):
            if event == "call" and frame.f_globals.get("__name__") == "zipfile":
                entered[frame.f_code] = None
                if len(entered) == place:
                    sys.setprofile(None)
                    signal.raise_signal(signal.SIGINT)

        sys.setprofile(watch)
        try:
            train(steps=2, checkpoint_folder=folder, n_jobs=1)
        finally:
            sys.setprofile(None)
        return entered

    places = len(press_at(None, tmp_path / "unbroken"))
    assert places > 10
    for place in range(1, places + 1):
        with pytest.raises(sg.Interrupted, match=r"at step 1 .* It is saved"):
            press_at(place, folder := tmp_path / str(place))
        assert resume(folder, steps=2)[1] == 2


def test_ctrl_c_that_breaks_the_wait_for_a_thread_is_still_ctrl_c(tmp_path, monkeypatch):
    def broken(self, *arguments):
        if self.state.step < 8:
            return advance(self, *arguments)
        with (waiting := threading.Condition()):
            waiting.release()  # as `wait` does, before the `try` that would take it again
            raise KeyboardInterrupt

    advance = Engine.advance
    monkeypatch.setattr(Engine, "advance", broken)
    with pytest.raises(sg.Interrupted, match=r"at step 8 .* It is saved"):
        train(checkpoint_folder=tmp_path, n_jobs=2)
    monkeypatch.undo()
    np.testing.assert_equal(contents(resume(tmp_path)[0]), contents(train()))


def test_an_error_while_an_earlier_ctrl_c_is_handled_stays_an_error():
    try:
        train(progress=stop_at(1))
    except sg.Interrupted:
        with pytest.raises((ZeroDivisionError, KeyboardInterrupt)) as raised:
            train(progress=lambda *_: 1 / 0)
    assert raised.type is ZeroDivisionError


def test_ctrl_c_without_a_folder_still_gives_the_run():
    stop = interrupt(None)
    assert isinstance(stop, KeyboardInterrupt)
    assert str(stop) == f"Interrupted at step {stop.step} of at most 400."
    np.testing.assert_equal(contents(stop.run), as_if_asked_for(stop.step))
    assert type(pickle.loads(pickle.dumps(stop))) is KeyboardInterrupt


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_starts_no_more_segments(tmp_path, monkeypatch):
    spy, note = Spy.of(JOB["model"], tmp_path), Spy.note

    def pressing(self, event):
        note(self, event)
        if not pressed:
            pressed.append(True)
            os.kill(os.getpid(), signal.SIGINT)

    pressed, many = [], np.tile(X, (100, 1))
    spy_on_segments(monkeypatch)
    monkeypatch.setattr(Spy, "note", pressing)
    with pytest.raises(sg.Interrupted):
        sg.train(spy, many, many[:, 0], "squared", 0.1, 5, sg.LeaveOneOut(), n_jobs=2)
    assert len(spy.seen("segment")) < len(many) / 2
