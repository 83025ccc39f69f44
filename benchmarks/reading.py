"""Time the reader beside pandas, and its refusals of input past each limit, under a memory cap."""

import io
import json
import subprocess
import sys
import tempfile
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

import stablegd as sg

CAP_MB = 2500
# Runs in a process of its own. The cap is on what reading adds to the address space (Linux only).
CAPPED = """
import json, pathlib, resource, sys, time
import psutil
from stablegd import InputError
from stablegd.tables.options import ReadOptions
from stablegd.tables.reading import read_file
cap = psutil.Process().memory_info().vms + int(sys.argv[3]) * 10**6
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
began = time.perf_counter()
try:
    table = read_file(pathlib.Path(sys.argv[1]), ReadOptions(training=sys.argv[2] == "fit"))
    said = f"read {len(table.lines):,} rows"
except InputError as error:
    said = str(error).partition(", and the limit")[0]
peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(json.dumps([time.perf_counter() - began, int(peak) / 1000, said]))
"""


def speeds(folder: Path) -> None:
    generator = np.random.default_rng(0)
    numbers = pd.DataFrame(generator.normal(size=(20_000, 20))).add_prefix("x")
    labels = {f"x{j}": generator.choice(["red", "green", "blue"], 20_000) for j in range(3)}
    mixed = numbers.assign(**labels, x3=pd.date_range("2020", periods=20_000, freq="h"))
    wide, tall = (
        pd.DataFrame(generator.normal(size=shape)) for shape in ((200, 500), (10_000, 10))
    )
    print("| 20,000 × 20, or as stated | read_table, ms | pandas, ms | Ratio |\n|---|---|---|---|")
    for name, content, theirs in [
        ("Parquet, float64", numbers.to_parquet(), pd.read_parquet),
        ("Parquet, float32", numbers.astype("float32").to_parquet(), pd.read_parquet),
        ("Parquet, with 3 text columns and dates", mixed.to_parquet(), pd.read_parquet),
        ("CSV, numbers", numbers.to_csv(index=False).encode(), pd.read_csv),
        ("CSV, 200 × 500", wide.add_prefix("x").to_csv(index=False).encode(), pd.read_csv),
        ("CSV, 10,000 × 10", tall.add_prefix("x").to_csv(index=False).encode(), pd.read_csv),
    ]:
        (path := folder / "table").write_bytes(content)
        # In turns, so that both meet the same load
        turns = [
            [timeit.timeit(partial(read, path), number=1) for read in (sg.read_table, theirs)]
            for _ in range(15)
        ]
        ours, plain = 1000 * np.median(turns, axis=0)
        print(f"| {name} | {ours:.1f} | {plain:.1f} | {ours / plain:.1f} |")


def text(rows: int, columns: int) -> bytes:
    header = ",".join(f"x{j}" for j in range(columns))
    return (header + "\n" + (",".join(["1.5"] * columns) + "\n") * rows).encode()


def packed(column: pa.Array) -> bytes:
    content = io.BytesIO()
    parquet.write_table(pa.table({"x": column}), content, store_schema=False)
    return content.getvalue()


def with_far_cell(place: str) -> bytes:
    book = openpyxl.Workbook()
    book.active["A1"] = book.active[place] = "x"
    book.save(content := io.BytesIO())
    return content.getvalue()


def refusals(folder: Path) -> None:
    repeated = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * 10**6])
    cases: dict[str, tuple[str, Callable[[], bytes]]] = {
        "Parquet, one text of 1 MB in 100,000 rows": ("fit", lambda: packed(repeated)),
        "Parquet, 30,000,000 rows": ("predict", lambda: packed(pa.nulls(30_000_000, pa.int8()))),
        "CSV, 300,000 × 20": ("fit", lambda: text(300_000, 20)),
        "CSV, 2,000,001 × 5": ("predict", lambda: text(2_000_001, 5)),
        "CSV, 10,001 columns": ("fit", lambda: text(100, 10_001)),
        "CSV, 50,100,000 cells": ("fit", lambda: text(50_100, 1000)),
        "A file of 501 MB": ("fit", lambda: bytes(501_000_000)),
        "xlsx, a value in XFD1048576": ("fit", lambda: with_far_cell("XFD1048576")),
        "xlsx, a value in BZ1048576": ("fit", lambda: with_far_cell("BZ1048576")),
        "CSV, 2,000,000 × 2": ("predict", lambda: text(2_000_000, 2)),
    }
    print("\n| Input | For | Size, kB | Seconds | Peak MB | Outcome |\n|---|---|---|---|---|---|")
    for name, (command, make) in cases.items():
        size = (path := folder / "table").write_bytes(make())
        arguments = [sys.executable, "-c", CAPPED, str(path), command, str(CAP_MB)]
        done = subprocess.run(arguments, capture_output=True, text=True)
        failure = [np.nan, np.nan, f"failed: {done.stderr.strip()[-80:]!r}"]
        seconds, peak, said = failure if done.returncode else json.loads(done.stdout)
        print(f"| {name} | {command} | {size / 1e3:,.0f} | {seconds:.2f} | {peak:.0f} | {said} |")


def main() -> None:
    warnings.simplefilter("ignore", sg.DataWarning)
    with tempfile.TemporaryDirectory() as folder:
        speeds(Path(folder))
        refusals(Path(folder))


if __name__ == "__main__":
    main()
