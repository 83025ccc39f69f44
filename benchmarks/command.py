"""Time a command with its defaults, first with an empty cache of compiled code and then warm."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(cache: str, *arguments: str, source: str = "") -> tuple[float, float]:
    """Run a stablegd command, and return its seconds and its peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "stablegd", *arguments],
        stdout=subprocess.DEVNULL,
        env={**os.environ, "NUMBA_CACHE_DIR": cache, "PYTHONPATH": source},
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"stablegd {' '.join(arguments)} failed.")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, usage.ru_maxrss * bytes_per_unit / 1e6


def beside(other: str, *arguments: str) -> str:
    """Time this version and another in turn, with warm caches."""
    with tempfile.TemporaryDirectory() as folder:
        words = *arguments, "--overwrite", "--out"
        rounds = [
            [
                measure(f"{folder}/cache", *words, f"{folder}/{place}", source=source)[0]
                for place, source in enumerate(("", other))
            ]
            for _ in range(6)
        ]
    ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    return f"{ours:.1f} s beside {theirs:.1f} s, which is {ours / theirs:.2f} times as long."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="CSV files to run after the built-in examples")
    parser.add_argument("--command", choices=["analyse", "fit"], default="analyse")
    parser.add_argument(
        "--beside", metavar="SRC", help="another version's src: time the first file, or diabetes"
    )
    options = parser.parse_args()
    if options.beside:
        table = options.files[:1] or ["--example", "diabetes"]
        print(beside(options.beside, options.command, *table))
        return
    sources = [["--example", "diabetes"], ["--example", "breast_cancer"]]
    sources += [[file] for file in options.files]
    print(f"stablegd --help: {measure('', '--help')[0]:.2f} s\n")
    print(
        "| Table | Rows | First run, s | Later runs, s | Peak MB | Held-out error | Linear model |"
    )
    print("|---" * 7 + "|")
    for source in sources:
        with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as cache:
            words = options.command, *source, "--out", out, "--overwrite"
            (cold, _), (warm, megabytes) = measure(cache, *words), measure(cache, *words)
            summary = json.loads(Path(out, "summary.json").read_text())
        error = "held_out_rmse" if summary["task"] == "regression" else "held_out_error_rate"
        linear = summary["baselines"]["linear"][error]
        print(
            f"| {summary['source']} | {summary['rows']:,} | {cold:.1f} | {warm:.1f} | "
            f"{megabytes:.0f} | {summary[error]:.3g} | {linear:.3g} |"
        )


if __name__ == "__main__":
    main()
