"""`summary` says how large each table is and what a step does with it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from local_shards import splitting_tables

import tf_embag
from tf_embag import Keys, Table, summary
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection
from tf_embag.optimizers import SGD, Adam, RowwiseAdagrad, Split

pytestmark = pytest.mark.native


def model_of(optimizer, use=lambda bag, ids: bag(ids), shards=1, **options):
    with splitting_tables(shards):
        (bag := EmbeddingBag(6, 2, name="t", **options)).build()
    ids = keras.Input([2], dtype="int64")
    model = keras.Model(ids, use(bag, ids))
    model.compile(optimizer, "mse")
    return model


def update_of(model):
    facts = summary(model)["t"]
    return facts["update"], facts["reason"]


def step(model):
    model.train_on_batch(np.array([[1, 2]]), np.ones((1, model.output.shape[1])))
    return model


def test_the_sizes_are_those_of_the_arrays():
    tables = {
        "a": Table("a", 1000, 8),
        "b": Table("b", 100, 4, keys=Keys(), dtype="float16"),
        "c": Table("c", 10, 4, trainable=False),
    }
    inputs = {name: keras.Input([], dtype="int64", name=name) for name in tables}
    model = keras.Model(inputs, (layer := EmbeddingBagCollection(tables))(inputs))
    model.compile(Split({"a": Adam(), "b": RowwiseAdagrad()}, "sgd"))
    facts = summary(model)
    assert facts["a"] == {
        "rows": 1000,
        "width": 8,
        "dtype": "float32",
        "value_bytes": 32_000,
        "state_bytes": 64_000,
        "key_bytes": 0,
        "device": "CPU:0",
        "backend": "native",
        "update": "fused",
        "reason": None,
    }
    assert (facts["b"]["value_bytes"], facts["b"]["state_bytes"]) == (800, 400)
    assert facts["b"]["key_bytes"] > 100 * 36
    lines = str(facts).splitlines()
    assert lines[1].split() == "a 1,000 8 float32 32.0 kB 64.0 kB 0 B CPU:0 native fused".split()  # noqa: SIM905
    assert lines[-1] == "c: it is not trainable."
    layer.quantize("int8")
    packed = summary(model)["a"]
    assert (packed["dtype"], packed["value_bytes"], packed["update"]) == ("int8", 16_000, "frozen")


@pytest.mark.parametrize(
    ("make", "options", "update", "word"),
    [
        (SGD, {}, "fused", None),
        (lambda: SGD(row_l2=0.1), {"keys": Keys()}, "fused", None),
        (SGD, {"shards": 2}, "fused", None),
        (lambda: SGD(clipnorm=1.0), {}, "sparse", "clipping"),
        (keras.optimizers.SGD, {}, "sparse", "tf_embag.optimizers"),
        (keras.optimizers.Adam, {}, "dense", "Keras's own Adam"),
        (SGD, {"embeddings_regularizer": "l2"}, "dense", "row_l2"),
    ],
)
def test_the_settings_foretell_what_a_step_then_does(make, options, update, word):
    before = update_of(model := model_of(make(), **options))
    assert update_of(step(model)) == before
    assert before[0] == update
    assert before[1] is None if word is None else word in before[1]


class Tied(keras.Layer):
    def __init__(self, bag):
        super().__init__()
        self.bag = bag

    def call(self, ids):
        return tf.matmul(self.bag(ids), self.bag.embeddings, transpose_b=True)


@pytest.mark.parametrize(
    ("use", "update", "word"),
    [
        (lambda bag, ids: bag(ids) + bag(ids + 1), "sparse", "twice"),
        (lambda bag, ids: Tied(bag)(ids), "dense", "product"),
    ],
)
def test_a_step_shows_what_the_settings_cannot(use, update, word):
    seen = update_of(step(model_of(SGD(), use)))
    assert seen[0] == update
    assert word in seen[1]


def test_the_portable_backend_is_named():
    with tf_embag.backend("portable"):
        facts = summary(step(model_of(SGD())))["t"]
    assert (facts["backend"], facts["update"]) == ("portable", "sparse")


def test_a_loop_of_ones_own_needs_no_compile():
    (layer := EmbeddingBag(6, 2, name="t")).build()
    assert update_of(layer)[0] == "frozen"
    with tf.GradientTape() as tape:
        loss = layer(tf.constant([[1]]))
    (optimizer := Adam()).apply(tape.gradient(loss, layer.weights), layer.weights)
    assert "eagerly" in update_of(layer)[1]
    assert summary(layer, optimizer)["t"]["state_bytes"] == 96
