"""On a first run, another process compiles the kernel that the command goes on to need."""

import os
import subprocess
import sys

from commands import QUICK

SCRIPT = """
import sys, joblib
from stablegd.backends.numba.loop import run_segment
from stablegd.cli.main import main

joblib.cpu_count = lambda *_, **__: 2
try:
    main(sys.argv[1:])
except SystemExit as stop:
    print(stop.code, len(run_segment.stats.cache_hits), len(run_segment.stats.cache_misses))
"""


def test_a_first_analysis_loads_both_precisions_and_compiles_neither(tmp_path):
    flags = ["analyse", "--example", "diabetes", "--out", tmp_path / "out", *QUICK]
    words = [sys.executable, "-c", SCRIPT, *map(str, flags)]
    empty_cache = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(words, env=empty_cache, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "0 2 0"
