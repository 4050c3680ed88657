"""Inputs that do not fit together are refused, where they could pass for something else."""

import keras
import pandas as pd
import pytest
import tensorflow as tf

import tf_embag
from tf_embag.layers import EmbeddingBag, Tokenizer


def difference(first, second):
    inputs = [keras.Input([1], dtype="int64", name=name) for name in (first, second)]
    bag = EmbeddingBag(6, 2)
    return keras.Model(inputs, bag(inputs[0]) - bag(inputs[1]))


def test_named_specs_in_another_order_are_refused(tmp_path):
    specs = [tf.TensorSpec([None, 1], tf.int64, name) for name in "ba"]
    with pytest.raises(ValueError, match=r"order \['a', 'b'\]"):
        tf_embag.export(difference("a", "b"), tmp_path / "model", input_signature=specs)


@pytest.mark.parametrize("names", [("user id", "b"), ("Item", "item")])
def test_names_that_a_saved_model_cannot_hold_are_refused(tmp_path, names):
    with pytest.raises(ValueError, match="rename"):
        tf_embag.export(difference(*names), tmp_path / "model")


@pytest.mark.parametrize(("ids", "weights"), [([3, 4], [1.0]), ([3], [1.0, 2.0])])
def test_sparse_values_without_an_index_are_refused(backend, ids, weights):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64), tf.TensorSpec([None])])
    def pool(*values):
        sparse = [tf.SparseTensor([[0, 0]], part, [2, 1]) for part in values]
        return tf_embag.embedding_bag(tf.ones([6, 2]), *sparse)

    with pytest.raises(tf.errors.InvalidArgumentError, match="one for each"):
        pool(ids, weights)


def test_a_builder_must_have_the_shape_of_its_table():
    builder = tf_embag.initializers.TensorBuilder("he_normal", (1000, 4))
    with pytest.raises(ValueError, match=r"\(10, 4\).*\(1000, 4\)"):
        EmbeddingBag(10, 4, embeddings_initializer=builder)


def test_adapt_asks_for_one_column_of_a_frame():
    with pytest.raises(TypeError, match="one column"):
        Tokenizer().adapt(pd.DataFrame({"text": ["a b"], "label": ["c"]}))
