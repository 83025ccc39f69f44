"""A module's optimiser state and buffers survive a stop, a kill and a new release."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import module_jobs
import numpy as np
import pytest
from long_jobs import X, contents
from torch import nn

import stablegd as sg

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("job", "name"),
    [(module_jobs.descent, "format-1-module"), (module_jobs.adamw, "format-2")],
)
def test_a_stored_checkpoint_resumes(tmp_path, job, name):
    shutil.copy(TESTS / "fixtures" / f"checkpoint-{name}.npz", tmp_path / "checkpoint.npz")
    steps = []
    run, unbroken = job(checkpoint_folder=tmp_path, progress=lambda at, _: steps.append(at)), job()
    assert steps[0] == 5
    for field in ("train_risk", "held_out_risk", "mean_squared_distance", "step_lengths"):
        np.testing.assert_allclose(getattr(run, field), getattr(unbroken, field), 1e-8)
    for models in zip(run.checkpoint_models, unbroken.checkpoint_models, strict=True):
        np.testing.assert_allclose(*(model.predict(X) for model in models), 1e-8)
    # Format 1 holds no distances between outputs, so the earlier ones are unknown.
    known = ~np.isnan(run.mean_squared_output_distance)
    assert known[-1]
    assert known.all() == (name == "format-2")


def test_the_loss_of_any_array_of_format_2_is_noticed(tmp_path):
    with np.load(TESTS / "fixtures" / "checkpoint-format-2.npz") as saved:
        arrays = dict(saved)
    del arrays["runs/1/buffer/1.running_var"]
    np.savez(tmp_path / "checkpoint.npz", **arrays)
    with pytest.raises(sg.InputError, match="is damaged"):
        module_jobs.adamw(checkpoint_folder=tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_with_dropout_resumes_to_the_same_result(tmp_path):
    code = (
        "import os, sys, module_jobs; from torch import nn\n"
        "kill = lambda done, _: done >= 4 and os.kill(os.getpid(), 9)\n"
        "module_jobs.adamw(nn.Dropout(0.3), checkpoint_folder=sys.argv[1], progress=kill)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code, tmp_path], cwd=TESTS).returncode
        == -signal.SIGKILL
    )
    steps = []
    run = module_jobs.adamw(
        nn.Dropout(0.3), checkpoint_folder=tmp_path, progress=lambda at, _: steps.append(at)
    )
    assert steps[0] > 1
    np.testing.assert_equal(contents(run), contents(module_jobs.adamw(nn.Dropout(0.3), n_jobs=1)))
