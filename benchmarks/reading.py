"""Times `tf_embag.dataset` alone, and measures its memory, as the data grows tenfold in four ways.

Each figure is one shuffled pass, with the opening of the files, in a process of its own. The memory
is the process's peak, less what it held before. The data is generated: random 64-bit integers.
"""

from __future__ import annotations

import argparse
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet
from rounds import in_own_process


@dataclass(frozen=True)
class Shape:
    files: int
    groups: int  # in each file
    rows: int  # in each group
    columns: int
    suffix: str = "parquet"


GROWTH = {
    "rows": (Shape(1, 1, 10**6, 20), Shape(1, 10, 10**6, 20)),
    "rows of CSV": (Shape(1, 1, 10**6, 10, "csv"), Shape(1, 10, 10**6, 10, "csv")),
    "files": (Shape(200, 1, 1000, 20), Shape(2000, 1, 1000, 20)),
    "row groups": (Shape(1, 1000, 100, 20), Shape(1, 10_000, 100, 20)),
    "columns": (Shape(1, 1, 10_000, 500), Shape(1, 1, 10_000, 5000)),
}


def write(shape: Shape, folder: str) -> None:
    """Writes one row group over and over, with pyarrow's default encoding and compression."""
    random = np.random.default_rng(0)
    table = pa.table({f"c{i}": random.integers(0, 2**62, shape.rows) for i in range(shape.columns)})
    new_writer = csv.CSVWriter if shape.suffix == "csv" else parquet.ParquetWriter
    for file in range(shape.files):
        with new_writer(f"{folder}/{file}.{shape.suffix}", table.schema) as writer:
            for _ in range(shape.groups):
                writer.write_table(table)


def megabytes(field: str) -> float:
    """Not `getrusage`, whose peak may be that of the parent process."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def one_pass(folder: str) -> tuple[float, float, float]:
    """The seconds to open the files and to read them, and the megabytes used."""
    import tf_embag

    list(tf_embag.dataset({"a": [1]}, 1, shuffle=True))  # loads the modules
    before, start = megabytes("VmRSS"), time.perf_counter()
    batches = tf_embag.dataset(folder, 1024, shuffle=True)
    opened = time.perf_counter()
    for _ in batches:
        pass
    return opened - start, time.perf_counter() - opened, megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ways", nargs="*", default=list(GROWTH), help=", ".join(GROWTH))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(*one_pass(args.one))
        return
    print("| growing | files | row groups | rows | columns | open, s | read, s | memory, MB |")
    print("|---" * 8 + "|")
    for way in args.ways:
        for shape in GROWTH[way]:
            with tempfile.TemporaryDirectory() as folder:
                write(shape, folder)
                opening, reading, memory = in_own_process(__file__, "--one", folder)
            groups = shape.files * shape.groups
            print(
                f"| {way} | {shape.files:,} | {'' if shape.suffix == 'csv' else f'{groups:,}'} "
                f"| {groups * shape.rows:,} | {shape.columns:,} | {opening:.2f} | {reading:.2f} "
                f"| {memory:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
