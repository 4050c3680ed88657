"""Measures every figure of docs/performance.md, and draws its chart into build/."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from chart import draw
from race import race
from workloads import WORKLOADS

HERE = Path(__file__).parent
RACES = [
    ("forward", ["embag", "torch", "tensorflow", "limit"]),
    ("adagrad", ["embag", "fbgemm", "limit"]),
    ("rowwise", ["embag", "fbgemm", "limit"]),
    ("int8", ["embag", "torch"]),
    ("int4", ["embag", "torch"]),
    ("adagrad", ["portable", "keras"]),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    results = []
    for task, (ours, *peers) in RACES:
        print(f"\n{task}\n\n| workload | {ours}, ms | {' | '.join(peers)} |")
        print("|---" * (2 + len(peers)) + "|")
        ratios = {}
        for workload in WORKLOADS:
            ms = race(task, workload, [ours, *peers], rounds)
            results.append({"task": task, "workload": workload, "ms": ms})
            ratios[workload] = [ms[peer] / ms[ours] for peer in peers]
            cells = " | ".join(f"{ratio:.2f}" for ratio in ratios[workload])
            print(f"| `{workload}` | {ms[ours]:.2f} | {cells} |", flush=True)
        if task in ("forward", "int8", "int4"):  # a cached lookup mostly times the call itself
            del ratios["cached"]
        means = (statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True))
        print(f"| geometric mean | | {' | '.join(f'{mean:.2f}' for mean in means)} |", flush=True)
    (HERE.parent / "build").mkdir(exist_ok=True)
    draw(results, HERE.parent / "build" / "performance.png")
    for script in ("fit.py", "scaling.py"):
        subprocess.run([sys.executable, HERE / script], check=True)


if __name__ == "__main__":
    main()
