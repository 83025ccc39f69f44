"""A finished run that is continued is the longer run, bit for bit."""

import numpy as np
import pytest
from long_jobs import X, Y, contents, stop_at, train

import stablegd as sg


@pytest.mark.parametrize("first", [0, 1, 7, 16, 21])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"patience": 3, "step_size": 2.0, "momentum": 0},
        {"step_size": lambda t: 1 / (t + 5), "checkpoints": [7, 30], "dtype": "float32"},
        {"step_size": 0.25, "stop_exponent": 0.5, "neighbours": sg.ReplaceOne(X[:2], Y[:2])},
        {"neighbours": None, "patience": None, "model": sg.LinearModel.zeros(3)},
    ],
)
@pytest.mark.filterwarnings("ignore::stablegd.StepSizeWarning")
def test_a_continued_run_is_the_longer_one(first, changes):
    short, reported = train(steps=first, **changes), []
    before = contents(short)
    longer = short.resume(40, progress=lambda done, _: reported.append(done))
    lifted = {} if short.stop_reason == "completed" else {"patience": None, "stop_exponent": None}
    np.testing.assert_equal(contents(longer), contents(train(steps=40, **changes | lifted)))
    assert min(reported) > short.steps
    np.testing.assert_equal(contents(short), before)


def test_an_interrupted_run_goes_on_and_saves_as_the_longer_job(tmp_path):
    with pytest.raises(sg.Interrupted) as stop:
        train(steps=30, progress=stop_at(8))
    continued = stop.value.run.resume(20).resume(50, checkpoint_folder=tmp_path)
    stored = train(steps=50, checkpoint_folder=tmp_path, progress=lambda *_: pytest.fail("trained"))
    for run in (continued, stored):
        np.testing.assert_equal(contents(run), contents(train(steps=50)))


def test_large_neighbours_are_not_kept_and_are_trained_again(monkeypatch):
    monkeypatch.setattr("stablegd.training.train._RESUMABLE_BYTES", 0)
    reported = []
    longer = train(steps=9).resume(20, progress=lambda done, _: reported.append(done))
    assert reported[0] == 1
    np.testing.assert_equal(contents(longer), contents(train(steps=20)))


def test_fewer_steps_or_a_short_schedule_is_refused():
    run = train(steps=4, step_size=[0.1] * 4)
    with pytest.raises(sg.InputError, match="at least 4"):
        run.resume(3)
    with pytest.raises(sg.InputError, match="one step size for each"):
        run.resume(5)
