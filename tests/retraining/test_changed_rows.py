"""A store knows which of its rows have changed, whoever wrote them."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from local_shards import splitting_tables

import tf_embag

IDS = tf.constant([[3, 17, 3], [9, 0, 17]])
USED = [0, 3, 9, 17]


def built(**options):
    layer = tf_embag.layers.EmbeddingBag(20, 4, name="items", **options)
    layer.build()
    return layer


def watch(layer):
    reader = layer.plan().stores["items"].changes.reader()
    assert reader.take() is None
    return reader


def stepper(layer, optimizer):
    optimizer.build(layer.trainable_variables)

    def step(ids=IDS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ids, training=True) ** 2)
        optimizer.apply(tape.gradient(loss, layer.trainable_variables), layer.trainable_variables)

    return step


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("shards", [1, 3])
def test_a_step_that_was_traced_earlier_reports_its_rows(backend, shards):
    with splitting_tables(shards):
        layer = built()
    step = tf.function(stepper(layer, tf_embag.optimizers.Adagrad(0.1)), autograph=False)
    step(IDS + 1)
    reader = watch(layer)
    step(IDS)
    changed = reader.take().tolist()
    # A static shape leaves the portable backend spare groups, for which it names a shard's row 0.
    assert set(USED) <= set(changed) <= {*USED, 7, 14}
    assert reader.take().tolist() == []


@pytest.mark.slow
def test_a_step_that_xla_compiled_earlier_reports_its_rows():
    layer = built(max_norm=0.01)
    step = tf.function(stepper(layer, tf_embag.optimizers.SGD(0.1)), jit_compile=True)
    step(IDS + 1)
    reader = watch(layer)
    step(IDS)
    assert reader.take().tolist() == USED


def test_max_norm_reports_the_rows_that_it_rewrites(backend):
    layer = built(max_norm=0.01)
    tf_embag.optimizers.SGD().build(layer.weights)
    reader = watch(layer)
    layer(IDS)
    assert reader.take().tolist() == []
    layer(IDS, training=True)
    assert reader.take().tolist() == USED


def test_each_reader_sees_every_change_once(backend):
    layer = built()
    step = stepper(layer, tf_embag.optimizers.SGD(0.1))
    often, seldom = watch(layer), watch(layer)
    step()
    assert often.take().tolist() == USED
    step(tf.constant([[5]]))
    rows = often.take()
    often.put_back(rows)
    assert rows.tolist() == often.take().tolist() == [5]
    often.close()
    step(tf.constant([[6]]))
    assert seldom.take().tolist() == sorted([*USED, 5, 6])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"sparse": False}, lambda: tf_embag.optimizers.SGD(0.1)),
        ({"embeddings_constraint": "unit_norm"}, lambda: tf_embag.optimizers.SGD(0.1)),
        ({}, lambda: tf_embag.optimizers.SGD(0.1, use_ema=True)),
    ],
    ids=["dense gradient", "constraint", "moving average"],
)
def test_a_step_whose_rows_are_unknown_changes_them_all(options, optimizer, traced):
    layer = built(**options)
    step = stepper(layer, optimizer())
    step = tf.function(step, autograph=False) if traced else step
    step()
    reader = watch(layer)
    step()
    assert reader.take() is None
    assert reader.take().tolist() == []


class OwnOptimizer:
    """It writes to the variables, and never asks for their constraints."""

    def build(self, weights):
        pass

    def apply(self, gradients, weights):
        for gradient, weight in zip(gradients, weights, strict=True):
            weight.value.scatter_sub(gradient)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("other", [OwnOptimizer, keras.optimizers.SGD])
def test_another_optimizer_changes_every_row_even_between_steps_of_ours(other, traced):
    layer, wrap = built(), tf.function if traced else lambda step: step
    ours = wrap(stepper(layer, tf_embag.optimizers.SGD(0.1)))
    ours()
    reader = watch(layer)

    def alternate(theirs):
        for _ in range(2):
            for step in (ours, theirs, ours):
                step()
            assert reader.take() is None

    alternate(wrap(stepper(layer, other())))
    gc.collect()
    reader.take()
    ours()
    assert reader.take().tolist() == USED


def test_a_table_that_no_row_optimizer_has_claimed_is_changed_whole_unless_it_is_frozen():
    reader = watch(layer := built())
    assert reader.take() is None
    layer.trainable = False
    assert reader.take().tolist() == []


def test_an_assignment_in_a_traced_function_changes_every_row():
    reader = watch(layer := built(trainable=False))
    halve = tf.function(lambda: layer.embeddings.assign(layer.embeddings / 2))
    for _ in range(2):
        halve()
        assert reader.take() is None


@pytest.mark.parametrize(
    "write",
    [
        lambda layer, path: layer.set_tables(layer.get_tables()),
        lambda layer, path: layer.set_weights(layer.get_weights()),
        lambda layer, path: layer.quantize("int8"),
        lambda layer, path: (x := tf.train.Checkpoint(layer)).restore(x.save(path / "step")),
    ],
    ids=["set_tables", "set_weights", "quantize", "tf.train.Checkpoint"],
)
@pytest.mark.parametrize("shards", [1, 2])
def test_overwriting_a_table_changes_every_row(write, shards, tmp_path):
    with splitting_tables(shards):
        layer = built(trainable=False)
    reader = watch(layer)
    write(layer, tmp_path)
    assert reader.take() is None


@pytest.mark.slow
def test_a_portable_training_step_can_still_be_saved(tmp_path):
    module = tf.Module()
    module.layer = built(max_norm=0.01)
    module.clip = tf.function(lambda ids: {"out": module.layer(ids, training=True)})
    with tf_embag.backend("portable"):
        signature = module.clip.get_concrete_function(tf.TensorSpec([None, 3], tf.int32))
        tf.saved_model.save(module, tmp_path, signature)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_array_equal(loaded.clip(IDS)["out"], module.clip(IDS)["out"])
