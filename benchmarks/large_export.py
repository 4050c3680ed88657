"""Times writing, loading and asking an export of many tables with raw string keys."""

import argparse
import pathlib
import statistics
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import tf_embag

REQUESTS = 200


def build_model(count: int, ragged: bool) -> keras.Model:
    names = [f"feature{i}" for i in range(count)]
    shape = (None,) if ragged else ()
    inputs = {name: keras.Input(shape, dtype="string", ragged=ragged, name=name) for name in names}
    tables = {name: tf_embag.Table(name, 10_000, 16, keys=tf_embag.Keys()) for name in names}
    bags = tf_embag.layers.EmbeddingBagCollection(tables, concatenate=True)
    bags(dict.fromkeys(names, tf.strings.as_string(tf.range(5_000))), training=True)
    score = keras.layers.Dense(1)(keras.layers.Dense(64, "relu")(bags(inputs)))
    return keras.Model(inputs, {"score": score})


def measure(model: keras.Model, folder: pathlib.Path, portable: bool) -> tuple[list[float], float]:
    """The seconds to write, to load and answer once, and to answer one row; and that answer."""
    start = time.perf_counter()
    tf_embag.export(model, folder, portable=portable)
    written = time.perf_counter()
    serve = tf.saved_model.load(str(folder)).signatures["serving_default"]
    request = {
        name: tf.constant([0, 1], tf.int64) if spec.dtype == tf.int64 else tf.constant([str(i)])
        for i, (name, spec) in enumerate(sorted(serve.structured_input_signature[1].items()))
    }
    answer = serve(**request)["score"].numpy().item()
    loaded, times = time.perf_counter(), []
    for _ in range(REQUESTS):
        before = time.perf_counter()
        serve(**request)["score"].numpy()
        times.append(time.perf_counter() - before)
    return [written - start, loaded - written, statistics.median(times)], answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=80)
    parser.add_argument("--ragged", action="store_true", help="a list of keys for each example")
    args = parser.parse_args()
    model = build_model(args.tables, args.ragged)
    with tempfile.TemporaryDirectory() as folder:
        native, expected = measure(model, pathlib.Path(folder, "native"), portable=False)
        portable, answer = measure(model, pathlib.Path(folder, "portable"), portable=True)
    np.testing.assert_allclose(answer, expected, atol=1e-5)
    print(
        "| Export | Writing, s | Loading and a first answer, s | One row, ms |\n|---|---|---|---|"
    )
    for name, (write, load, ask) in {"Native": native, "Portable": portable}.items():
        print(f"| {name} | {write:.1f} | {load:.1f} | {ask * 1e3:.2f} |")
    print("| Ratio |", *(f"{b / a:.2f} |" for a, b in zip(native, portable, strict=True)))


if __name__ == "__main__":
    main()
