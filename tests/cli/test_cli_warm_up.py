"""On a first run, another process compiles exactly what the command goes on to need."""

import subprocess
import sys

import pytest
from commands import QUICK

SCRIPT = """
import sys
from stablegd.backends.numba.loop import run_segment
from stablegd.cli.main import main
from stablegd.cli.warm_up import warm_up
from stablegd.estimators.tree_growth import grow_trees
from stablegd.stability.linearised import _respond

def signatures():
    return [len(function.signatures) for function in (run_segment, grow_trees, _respond)]

warm_up(sys.argv[1])
before = signatures()
try:
    main(sys.argv[1:])
except SystemExit as stop:
    assert stop.code == 0
print(before, signatures())
"""


@pytest.mark.parametrize(("name", "counts"), [("fit", [1, 1, 0]), ("analyse", [2, 0, 1])])
def test_a_command_needs_no_code_beyond_its_warm_up(name, counts, tmp_path):
    flags = [name, "--example", "diabetes", "--out", tmp_path, *QUICK, "--activation"]
    flags += ["auto" if name == "fit" else "tanh"]
    words = [sys.executable, "-c", SCRIPT, *map(str, flags)]
    printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[-1] == f"{counts} {counts}"
