"""Times one request to a loaded SavedModel, beside the same model in stock TensorFlow.

The model pools four ragged features and ends in two dense layers. The stock one uses
`tf.nn.embedding_lookup_sparse` on its fast path, and does not check its row splits.
"""

import argparse
import pathlib
import tempfile
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_embag

FEATURES = ("clicked", "bought", "searched", "viewed")
WIDTH, MEAN_BAG = 64, 20
WARM_UP = 20


def build_model(rows: int) -> keras.Model:
    inputs = {name: keras.Input([None], dtype="int64", ragged=True, name=name) for name in FEATURES}
    tables = {name: tf_embag.Table(name, rows, WIDTH) for name in FEATURES}
    pooled = tf_embag.layers.EmbeddingBagCollection(tables, name="bags")(inputs)
    head = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(1)], name="score")
    return keras.Model(inputs, head(keras.ops.concatenate([pooled[n] for n in FEATURES], 1)))


def save_stock(model: keras.Model, path: pathlib.Path) -> None:
    module, head = tf.Module(), model.get_layer("score")
    module.tables = {n: tf.Variable(t) for n, t in model.get_layer("bags").get_tables().items()}
    module.head = [weight.value for weight in head.weights]

    def pool(name: str, values: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        ids = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        return tf.nn.embedding_lookup_sparse(
            module.tables[name], ids, None, "mean", allow_fast_lookup=True
        )

    @tf.function
    def serve(**request: tf.Tensor) -> dict[str, tf.Tensor]:
        pooled = [pool(n, request[f"{n}_values"], request[f"{n}_row_splits"]) for n in FEATURES]
        return {"score": head(tf.concat(pooled, 1))}

    specs = {name: tf.TensorSpec([None], tf.int64, name) for name in requests(1, 1, 1)[0]}
    tf.saved_model.save(module, str(path), serve.get_concrete_function(**specs))


def load_runners(rows: int, folder: pathlib.Path) -> dict[str, Any]:
    model = build_model(rows)
    save_stock(model, folder / "stock")
    tf_embag.export(model, folder / "portable", portable=True)
    with tf_embag.backend("native"):
        tf_embag.export(model, folder / "native")
        model.get_layer("bags").quantize("int8")
        tf_embag.export(model, folder / "native int8")
    return {
        name: tf.saved_model.load(str(folder / name)).signatures["serving_default"]
        for name in ("stock", "native", "native int8", "portable")
    }


def requests(count: int, batch: int, rows: int) -> list[dict[str, tf.Tensor]]:
    """No bag is empty, since the stock lookup drops empty bags at the end of a batch."""
    random = np.random.default_rng(0)
    made: list[dict[str, tf.Tensor]] = [{} for _ in range(count)]
    for request in made:
        for name in FEATURES:
            splits = np.cumsum([0, *random.integers(1, 2 * MEAN_BAG, batch)])
            request[f"{name}_values"] = tf.constant(random.integers(0, rows, splits[-1]))
            request[f"{name}_row_splits"] = tf.constant(splits)
    return made


def microseconds(runners: dict[str, Any], work: list[dict[str, tf.Tensor]]) -> dict[str, Any]:
    """Each request goes to every runner in a drawn order, so that noise falls on all alike."""
    random = np.random.default_rng(0)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for request in work:
        scores = {}
        for name in random.permutation(list(runners)):
            start = time.perf_counter()
            scores[name] = runners[name](**request)["score"].numpy()
            times[name].append((time.perf_counter() - start) * 1e6)
        for name, score in scores.items():
            np.testing.assert_allclose(
                score, scores["stock"], atol=1e-3 if "int8" in name else 1e-5
            )
    return {name: np.percentile(own[WARM_UP:], [50, 99]) for name, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="in each table")
    parser.add_argument("--requests", type=int, default=2000, help="at each batch size")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        runners = load_runners(args.rows, pathlib.Path(folder))

    print("| Batch | Export | Median, µs | 99th percentile, µs | Stock's over it: median | 99th |")
    print("|---|---|---|---|---|---|")
    for batch in (1, 64):
        found = microseconds(runners, requests(WARM_UP + args.requests, batch, args.rows))
        for name, (median, tail) in found.items():
            ratios = " | ".join(f"{ratio:.2f}" for ratio in found["stock"] / found[name])
            print(f"| {batch} | {name} | {median:,.0f} | {tail:,.0f} | {ratios} |")


if __name__ == "__main__":
    main()
