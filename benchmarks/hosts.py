"""Train on a Dask cluster of separate hosts, kill a worker, cut a link, and compare with threads.

Each host is a network namespace with folders of its own, so this needs Linux, root and iproute2.
The namespaces have no route to any other network. Dask's settings are its defaults.
"""

import argparse
import ctypes
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import distributed
import joblib
import numpy as np
from sklearn.ensemble import RandomForestRegressor
from threadpoolctl import threadpool_limits

import stablegd as sg

INPUTS = 9
WORKERS = ("worker0", "worker1")
ADDRESSES = {name: f"10.0.0.{i}" for i, name in enumerate(("caller", "scheduler", *WORKERS), 1)}
SCHEDULER = f"tcp://{ADDRESSES['scheduler']}:8786"
FAULTS = ("kill", "cut")
TARGET = 1.15
# A job that a fault delays by more than this counts as hung.
ATTEMPTS = 5
MOST_DELAY = 120
CLONE_NEWNET = 0x40000000
# A host mounts empty folders over the caller's, and then runs its command.
PRIVATE = 'mount -t tmpfs none "$0" && mount -t tmpfs none /dev/shm && cd "$0" && exec "$@"'

# It is given the scheduler's address, or None for threads, and returns what to compare.
Job = Callable[[str | None], Any]


def table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    X = generator.standard_normal((rows, INPUTS)) / math.sqrt(INPUTS)
    return X, np.sin(2 * X.sum(axis=1)) + 0.3 * generator.standard_normal(rows)


def train(_: str | None, steps: int = 600) -> Any:
    net = sg.TwoLayerNet.random(INPUTS, 1024)
    run = sg.train(net, *table(800), "squared", 1.0, steps, sg.KFold(10), dtype="float32", n_jobs=2)
    curves = run.train_risk, run.held_out_risk, run.mean_squared_distance
    return *curves, run.held_out_predictions, run.model.parameters, run.best_model.parameters


def regressor(_: str | None) -> Any:
    X, y = table(300)
    model = sg.StableRegressor(random_state=0, n_jobs=2).fit(X[:200], y[:200])
    return model.predict(X[200:])


def command(scheduler: str | None) -> Any:
    with tempfile.TemporaryDirectory() as out:
        words = ["fit", "--example", "diabetes", "--jobs", "2", "--out", out]
        words += ["--scheduler", scheduler] if scheduler else []
        subprocess.run([sys.executable, "-m", "stablegd", *words], check=True, capture_output=True)
        return [Path(out, name).read_text() for name in ("summary.json", "curves.csv")]


def own_function(X: np.ndarray, y: np.ndarray, record: Callable[..., bool]) -> None:
    """Descend on random features. The workers cannot import this file, as with a notebook."""
    frequencies, weights = np.random.default_rng(0).standard_normal((INPUTS, 300)), np.zeros(300)
    features = np.cos(X @ frequencies)
    for step in range(1, 2001):
        weights = weights - 0.001 * (features @ weights - y) @ features / len(y)
        if step % 50 == 0 and record(lambda X, w=weights: np.cos(X @ frequencies) @ w):
            break


def cross_fit(fit: Any) -> Job:
    def job(_: str | None) -> Any:
        X, y = table(1000)
        # As on Dask's workers. BLAS rounds otherwise on more threads.
        with threadpool_limits(1, "blas"):
            found = sg.cross_fit(fit, X, y, 10, n_jobs=2)
        with joblib.parallel_config(backend="threading"):
            return found.predictions, found.risk, getattr(found.model, "predict", found.model)(X)

    return job


JOBS: dict[str, Job] = {
    "train": train,
    "regressor": regressor,
    "command": command,
    "forest": cross_fit(RandomForestRegressor(40)),
    "function": cross_fit(own_function),
}


def ip(words: str) -> None:
    done = subprocess.run(["ip", *words.split()], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"`ip {words}` failed: {done.stderr.strip()}\nThis needs network namespaces.")


