"""Tests that a coordinator of two workers and two servers runs, in this order.

test_model_clusters.py starts them. A worker is killed first, which leaves one for the rest.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import (
    CLOSE,
    assert_same_run,
    batches,
    compiled,
    counter,
    functional,
    run,
    subclassed,
)

from examples.local_cluster import LocalCluster, connect


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(workers=2, servers=2) as running:
        yield running


@pytest.fixture(scope="module")
def strategy(cluster):
    def split_tables(shape, dtype, axis=0):
        return [2 if shape[0] == 20 else 1] + [1] * (len(shape) - 1)

    return connect(cluster.spec, split_tables)


def test_two_workers_use_each_example_once_and_outlive_one_of_them(cluster, strategy):
    model, data = counter(strategy, 20), (np.arange(20), np.zeros(20))
    model.fit(*data, batch_size=1, epochs=2, verbose=0)
    np.testing.assert_array_equal(model.predict(data[0], verbose=0), np.full((20, 1), -2))

    def kill(batch, logs):
        if batch == 9 and ("worker", 1) in cluster.processes:
            cluster.kill("worker", 1)

    killer = keras.callbacks.LambdaCallback(on_train_batch_end=kill)
    model.fit(*data, batch_size=1, epochs=2, validation_data=data, callbacks=[killer], verbose=0)
    uses = -model.predict(data[0], verbose=0)
    assert uses.min() == 4 and uses.sum() <= 4 * 20 + 1  # the step that was cut short runs again


@pytest.mark.parametrize("make", [functional, subclassed])
def test_one_worker_reaches_one_devices_weights(strategy, make, tmp_path):
    data, alone = (batches(11, 5), batches(7, 6, seed=1)), compiled(make())
    with strategy.scope():
        model = compiled(make())
    if make is subclassed:
        model.predict(data[0], verbose=0), alone.predict(data[0], verbose=0)
    bags, alone_bags = (
        next(x for x in one.layers if hasattr(x, "get_tables")) for one in (model, alone)
    )
    assert len(bags.embeddings["ragged"].variables) == 2
    indexed = {name: x for name, x in alone_bags.get_tables().items() if name != "word"}
    bags.set_tables(indexed)  # a seed gives other values to shards
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True)
    assert_same_run(run(model, *data, callbacks=[saver]), run(alone, *data))
    for name in indexed:
        np.testing.assert_allclose(bags.get_tables()[name], alone_bags.get_tables()[name], **CLOSE)
    assert (tmp_path / "last.weights.h5").exists()


def test_a_bad_id_ends_fit_with_its_error_and_the_next_fit_works(strategy):
    model = counter(strategy, 20)
    with pytest.raises(tf.errors.InvalidArgumentError, match="77"):
        model.fit(np.array([1, 77, 2, 3]), np.zeros(4), batch_size=1, shuffle=False, verbose=0)
    model.fit(np.array([9]), np.zeros(1), verbose=0)
    assert model.predict(np.array([9]), verbose=0) == -1
