"""Draws docs/performance.png from the JSON lines that `race.py --json` prints."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "forward": ("torch", "Lookup, against PyTorch"),
    "adagrad": ("fbgemm", "Adagrad step, against FBGEMM"),
    "rowwise": ("fbgemm", "Row-wise Adagrad, against FBGEMM"),
    "int8": ("torch", "int8 lookup, against PyTorch"),
    "int4": ("torch", "int4 lookup, against PyTorch"),
}


def draw(results: list[dict], path: Path) -> None:
    panels = {task: one for task, one in PANELS.items() if any(r["task"] == task for r in results)}
    size = 3.6 * len(panels), 2.8
    figure, (axes,) = plt.subplots(
        1, len(panels), figsize=size, sharey=True, squeeze=False, layout="tight"
    )
    for axis, (task, (peer, title)) in zip(axes, panels.items(), strict=True):
        ratios = {
            r["workload"]: r["ms"][peer] / r["ms"]["embag"]
            for r in results
            if r["task"] == task and peer in r["ms"]
        }
        colours = ["tab:blue" if ratio >= 1 else "tab:gray" for ratio in ratios.values()]
        axis.bar_label(axis.barh(list(ratios), list(ratios.values()), color=colours), fmt=" %.1f")
        axis.axvline(1, color="black", linewidth=0.8)
        axis.set(title=title, xlabel="their time over ours", xmargin=0.15)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    draw([json.loads(line) for line in sys.stdin], Path(sys.argv[1]))
