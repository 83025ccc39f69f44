"""Train in child processes, and signal each at a seeded random moment until one finishes.

Usage: signalled.py FOLDER SIGNAL. Children are forked, so that the imports are paid for once. For
each seed, it leaves the finished Run's contents in FOLDER, and prints how each child ended.
"""

import json
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from long_jobs import contents, train

import stablegd as sg
from stablegd.training import checkpoint, engine

SEEDS = range(3)


def child(folder, pipe, n_jobs):
    def progress(done, total):
        os.write(pipe, done.to_bytes(2))

    try:
        run = train(checkpoint_folder=folder, progress=progress, n_jobs=n_jobs)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        (folder / "result").write_bytes(pickle.dumps(contents(run)))
    except sg.Interrupted:
        os._exit(130)
    except KeyboardInterrupt:  # after training, while it was returning
        os._exit(131)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def lives(folder, number, generator):
    """Yield the first step that each child reported, and its exit code."""
    code = None
    while code not in (0, 1):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            child(folder, writing, n_jobs=1 + (generator.random() < 0.5))
        generator.random()
        os.close(writing)
        steps = [os.read(reading, 2) for _ in range(generator.integers(2, 6))]
        if steps[-1]:
            time.sleep(generator.uniform(0, 0.008))
            os.kill(pid, number)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.close(reading)
        yield int.from_bytes(steps[0]), code


def main(folder, name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    train(steps=1, n_jobs=1)
    # Short rounds with a save after each, so that many signals land within a save.
    engine.Engine._round_length = lambda *_: 3
    checkpoint._WORK_PER_SAVE = 0
    for seed in SEEDS:
        generator = np.random.default_rng(seed)
        print(json.dumps(list(lives(Path(folder, str(seed)), signal.Signals[name], generator))))


if __name__ == "__main__":
    main(*sys.argv[1:])
