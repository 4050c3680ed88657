"""A training step on a table in shards, against `tf.nn.embedding_lookup_sparse` (Linux only).

    python benchmarks/distributed.py [--workload uniform] [--servers 2]

A worker and the servers run as local processes. Both runners take the same Adagrad steps, in
turns. They have a network of their own, and the bytes are all that it carried.
"""

import argparse
import functools
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from workloads import WORKLOADS, Workload

import tf_embag

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import private_network
from local_cluster import LocalCluster, connect, leave

# Equal rows, since TensorFlow deals ids to shards in another order and the losses must agree.
START, RATE, ACCUMULATOR, EPSILON = 0.01, 0.01, 0.1, 1e-7
BATCHES = 8

Step = Callable[[Any], tf.Tensor]


def loss_of(pooled: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.reduce_mean(tf.square(pooled), 1))


def our_step(workload: Workload) -> Step:
    start = keras.initializers.Constant(START)
    layer = tf_embag.layers.EmbeddingBag(
        workload.rows[0], workload.dim, combiner=workload.combiner, embeddings_initializer=start
    )
    layer.build()
    optimizer = tf_embag.optimizers.Adagrad(RATE, ACCUMULATOR, EPSILON)
    optimizer.build(layer.weights)

    def step(ids: tf.RaggedTensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(layer(ids))
        optimizer.apply(tape.gradient(loss, layer.weights))
        return loss

    return step


def stock_step(workload: Workload) -> Step:
    """With TensorFlow's fused sparse Adagrad on each server; Keras's would cost the whole table."""
    shape = workload.rows[0], workload.dim
    fill = lambda shard_info: tf.fill(shard_info.shape, START)  # noqa: E731
    table = tf.Variable(fill, shape=shape, dtype=tf.float32)
    slots = []
    for shard in table.variables:
        with tf.distribute.get_strategy().extended.colocate_vars_with(shard):
            slots.append(tf.Variable(functools.partial(tf.fill, shard.shape, ACCUMULATOR)))

    def step(ids: tf.SparseTensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            pooled = tf.nn.embedding_lookup_sparse(table, ids, None, combiner=workload.combiner)
            loss = loss_of(pooled)
        gradients = tape.gradient(loss, table.variables)
        for shard, slot, gradient in zip(table.variables, slots, gradients, strict=True):
            tf.raw_ops.ResourceSparseApplyAdagradV2(
                var=shard.handle,
                accum=slot.handle,
                lr=RATE,
                epsilon=EPSILON,
                grad=gradient.values,
                indices=gradient.indices,
            )
        return loss

    return step


def runner(coordinator: Any, step: Step, batches: list[Any]) -> Callable[[], float]:
    """A function that takes a step on each batch, which the worker holds, and gives the loss."""

    def dataset() -> tf.data.Dataset:
        each = map(tf.data.Dataset.from_tensors, batches)
        return functools.reduce(tf.data.Dataset.concatenate, each).repeat()

    iterator = iter(coordinator.create_per_worker_dataset(dataset))
    traced = tf.function(lambda it: coordinator.strategy.run(step, (next(it),)), autograph=False)

    def run() -> float:
        losses = [coordinator.schedule(traced, (iterator,)) for _ in batches]
        coordinator.join()
        return float(losses[-1].fetch())

    return run


def counters(cluster: LocalCluster) -> np.ndarray:
    """Loopback megabytes, and milliseconds: of the clock, of the worker's CPU, of the servers'."""
    devices = Path("/proc/net/dev").read_text()
    cpu = {"worker": 0.0, "ps": 0.0}
    for (job, _), process in cluster.processes.items():
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
        cpu[job] += (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    received = int(devices.partition(" lo:")[2].split()[0])
    return np.array([received / 1e6, *(1e3 * s for s in (time.perf_counter(), *cpu.values()))])


def race(cluster: LocalCluster, workload: Workload, rounds: int) -> dict[str, np.ndarray]:
    """Each runner's median `counters` for a step."""
    shards = tf.distribute.experimental.partitioners.FixedShardsPartitioner(len(cluster.spec["ps"]))
    strategy = connect(cluster.spec, shards)
    coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        ours, stock = our_step(workload), stock_step(workload)
    batches = [tf.RaggedTensor.from_row_splits(*b[0]) for b in workload.batches(BATCHES)]
    runs = {
        "tf_embag": runner(coordinator, ours, batches),
        "embedding_lookup_sparse": runner(coordinator, stock, [b.to_sparse() for b in batches]),
    }
    samples: dict[str, list[np.ndarray]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        losses = []
        for name, run in runs.items():
            before = counters(cluster)
            losses.append(run())
            samples[name].append((counters(cluster) - before) / BATCHES)
        if not math.isclose(*losses, rel_tol=1e-3):
            raise RuntimeError(f"The runners' losses differ: {losses}.")
    return {name: np.median(taken[1:], 0) for name, taken in samples.items()}  # the first traces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    single = [name for name, workload in WORKLOADS.items() if len(workload.rows) == 1]
    parser.add_argument("--workload", choices=single, default="uniform")
    parser.add_argument("--servers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.servers < 2 or arguments.rounds < 1:
        parser.error("it takes at least 2 servers and 1 round")
    if not private_network.enter():
        sys.exit("Anyone could reach the servers, since `unshare --net` gives no private network.")
    with LocalCluster(workers=1, servers=arguments.servers) as cluster:
        results = race(cluster, WORKLOADS[arguments.workload], arguments.rounds)
    print(f"{arguments.workload}, {arguments.servers} servers, {tf_embag.runtime().backend}")
    print(f"{'per step':24}{'MB':>9}{'ms':>9}{'worker CPU ms':>16}{'servers CPU ms':>16}")
    results["ratio"] = results["embedding_lookup_sparse"] / results["tf_embag"]
    for name, (megabytes, clock, worker, servers) in results.items():
        print(f"{name:24}{megabytes:9.2f}{clock:9.1f}{worker:16.1f}{servers:16.1f}")
    leave()


if __name__ == "__main__":
    main()
