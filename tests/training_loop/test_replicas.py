"""`tf_embag.Model` under `MirroredStrategy`, on two logical CPUs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import CLOSE, assert_same_run, batches, compiled, functional, run, subclassed

import tf_embag
from tf_embag.layers import EmbeddingBag
from tf_embag.training import examples

slow = pytest.mark.slow
NAMES = ["numbers", "ragged"]


@pytest.mark.parametrize("make", [functional, pytest.param(subclassed, marks=slow)])
def test_replicas_match_one_device_with_odd_batches_and_one_that_leaves_a_replica_empty(
    mirrored, make
):
    with mirrored.scope():
        model = compiled(make())
    data = batches(11, 5), batches(7, 6, seed=1)
    assert_same_run(run(model, *data), run(compiled(make()), *data))


@slow
@pytest.mark.parametrize("how", [{"steps_per_execution": 2}, {"run_eagerly": True}], ids=str)
def test_replicas_take_the_options_of_compile(mirrored, how):
    with mirrored.scope():
        model = compiled(functional(NAMES), **how)
    data = batches(9, 4, NAMES), batches(5, 2, NAMES)
    assert_same_run(run(model, *data), run(compiled(functional(NAMES)), *data))


@slow
def test_a_dataset_that_the_user_has_distributed_works_too(mirrored):
    with mirrored.scope():
        model = compiled(subclassed(NAMES))
    data = batches(9, 4, NAMES), batches(5, 4, NAMES)
    spread = map(mirrored.experimental_distribute_dataset, data)
    assert_same_run(run(model, *spread), run(compiled(subclassed(NAMES)), *data))


@slow
def test_single_batches_are_divided_too(mirrored):
    def results(model):
        ((x, y),) = batches(3, 3, NAMES)
        return model.train_on_batch(x, y), model.test_on_batch(x, y), model.predict_on_batch(x)

    with mirrored.scope():
        model = compiled(functional(NAMES))
    for ours, alone in zip(results(model), results(compiled(functional(NAMES))), strict=True):
        np.testing.assert_allclose(ours, alone, **CLOSE)


@slow
@pytest.mark.parametrize("reduction", ["sum", "sum_over_batch_size"])
def test_batch_normalization_survives_a_batch_of_one_example(mirrored, reduction):
    def trained():
        ids = keras.Input((2,), dtype="int64")
        bags = EmbeddingBag(9, 2, embeddings_initializer="ones")(ids)
        model = tf_embag.Model(ids, keras.layers.BatchNormalization()(bags) + bags)
        loss = keras.losses.MeanSquaredError(reduction)
        model.compile(
            tf_embag.optimizers.SGD(0.1), loss, metrics=[keras.metrics.TruePositives(name="hits")]
        )
        logs = model.fit(np.array([[1, 2]]), np.full((1, 2), 3.0), verbose=0).history
        return logs["hits"], model.get_weights()

    with mirrored.scope():
        logs, weights = trained()
    assert logs == [2]
    for ours, alone in zip(weights, trained()[1], strict=True):
        np.testing.assert_allclose(ours, alone, **CLOSE)


@slow
def test_a_users_own_step_and_several_outputs(mirrored):
    class Counting(tf_embag.Model):
        def train_step(self, data):
            return super().train_step(data) | {"label": tf.reduce_mean(data[1]["a"])}

    def trained():
        ids = keras.Input((None,), dtype="int64", ragged=True)
        rows = EmbeddingBag(20, 1, embeddings_initializer="ones")(ids)
        model = Counting(ids, {"a": rows, "b": rows * 2})
        model.compile(tf_embag.optimizers.SGD(0.1), {"a": "mse", "b": "mae"})
        data = batches(7, 4, ["ragged"]).map(lambda x, y: (x["ragged"], {"a": y, "b": -y}))
        logs = model.fit(data, verbose=0).history
        return {"label": logs["label"]} | model.predict(data, verbose=0)

    with mirrored.scope():
        ours = trained()
    assert_same_run(ours, trained())


def test_tensors_with_unequal_numbers_of_rows_are_an_error(mirrored):
    with mirrored.scope():
        ids, offsets = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
        model = tf_embag.Model([ids, offsets], EmbeddingBag(9, 1)(ids, offsets=offsets))
    data = tf.data.Dataset.from_tensors(((np.arange(5), np.array([0, 2])),))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)2.*rows.*5.*RaggedTensor"):
        model.predict(data, verbose=0)


@pytest.mark.parametrize(("start", "stop"), [(0, 3), (1, 2), (3, 3)])
def test_nested_and_joined_batches_are_cut_by_example(start, stop):
    nested = tf.ragged.constant([[[1], [2, 3]], [[], [4]], [[5, 6], []]])
    joined = tf.RaggedTensor.from_uniform_row_length(nested.values, 2)
    cut = examples.take((nested, joined, nested.to_sparse()), tf.constant(start), tf.constant(stop))
    assert cut[0].to_list() == cut[1].to_list() == nested[start:stop].to_list()
    assert cut[1].shape[1] == 2
    np.testing.assert_array_equal(tf.sparse.to_dense(cut[2]), nested.to_tensor()[start:stop])
