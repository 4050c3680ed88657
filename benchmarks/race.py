"""Time tf_embag beside its peers on the workloads of workloads.py.

Tasks: `forward` looks every table up once; `int8` and `int4` do so on quantized tables;
`adagrad` and `rowwise` add the backward pass and that optimizer's update.

Each runner gets a process of its own, so that no thread pool spins beside another's, and the
runners take turns for `--rounds` rounds. Batches rotate, so that rows are not served from cache.
Ratios are each runner's time over the first runner's. The peers need `torch==2.13.0` and
`fbgemm-gpu-cpu==1.8.0`. The runner `limit` is no peer: it only moves the rows, on huge pages,
with no pooling, grouping or output, which estimates the best that this machine's memory allows.

Three more runners are ours, and run when they are named. `joined` takes one joined batch and gives
one output. `inside` is a lookup without the cost of calling a graph, which a model pays once for
all its layers. `portable` uses stock ops only.
"""

from __future__ import annotations

import argparse
import statistics
import time

from rounds import report, take_turns
from runners import RUNNERS, TRAINING, Steps
from workloads import WORKLOADS

PEERS = {
    "forward": ["torch", "fbgemm", "tensorflow", "keras", "limit"],
    "adagrad": ["fbgemm", "torch", "tensorflow", "keras", "limit"],
    "rowwise": ["fbgemm", "limit"],
    "int8": ["torch", "fbgemm"],
    "int4": ["torch", "fbgemm"],
}
BATCHES = 16


def median_ms(steps: Steps, seconds: float = 1.5) -> float:
    for step in (steps * 2)[:2]:
        step()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        steps[(len(times) + 2) % len(steps)]()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def race(task: str, workload: str, runners: list[str], rounds: int) -> dict[str, float]:
    """Each runner's median milliseconds for a step."""
    return take_turns([__file__, "--task", task, "--one", workload], runners, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--task", choices=PEERS, default="forward")
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--runners", help="default: embag and every peer that has the task")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.one:
        w = WORKLOADS[args.one[0]]
        steps = RUNNERS[args.one[1]](w, w.batches(BATCHES), args.task)
        print(median_ms(steps) * len(steps) / BATCHES)  # `inside` has one step for all the batches
        return

    able = ["embag", "joined", "portable", *PEERS[args.task]]
    able += [] if args.task in TRAINING else ["inside"]
    runners = args.runners.split(",") if args.runners else ["embag", *PEERS[args.task]]
    if not set(runners) <= set(able):
        parser.error(f"the runners for {args.task} are {', '.join(able)}")
    for workload in args.workloads.split(","):
        report(args.task, workload, race(args.task, workload, runners, args.rounds), args.json)


if __name__ == "__main__":
    main()
