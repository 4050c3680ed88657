"""Measures the figures of docs/performance.md: every section, or those that are named.

The races' times are kept in build/bench/, and build/performance.png is drawn from all that is
there. A column with a runner's name alone is its time over that of the first column's runner.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import fit
import race
import raw_files
from chart import draw
from workloads import WORKLOADS

HERE = Path(__file__).parent
KEPT = HERE.parent / "build" / "bench"
NARROW = ["criteo", "many"]
WIDE = [name for name in WORKLOADS if name not in NARROW]


@dataclass(frozen=True)
class Race:
    task: str  # of race.py, or "fit" or "files"
    workloads: list[str]
    ours: list[str]  # the runners whose times are shown
    peers: list[str]


RACES = {
    "files": Race("files", ["criteo"], raw_files.OURS["criteo"], ["fbgemm", "stock"]),
    "files-many": Race("files", ["many"], raw_files.OURS["many"], []),
    "forward": Race("forward", WIDE, ["inside", "embag"], ["torch", "tensorflow", "limit"]),
    "adagrad": Race("adagrad", WIDE, ["embag"], ["fbgemm", "limit"]),
    "rowwise": Race("rowwise", WIDE, ["embag"], ["fbgemm", "limit"]),
    "joined-forward": Race("forward", NARROW, ["joined", "inside"], ["torch", "fbgemm"]),
    "joined-adagrad": Race("adagrad", NARROW, ["joined", "embag"], ["fbgemm"]),
    "fit": Race("fit", fit.RANKING, ["named", "joined", "plain", "dense"], ["fbgemm"]),
    "fit-keras": Race("fit", ["dlrm"], ["named"], ["keras"]),
    "int8": Race("int8", WIDE, ["inside"], ["torch", "fbgemm"]),
    "int4": Race("int4", WIDE, ["inside"], ["torch", "fbgemm"]),
    "portable": Race("adagrad", WIDE, ["portable"], ["keras"]),
}
SCRIPTS = {
    "dataset": "reading.py",
    "features": "features.py",
    "keys": "keyed.py",
    "row_l2": "row_l2.py",
    "changes": "changes.py",
    "scaling": "scaling.py",
    "distributed": "distributed.py",
    "latency": "latency.py",
    "large-export": "large_export.py",
    "tokenizer": "tokenizer.py",
    "wordpiece": "wordpiece.py",
}


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def measure(one: Race, rounds: int) -> list[dict]:
    """Prints the race's table, and gives its times."""
    print_row("workload", *(f"{runner}, ms" for runner in one.ours), *one.peers)
    print("|---" * (1 + len(one.ours) + len(one.peers)) + "|")
    results, ratios, runners = [], {}, one.ours + one.peers
    for workload in one.workloads:
        if one.task == "fit":
            ms = fit.race(workload, runners, rounds)
        elif one.task == "files":
            ms = raw_files.race(workload, runners, rounds)
        else:
            ms = race.race(one.task, workload, runners, rounds)
        results.append({"task": one.task, "workload": workload, "ms": ms})
        ratios[workload] = [ms[peer] / ms[one.ours[0]] for peer in one.peers]
        cells = [*(ms[runner] for runner in one.ours), *ratios[workload]]
        print_row(f"`{workload}`", *(f"{cell:.2f}" for cell in cells))
    if one.task in ("forward", "int8", "int4"):  # a cached lookup mostly times the call itself
        ratios.pop("cached", None)
    if len(ratios) > 1:
        means = (statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True))
        print_row("geometric mean", *[""] * len(one.ours), *(f"{mean:.2f}" for mean in means))
    return results


def main() -> None:
    known = [*RACES, *SCRIPTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=known, help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not set(args.sections) <= set(known):
        parser.error(f"the sections are {', '.join(known)}")
    KEPT.mkdir(parents=True, exist_ok=True)
    for section in args.sections:
        print(f"\n{section}\n", flush=True)
        if section in SCRIPTS:
            subprocess.run([sys.executable, HERE / SCRIPTS[section]], check=True)
        else:
            results = measure(RACES[section], args.rounds)
            (KEPT / f"{section}.json").write_text(json.dumps(results))
    kept = [path for section in RACES if (path := KEPT / f"{section}.json").exists()]
    results = [result for path in kept for result in json.loads(path.read_text())]
    draw(results, KEPT.parent / "performance.png")


if __name__ == "__main__":
    main()
