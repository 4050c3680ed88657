"""Times the whole job: a shuffled epoch of `model.fit` on a raw file, as milliseconds for a batch.

The model is fit.py's, with an input for each column. `criteo` has 13 counts and 26 hexadecimal
strings, with gaps, which it hashes. `many` has 100 lists of ids. The data is generated, and the
files are in the system's cache. The runners are:

  parquet, tsv   making a `tf_embag.dataset` and training on it, which reads and parses the file
  parquet-again, tsv-again   its next epoch, which shuffles the rows that the buffer has kept
  memory         the same batches from `cache()`, which is the step without a reader
  fbgemm         fit.py's PyTorch loop, which reads nothing: its ids are made beforehand
  stock          TensorFlow's CSV parser, with Keras's `Hashing`, `Embedding` and Adagrad

Every model has been traced before the clock starts.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from fit import HIDDEN, NUMBERS, pytorch_loop
from rounds import in_own_process, report
from runners import LEARNING_RATE
from workloads import WORKLOADS, Workload

BATCHES, STOCK_BATCHES = 300, 30
COUNTS = [f"count{i}" for i in range(NUMBERS)]
OURS = {
    "criteo": ["parquet", "tsv", "parquet-again", "tsv-again", "memory"],
    "many": ["parquet", "parquet-again", "memory"],
}
PEERS = {"criteo": ["fbgemm", "stock"], "many": []}


def write_files(w: Workload, folder: str) -> None:
    """With pyarrow's default row groups, encoding and compression."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    rows, random = w.batch * BATCHES, np.random.default_rng(0)
    columns = {"label": random.integers(0, 2, rows)}
    for name in COUNTS:
        columns[name] = pa.array(random.geometric(0.02, rows), mask=random.random(rows) < 0.2)
    [bags] = dataclasses.replace(w, batch=rows).batches(1)
    for name, (ids, splits) in zip(w.names, bags, strict=True):
        if w.ragged:
            columns[name] = pa.ListArray.from_arrays(splits, ids)
        else:
            text = np.frombuffer((ids * 2654435761).astype(">u4").tobytes().hex().encode(), "S8")
            columns[name] = pa.array(text, mask=random.random(rows) < 0.05).cast(pa.string())
    parquet.write_table(pa.table(columns), Path(folder, "rows.parquet"))
    if not w.ragged:
        options = csv.WriteOptions(delimiter="\t", quoting_style="none")
        csv.write_csv(pa.table(columns), Path(folder, "rows.tsv"), options)


def ranker(w: Workload, pool: Callable[[dict], list], library: Any) -> Any:
    """`library` is keras or tf_embag, whose Model and Adagrad it uses."""
    import keras

    counts = {name: keras.Input((), name=name) for name in COUNTS}
    shape, dtype = ((None,), "int64") if w.ragged else ((), "string")
    ids = {name: keras.Input(shape, dtype=dtype, ragged=w.ragged, name=name) for name in w.names}
    numbers = keras.ops.log1p(keras.ops.nan_to_num(keras.ops.stack(list(counts.values()), 1)))
    bottom = keras.layers.Dense(w.dim, "relu")(numbers)
    top = keras.layers.Dense(HIDDEN, "relu")(keras.layers.concatenate([bottom, *pool(ids)]))
    model = library.Model(counts | ids, keras.layers.Dense(1, "sigmoid")(top))
    model.compile(library.optimizers.Adagrad(LEARNING_RATE), "binary_crossentropy")
    return model


def epoch_ms(model: Any, make_batches: Callable[[], Any], steps: int = BATCHES) -> float:
    before, start = int(model.optimizer.iterations), time.perf_counter()
    [loss] = model.fit(make_batches(), shuffle=False, verbose=0).history["loss"]
    elapsed = time.perf_counter() - start
    assert np.isfinite(loss) and int(model.optimizer.iterations) - before == steps
    return elapsed * 1e3 / steps


def ours(w: Workload, folder: str, runner: str) -> list[float]:
    """For a file, its first epoch and its second."""
    import tf_embag

    def pool(ids: dict) -> list:
        keys, sizes = None if w.ragged else "hash", zip(w.names, w.rows, strict=True)
        tables = {n: tf_embag.Table(n, rows, w.dim, combiner="sum", keys=keys) for n, rows in sizes}
        return [tf_embag.layers.EmbeddingBagCollection(tables, concatenate=True)(ids)]

    model, made = ranker(w, pool, tf_embag), []
    path = Path(folder, "rows.tsv" if runner == "tsv" else "rows.parquet")

    def new_batches() -> Any:
        made[:] = [tf_embag.dataset(path, w.batch, inputs=model, label="label", shuffle=True)]
        return made[0]

    if runner == "memory":
        cached = new_batches().cache()
        for _ in cached:  # `fit` stops just short of the end, which would leave the cache unfilled
            pass
        epoch_ms(model, lambda: cached)
        return [epoch_ms(model, lambda: cached)]
    epoch_ms(model, new_batches)
    made.clear()
    gc.collect()
    return [epoch_ms(model, new_batches), epoch_ms(model, lambda: made[0])]


def stock(w: Workload, folder: str) -> float:
    import keras
    import tensorflow as tf

    def pool(ids: dict) -> list:
        return [
            keras.layers.Embedding(rows, w.dim)(keras.layers.Hashing(rows)(ids[name]))
            for name, rows in zip(w.names, w.rows, strict=True)
        ]

    def parse(lines: Any) -> Any:
        defaults = [0.0] * (1 + NUMBERS) + [""] * len(w.names)
        label, *columns = tf.io.decode_csv(lines, defaults, "\t")
        return dict(zip(COUNTS + w.names, columns, strict=True)), label

    model = ranker(w, pool, keras)
    lines = tf.data.TextLineDataset(f"{folder}/rows.tsv").skip(1).shuffle(100_000)
    batches = lines.batch(w.batch).map(parse, tf.data.AUTOTUNE).prefetch(2)
    epoch_ms(model, lambda: batches.take(2), 2)
    return epoch_ms(model, lambda: batches.take(STOCK_BATCHES), STOCK_BATCHES)


def race(workload: str, runners: list[str], rounds: int) -> dict[str, float]:
    """Each runner's milliseconds for a batch, as the median of the rounds."""
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_files(WORKLOADS[workload], folder)
        for runner in [*dict.fromkeys(one.removesuffix("-again") for one in runners)] * rounds:
            figures = in_own_process(__file__, "--one", workload, folder, runner)
            for name, ms in zip((runner, f"{runner}-again"), figures, strict=False):
                times.setdefault(name, []).append(ms)
    return {runner: statistics.median(times[runner]) for runner in runners}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workload", choices=OURS, default="criteo")
    parser.add_argument("--runners", help="by default, all that the workload has")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        w, folder, runner = WORKLOADS[args.one[0]], *args.one[1:]
        peers = {"fbgemm": lambda: pytorch_loop(w), "stock": lambda: stock(w, folder)}
        print(*[peers[runner]()] if runner in peers else ours(w, folder, runner))
        return
    known = OURS[args.workload] + PEERS[args.workload]
    runners = args.runners.split(",") if args.runners else known
    if not set(runners) <= set(known):
        parser.error(f"the runners of {args.workload} are {', '.join(known)}")
    report("files", args.workload, race(args.workload, runners, args.rounds), args.json)


if __name__ == "__main__":
    main()
