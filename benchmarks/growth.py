"""Measure how training time grows with rows, width, steps and runs. Linear growth has slope 1."""

from dataclasses import replace

import numpy as np
from contenders import Job
from training import timed_call

FACTORS = (1, 2, 4, 8)


def main() -> None:
    base = Job()
    print("| Grows | Seconds at 1, 2, 4 and 8 times | Slope, log against log |\n|---|---|---|")
    for field in ("rows", "width", "steps", "left_out"):
        jobs = [replace(base, **{field: factor * getattr(base, field)}) for factor in FACTORS]
        times = [min(timed_call("stablegd", job)[0] for _ in range(3)) for job in jobs]
        slope = np.polyfit(np.log(FACTORS), np.log(times), 1)[0]
        print(f"| {field} | {', '.join(f'{t:.2f}' for t in times)} | {slope:.2f} |")


if __name__ == "__main__":
    main()