class Hosts:
    """Namespaces on one switch. This process moves into the caller's, and `stack` undoes all."""

    def __init__(self, stack: ExitStack) -> None:
        self._prefix, self._processes = f"stablegd-{os.getpid()}-", {}
        self.folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=self._prefix))
        stack.callback(os.chdir, Path.cwd())
        os.chdir(self.folder)
        tempfile.tempdir = self.folder
        os.environ.update(dict.fromkeys(("HOME", "TMPDIR", "NUMBA_CACHE_DIR"), self.folder))
        for name in ("switch", *ADDRESSES):
            ip(f"netns add {self._prefix}{name}")
            stack.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + name])
            stack.callback(self.kill, name)
        self._ip("switch", "link add name switch up type bridge")
        for name, address in ADDRESSES.items():
            peer = f"peer name eth0 netns {self._prefix}{name}"
            self._ip("switch", f"link add name {name} up master switch type veth {peer}")
            self._ip(name, f"address add {address}/24 dev eth0")
            self._ip(name, "link set dev eth0 up")
            self._ip(name, "link set dev lo up")
        with Path(f"/var/run/netns/{self._prefix}caller").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                sys.exit(f"Cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")

    def start(self, name: str) -> None:
        dask = [sys.executable, "-m", "dask"]
        if name in WORKERS:
            core = sorted(os.sched_getaffinity(0))[WORKERS.index(name)]
            words = ["taskset", "-c", str(core), *dask, "worker", SCHEDULER, "--nthreads", "1"]
        else:
            words = [*dask, "scheduler"]
        inside = ["ip", "netns", "exec", self._prefix + name, "sh", "-c", PRIVATE, self.folder]
        with Path(f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                [*inside, *words, "--host", ADDRESSES[name]],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def signal(self, name: str, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._processes[name].pid, number)

    def kill(self, name: str) -> None:
        """Kill the nanny too, so that nothing restarts the worker."""
        if name in self._processes:
            self.signal(name, signal.SIGKILL)
            self._processes.pop(name).wait()

    def cut(self, name: str) -> None:
        """Cut at the switch, so that packets vanish and no one is told."""
        self._ip("switch", f"link set dev {name} down")
        self.signal(name, signal.SIGCONT)

    def replace(self, name: str) -> None:
        self.kill(name)
        self._ip("switch", f"link set dev {name} up")
        self.start(name)

    def _ip(self, name: str, words: str) -> None:
        ip(f"-n {self._prefix}{name} {words}")


def require_separate(client: distributed.Client, folder: str) -> None:
    def view() -> tuple[str, bool]:
        return str(Path("/proc/self/ns/net").readlink()), Path(folder, "scheduler.log").exists()

    views = [view(), client.run_on_scheduler(view), *client.run(view).values()]
    networks, sees_callers_files = zip(*views, strict=True)
    if len(set(networks)) < len(ADDRESSES) or sum(sees_callers_files) != 1:
        sys.exit(f"The hosts share a network or a folder: {views}")


def tasks_done(client: distributed.Client) -> int:
    return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)


def strike(
    client: distributed.Client, hosts: Hosts, fault: str, after: int, over: threading.Event
) -> str | None:
    """Once `after` tasks are done, hit a worker that holds one, and return its address."""
    victim = WORKERS[-1]
    (address,) = (worker for worker in client.nthreads() if f"/{ADDRESSES[victim]}:" in worker)
    while not over.wait(0.01):
        if tasks_done(client) >= after and client.processing()[address]:
            # Paused, it cannot finish the task between our look and the fault.
            hosts.signal(victim, signal.SIGSTOP)
            time.sleep(0.1)
            if client.processing()[address]:
                getattr(hosts, fault)(victim)
                return address
            hosts.signal(victim, signal.SIGCONT)
    return None


