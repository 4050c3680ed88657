"""Ids that Keras changes to fit an `Input`, in a plain `keras.Model`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from batches import BAD_DATA, E, assert_equal, bag_layer, ragged

import tf_embag
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection

SPARSE = ragged([[3], [4, 5]]).to_sparse()
WIDE = 2**32 + 5


def predict(layer, ids, shape=(None,), dtype="int64", jit_compile=False, **form):
    inputs = keras.Input(shape, dtype=dtype, **form)
    named = isinstance(layer, EmbeddingBagCollection)
    model = keras.Model(inputs, layer({"f": inputs} if named else inputs))
    model.compile(jit_compile=jit_compile)
    return model.predict(tf.data.Dataset.from_tensors(ids), verbose=0)


def collection(**options):
    return EmbeddingBagCollection({"f": tf_embag.Table("t", 6, 2, **options)}, concatenate=True)


@pytest.mark.parametrize("make", [bag_layer, collection])
def test_sparse_ids_with_gaps_at_a_dense_input_are_refused(make):
    with pytest.raises(BAD_DATA, match=r"made dense.*sparse=True"):
        predict(make(), SPARSE)


def test_densified_ids_are_refused_while_tracing_for_xla():
    with pytest.raises(ValueError, match=r"made dense.*sparse=True"):
        predict(bag_layer(), SPARSE, jit_compile=True)


def test_padding_makes_densified_ids_right():
    assert_equal(predict(bag_layer(combiner="sum", padding_idx=0), SPARSE), [E[3], E[4] + E[5]])


@pytest.mark.filterwarnings("error")
def test_a_hashed_crossing_has_no_gaps():
    inputs = [keras.Input((1,), dtype="int64") for _ in "ab"]
    crossing, ids = keras.layers.HashedCrossing(6), [tf.constant([[1], [2]], tf.int64)] * 2
    model = keras.Model(inputs, bag_layer()(crossing(inputs)))
    assert_equal(tf.function(model)(ids), E[crossing(ids).numpy()[:, 0]])


@pytest.mark.parametrize(
    ("ids", "form"),
    [
        (np.int64([[5], [WIDE]]), {}),
        (np.int64([5, WIDE]), {"shape": (1,)}),
        (ragged([[5], [WIDE]]), {"ragged": True}),
        (ragged([[5], [WIDE]]).to_sparse(), {"sparse": True}),
    ],
)
def test_an_int32_input_never_merges_two_ids_or_keys(ids, form):
    with pytest.raises(BAD_DATA, match=rf"cannot hold.*{WIDE}.*int64"):
        predict(collection(keys="hash"), ids, dtype="int32", **form)
    with pytest.raises(BAD_DATA, match=f"{WIDE}.*outside table"):
        predict(bag_layer(), ids, dtype="int32", **form)
    skipping = bag_layer(out_of_range="skip")
    assert_equal(predict(skipping, ids, dtype="int32", **form), [E[5], [0, 0]])


def test_compiled_code_reads_the_keys_that_were_given():
    layer, keys = EmbeddingBag(1000, 2, keys="hash"), np.int64([[5], [WIDE]])
    assert_equal(predict(layer, keys, dtype="int32", jit_compile=True), layer(keys))


def test_a_flag_is_not_traced_back_to_the_number_that_it_was_made_from():
    counts = keras.Input((), dtype="int32")
    model = keras.Model(
        counts, bag_layer()(keras.ops.cast(keras.ops.cast(counts, "bool"), "int32"))
    )
    assert_equal(model.predict(np.int64([0, 5]), verbose=0), E[:2])
