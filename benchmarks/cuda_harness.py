"""Builds the CUDA kernels, checks them against the NumPy reference, and races PyTorch's.

It needs an NVIDIA GPU, nvcc and PyTorch with CUDA, and no TensorFlow.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from workloads import WORKLOADS, Workload

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / "tests/cuda")]

import cuda_builds  # noqa: E402
from cuda_checks import CHECKS  # noqa: E402
from cuda_driver import Batch, Feature, Kernels, Table  # noqa: E402

BATCHES = 4  # taken in turn, so that the GPU's cache does not hold a batch's rows from its last run
ROUNDS = 10
RATE = 0.01
ACCUMULATOR = 0.1

Calls = Sequence[Callable[[], Any]]


class Race(NamedTuple):
    """Seconds for each batch, and the bytes of the forward pass's rows, ids, splits and outputs."""

    forward: float
    torch_forward: float
    step: float
    torch_step: float
    forward_bytes: float


def cuda_seconds(calls: Calls) -> float:
    """The median time of a call, between two CUDA events, after a round to warm up."""
    times = []
    for call in [*calls] * (ROUNDS + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times[len(calls) :])


def race(kernels: Kernels, workload: Workload, seconds: Callable[[Calls], float]) -> Race:
    """Times a forward pass, and a whole Adagrad step, after checking that both sides agree."""
    rng = np.random.default_rng(0)
    tables, peers = [], []
    for rows in workload.rows:
        values = rng.standard_normal((rows, workload.dim), np.float32)
        tables.append(Table(kernels, values, combiner=workload.combiner))
        tables[-1].add_slots("adagrad", ACCUMULATOR)
        peers.append(
            torch.nn.EmbeddingBag.from_pretrained(
                tables[-1].data.tensor.clone(),
                freeze=False,
                mode=workload.combiner,
                sparse=True,
                include_last_offset=True,
            )
        )
    weights = [peer.weight for peer in peers]
    optimizer = torch.optim.Adagrad(weights, RATE, initial_accumulator_value=ACCUMULATOR, eps=0)
    # Small, so that a hot row's sum of thousands leaves the two sides' steps comparable.
    upstream = rng.standard_normal((workload.batch, workload.dim), np.float32) / 100
    batches = [
        Batch([Feature(t, *bags, None, upstream) for t, bags in zip(tables, batch, strict=True)])
        for batch in workload.batches(BATCHES)
    ]

    def torch_forward(batch: Batch) -> list[torch.Tensor]:
        pairs = zip(peers, batch.features, strict=True)
        return [peer(feature.ids.tensor, feature.splits.tensor) for peer, feature in pairs]

    def torch_step(batch: Batch) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(torch_forward(batch), [f.upstream.tensor for f in batch.features])
        optimizer.step()

    def step(batch: Batch) -> None:
        batch.pool()
        batch.update("adagrad", [0, RATE, 0])

    def time(function: Callable[[Batch], Any]) -> float:
        return seconds([functools.partial(function, batch) for batch in batches])

    first = batches[0]
    expected = [output.detach() for output in torch_forward(first)]
    step(first)
    torch_step(first)
    outputs = [feature.values.tensor for feature in first.features]
    torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-4)
    trained = [table.data.tensor for table in tables]
    torch.testing.assert_close(trained, [w.detach() for w in weights], rtol=0, atol=1e-5)

    with torch.no_grad():  # where PyTorch has a faster kernel
        forwards = time(Batch.pool), time(torch_forward)
    rows_moved = sum(f.fields.count + f.fields.bags for batch in batches for f in batch.features)
    return Race(
        *forwards, time(step), time(torch_step), rows_moved * (4 * workload.dim + 8) / BATCHES
    )


def print_races(kernels: Kernels, names: list[str]) -> None:
    print(f"\n{torch.cuda.get_device_name()}, {kernels.bandwidth / 1e9:.0f} GB/s at its peak")
    print(f"PyTorch {torch.__version__}\n")
    print("| Workload | Batch | Forward, ms | Speed-up | Bandwidth | Adagrad step, ms | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        for batch in (WORKLOADS[name].batch, 16 * WORKLOADS[name].batch):
            r = race(kernels, dataclasses.replace(WORKLOADS[name], batch=batch), cuda_seconds)
            print(
                f"| {name} | {batch} | {r.forward * 1e3:.3f} | {r.torch_forward / r.forward:.2f} "
                f"| {r.forward_bytes / r.forward / kernels.bandwidth:.0%} "
                f"| {r.step * 1e3:.3f} | {r.torch_step / r.step:.2f} |",
                flush=True,
            )
            torch.cuda.empty_cache()


def check_under_sanitizer(library: Path) -> None:
    if not shutil.which("compute-sanitizer"):
        print("There is no compute-sanitizer on PATH, so the checks did not run under it.")
        return
    # Without its cache PyTorch gives each tensor an allocation of its own, with known bounds.
    environment = dict(os.environ, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    checks = [sys.executable, __file__, "--only-check", str(library)]
    for tool in ("memcheck", "synccheck"):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        subprocess.run([*sanitizer, *checks], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only-check", type=Path, metavar="LIBRARY", help="one that is built")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. The harness needs one, and a build of PyTorch with CUDA.")
    os.environ.setdefault("TF_EMBAG_CUDA_ARCHS", "{}{}".format(*torch.cuda.get_device_capability()))
    library = options.only_check or cuda_builds.kernels_for_gpu(ROOT / "build/cuda_kernels.so")
    kernels = Kernels(library.resolve(), "cuda")
    for check in CHECKS:
        check(kernels)
        print("passed:", check.__name__.replace("_", " "), flush=True)
    if not options.only_check:
        check_under_sanitizer(library)
        print_races(kernels, options.workloads)


if __name__ == "__main__":
    main()
