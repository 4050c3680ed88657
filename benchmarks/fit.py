"""Times `model.fit` on a DLRM-like model, with our layer and optimizer and with stock Keras's.

Both models pool the `dlrm` workload's 26 features, pass them and 13 dense features through the
same small network, and train with Adagrad. The data is generated.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import subprocess
import sys
import time

import numpy as np
from workloads import WORKLOADS

WORKLOAD = WORKLOADS["dlrm"]
DENSE_FEATURES = 13


def step_ms(ours: bool, steps: int) -> float:
    import keras
    import tensorflow as tf

    import tf_embag

    w, names = WORKLOAD, [f"f{i}" for i in range(len(WORKLOAD.rows))]
    rows = dict(zip(names, w.rows, strict=True))
    ids = {
        n: keras.Input((k,), dtype="int64", name=n) for n, k in zip(names, w.bag_sizes, strict=True)
    }
    if ours:
        tables = {n: tf_embag.Table(n, rows[n], w.dim, combiner="sum") for n in names}
        pooled = tf_embag.layers.EmbeddingBagCollection(tables)(ids)
    else:
        pooled = {
            n: keras.ops.sum(keras.layers.Embedding(rows[n], w.dim)(ids[n]), 1) for n in names
        }
    dense = keras.Input((DENSE_FEATURES,), name="numbers")
    bottom = keras.layers.Dense(w.dim, activation="relu")(dense)
    top = keras.layers.Dense(64, activation="relu")(
        keras.layers.concatenate([bottom, *pooled.values()])
    )
    model = keras.Model({**ids, "numbers": dense}, keras.layers.Dense(1, activation="sigmoid")(top))
    optimizers = tf_embag.optimizers if ours else keras.optimizers
    model.compile(optimizers.Adagrad(0.01), "binary_crossentropy")

    rng, batches = np.random.default_rng(0), w.batches(steps)
    x = {n: np.stack([b[i][0].reshape(w.batch, -1) for b in batches]) for i, n in enumerate(names)}
    x["numbers"] = rng.random((steps, w.batch, DENSE_FEATURES), np.float32)
    y = rng.integers(0, 2, (steps, w.batch)).astype(np.float32)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    model.fit(
        tf.data.Dataset.from_tensor_slices((x, y)), shuffle=False, verbose=0, callbacks=[clock]
    )
    return statistics.median(b - a for a, b in itertools.pairwise(ends[1:])) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--one", choices=("tf_embag", "keras"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(step_ms(args.one == "tf_embag", args.steps))
        return
    command = [sys.executable, __file__, "--steps", str(args.steps), "--one"]
    ours, stock = (float(subprocess.check_output([*command, one])) for one in ("tf_embag", "keras"))
    print(f"fit: tf_embag {ours:.0f} ms a step | keras {stock:.0f} ms ({stock / ours:.1f}x)")


if __name__ == "__main__":
    main()
