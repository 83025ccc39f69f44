"""Time a command with its defaults, first with an empty cache of compiled code and then warm."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(cache: str, *arguments: str) -> tuple[float, float]:
    """Run a stablegd command, and return its seconds and its peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "stablegd", *arguments],
        stdout=subprocess.DEVNULL,
        env={**os.environ, "NUMBA_CACHE_DIR": cache},
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"stablegd {' '.join(arguments)} failed.")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, usage.ru_maxrss * bytes_per_unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="CSV files to run after the built-in examples")
    parser.add_argument("--command", choices=["analyse", "fit"], default="analyse")
    options = parser.parse_args()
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
