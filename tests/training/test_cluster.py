"""Training on a real Dask scheduler with worker processes, all on this machine."""

import logging
import os
import signal
import socket
import threading
import time
from contextlib import suppress

import distributed
import joblib
import module_jobs
import numpy as np
import pytest
from commands import QUICK, command, refusal
from long_jobs import JOB, Spy, X, Y, contents, spy_on_segments, stop_at, train
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from torch import nn

import stablegd as sg
from stablegd.base import cluster as remote
from stablegd.base.workers import Workers
from stablegd.training import engine

# The tests share one cluster, which is slow to start.
pytestmark = pytest.mark.xdist_group("cluster")


def start(workers, processes=True):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=processes,
        protocol="tcp",
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )


@pytest.fixture(scope="module")
def cluster():
    with start(2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster, monkeypatch):
    spy_on_segments(monkeypatch)
    with distributed.Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def nearby():
    """A cluster within this process, whose workers see what a test patches."""
    with (
        start(2, processes=False) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


def at_pace(monkeypatch, seconds_per_step):
    """Put a fixed pace in place of the clock, and return the steps of each segment that is run."""
    lengths = []
    monkeypatch.setattr(engine, "_lengths", lengths, raising=False)

    def timed(stepper, task):
        # The function is pickled with copies of its variables, so it must look the list up.
        from stablegd.training.engine import _lengths

        _lengths.append(steps := len(task[0].step_sizes))
        return stepper.advance(*task), seconds_per_step * steps * len(task[1])

    monkeypatch.setattr(engine, "timed_segment", timed)
    return lengths


def on(client, **options):
    return joblib.parallel_config(backend="dask", client=client, **options)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def holds_no_data(cluster, client):
    held = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    names = [*cluster.scheduler.worker_plugins, *(name for names in held for name in names)]
    return not any("stablegd" in name for name in names)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_thread_two_and_dask_agree_bit_for_bit(client, tmp_path, dtype):
    spy = Spy.of(JOB["model"], tmp_path)
    with on(client):
        spread = contents(train(model=spy, dtype=dtype))
    assert set(spy.seen("segment")) == set(client.run(os.getpid).values())
    for n_jobs in (1, 2):
        np.testing.assert_equal(spread, contents(train(dtype=dtype, n_jobs=n_jobs)))


def test_a_module_with_noise_and_adamw_is_the_same_on_a_cluster(client):
    with on(client):
        spread = contents(module_jobs.adamw(nn.Dropout(0.3)))
    np.testing.assert_equal(spread, contents(module_jobs.adamw(nn.Dropout(0.3), n_jobs=1)))


def test_the_data_reach_each_worker_once(cluster, client, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_BATCH_SECONDS", np.inf)
    spy, inputs, sent = Spy.of(JOB["model"], tmp_path), np.tile(X, (500, 1)), []
    submit, broadcast = client.submit, cluster.scheduler.broadcast
    broadcasts = []

    def counted_submit(function, *arguments, **options):
        sent.append(sum(map(len, arguments)))
        return submit(function, *arguments, **options)

    def counted_broadcast(*, msg, **options):
        broadcasts.append(len(msg.get("plugin", b"")))
        return broadcast(msg=msg, **options)

    monkeypatch.setattr(client, "submit", counted_submit)
    monkeypatch.setattr(cluster.scheduler, "broadcast", counted_broadcast)
    with on(client):
        neighbours = sg.LeaveOneOut(range(19))
        sg.train(spy, inputs, inputs[:, 0], "squared", 0.1, 8, neighbours, checkpoints=range(8))
    assert spy.seen("pickled") == [os.getpid()]
    assert sorted(spy.seen("unpickled")) == sorted(client.run(os.getpid).values())
    assert [size > inputs.nbytes for size in broadcasts if size] == [True]
    # The 20 runs of each of 8 rounds go in 2 batches. The best step, the last, needs no replay.
    assert len(sent) == 8 * 2
    assert sum(sent) < inputs.nbytes / 2
    eventually(lambda: holds_no_data(cluster, client))


def test_a_cluster_gets_long_rounds_and_halves_the_odd_run(nearby, monkeypatch):
    lengths, rounds = at_pace(monkeypatch, 1 / 300), []
    job = {"step_size": 0.1, "steps": 1001, "patience": None, "checkpoints": [0]}
    expected = contents(train(**job, n_jobs=2, progress=lambda done, _: rounds.append(done)))
    assert rounds[:3] == [1, 51, 101]
    del lengths[:], rounds[:]
    with on(nearby):
        run = train(**job, progress=lambda done, _: rounds.append(done))
    np.testing.assert_equal(contents(run), expected)
    assert rounds == [1, 501, 1001]
    assert sorted(lengths[:17]) == [1] * 5 + [250] * 4 + [500] * 8


@pytest.mark.parametrize(
    ("tasks", "seconds", "batch_bytes", "sizes"),
    [
        (11, 0.001, 1000, [6, 5]),
        (10, 0.1, 1000, [3, 3, 2, 2]),
        (5, 1.0, 1000, [1] * 5),
        (40, 1.0, 1000, [3] * 8 + [2] * 8),
        (40, 0.001, 1, [1] * 40),
        (0, 1.0, 1000, []),
    ],
)
def test_short_tasks_travel_together(nearby, monkeypatch, tasks, seconds, batch_bytes, sizes):
    submit, sent = remote.Cluster._submit, []
    monkeypatch.setattr(remote, "_BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(
        remote.Cluster,
        "_submit",
        lambda self, batch: sent.append(len(batch)) or submit(self, batch),
    )
    with on(nearby), Workers(None, at_most=100) as workers:
        results = workers.map(str, range(tasks), seconds)
        assert sent == sizes[:16]
        assert list(results) == list(map(str, range(tasks)))
    assert sent == sizes


def test_a_job_gives_up_when_the_last_worker_is_lost_with_its_results(monkeypatch):
    monkeypatch.setattr(remote, "_SECONDS_WITHOUT_WORKERS", 0.1)
    monkeypatch.setattr(remote, "_POLL_SECONDS", 0.1)
    with (
        start(1, processes=False) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        (worker,) = local.workers.values()

        async def vanish(comm, **request):
            await local.scheduler.remove_worker(worker.address, stimulus_id="cut")
            comm.abort()

        worker.handlers["get_data"] = vanish
        with (
            on(client, wait_for_workers_timeout=0),
            pytest.raises(sg.InputError, match="has had no"),
        ):
            train()


def test_cross_fit_outlives_a_worker(client, tmp_path):
    inputs, caller = np.random.default_rng(0).normal(size=(400, 2)), os.getpid()

    def fit(X, y):
        if os.getpid() != caller:
            with suppress(FileExistsError):
                (tmp_path / "killed").mkdir()
                os.kill(os.getpid(), signal.SIGKILL)
        return lambda rows: rows[:, 0] * y.mean()

    with on(client):
        spread = sg.cross_fit(fit, inputs, inputs[:, 1])
    assert (tmp_path / "killed").exists()
    np.testing.assert_equal(spread.predictions, sg.cross_fit(fit, inputs, inputs[:, 1]).predictions)


@pytest.mark.parametrize("as_function", [False, True])
def test_cross_fit_sends_only_the_folds(nearby, as_function):
    forest = RandomForestRegressor(8, random_state=0)
    fit = (lambda X, y: clone(forest).fit(X, y)) if as_function else forest
    with on(nearby):
        spread = sg.cross_fit(fit, X, Y, 3)
    assert 0 < nearby.cluster.scheduler.n_tasks <= 3
    np.testing.assert_equal(spread.predictions, sg.cross_fit(fit, X, Y, 3).predictions)


def test_each_fold_gets_a_fresh_function_and_the_callers_settings(nearby):
    calls = []

    def fit(X, y):
        calls.append(None)
        value = len(calls) * get_config()["working_memory"]
        return lambda rows: np.full(len(rows), float(value))

    with on(nearby), config_context(working_memory=7):
        assert set(sg.cross_fit(fit, X, Y, 6).predictions) == {7.0}


def test_a_worker_killed_in_a_round_changes_nothing(client, tmp_path):
    spy, first_workers = Spy.of(JOB["model"], tmp_path), set(client.run(os.getpid).values())

    def progress(done, total):
        if not spy.seen("killed"):
            if done >= 8:
                (tmp_path / "kill").touch()
        else:
            # Let its successor take part.
            client.wait_for_workers(2, timeout=120)

    with on(client):
        run = train(model=spy, progress=progress)
    np.testing.assert_equal(contents(run), contents(train(n_jobs=1)))
    (killed,) = spy.seen("killed")
    assert killed in first_workers
    assert len(set(spy.seen("segment"))) == 3
    assert sorted(spy.seen("unpickled")) == sorted(set(spy.seen("segment")))


def test_ctrl_c_clears_the_cluster_and_threads_resume(cluster, client, tmp_path):
    with on(client), pytest.raises(sg.Interrupted) as stop:
        train(checkpoint_folder=tmp_path, progress=stop_at(8))
    eventually(lambda: holds_no_data(cluster, client) and not cluster.scheduler.tasks)
    assert stop.value.run.steps == stop.value.step >= 8
    np.testing.assert_equal(contents(train(checkpoint_folder=tmp_path)), contents(train()))


def test_a_client_that_vanishes_leaves_no_data(cluster, client):
    doomed = distributed.Client(cluster, set_as_default=False)

    def vanish(done, total):
        assert not holds_no_data(cluster, client)
        doomed.close()

    with on(doomed), pytest.raises(sg.InputError, match="scheduler was lost"):
        train(progress=vanish)
    eventually(lambda: holds_no_data(cluster, client))


def test_what_is_built_on_training_works_there_too(client):
    def results():
        run = sg.train(JOB["model"], X, Y, step_size=0.3, steps=4)
        model = sg.StableRegressor(width=4, activation="tanh", max_steps=8, random_state=0)
        return (
            [(c.smallest, c.largest) for c in sg.curvature_along(run)],
            sg.estimate_leave_one_out(run).risk,
            model.fit(X, Y).predict(X),
        )

    with on(client):
        spread = results()
    np.testing.assert_equal(spread, results())


def test_training_within_dask_tasks_does_not_wait_for_the_cluster(client):
    with on(client):
        runs = joblib.Parallel(timeout=120)(joblib.delayed(train)(steps=4) for _ in range(3))
    for run in runs:
        np.testing.assert_equal(contents(run), contents(train(steps=4)))


def test_a_model_that_cannot_be_sent(client, tmp_path):
    spy = Spy.of(JOB["model"], tmp_path)
    vars(spy)["lock"] = threading.Lock()
    with on(client), pytest.raises(sg.InputError, match="cannot be sent"):
        train(model=spy)


@pytest.mark.parametrize(
    "arguments", [["fit", *QUICK], ["analyse", "--width", 4, "--steps", 4, "--neighbours", 2]]
)
def test_the_commands_write_the_same_results_on_a_cluster(cluster, tmp_path, arguments):
    arguments = [*arguments, "--example", "diabetes", "--out"]
    assert command(*arguments, tmp_path / "here") == 0
    before = cluster.scheduler.n_tasks
    assert command(*arguments, tmp_path / "there", "--scheduler", cluster.scheduler_address) == 0
    assert cluster.scheduler.n_tasks > before
    for name in ("summary.json", "curves.csv"):
        assert (tmp_path / "there" / name).read_text() == (tmp_path / "here" / name).read_text()


@pytest.fixture
def scheduler_refusal(tmp_path, capsys):
    arguments = ["fit", "--example", "diabetes", "--out", tmp_path, *QUICK, "--scheduler"]
    return lambda address: refusal(capsys, *arguments, address)


def test_a_cluster_without_workers(scheduler_refusal):
    with start(0) as empty, distributed.Client(empty, set_as_default=False) as client:
        assert "has no workers" in scheduler_refusal(empty.scheduler_address)
        with on(client, wait_for_workers_timeout=0.1), pytest.raises(sg.InputError, match="no wor"):
            train()


@pytest.mark.parametrize("job", [train, lambda: sg.cross_fit(RandomForestRegressor(2), X, Y)])
def test_a_job_gives_up_when_no_worker_comes(monkeypatch, job):
    monkeypatch.setattr(remote, "_SECONDS_WITHOUT_WORKERS", 0.1)
    monkeypatch.setattr(remote, "_POLL_SECONDS", 0.1)
    with (
        start(0) as empty,
        distributed.Client(empty, set_as_default=False) as client,
        on(client, wait_for_workers_timeout=0),
        pytest.raises(sg.InputError, match="has had no workers"),
    ):
        job()


@pytest.mark.parametrize("listening", [False, True])
def test_a_port_without_a_scheduler(scheduler_refusal, monkeypatch, listening):
    monkeypatch.setattr("stablegd.cli.options._SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listening:
            ours.listen()
        assert "Cannot connect" in scheduler_refusal(f"127.0.0.1:{ours.getsockname()[1]}")


def test_other_addresses(client, scheduler_refusal):
    assert "it is a Worker" in scheduler_refusal(next(iter(client.nthreads())))
    assert "Cannot connect" in scheduler_refusal("tcp://127.0.0.1:port")
    assert "--scheduler is empty" in scheduler_refusal("")
