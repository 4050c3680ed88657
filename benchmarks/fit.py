"""Times a whole training step of a ranking model, as its user sees it.

The model pools a workload's features, passes them and 13 numbers through a small network, and
trains with Adagrad. The data is generated. The runners are:

  named    `tf_embag.Model.fit` with an input for each feature, and one concatenated output
  joined   the same with the ids as one joined batch
  plain    `named` in a plain `keras.Model`
  fbgemm   a PyTorch loop around FBGEMM's table-batched embedding, whose ids are joined too
  dense    no peer: `tf_embag.Model.fit` with the pooled rows as an input, which is what Keras and
           the dense layers cost without any embedding
  keras    `keras.Model.fit` with Keras's `Embedding` and Adagrad, on workloads of full bags

Each figure is the median step.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from functools import partial
from typing import Any

import numpy as np
from rounds import report, take_turns
from runners import LEARNING_RATE, embag_tables, fbgemm_ids, fbgemm_tables, ragged_ids
from workloads import WORKLOADS, Workload

NUMBERS, HIDDEN, BATCHES, SECONDS = 13, 64, 16, 3.0
RANKING = ["criteo", "many", "dlrm"]
USUAL = ["named", "joined", "plain", "fbgemm", "dense"]


class Clock:
    """Times steps for SECONDS, after a warm-up of one step for each batch."""

    def __init__(self, warm_up: int = BATCHES) -> None:
        self._warm_up, self._ends = warm_up, []

    def done_after_step(self) -> bool:
        self._ends.append(time.perf_counter())
        timed = self._ends[self._warm_up :]
        return len(timed) > 5 and timed[-1] > timed[0] + SECONDS

    def step_ms(self) -> list[float]:
        return [(b - a) * 1e3 for a, b in itertools.pairwise(self._ends[self._warm_up :])]


def joined_features(w: Workload) -> tuple[dict, list, list[dict]]:
    """The model's inputs, its pooled rows, and the batches. Likewise the next three."""
    import keras

    import tf_embag

    layer = tf_embag.layers.EmbeddingBagCollection(embag_tables(w), concatenate=True)
    ids = keras.Input((len(w.rows), None), dtype="int64", ragged=True, name="ids")
    batches = [{"ids": layer.join(ragged_ids(w, batch))} for batch in w.batches(BATCHES)]
    return {"ids": ids}, [layer(ids)], batches


def named_features(w: Workload) -> tuple[dict, list, list[dict]]:
    import tf_embag

    inputs, batches = inputs_by_name(w)
    pooled = tf_embag.layers.EmbeddingBagCollection(embag_tables(w), concatenate=True)(inputs)
    return inputs, [pooled], batches


def keras_features(w: Workload) -> tuple[dict, list, list[dict]]:
    import keras

    if w.ragged:
        raise SystemExit("Keras's Embedding needs full bags: choose criteo or dlrm.")
    inputs, batches = inputs_by_name(w)
    pooled = [
        keras.ops.sum(keras.layers.Embedding(rows, w.dim)(ids), 1)
        for rows, ids in zip(w.rows, inputs.values(), strict=True)
    ]
    return inputs, pooled, batches


def no_features(w: Workload) -> tuple[dict, list, list[dict]]:
    import keras

    width = w.dim * len(w.rows)
    rows = keras.Input((width,), name="rows")
    batch = {"rows": np.random.default_rng(0).random((w.batch, width), np.float32)}
    return {"rows": rows}, [rows], [batch] * BATCHES


def inputs_by_name(w: Workload) -> tuple[dict, list[dict]]:
    import keras

    inputs = {
        name: keras.Input((None if w.ragged else size,), dtype="int64", ragged=w.ragged, name=name)
        for name, size in zip(w.names, w.bag_sizes, strict=True)
    }
    batches = [
        {name: ids if w.ragged else ids.to_tensor() for name, ids in ragged_ids(w, batch).items()}
        for batch in w.batches(BATCHES)
    ]
    return inputs, batches