def tasks_lost(client: distributed.Client, address: str | None) -> int:
    """Count the unfinished tasks that the scheduler took from a worker as it dropped it."""
    events = [event for _, event in client.get_events(address)] if address else []
    return sum(len(e["processing-tasks"]) for e in events if e["action"] == "remove-worker")


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise RuntimeError(f"no result after {seconds:.0f} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(math.ceil(seconds))
    try:
        yield
    finally:
        signal.alarm(0)


def on_threads(job: Job) -> tuple[Any, float]:
    began = time.perf_counter()
    with joblib.parallel_config(backend="threading"):
        return job(None), time.perf_counter() - began


def on_cluster(
    client: distributed.Client, job: Job, expected: Any, limit: float
) -> tuple[str | None, float, int]:
    """Return what went wrong if anything, the seconds, and the tasks that the workers did."""
    before, began, failure = tasks_done(client), time.perf_counter(), None
    try:
        with deadline(limit), joblib.parallel_config(backend="dask", client=client):
            found = job(SCHEDULER)
    except Exception as error:
        failure = f"{error!r} {getattr(error, 'stderr', '')}".strip()
    seconds, tasks = time.perf_counter() - began, tasks_done(client) - before
    if not failure and not all(np.array_equal(*pair) for pair in zip(found, expected, strict=True)):
        failure = "the result differs"
    return failure or (None if tasks else "the cluster was not used"), seconds, tasks


def steps_for(seconds: float) -> int:
    """Return the steps that `train` takes in about this time on threads."""
    steps = 64
    while (took := on_threads(lambda _, steps=steps: train(None, steps))[1]) < seconds / 20:
        steps *= 2
    return math.ceil(steps * seconds / took)


def check(hosts: Hosts, stack: ExitStack, options: argparse.Namespace) -> bool:
    """Print a row for each trial, and say whether all passed."""
    jobs = {name: JOBS[name] for name in options.jobs}
    train(None, 2)  # compiles
    if options.seconds:
        steps = steps_for(options.seconds)
        jobs = {"timed": lambda _: train(None, steps), **jobs}
    # Threads go first, while no idle cluster takes time from them.
    expected = {name: on_threads(job) for name, job in jobs.items()}
    for name in ("scheduler", *WORKERS):
        hosts.start(name)
    client = stack.enter_context(distributed.Client(SCHEDULER, timeout=60, set_as_default=False))
    failures, took = [], {}

    def prepare() -> None:
        client.wait_for_workers(len(WORKERS), timeout=120)
        require_separate(client, hosts.folder)
        with joblib.parallel_config(backend="dask", client=client):
            train(None, 2)  # compiles there

    def report(name: str, fault: str, failure: str | None, seconds: float, lost: int = 0) -> None:
        failures.append(failure)
        cells = name, fault, f"{expected[name][1]:.1f}", f"{seconds:.1f}", str(lost)
        print(f"| {' | '.join(cells)} | {f'FAILED: {failure}' if failure else 'equal'} |")

    print(f"| Job | Fault | Threads, s | Cluster, s | Tasks lost | Result |\n{'|---' * 6}|")
    prepare()
    for name, job in jobs.items():
        result, seconds = expected[name]
        failure, took[name], tasks = on_cluster(client, job, result, 10 * seconds + MOST_DELAY)
        report(name, "none", failure, took[name])
        for fault in () if name == "timed" else options.faults:
            # A job's tasks can be so short that it ends before a worker is caught holding one.
            for _ in range(ATTEMPTS):
                over, after = threading.Event(), tasks_done(client) + math.ceil(tasks / 5)
                with ThreadPoolExecutor(1) as pool:
                    struck = pool.submit(strike, client, hosts, fault, after, over)
                    try:
                        # The one worker that is left needs twice the time.
                        limit = 2 * took[name] + MOST_DELAY
                        failure, seconds, _ = on_cluster(client, job, result, limit)
                    finally:
                        over.set()
                if failure or struck.result():
                    break
            if not (lost := tasks_lost(client, struck.result())):
                failure = failure or "the fault did not come in mid-run"
            report(name, fault, failure, seconds, lost)
            if struck.result() is None:
                continue
            hosts.replace(WORKERS[-1])
            with deadline(MOST_DELAY):
                while struck.result() in client.nthreads():
                    time.sleep(0.1)
            prepare()
    if options.seconds:
        ratio = took["timed"] / expected["timed"][1]
        print(
            f"\nTen folds of 800 rows at width 1,024, for {steps:,} steps: the cluster takes "
            f"{ratio:.2f} times as long as threads. The target, for a minute's job on a quiet "
            f"machine, is at most {TARGET}."
        )
    return not any(failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of the timed job; 0 skips it")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS), help="to check")
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=FAULTS)
    options = parser.parse_args()
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "taskset"))):
        sys.exit("This makes network namespaces, so it needs Linux, root, iproute2 and taskset.")
    if len(os.sched_getaffinity(0)) < len(WORKERS):
        sys.exit("This needs two cores.")
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("stablegd").setLevel(logging.ERROR)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with ExitStack() as stack:
        hosts, passed = Hosts(stack), False
        try:
            passed = check(hosts, stack, options)
        finally:
            for log in () if passed else sorted(Path(hosts.folder).glob("*.log")):
                print(
                    f"\n{log.name}:", *log.read_text().splitlines()[-20:], sep="\n", file=sys.stderr
                )
    sys.exit(None if passed else "A check failed.")


if __name__ == "__main__":
    main()
