"""Times an Adagrad step of tables that take raw keys, beside that of a plain table.

`known`: every key has a row already. `patterns`: the same, for keys that follow a pattern.
`churn`: the table is full, and a tenth of each batch is new, so that every step evicts.
The tables take turns step by step, so that all see the same machine.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from runners import LEARNING_RATE, upstream
from workloads import WORKLOADS, Bags, Workload

import tf_embag
from tf_embag import Keys

Naming = Callable[[np.ndarray], object]  # gives the key of each id
WARM_UP = 5
NEW_SHARE = 0.1


def scattered(ids: np.ndarray) -> np.ndarray:
    return (ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(1)).astype(np.int64)


def text(prefix: str, numbers: np.ndarray) -> tf.Tensor:
    return prefix + tf.strings.as_string(numbers, width=19 - len(prefix), fill="0")


PATTERNS: dict[str, Naming] = {
    "random": lambda ids: np.random.default_rng(0).integers(2**63, size=1_000_000)[ids],
    "consecutive": lambda ids: ids,
    "multiples of 2^32": lambda ids: ids << 32,
    "random strings": lambda ids: text("", scattered(ids)),
    "strings with one prefix": lambda ids: text("user/region/", ids),
}


class Trainer:
    """The workload's tables. With `Keys`, they start full: each id's key has a row."""

    def __init__(
        self,
        w: Workload,
        keys: Keys | str | None,
        naming: Naming = scattered,
        optimizer: Any = None,
    ) -> None:
        self._naming = naming if keys else np.asarray
        tables = {
            name: tf_embag.Table(name, rows, w.dim, combiner=w.combiner, keys=keys)
            for name, rows in zip(w.names, w.rows, strict=True)
        }
        self.layer = layer = tf_embag.layers.EmbeddingBagCollection(tables)
        layer.build(None)
        optimizer = optimizer or tf_embag.optimizers.Adagrad(LEARNING_RATE)
        optimizer.build(layer.trainable_weights)
        gradient = tf.constant(upstream(w))

        def look_up(flat: list[tf.Tensor]) -> list[tf.Tensor]:
            ids = {
                name: tf.RaggedTensor.from_row_splits(*flat[2 * i : 2 * i + 2], validate=False)
                for i, name in enumerate(tables)
            }
            return list(layer(ids, training=True).values())

        def step(*flat: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                outputs = look_up(list(flat))
            weights = layer.trainable_weights
            optimizer.apply(tape.gradient(outputs, weights, [gradient] * len(outputs)), weights)
            return outputs

        every_key = self._tensors([(np.arange(rows), np.array([0, rows])) for rows in w.rows])
        for _ in range(keys.min_count if isinstance(keys, Keys) else 0):
            look_up(every_key)
        specs = [tf.TensorSpec([None], tensor.dtype) for tensor in every_key]
        self._step = tf.function(step, autograph=False).get_concrete_function(*specs)

    def step_ms(self, batch: list[Bags]) -> float:
        flat = self._tensors(batch)
        start = time.perf_counter()
        self._step(*flat)
        return (time.perf_counter() - start) * 1e3

    def _tensors(self, batch: list[Bags]) -> list[tf.Tensor]:
        return [tf.constant(x) for ids, splits in batch for x in (self._naming(ids), splits)]


def compare(title: str, trainers: dict[str, Trainer], batches: Iterable[list[Bags]]) -> None:
    times = [[one.step_ms(batch) for one in trainers.values()] for batch in batches]
    medians = np.median(times[WARM_UP:], 0)
    cells = (
        f"{name} {ms:.2f} ms ({ms / medians[0]:.2f}x)"
        for name, ms in zip(trainers, medians, strict=True)
    )
    print(f"{title}:", " | ".join(cells), flush=True)


def known(args: argparse.Namespace) -> None:
    for name in args.workloads.split(","):
        w = WORKLOADS[name]
        kinds = {"plain": None, "hash": "hash", "Keys": Keys()}
        compare(name, {kind: Trainer(w, keys) for kind, keys in kinds.items()}, w.batches(100))


def patterns(args: argparse.Namespace) -> None:
    w = dataclasses.replace(WORKLOADS["uniform"], rows=(1_000_000,))
    trainers = {name: Trainer(w, Keys(), naming) for name, naming in PATTERNS.items()}
    compare("patterns", trainers, w.batches(40))


def churning(w: Workload, steps: int) -> Iterator[list[Bags]]:
    """Ids that grow without end. The old ones are drawn from the last half table of them."""
    random, rows = np.random.default_rng(0), w.rows[0]
    ((_, splits),), issued = w.batches(1)[0], rows
    for _ in range(steps):
        ids = random.integers(issued - rows // 2, issued, splits[-1])
        new = np.flatnonzero(random.random(len(ids)) < NEW_SHARE)
        ids[new] = issued + np.arange(len(new))
        issued += len(new)
        yield [(ids, splits)]


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def churn(args: argparse.Namespace) -> None:
    w = WORKLOADS["uniform"]
    plain, keyed = Trainer(w, None), Trainer(w, Keys(evict=args.evict))
    plain_batches, plain_times, times, memory = w.batches(16), [], [], []
    for step, batch in enumerate(churning(w, WARM_UP + args.steps), -WARM_UP):
        times.append(keyed.step_ms(batch))
        if step < 0 or step % 4 == 0:
            plain_times.append(plain.step_ms(plain_batches[len(plain_times) % 16]))
        if step >= 0 and (step + 1) % max(args.steps // 5, 1) == 0:
            memory.append(f"{resident_mib():.0f}")
    base = np.median(plain_times[WARM_UP:])
    for name, own in (("plain", plain_times), (f"Keys(evict={args.evict!r})", times)):
        median, high, most = np.percentile(own[WARM_UP:], [50, 99, 100])
        print(
            f"churn, {name}: median {median:.2f} ms ({median / base:.2f}x), "
            f"99th percentile {high:.2f} ms, slowest {most:.2f} ms"
        )
    (key_map,) = keyed.layer.key_map.values()
    share = key_map.stats()["evicted"] / (len(times) * len(batch[0][0]))
    print(f"evictions for each 100 ids: {100 * share:.1f}")
    print(f"resident MiB after each fifth of {args.steps} steps:", ", ".join(memory))


def main() -> None:
    sections = {"known": known, "patterns": patterns, "churn": churn}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--section", choices=sections, help="default: all")
    parser.add_argument("--workloads", default="uniform,skewed,criteo,many", help="for `known`")
    parser.add_argument("--steps", type=int, default=10_000, help="for `churn`")
    parser.add_argument("--evict", choices=["lru", "lfu"], default="lru", help="for `churn`")
    args = parser.parse_args()
    for name in [args.section] if args.section else sections:
        sections[name](args)
        gc.collect()  # or its tables would count in the next section's memory


if __name__ == "__main__":
    main()