def ranking_model(w: Workload, inputs: dict, pooled: list, plain: bool = False) -> Any:
    import keras

    import tf_embag

    numbers = keras.Input((NUMBERS,), name="numbers")
    bottom = keras.layers.Dense(w.dim, "relu")(numbers)
    top = keras.layers.Dense(HIDDEN, "relu")(keras.layers.concatenate([bottom, *pooled]))
    kind = keras.Model if plain else tf_embag.Model
    return kind(inputs | {"numbers": numbers}, keras.layers.Dense(1, "sigmoid")(top))


def in_memory(w: Workload, batches: list[dict]) -> Any:
    """A dataset of the batches, with numbers and labels."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    numbers = {"numbers": random.random((w.batch, NUMBERS), np.float32)}
    labels = random.integers(0, 2, (w.batch, 1)).astype(np.float32)
    parts = [tf.data.Dataset.from_tensors((batch | numbers, labels)) for batch in batches]
    return tf.data.Dataset.from_tensor_slices(parts).flat_map(lambda part: part).cache()


def fit(model: Any, data: Any, stock: bool = False) -> list[float]:
    """The milliseconds of each timed step."""
    import keras

    import tf_embag

    optimizers = keras.optimizers if stock else tf_embag.optimizers
    model.compile(optimizers.Adagrad(LEARNING_RATE), "binary_crossentropy")
    clock = Clock(2 if stock else BATCHES)  # a stock step takes seconds

    # Not a LambdaCallback, which Keras may call from another thread, some time after the step.
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.model.stop_training = clock.done_after_step()

    model.fit(data.repeat(), steps_per_epoch=10**6, shuffle=False, verbose=0, callbacks=[Stop()])
    return clock.step_ms()


def from_memory(features: Any, w: Workload, plain: bool = False) -> float:
    inputs, pooled, batches = features(w)
    model = ranking_model(w, inputs, pooled, plain)
    return statistics.median(fit(model, in_memory(w, batches), features is keras_features))


def pytorch_loop(w: Workload) -> float:
    import torch
    from torch import nn

    bags = fbgemm_tables(w, "adagrad")
    bottom = nn.Sequential(nn.Linear(NUMBERS, w.dim), nn.ReLU())
    width = w.dim * (len(w.rows) + 1)
    top = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))
    optimizer = torch.optim.Adagrad([*bottom.parameters(), *top.parameters()], LEARNING_RATE)
    numbers, labels = torch.rand(w.batch, NUMBERS), torch.randint(0, 2, (w.batch, 1)).float()
    clock = Clock()
    for ids in itertools.cycle(map(fbgemm_ids, w.batches(BATCHES))):
        logits = top(torch.cat([bottom(numbers), bags(*ids)], 1))
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
        if clock.done_after_step():
            break
    return statistics.median(clock.step_ms())


RUNNERS = {
    "named": partial(from_memory, named_features),
    "joined": partial(from_memory, joined_features),
    "plain": partial(from_memory, named_features, plain=True),
    "fbgemm": pytorch_loop,
    "dense": partial(from_memory, no_features),
    "keras": partial(from_memory, keras_features, plain=True),
}


def race(workload: str, runners: list[str], rounds: int) -> dict[str, float]:
    """Each runner's milliseconds for a step, as the median of the rounds."""
    return take_turns([__file__, "--one", workload], runners, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", default=",".join(RANKING))
    parser.add_argument("--runners", default=",".join(USUAL))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(RUNNERS[args.one[1]](WORKLOADS[args.one[0]]))
        return
    runners = args.runners.split(",")
    if not set(runners) <= set(RUNNERS):
        parser.error(f"the runners are {', '.join(RUNNERS)}")
    for workload in args.workloads.split(","):
        report("fit", workload, race(workload, runners, args.rounds), args.json)


if __name__ == "__main__":
    main()
