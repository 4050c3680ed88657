"""Draws docs/performance.png from the lines that `race.py` and `fit.py` print with `--json`.

Our time is that of each race's first runner.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "files": ("fbgemm", "From a raw file, against an FBGEMM loop"),
    "forward": ("torch", "Lookup, against PyTorch"),
    "adagrad": ("fbgemm", "Adagrad step, against FBGEMM"),
    "rowwise": ("fbgemm", "Row-wise Adagrad, against FBGEMM"),
    "fit": ("fbgemm", "model.fit, against an FBGEMM loop"),
    "int8": ("torch", "int8 lookup, against PyTorch"),
    "int4": ("torch", "int4 lookup, against PyTorch"),
}
FILE_RUNNERS = ("parquet", "tsv", "parquet-again", "tsv-again")
COLUMNS = 3


def ratios_of(results: list[dict], task: str, peer: str) -> dict[str, float]:
    times = {r["workload"]: r["ms"] for r in results if r["task"] == task and peer in r["ms"]}
    if task == "files":  # one workload, with a bar for each way to read it
        return {
            way: ms[peer] / ms[way] for ms in times.values() for way in FILE_RUNNERS if way in ms
        }
    return {name: ms[peer] / next(iter(ms.values())) for name, ms in times.items()}


def draw(results: list[dict], path: Path) -> None:
    panels = {title: ratios_of(results, task, peer) for task, (peer, title) in PANELS.items()}
    panels = {title: ratios for title, ratios in panels.items() if ratios}
    if not panels:
        return
    rows, columns = -(-len(panels) // COLUMNS), min(len(panels), COLUMNS)
    figure = plt.figure(figsize=(4 * columns, 2.8 * rows), layout="tight")
    for number, (title, ratios) in enumerate(panels.items(), 1):
        axis = figure.add_subplot(rows, columns, number)
        colours = ["tab:blue" if ratio >= 1 else "tab:gray" for ratio in ratios.values()]
        axis.bar_label(axis.barh(list(ratios), list(ratios.values()), color=colours), fmt=" %.1f")
        axis.axvline(1, color="black", linewidth=0.8)
        axis.set(title=title, xlabel="their time over ours", xmargin=0.15)
        axis.spines[["top", "right"]].set_visible(False)
        axis.invert_yaxis()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    draw([json.loads(line) for line in sys.stdin], Path(sys.argv[1]))
