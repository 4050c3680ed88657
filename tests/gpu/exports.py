"""Exports of every kind, written on one kind of machine for the other to answer.

    python exports.py FOLDER OTHER_FOLDER

answers the exports in OTHER_FOLDER, and writes those of its own machine to FOLDER.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_embag
from tf_embag.layers import EmbeddingBag, Tokenizer

ROWS, WIDTH = 20_000, 8
IDS, WORDS = [[3, 7], [9, 3]], [["a", "b"], ["c", "a"]]


def _quantized(layer):
    layer(tf.constant(WORDS), training=True)
    layer.quantize("int8")
    return layer


def bag(**options):
    return EmbeddingBag(ROWS, WIDTH, name="items", **options)


# For each kind of model: a request, and the layers before a dense one.
KINDS = {
    "ids": (IDS, lambda: [bag()]),
    "keys": (IDS, lambda: [bag(keys=tf_embag.Keys())]),
    "quantized_keys": (WORDS, lambda: [_quantized(bag(keys=tf_embag.Keys()))]),
    "host": (IDS, lambda: [bag(placement="host")]),
    "hashed": (WORDS, lambda: [bag(keys="hash")]),
    "tokenizer": (["a b", "b"], lambda: [Tokenizer(["a", "b"]), bag()]),
    "string_lookup": (WORDS, lambda: [keras.layers.StringLookup(vocabulary=["a", "b"]), bag()]),
}
NAMES = [f"{kind}-{backend}" for kind in KINDS for backend in ("default", "portable")]


def request_for(name):
    request = tf.constant(KINDS[name.partition("-")[0]][0])
    return tf.cast(request, tf.int64) if request.dtype.is_integer else request


def write(folder):
    """Writes each export, and beside it the answer of its Keras model."""
    for kind, (_, layers) in KINDS.items():
        request = request_for(kind)
        rows = inputs = keras.Input(request.shape[1:], dtype=request.dtype.name, name="x")
        for layer in [*layers(), keras.layers.Dense(2, name="score")]:
            rows = layer(rows)
        model = keras.Model(inputs, rows)
        model(request, training=True)
        for backend in ("default", "portable"):
            path = Path(folder, f"{kind}-{backend}")
            tf_embag.export(model, path, portable=backend == "portable")
            np.save(path / "expected.npy", model(request))


def answer_in_python(path):
    serve = tf.saved_model.load(str(path)).signatures["serving_default"]
    return serve(x=request_for(path.name))["score"].numpy()


def answer_in_a_session(path):
    """As the C and C++ APIs do, which know nothing of our Python."""
    request = request_for(path.name).numpy()
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(path))
        signature = graph.signature_def["serving_default"]
        return session.run(signature.outputs["score"].name, {signature.inputs["x"].name: request})


LOADERS = {"python": answer_in_python, "session": answer_in_a_session}

if __name__ == "__main__":
    own, other = map(Path, sys.argv[1:])
    write(own)
    answers = {}
    for name in NAMES:
        for loader, answer in LOADERS.items():
            try:
                answers[f"{name} {loader}"] = answer(other / name).tolist()
            except (tf.errors.OpError, ValueError) as error:
                answers[f"{name} {loader}"] = str(error)
    (own / "answers.json").write_text(json.dumps(answers))
