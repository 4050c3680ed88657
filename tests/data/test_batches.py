"""Labels, joined batches, order and length, the same from memory as from files."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import NO_ID
from tf_embag.keys.hashing import integer_keys

CLICKS = {
    "user": [4, None, 2],
    "items": [[3, 7], None, [None, 1]],
    "tags": [["a", ""], ["b"], []],
    "one": [1.0, 1.0, 1.0],
    "dwell": [[0.5, 2.0], None, [None, 3.0]],
    "clicked": [True, False, True],
}


@pytest.fixture(params=["memory", "file"])
def dataset(request, tmp_path):
    def make(data, batch_size, **options):
        if request.param == "file":
            pq.write_table(pa.table(data), tmp_path / "rows", row_group_size=7)
            data = tmp_path / "rows"
        return tf_embag.dataset(data, batch_size, **{"buffer_rows": 20} | options)

    return make


def order_of(batches):
    return [row for batch in batches for row in batch["row"].numpy().tolist()]


def test_labels_are_one_tensor_or_a_dict(dataset):
    [(features, labels)] = dataset(CLICKS, 3, label="clicked", columns=["items"])
    assert list(features) == ["items"] and labels.numpy().tolist() == [True, False, True]
    [(features, labels)] = dataset(CLICKS, 3, label=["one", "clicked"], dtypes={"user": int})
    assert set(features) == {"user", "items", "tags", "dwell"} and set(labels) == {"one", "clicked"}


def test_sample_weights_are_the_third_part_of_a_batch(dataset):
    rows = {"user": [1, 2], "y": [0, 1], "views": [3, 1]}
    [(features, labels, weights)] = dataset(rows, 2, label="y", sample_weight="views")
    assert list(features) == ["user"] and labels.numpy().tolist() == [0, 1]
    assert weights.dtype == tf.float32 and weights.numpy().tolist() == [3, 1]


def test_a_label_may_be_null_when_it_is_asked_for_as_floats(dataset):
    [(_, labels)] = dataset(CLICKS, 3, label="user", dtypes={"user": "float32"})
    np.testing.assert_equal(labels.numpy(), [4, np.nan, 2])


def test_joined_ids_and_weights_have_one_layout_with_a_uniform_axis_of_features(dataset, backend):
    join = {"ids": ["items", "user"], "weights": ["dwell", "one"]}
    batches = dataset(CLICKS, 2, join=join, columns=[])
    assert batches.element_spec == {
        "ids": tf.RaggedTensorSpec([None, 2, None], tf.int64),
        "weights": tf.RaggedTensorSpec([None, 2, None], tf.float64),
    }
    first, last = batches
    assert first["ids"].uniform_row_length == 2
    assert first["ids"].to_list() == [[[3, 7], [4]], [[], [NO_ID]]]
    assert last["ids"].to_list() == [[[NO_ID, 1], [2]]]
    assert first["weights"].to_list() == [[[0.5, 2], [1]], [[], [1]]]
    np.testing.assert_equal(last["weights"].to_list(), [[[np.nan, 3], [1]]])


def test_a_joined_column_also_comes_alone_if_columns_names_it(dataset):
    [batch] = dataset(CLICKS, 3, join={"ids": ["user", "items"]}, columns=["items"])
    assert set(batch) == {"ids", "items"} and batch["items"].to_list() == [[3, 7], [], [NO_ID, 1]]


def test_floats_booleans_and_matrices_join_ids_as_ids():
    data = {"a": [2.0, np.nan], "b": [True, None], "c": np.int8([[1, 2], [3, 4]])}
    [batch] = tf_embag.dataset(data, 2, join={"ids": ["a", "b", "c", "a"]})
    assert batch["ids"].to_list() == [[[2], [1], [1, 2], [2]], [[NO_ID], [NO_ID], [3, 4], [NO_ID]]]


def test_strings_and_unsigned_integers_join_as_the_keys_that_tables_read(dataset):
    words, numbers = ["é", "", "a\0"], np.uint64([2**64 + NO_ID, 2**63, 1])
    [batch] = dataset({"word": words, "number": numbers}, 3, join={"ids": ["word", "number"]})
    keys = [integer_keys(tf.constant(column)) for column in (words, numbers)]
    np.testing.assert_equal(batch["ids"].flat_values.numpy(), np.stack(keys, 1).ravel())


def test_a_seed_repeats_the_orders_and_each_epoch_has_its_own(dataset):
    def epochs(seed):
        batches = dataset({"row": range(60)}, 5, shuffle=True, seed=seed)
        repeated = order_of(batches.repeat(2))
        return [repeated[:60], repeated[60:], order_of(batches), order_of(batches)]

    orders = epochs(0)
    assert all(sorted(order) == list(range(60)) for order in orders)
    assert orders == epochs(0)
    assert len({tuple(order) for order in orders + epochs(1)}) == 8


def test_without_a_seed_the_order_follows_the_global_one():
    def order(global_seed):
        keras.utils.set_random_seed(global_seed)
        return order_of(tf_embag.dataset({"row": range(60)}, 60, shuffle=True))

    assert order(1) == order(1) != order(0)


@pytest.mark.parametrize("shuffle", [False, True])
def test_dropping_the_last_short_batch_makes_the_batch_size_static(dataset, shuffle):
    columns = {"row": range(45), "bag": [[1]] * 45, "item": range(45)}
    batches = dataset(columns, 10, join={"ids": ["item"]}, shuffle=shuffle, drop_remainder=True)
    shapes = {name: spec.shape.as_list() for name, spec in batches.element_spec.items()}
    assert shapes == {"row": [10], "bag": [10, None], "ids": [10, 1, None]}
    assert len(batches) == 4 and len(set(order_of(batches))) == 40


def test_replicas_share_each_batch_and_get_a_new_order_in_each_epoch(dataset, mirrored):
    columns = {"row": range(30), "item": range(30)}
    batches = dataset(columns, 8, join={"ids": ["item"]}, shuffle=True, seed=0)
    distributed, orders = mirrored.experimental_distribute_dataset(batches), []
    for _ in range(2):
        parts = [
            part for batch in distributed for part in mirrored.experimental_local_results(batch)
        ]
        assert all(part["ids"].flat_values.numpy().tolist() == order_of([part]) for part in parts)
        orders.append(order_of(parts))
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(30)) and orders[0] != orders[1]
