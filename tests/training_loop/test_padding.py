"""With `jit_compile=True`, `tf_embag.Model` pads ragged and sparse inputs itself."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import NUMERIC, assert_same_run, batches, compiled, functional, run

import tf_embag
from tf_embag import Feature, Table
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection
from tf_embag.training import padding
from tf_embag.training.steps import Steps

slow = pytest.mark.slow
START = keras.initializers.RandomUniform(seed=0)


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch, request):
    """If the padded step could not be traced, Keras's own would silently run in its place."""
    by_keras, transforms = Steps._run_by_keras, "the_filler" in request.node.name

    def checked(steps, data):
        assert not steps.uses_xla or (transforms and not padding._TRUSTS_DYNAMIC_SIZES)
        return by_keras(steps, data)

    monkeypatch.setattr(Steps, "_run_by_keras", checked)


def growing(count, form=lambda ids: ids):
    """Batches of 4 bags, each with more ids than the one before."""

    def batch(i):
        lengths = tf.stack([i, 0, 20 * i, 1])
        ids = tf.RaggedTensor.from_row_lengths(tf.range(21 * i + 1) % 9, lengths)
        return form(ids), tf.ones([4, 1])

    return tf.data.Dataset.range(count).map(batch)


@slow
def test_a_compiled_model_matches_one_that_is_not():
    data = batches(11, 4, NUMERIC), batches(6, 3, NUMERIC, seed=1)
    runs = [run(compiled(functional(NUMERIC), jit_compile=xla), *data) for xla in (True, False)]
    assert_same_run(*runs)


def train_on_forty_batches():
    def trained(xla):
        inputs = [keras.Input((None,), dtype="int64", **{x: True}) for x in ("ragged", "sparse")]
        bag = EmbeddingBag(9, 1, embeddings_initializer=START)
        model = tf_embag.Model(inputs, bag(inputs[0]) + bag(inputs[1]))
        data = growing(40, lambda ids: (ids, ids.to_sparse()))
        compiled(model, jit_compile=xla).fit(data, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_allclose(trained(True), trained(False), rtol=1e-3)


@slow
def test_forty_batches_of_different_sizes_compile_at_most_five_times(tmp_path):
    here = Path(__file__).parent
    settings = {
        "XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text",
        "PYTHONPATH": os.pathsep.join(map(str, [here, here.parent, here.parent.parent])),
    }
    script = "import test_padding; test_padding.train_on_forty_batches()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
    assert 1 <= len(list(tmp_path.glob("*before_optimizations.txt"))) <= 5


@slow
def test_no_op_of_the_model_sees_the_filler():
    class Shifting(tf_embag.Model):
        def __init__(self):
            super().__init__()
            table = Table("t", 9, 1, embeddings_initializer=START)
            features = {"moved": table, "some": Feature(table, max_length=30)}
            self.bags = EmbeddingBagCollection(features, concatenate=True)

        def call(self, ids):
            rows = self.bags({"moved": ids.with_values((ids.values + 1) % 9), "some": ids})
            counts = ids.row_lengths()[:, None] + tf.size(ids.values, tf.int64)
            return tf.concat([rows, tf.cast(counts, tf.float32)], 1)

    models = [compiled(Shifting(), jit_compile=xla) for xla in (True, False)]
    np.testing.assert_allclose(*(one.predict(growing(3), verbose=0) for one in models), atol=1e-6)


@slow
def test_joined_batches_and_weights_are_padded_too():
    def trained(xla):
        ids = keras.Input((2, None), dtype="int64", ragged=True)
        weights = keras.Input((2, None), ragged=True)
        table = Table("t", 9, 1, embeddings_initializer=START)
        bags = EmbeddingBagCollection({"a": table, "b": table}, concatenate=True)
        model = compiled(tf_embag.Model([ids, weights], bags(ids, weights)), jit_compile=xla)
        for flat, _ in growing(3):
            joined = tf.RaggedTensor.from_uniform_row_length(flat, 2)
            model.train_on_batch([joined, tf.cast(joined, tf.float32) + 1], np.ones((2, 2)))
        return model.get_weights()[0]

    np.testing.assert_allclose(trained(True), trained(False), rtol=1e-4)


@slow
@pytest.mark.parametrize("examples", [None, 3], ids=["whole", "short"])
@pytest.mark.parametrize("form", ["ragged", "sparse"])
def test_xla_reads_padded_ids_in_every_way_also_in_a_tpus_short_batch(form, examples):
    if examples and not padding._TRUSTS_DYNAMIC_SIZES:
        pytest.skip(
            "This TensorFlow's XLA gets dynamic sizes wrong on a CPU, which never uses them."
        )
    table = Table("t", 20, 2, embeddings_initializer=START)
    layer = EmbeddingBagCollection(
        {
            "max": Feature(table, combiner="max"),
            "last": Feature(table, combiner=None, max_length=2, keep="last"),
            "placed": Feature(table, combiner="sqrtn", max_length=2, position_weights=True),
        }
    )
    ids = tf.ragged.constant([[4, 5, 6], [], [7, 4]], tf.int64)
    ids = ids.to_sparse() if form == "sparse" else ids

    def results(ids):
        with tf.GradientTape() as tape:
            outputs = layer(dict.fromkeys(layer.features, ids))
            loss = sum(tf.reduce_sum(output**2) for output in outputs.values())
        return outputs, list(
            map(tf.convert_to_tensor, tape.gradient(loss, layer.trainable_weights))
        )

    expected = results(ids)
    (pieces,), restore = padding.pad(ids, [9, 9])
    if examples:  # as TPUStrategy pads the one piece that has a size of its own
        pieces = [x if isinstance(x, tuple) else (tf.pad(x, [[0, 2]]), tf.size(x)) for x in pieces]
    ours = tf.function(lambda x: results(restore([x])), jit_compile=True, autograph=False)(pieces)
    for one, other in zip(tf.nest.flatten(ours), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)


@slow
def test_an_output_with_a_row_for_each_id_has_none_for_the_filler():
    def predicted(xla):
        ids = keras.Input((None,), dtype="int64", ragged=True)
        bag = EmbeddingBag(9, 1, combiner=None, embeddings_initializer=START)
        model = compiled(tf_embag.Model(ids, bag(ids)), jit_compile=xla)
        return model.predict(growing(2), verbose=0).to_list()

    assert predicted(True) == predicted(False)


def test_many_features_grow_together_and_one_huge_batch_does_not_slow_the_rest():
    capacities, random = padding.Capacities(), np.random.default_rng(0)
    usual = random.integers(1, 50_000, 100)
    sizes = [random.poisson(usual) for _ in range(200)]
    sizes[100] = usual * 50
    chosen = [capacities.fitting(one) for one in sizes]
    assert all((one <= room).all() for one, room in zip(sizes, chosen, strict=True))
    assert len(set(chosen)) == 2 and sum(chosen[-1]) < 1.3 * usual.sum()
