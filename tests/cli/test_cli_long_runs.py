"""The forecast, and Ctrl-C and --checkpoint on the command line."""

import logging
import os
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from commands import QUICK, command, refusal
from long_jobs import contents, train

import stablegd as sg
from stablegd.backends.numba.stepper import KernelStepper
from stablegd.report.folder import write_files
from stablegd.training import engine, forecast, segments

FIT = ["fit", "--example", "diabetes", "--width", 8, "--steps", 20, "--neighbours", 3]
ANALYSE = ["analyse", "--example", "diabetes", "--width", 4, "--steps", 20, "--neighbours", 3]


@pytest.fixture
def pretend(monkeypatch):
    """Run segments on a pretended clock, with a cost for each step and one for compiling."""

    def install(step, compiling):
        clock, advance = [0.0], KernelStepper.advance

        def timed(self, segment, splits, states):
            clock[0] += step * len(segment.step_sizes) * len(splits) + compiling * (not clock[0])
            return advance(self, segment, splits, states)

        monkeypatch.setattr("stablegd.training.forecast._PLAINLY_SHORT", 0)
        monkeypatch.setattr(KernelStepper, "advance", timed)
        monkeypatch.setattr(segments, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    return install


@pytest.mark.parametrize(
    ("step", "expected"), [(0.02, "40 seconds"), (0.09, "3.0 minutes"), (18, "10.0 hours")]
)
def test_a_long_job_is_announced_before_its_first_round(pretend, caplog, step, expected):
    quiet, heard = contents(train()), []
    pretend(step, compiling=100)
    run = train(n_jobs=1, progress=lambda *_: heard.append(len(caplog.messages)))
    (line,) = caplog.messages
    assert f"5 run(s) for up to 400 steps on 1 worker(s). Estimated time: up to {expected}" in line
    assert line.endswith("MB.")
    assert heard[0] == 1
    np.testing.assert_equal(contents(run), quiet)


def test_compiling_does_not_make_a_job_long(pretend, caplog):
    pretend(0.014, compiling=100)
    with caplog.at_level(logging.INFO, "stablegd"):
        train(n_jobs=1)
    assert not caplog.messages


def test_the_commands_print_the_forecast(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(forecast, "_LONG_SECONDS", 0)
    monkeypatch.setattr(forecast, "_PLAINLY_SHORT", 0)
    assert command("fit", "--example", "diabetes", "--out", tmp_path, *QUICK) == 0
    first, *of_the_learning_curve = capsys.readouterr().err.splitlines()
    assert first.startswith("Training 5 run(s) for up to 40 steps")
    assert [line[:17] for line in of_the_learning_curve] == ["Training 3 run(s)"] * 2
    assert not logging.getLogger("stablegd").handlers


def test_an_analysis_is_forecast_whole_before_any_of_it_runs(tmp_path, monkeypatch, capsys):
    """Its first run of 512 steps would take 5 seconds, and so would not be announced."""
    monkeypatch.setattr(engine.Engine, "time_a_segment", lambda self, steps, workers: steps / 100)
    press_ctrl_c(monkeypatch, lambda _: True)
    flags = ["--steps", 5000, "--jobs", 1, "--out", tmp_path]
    assert command("analyse", "--example", "diabetes", *flags) == 130
    line = capsys.readouterr().err.splitlines()[0]
    assert line.startswith("The whole analysis: 442 rows for up to 5,000 steps on 1 worker(s).")
    # The run, 9 more to estimate and audit it, and 11 if that fails: 21 times 50 seconds.
    assert 17.5 < float(re.search(r"up to ([\d.]+) minutes", line)[1]) < 22


def test_a_log_gets_lines_in_place_of_the_bar(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("stablegd.cli.terminal._SECONDS_BETWEEN_LINES", 0)
    assert command(*ANALYSE, "--out", tmp_path) == 0
    assert {"Training: 20 of 20.", "Measuring curvature."} <= {*capsys.readouterr().err.split("\n")}


def press_ctrl_c(monkeypatch, when):
    advance = engine.Engine.advance

    def pressing(self, steps, workers):
        if when(self):
            monkeypatch.undo()
            raise KeyboardInterrupt
        return advance(self, steps, workers)

    monkeypatch.setattr(engine.Engine, "advance", pressing)


@pytest.mark.parametrize(
    ("arguments", "last_job", "subfolders"),
    [
        (FIT, lambda e: e.recipe.problem.start.activation == "gelu", ["gelu", "linear"]),
        (ANALYSE, lambda e: len(e.recipe.problem.splits) == 4, ["look-1", "measured", "safe"]),
    ],
)
def test_a_command_resumes_to_the_same_files(
    tmp_path, monkeypatch, capsys, arguments, last_job, subfolders
):
    out, saved = tmp_path / "out", tmp_path / "saved"
    resumable = [*arguments, "--out", out, "--checkpoint", saved]
    press_ctrl_c(monkeypatch, lambda e: last_job(e) and e.state.step == 8)
    assert command(*resumable) == 130
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Interrupted at step 8 of at most 20. It is saved in")
    assert line.endswith(f"Run the same command again to resume from {saved}.")
    assert not out.exists()

    assert "another job" in refusal(capsys, *resumable, "--seed", 1)
    assert command(*resumable, "--jobs", 1) == 0
    assert "Resuming from step 8" in capsys.readouterr().err
    assert sorted(path.name for path in saved.iterdir()) == subfolders
    assert command(*arguments, "--out", tmp_path / "unbroken") == 0
    for name in ("summary.json", "curves.csv"):
        assert (out / name).read_text() == (tmp_path / "unbroken" / name).read_text()


@pytest.mark.parametrize(
    ("saving", "advice"), [(False, "Give --checkpoint DIR"), (True, "No training had been saved")]
)
def test_ctrl_c_says_when_nothing_was_kept(tmp_path, monkeypatch, capsys, saving, advice):
    press_ctrl_c(monkeypatch, lambda _: True)
    if saving:
        monkeypatch.setattr(
            sg.TwoLayerNet, "random", lambda *_, **__: signal.default_int_handler(2, None)
        )
    flags = ["--checkpoint", tmp_path / "saved"] * saving
    assert command(*FIT, "--out", tmp_path / "out", *flags) == 130
    (line,) = capsys.readouterr().err.splitlines()
    assert advice in line


def test_ctrl_c_while_the_files_are_moved_leaves_them_all(tmp_path, monkeypatch):
    def pressing(source, target):
        monkeypatch.undo()
        os.replace(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", pressing)
    with pytest.raises(KeyboardInterrupt):
        write_files(tmp_path, {"a": "1", "b": "2"})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "1", "b": "2"}


def test_scheduler_without_dask_names_the_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "stablegd[dask]" in refusal(capsys, *FIT, "--out", tmp_path, "--scheduler", "")


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_real_ctrl_c(tmp_path):
    out, saved = tmp_path / "out", tmp_path / "saved"
    flags = ["--activation", "tanh", "--neighbours", "loo", "--out", out, "--checkpoint", saved]
    # A shell starts a background job, such as these tests, with SIGINT ignored.
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "sys.modules['dask'] = sys.modules['distributed'] = None\n"
        "from stablegd.cli.main import main; main()"
    )
    arguments = [sys.executable, "-c", code, "fit", "--example", "diabetes", *flags]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not (saved / "tanh" / "checkpoint.npz").exists():
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    (line,) = [line for line in errors.splitlines() if "Estimated time" not in line]
    assert "Run the same command again" in line
    assert not out.exists()
