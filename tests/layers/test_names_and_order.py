"""Tables and features are told apart by name, whatever order they come in."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import Table, optimizers
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection


def collection(names, frozen=""):
    layer = EmbeddingBagCollection({n: Table(n, 5, 2, trainable=n not in frozen) for n in names})
    layer.build()
    return layer


@pytest.mark.parametrize(("names", "frozen"), [("ab", "a"), ("ba", "")])
def test_a_checkpoint_restores_each_table_by_name(tmp_path, names, frozen):
    saved, restored = collection("ab"), collection(names, frozen)
    path = tf_embag.checkpoint(saved).save(tmp_path / "step")
    tf_embag.checkpoint(restored).restore(path).assert_consumed()
    np.testing.assert_equal(restored.get_tables(), saved.get_tables())


@pytest.mark.parametrize("ids", [tf.constant([1]), keras.KerasTensor([None], "int32")])
def test_outputs_come_in_the_declared_order(ids):
    assert list(collection("ba")({"a": ids, "b": ids})) == ["b", "a"]


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_model_that_was_quantized_after_a_named_split_loads(tmp_path):
    bag, ids = EmbeddingBag(5, 2, name="words"), np.array([[1, 2]])
    model = keras.Sequential([keras.Input([2], dtype="int64"), bag, keras.layers.Dense(1)])
    model.compile(optimizers.Split({"words": "adagrad"}, "sgd"), "mse")
    assert type(model.optimizer.optimizers[0]) is optimizers.Adagrad
    model.optimizer.build(model.trainable_variables)
    bag.quantize("int8")
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(ids), model(ids)
    )


def test_a_split_that_finds_no_table_warns():
    with pytest.warns(UserWarning, match="no trainable table"):
        optimizers.Split("adagrad", "sgd").build([keras.Variable(np.ones([2, 2]))])


def test_a_half_precision_dense_layer_gets_plain_adagrad_from_the_rowwise_optimizer():
    kernel = tf.Variable(tf.zeros([1, 2], tf.bfloat16))
    optimizer = optimizers.RowwiseAdagrad(1.0, initial_accumulator_value=0.0, epsilon=0.0)
    optimizer.apply([tf.constant([[1, 64]], tf.bfloat16)], [kernel])
    assert kernel.numpy().tolist() == [[-1, -1]]


def test_weight_decay_may_be_a_variable():
    table, gradient = (
        tf.Variable([[2.0], [2.0]]),
        tf.IndexedSlices(tf.ones([1, 1]), tf.constant([0])),
    )
    optimizers.SGD(1.0, weight_decay=tf.Variable(0.25)).apply([gradient], [table])
    assert table.numpy().tolist() == [[0.5], [2.0]]


@pytest.mark.parametrize(
    "ids",
    [
        [np.array([1, 2]), np.array([3])],
        [tf.constant([1, 2]), tf.constant([3])],
        pd.Series([[1, 2], [3]]),
    ],
)
def test_a_list_of_unequal_bags_is_ragged(ids):
    pooled = tf_embag.embedding_bag(np.arange(4.0)[:, None], ids, combiner="sum")
    assert pooled.numpy().tolist() == [[3], [3]]


def test_unpooled_offsets_feed_a_layer_that_takes_masks():
    layer = EmbeddingBag.from_pretrained(np.arange(4.0)[:, None], combiner=None)
    rows = layer(tf.constant([1, 2, 3]), offsets=tf.constant([0, 2]))
    assert keras.layers.GlobalAveragePooling1D()(rows).numpy().tolist() == [[1.5], [3]]


def test_habits_from_other_layers_get_the_fix():
    with pytest.raises(TypeError, match="offsets="):
        EmbeddingBag(5, 2)([tf.constant([1, 2]), tf.constant([0])])
    with pytest.raises(TypeError, match="from_pretrained"):
        EmbeddingBag(5, 2, weights=[np.ones([5, 2])])
