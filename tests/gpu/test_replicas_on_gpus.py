"""Mirrored copies of a table stay identical, although GPUs add in no fixed order."""

import numpy as np
import pytest
import tensorflow as tf
from batches import assert_close, assert_same_bits, random_table
from simulated_gpu import needs_gpus

import tf_embag


def trainer(**settings):
    layer = tf_embag.layers.EmbeddingBag.from_pretrained(random_table(20, 8), freeze=False)
    optimizer = tf_embag.optimizers.Adagrad(0.5, **settings)
    optimizer.build([layer.embeddings])

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(layer(ids, training=True)))
        optimizer.apply([tape.gradient(loss, layer.embeddings)])

    return layer.embeddings.value, step


@needs_gpus(2)
@pytest.mark.parametrize("settings", [{}, {"gradient_accumulation_steps": 2}], ids=str)
def test_three_replicas_keep_the_same_bits(settings):
    # Two terms have the same sum in either order, so it takes a third replica to show a drift.
    devices = ["GPU:0", "GPU:1", "CPU:0"]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        table, step = trainer(**settings)
    alone, step_alone = trainer(**settings)

    @tf.function(input_signature=[[tf.TensorSpec([None, 6], tf.int64)] * 3])
    def run(shares):
        share = strategy.experimental_distribute_values_from_function(
            lambda context: shares[context.replica_id_in_sync_group]
        )
        strategy.run(step, (share,))

    for sizes in [(9, 7, 8), (5, 0, 6), (0, 0, 0), (8, 8, 8)]:
        shares = [np.random.randint(20, size=(size, 6)) for size in sizes]
        run(shares)
        step_alone(np.concatenate(shares))
    first, second, _ = table.values
    assert_same_bits(first.numpy(), second.numpy())
    assert_close(first.numpy(), alone.numpy())
