"""The CPU's fused update reads its columns of a concatenation's gradient without a copy."""

import numpy as np
import pytest
import tensorflow as tf
from batches import assert_same_bits, bag_layer, ragged, random_table
from local_shards import splitting_tables

from tf_embag import Table, optimizers
from tf_embag.layers import EmbeddingBagCollection


@pytest.mark.native
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("width", [3, 400], ids=["hashed", "sorted"])
def test_only_a_concatenation_of_columns_is_read_in_place(width, axis):
    ids = {name: ragged([[1, 2, 2], [], [5, 0] * 9]) for name in ("sum", "mean", "max")}
    beside = tf.ones([3, 2] if axis else [2, 3 * width])
    results = []
    for run in (lambda step: step, tf.function):
        tables = {n: Table(n, 6, width, combiner=n) for n in ids}
        layer = EmbeddingBagCollection(tables, concatenate=True)
        layer.set_tables(dict.fromkeys(ids, random_table(6, width)))
        optimizer = optimizers.Adagrad(0.1)
        optimizer.build(layer.trainable_weights)

        def step(layer=layer, optimizer=optimizer):
            with tf.GradientTape() as tape:
                whole = tf.concat([beside, layer(ids), beside], axis)
                loss = tf.reduce_sum(whole * random_table(*whole.shape))
            optimizer.apply(tape.gradient(loss, layer.trainable_weights))

        run(step)()
        results.append(layer.get_tables())
    graph = tf.function(step).get_concrete_function().graph
    (update,) = (op for op in graph.get_operations() if op.type == "EmbagDirectUpdate")
    assert ("Slice" in {tensor.op.type for tensor in update.inputs}) == (axis == 0)
    for name in ids:
        assert not np.array_equal(results[0][name], random_table(6, width))
        assert_same_bits(results[0][name], results[1][name])


@pytest.mark.native
def test_a_shard_is_sent_only_the_gradient_of_its_own_bags():
    with splitting_tables(3):
        layer = bag_layer(random_table(6, 7), combiner="sum")
    optimizer = optimizers.SGD(0.1)
    optimizer.build(layer.trainable_weights)

    @tf.function
    def matrices_that_updates_read():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ragged([[0, 2, 4], [1, 3], [0]])) ** 2)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights))
        ops = tf.compat.v1.get_default_graph().get_operations()
        inputs = [one for op in ops if op.type == "EmbagDirectUpdate" for one in op.inputs]
        return [one for one in inputs if one.dtype == tf.float32 and one.shape.rank == 2]

    assert sorted(len(one) for one in matrices_that_updates_read()) == [1, 2, 3]
