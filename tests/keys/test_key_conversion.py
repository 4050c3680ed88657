"""Strings and integers become the same 64-bit keys in every release."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_embag import NO_ID, encode_keys
from tf_embag.keys.hashing import integer_key, integer_keys, mix
from tf_embag.layers import EmbeddingBag


def test_a_string_is_its_farmhash_fingerprint():
    # The values in TensorFlow's own test of string_to_hash_bucket_fast.
    expected = np.array([[12917804110809363939, 11795596070477164822]], np.uint64).view(np.int64)
    np.testing.assert_array_equal(integer_keys(tf.constant([["a", "b"]])), expected)


def test_the_empty_string_is_left_out_and_no_strings_give_no_keys():
    assert integer_keys(tf.constant("")) == NO_ID
    assert integer_keys(tf.zeros([2, 0], tf.string)).shape == (2, 0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_one_number_is_one_key_in_every_type(dtype):
    numbers = [0, 7, np.iinfo(dtype).max, np.iinfo(dtype).min]
    keys = integer_keys(tf.constant(np.array(numbers, dtype)))
    assert keys.dtype == tf.int64
    assert keys.numpy().tolist() == [integer_key(number) for number in numbers]


def test_no_unsigned_number_is_taken_for_no_id():
    key = integer_keys(tf.constant(np.array(2**64 + NO_ID, np.uint64)))
    assert key == integer_key(2**64 + NO_ID) != NO_ID


def test_large_integers_are_the_same_keys_in_any_container():
    numbers = [2**64 - 2, 2**62 + 1, -3]
    for keys in (numbers, np.array(numbers, object), [*map(np.uint64, numbers[:2]), -3]):
        assert encode_keys(keys).numpy().tolist() == [-2, 2**62 + 1, -3]
    assert encode_keys(2**64 - 2) == -2


def test_keras_can_build_a_model_on_floats_that_could_not_name_all_rows():
    layer = EmbeddingBag(3000, 2)  # float16 is exact up to 2,048
    with keras.SymbolicScope():
        assert layer(tf.zeros([1, 1], tf.float16)).shape == (1, 2)
    with pytest.raises(TypeError, match="exact only up to 2048"):
        layer(tf.zeros([1, 1], tf.float16))


def test_the_hash_is_splitmix64_for_tensors_and_arrays():
    # The generator's first two outputs from the seed 0.
    states = np.array([0x9E3779B97F4A7C15, 0x3C6EF372FE94F82A], np.uint64).view(np.int64)
    expected = np.array([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4], np.uint64).view(np.int64)
    np.testing.assert_array_equal(mix(states), expected)
    np.testing.assert_array_equal(mix(tf.constant(states)), expected)
