"""One table is frozen and thawed through its variable, and regularized in any float type."""

import keras
import numpy as np
import pytest
from local_shards import splitting_tables

import tf_embag
from tf_embag import Table
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection
from tf_embag.optimizers import SGD

IDS = dict.fromkeys("ab", np.array([[1, 2]]))


def two_tables(shards=1, **options):
    tables = {"a": Table("a", 6, 2, trainable=False, **options), "b": Table("b", 6, 2, **options)}
    with splitting_tables(shards):
        (layer := EmbeddingBagCollection(tables, concatenate=True, name="bags")).build()
    inputs = {name: keras.Input([2], dtype="int64", name=name) for name in tables}
    return keras.Model(inputs, layer(inputs)), layer


def trained_tables(model, ids=IDS):
    layer = model.get_layer("bags")
    model.compile(SGD(0.5), "mse", run_eagerly=True)
    model.train_on_batch(ids, target := np.ones((1, model.output.shape[1])))
    before = layer.get_tables()
    model.train_on_batch(ids, -target)
    return [name for name, now in layer.get_tables().items() if (now != before[name]).any()]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("keys", [None, pytest.param(tf_embag.Keys(), marks=pytest.mark.native)])
def test_one_table_is_thawed_and_another_frozen_also_after_loading(keys, shards, tmp_path):
    model, layer = two_tables(shards, keys=keys)
    layer.embeddings["a"].trainable, layer.embeddings["b"].trainable = True, False
    assert trained_tables(model) == ["a"]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    if shards == 1:  # the order of the weights does not depend on what is frozen
        np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert trained_tables(loaded) == ["a"]


def test_freezing_a_layer_freezes_a_table_that_was_thawed():
    model, layer = two_tables()
    layer.embeddings["a"].trainable = True
    layer.trainable = False
    assert not model.trainable_weights


@pytest.mark.parametrize("freeze", [True, False])
def test_a_pretrained_table_is_switched_through_its_variable(freeze, tmp_path):
    layer = EmbeddingBag.from_pretrained(np.zeros((6, 2)), freeze=freeze, name="bags")
    ids = keras.Input([2], dtype="int64")
    model = keras.Model(ids, keras.layers.Dense(2)(layer(ids)))
    layer.embeddings.trainable = freeze
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert trained_tables(loaded, IDS["a"]) == (["bags"] if freeze else [])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_regularizer_adds_to_the_loss_whatever_the_tables_type(dtype):
    options = {"embeddings_regularizer": keras.regularizers.L2(0.25), "dtype": dtype}
    model, layer = two_tables(embeddings_initializer=keras.initializers.Constant(128), **options)
    model.compile(SGD(1.0), "mse", run_eagerly=True)
    loss = model.train_on_batch(IDS, np.full((1, 4), 128.0))
    assert loss == 0.25 * 12 * 128**2  # whose sum of squares float16 could not hold
    assert (layer.get_tables()["b"] == 64).all()
