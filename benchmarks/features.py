"""Times a whole step of fit.py's model with each kind of feature, beside one that sums row numbers.

The models take turns, a few steps at a time, in one process.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from typing import Any

import keras
import tensorflow as tf
from fit import BATCHES, in_memory, inputs_by_name, ranking_model
from runners import LEARNING_RATE
from workloads import WORKLOADS, Workload

import tf_embag

PLACES = 4
# For each kind: the options of its tables, and of its features.
KINDS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "sum": ({}, {"combiner": "sum"}),
    "mean": ({}, {"combiner": "mean"}),
    "hashed strings": ({"keys": "hash"}, {}),
    "strings with Keys": ({"keys": tf_embag.Keys()}, {}),
    "position weights": ({}, {"max_length": PLACES, "position_weights": True}),
    "sequences": ({}, {"combiner": None, "max_length": PLACES}),
}


def trainer(w: Workload, kind: str) -> Any:
    """A function that trains for an epoch of BATCHES steps."""
    of_table, of_feature = KINDS[kind]
    inputs, batches = inputs_by_name(w)
    if "keys" in of_table:
        inputs = {
            name: keras.Input(one.shape[1:], dtype="string", ragged=w.ragged, name=name)
            for name, one in inputs.items()
        }
        batches = [{name: as_text(ids) for name, ids in one.items()} for one in batches]
    features = {
        name: tf_embag.Feature(tf_embag.Table(name, rows, w.dim, **of_table), **of_feature)
        for name, rows in zip(w.names, w.rows, strict=True)
    }
    layer = tf_embag.layers.EmbeddingBagCollection(features, concatenate=kind != "sequences")
    pooled = layer(inputs)
    if kind == "sequences":  # the network reads each one's first place, and so stays the same
        model = ranking_model(w, inputs, [rows[:, 0] for rows in pooled.values()])
    else:
        model = ranking_model(w, inputs, [pooled])
    model.compile(tf_embag.optimizers.Adagrad(LEARNING_RATE), "binary_crossentropy")
    data = in_memory(w, batches).repeat()
    ends: list[float] = []

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            ends.append(time.perf_counter())

    def step_ms() -> float:
        ends.clear()
        model.fit(data, steps_per_epoch=2 * BATCHES, shuffle=False, verbose=0, callbacks=[Clock()])
        return statistics.median(b - a for a, b in itertools.pairwise(ends)) * 1e3

    step_ms()  # traces the step, and admits the keys
    return step_ms


def as_text(ids: Any) -> Any:
    """Eight digits for each id."""
    return tf.ragged.map_flat_values(tf.strings.as_string, ids, width=8, fill="0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default="criteo,many")
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    kinds = args.kinds.split(",")
    print(f"| Workload | {kinds[0]}, ms | {' | '.join(kinds[1:])} |\n{'|---' * (len(kinds) + 1)}|")
    for name in args.workloads.split(","):
        trainers = [trainer(WORKLOADS[name], kind) for kind in kinds]
        rounds = [[step_ms() for step_ms in trainers] for _ in range(args.rounds)]
        ratios = [statistics.median(own[i] / own[0] for own in rounds) for i in range(len(kinds))]
        cells = [statistics.median(own[0] for own in rounds), *ratios[1:]]
        print(f"| `{name}` |", *(f"{cell:.2f} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
