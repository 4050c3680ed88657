import warnings

import keras
import pytest
import tensorflow as tf

from tf_embag.layers import EmbeddingBag

IDS = tf.ragged.constant([[], [1], []], tf.int64).to_sparse()


def test_a_model_that_makes_sparse_ids_dense_warns():
    model = keras.Sequential([EmbeddingBag(6, 2)])
    with pytest.warns(UserWarning, match="made dense.*sparse=True"):
        model.predict(tf.data.Dataset.from_tensors(IDS), verbose=0)


def test_padding_makes_densified_ids_right():
    model = keras.Sequential([EmbeddingBag(6, 2, padding_idx=0)])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*made dense")
        pooled = model.predict(tf.data.Dataset.from_tensors(IDS), verbose=0)
    assert pooled.any(1).tolist() == [False, True, False]
