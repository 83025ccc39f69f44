"""Time a command with its defaults and an empty kernel cache, and take its peak memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(*arguments: str) -> tuple[float, float]:
    """Run a stablegd command from cold, and return its seconds and its peak megabytes."""
    with tempfile.TemporaryDirectory() as cache:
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
    print(f"stablegd --help: {measure('--help')[0]:.2f} s\n")
    print("| Table | Rows | Seconds | Peak MB | Held-out error | Linear model |")
    print("|---|---|---|---|---|---|")
    for source in sources:
        with tempfile.TemporaryDirectory() as out:
            seconds, megabytes = measure(options.command, *source, "--out", out)
            summary = json.loads(Path(out, "summary.json").read_text())
        error = "held_out_rmse" if summary["task"] == "regression" else "held_out_error_rate"
        print(
            f"| {summary['source']} | {summary['rows']:,} | {seconds:.0f} | {megabytes:.0f} | "
            f"{summary[error]:.3g} | {summary['baselines']['linear'][error]:.3g} |"
        )


if __name__ == "__main__":
    main()
