"""What the coordinator of two workers and two servers runs. test_keyed_clusters.py starts it."""

import json
import os

import numpy as np
import tensorflow as tf
from keyed_scenario import KEYS, SPEC, STEPS, KeyedJob, shares_of
from local_shards import splitting_tables

import tf_embag
from examples.local_cluster import connect

STRATEGY = connect(
    json.loads(os.environ["CLUSTER"]), lambda shape, dtype: [2 if shape[0] > 20 else 1]
)
COORDINATOR = tf.distribute.experimental.coordinator.ClusterCoordinator(STRATEGY)
COUNTING = {"min_count": 2, "oov_buckets": 3}


def train_in_order(job, steps):
    step = tf.function(lambda keys: STRATEGY.run(job.step, (keys,)), [SPEC], autograph=False)
    for number in steps:
        COORDINATOR.schedule(step, (tf.concat(shares_of(number), 0),))
        COORDINATOR.join()
    return job


def test_each_server_keeps_the_map_of_its_rows_and_any_number_restores_them(tmp_path):
    job = train_in_order(KeyedJob(99, STRATEGY.scope(), **COUNTING), STEPS[:5])
    rows = job.layer.embeddings["items"].variables
    assert len({shard.device for shard in rows}) == 2
    for shard, own in zip(job.key_map.shards, rows, strict=True):
        assert {variable.device for variable in shard.variables} == {own.device}
        assert shard.variables.entries.numpy().any()
    path = tf_embag.checkpoint(job.model).write(str(tmp_path / "two"))
    alone = KeyedJob(99, splitting_tables(3), **COUNTING)
    tf_embag.checkpoint(alone.model).read(path).assert_consumed()
    path = tf_embag.checkpoint(alone.train_alone(STEPS[5:6]).model).write(str(tmp_path / "three"))
    tf_embag.checkpoint(job.model).read(path).assert_consumed()
    train_in_order(job, STEPS[6:]).assert_matches(KeyedJob(99, **COUNTING).train_alone())
    assert job.key_map.remove(KEYS) > 0 == len(job.key_map)


def test_a_table_too_small_to_split_evicts_on_its_server():
    job = train_in_order(KeyedJob(8, STRATEGY.scope()), STEPS)
    job.assert_matches(KeyedJob(8).train_alone())


def test_no_gradient_reaches_another_keys_row_while_workers_overlap():
    """Each key's gradient is in one column of four, so any other column of its row stays zero."""
    with STRATEGY.scope():
        layer = tf_embag.layers.EmbeddingBag(
            24, 4, keys=tf_embag.Keys(), embeddings_initializer="zeros"
        )
        layer.build(None)
        optimizer = tf_embag.optimizers.SGD(1.0, momentum=0.5)
        optimizer.build(layer.trainable_weights)

    def step():
        keys = tf.random.uniform([10], 0, 200, tf.int64)
        with tf.GradientTape() as tape:
            rows = layer(keys, training=True)
            loss = -tf.reduce_sum(rows * tf.one_hot(keys % 4, 4))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights))
        return tf.reduce_sum(tf.abs(rows * (1 - tf.one_hot(keys % 4, 4))))

    run = tf.function(lambda: STRATEGY.run(step), autograph=False)
    strays = [COORDINATOR.schedule(run) for _ in range(300)]
    COORDINATOR.join()
    assert not any(COORDINATOR.fetch(strays))
    keys, stats = np.arange(200), layer.key_map.stats()
    rows = layer(keys).numpy()
    assert not (rows * (1 - np.eye(4)[keys % 4])).any()
    assert rows.any(1).sum() == stats["held"] == 24
    assert (stats["steps"], stats["admitted"] - stats["evicted"]) == (300, 24)


def test_keys_go_in_and_out_of_the_servers():
    job, other = KeyedJob(40, STRATEGY.scope()), KeyedJob(40, STRATEGY.scope())
    keys = np.arange(1000, 1040)
    vectors = np.outer(keys, np.ones(job.layer.embeddings["items"].shape[1]))
    job.key_map.assign(keys, vectors)  # every row, so the shards' bounds must move
    other.model.set_weights(job.model.get_weights())
    other.key_map.admitting = False
    found, rows = train_in_order(other, STEPS[:2]).key_map.items()
    np.testing.assert_equal((np.sort(found), rows[np.argsort(found)]), (keys, vectors))
    facts = tf_embag.summary(other.model)["items"]
    assert (facts["device"].count("/job:ps"), facts["update"]) == (2, "fused")


def test_a_quantized_table_stays_beside_its_maps(tmp_path):
    job, keys = KeyedJob(40, STRATEGY.scope()), np.arange(30)
    job.key_map.assign(keys, np.outer(keys, np.ones(job.layer.embeddings["items"].shape[1])))
    job.layer.quantize("int8")
    assert job.key_map.remove(keys[10:]) == 20
    job.model.save_weights(tmp_path / "model.weights.h5")
    (alone := KeyedJob(40)).layer.quantize("int8")
    alone.model.load_weights(tmp_path / "model.weights.h5")
    found, rows = alone.key_map.items()
    np.testing.assert_equal((np.sort(found), rows[:, 0]), (keys[:10], found))
