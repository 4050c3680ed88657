"""Tests that each of two MultiWorkerMirroredStrategy workers runs. test_clusters.py starts them."""

import dataclasses

import pytest
import tensorflow as tf
from batches import assert_same_bits
from scenarios import CASES, Case, Job

import tf_embag

STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()  # must come before TensorFlow's first op


def check(case):
    if case.dtype == "bfloat16":  # TensorFlow cannot send a new bfloat16 variable to the workers
        case = dataclasses.replace(case, dtype="float16")
    job = Job(case, STRATEGY.scope()).train_on_replicas(STRATEGY)
    job.assert_matches(Job(case).train_alone())
    mine = tf.concat([list(variable.numpy().tobytes()) for variable in job.state()], 0)
    values = STRATEGY.experimental_distribute_values_from_function(lambda _: mine[None])
    assert_same_bits(*STRATEGY.gather(values, axis=0).numpy())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_workers_agree_and_reach_one_devices_weights(case):
    check(case)


def test_the_portable_backend_does_too():
    with tf_embag.backend("portable"):
        check(CASES[0])


def test_each_worker_keeps_one_copy_of_a_host_table():
    check(Case(options={"placement": "host", "max_norm": 1.0}))
    with STRATEGY.scope():  # unseeded, so the workers agree only if the first one's rows go to all
        layer = tf_embag.layers.EmbeddingBag(10, 2, placement="host", keys=tf_embag.Keys())
        layer.build()
    mine = tf.constant(layer.embeddings.numpy())
    values = STRATEGY.experimental_distribute_values_from_function(lambda _: mine[None])
    assert_same_bits(*STRATEGY.gather(values, axis=0).numpy())
