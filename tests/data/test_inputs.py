"""`inputs` decides which columns are read, and their types, shapes and forms."""

import warnings

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import NO_ID
from tf_embag.layers import EmbeddingBagCollection

NAN = float("nan")
BAGS = [[3, 7], None, [None]]


def ids(*shape, **options):
    return keras.Input(shape, **{"dtype": "int64"} | options)


def words(*shape, **options):
    return keras.Input(shape, dtype="string", **options)


def rows_of(tensor):
    if isinstance(tensor, tf.SparseTensor):
        return tf.RaggedTensor.from_sparse(tensor).to_list()
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()


def cases():
    return {
        "a count": ([30, None, 2**24 + 1], keras.Input([]), [30, NAN, 2**24]),
        "a column": ([0.5, NAN, 1], keras.Input([1], dtype="bfloat16"), [[0.5], [NAN], [1]]),
        "an id": ([3.0, NAN, 5.0], ids(dtype="int32"), [3, NO_ID, 5]),
        "a hash": (np.uint64([2**64 - 1, 0, 1]), ids(dtype="uint64"), [2**64 - 1, 0, 1]),
        "a flag": ([1, 0, 1], ids(dtype="bool"), [True, False, True]),
        "a number as a word": ([7, None, -1], words(), [b"7", b"", b"-1"]),
        "a ragged bag": (BAGS, ids(None, ragged=True), [[3, 7], [], [NO_ID]]),
        "a sparse bag": (BAGS, ids(5, sparse=True), [[3, 7], [], [NO_ID]]),
        "a padded bag": (BAGS, ids(None), [[3, 7], [NO_ID] * 2, [NO_ID] * 2]),
        "a bag of three": (BAGS, ids(3), [[3, 7, NO_ID], [NO_ID] * 3, [NO_ID] * 3]),
        "a bag of one": ([4, None, 5], ids(None, ragged=True), [[4], [], [5]]),
        "two words": (
            [["a\0"], [], ["b", "c"]],
            words(2),
            [[b"a\0", b""], [b""] * 2, [b"b", b"c"]],
        ),
        "a vector": ([[1, 2], None, [3, 4]], keras.Input([2]), [[1, 2], [NAN] * 2, [3, 4]]),
        "vectors": ([[[1, 2]], None, []], keras.Input([None, 2], ragged=True), [[[1, 2]], [], []]),
        "two bags": (
            [[[1], [2, 3]], [[4]], None],
            ids(2, None, ragged=True),
            [[[1], [2, 3]], [[4], []], [[], []]],
        ),
        "only nulls": ([None] * 3, words(None, ragged=True), [[], [], []]),
    }


def test_each_column_becomes_what_its_input_takes(backend):
    data = {name: column for name, (column, _, _) in cases().items()} | {"unread": [object()] * 3}
    inputs = {name: one for name, (_, one, _) in cases().items()}
    [batch] = tf_embag.dataset(data, 3, inputs=inputs)
    assert batch.keys() == inputs.keys() and batch["a sparse bag"].shape == (3, 5)
    for name, (_, declared, expected) in cases().items():
        tensor = batch[name]
        assert tensor.dtype == declared.dtype, name
        assert isinstance(tensor, tf.RaggedTensor) == declared.ragged, name
        assert isinstance(tensor, tf.SparseTensor) == declared.sparse, name
        assert tensor.shape.is_compatible_with(declared.shape), name
        np.testing.assert_equal(rows_of(tensor), expected, name)


WRONG = [
    ([2**31], lambda: ids(dtype="int32"), "holds 2147483648, which int32 cannot"),
    ([-1], lambda: ids(dtype="uint64"), "holds -1, which uint64 cannot"),
    (np.uint64([2**63]), ids, "holds 9223372036854775808, which int64 cannot"),
    ([2], lambda: ids(dtype="bool"), "holds 2, which bool cannot"),
    ([1, None], lambda: ids(dtype="int16"), "null, for which int16 has no value"),
    ([1e300], lambda: keras.Input([]), r"holds 1e\+300, which float32 cannot"),
    ([0.5], ids, "0.5, which is not a whole number"),
    ([0.5], words, "no single spelling"),
    (["7"], ids, "holds strings"),
    ([[1, 2]], ids, r"does not fit an input of shape \[\]"),
    ([1.0], lambda: keras.Input([2]), r"does not fit an input of shape \[2\]"),
    ([[1, 2, 3]], lambda: ids(2), "list of 3 values, but its input has the length 2"),
    ([[1.0]], lambda: keras.Input([2]), "list of 1 values, but its input has the length 2"),
    ([[1, 2, 3]], lambda: ids(2, sparse=True), "longer than its input"),
]


@pytest.mark.parametrize(("column", "declare", "message"), WRONG, ids=[one[2] for one in WRONG])
def test_what_an_input_cannot_hold_is_refused(column, declare, message):
    errors = (TypeError, ValueError, tf.errors.InvalidArgumentError)
    with pytest.raises(errors, match=f"(?s)Column .?'a.?'.*{message}"):
        list(tf_embag.dataset({"a": column}, 2, inputs={"a": declare()}))


def test_a_null_count_reaches_a_model_as_nan_and_leaves_the_other_rows_alone():
    frame = pd.DataFrame({"age": pd.array([30, None, 40], "Int64"), "y": [30.0, 0.0, 40.0]})
    age = keras.Input([], name="age")
    model = keras.Model(age, keras.ops.nan_to_num(age))
    model.compile(loss="mse")
    assert model.evaluate(tf_embag.dataset(frame, 3, inputs=model, label="y"), verbose=0) == 0


def test_boolean_labels_take_class_weights():
    x = keras.Input([1], name="x")
    model = tf_embag.Model(x, keras.layers.Dense(1, kernel_initializer="ones")(x))
    model.compile("sgd", "mae")
    batches = tf_embag.dataset({"x": [5, 5], "y": [True, False]}, 2, inputs=model, label="y")
    history = model.fit(batches, class_weight={0: 1.0, 1: 3.0}, verbose=0).history
    assert history["loss"] == [(3 * 4 + 5) / 2]


def test_a_forgotten_label_is_named():
    x = keras.Input([1], name="x")
    model = tf_embag.Model(x, keras.layers.Dense(1)(x))
    model.compile("sgd", "mae")
    with pytest.raises(ValueError, match=r"without labels.*label="):
        model.fit(tf_embag.dataset({"x": [5], "y": [1]}, 2, inputs=model), verbose=0)


# Keras warns of the dict whose keys are not its inputs' names, and goes by the keys.
@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
@pytest.mark.parametrize("structure", ["list", "dict", "nested", "sequential"])
def test_a_model_gets_its_inputs_in_a_structure_that_it_takes(structure):
    a, b = keras.Input([1], name="a"), keras.Input([1], name="b")
    if structure == "sequential":
        model = keras.Sequential([a, keras.layers.Rescaling(4.0)])
    else:
        inputs = {"list": [b, a], "dict": {"b": a, "a": b}, "nested": [{"b": b}, a]}[structure]
        model = keras.Model(inputs, b - a if structure != "dict" else a - b)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        batches = tf_embag.dataset({"a": [1], "b": [5]}, 1, inputs=model)
        assert model.predict(batches, verbose=0).tolist() == [[4]]


def test_a_model_without_inputs_and_a_missing_column_are_refused():
    with pytest.raises(TypeError, match=r"has no keras\.Input"):
        tf_embag.dataset({"a": [1]}, 1, inputs=keras.Sequential([keras.layers.Dense(1)]))
    with pytest.raises(ValueError, match=r"inputs names 'usr'.*Did you mean 'user'"):
        tf_embag.dataset({"user": [1]}, 1, inputs={"usr": ids()})


@pytest.mark.parametrize("nested", [False, True])
def test_a_join_in_another_order_than_the_features_is_refused(nested):
    layer = EmbeddingBagCollection({name: tf_embag.Table(name, 9, 2) for name in ("user", "item")})
    joined = ids(2, None, ragged=True, name="ids")
    model = keras.Model([joined], layer(joined))
    if nested:
        outer = ids(2, None, ragged=True, name="ids")
        model = keras.Model([outer], model([outer]))
    data = {"user": [1], "item": [[2, 3]], "film": [4]}
    for members in (["item", "user"], ["film", "user"], ["user"]):
        with pytest.raises(ValueError, match=r"takes the features \['user', 'item'\]"):
            tf_embag.dataset(data, 1, inputs=model, join={"ids": members})
    for members, bags in ((["user", "item"], [[1], [2, 3]]), (["user", "user"], [[1], [1]])):
        [batch] = tf_embag.dataset(data, 1, inputs=model, join={"ids": members})
        assert batch["ids"].to_list() == [bags]


def test_a_join_takes_the_type_and_shape_of_its_input(backend):
    data = pa.table({"a": [1, None], "b": [2, 3], "c": ["x", None], "d": [["y", "z"], []]})
    inputs = {"counts": keras.Input([2]), "words": words(2, None, ragged=True), "ids": ids(2, 2)}
    join = {"counts": ["a", "b"], "words": ["c", "d"], "ids": ["b", "a"]}
    [batch] = tf_embag.dataset(data, 2, inputs=inputs, join=join)
    np.testing.assert_equal(rows_of(batch["counts"]), [[1, 2], [NAN, 3]])
    assert rows_of(batch["words"]) == [[[b"x"], [b"y", b"z"]], [[b""], []]]
    assert rows_of(batch["ids"]) == [[[2, NO_ID], [1, NO_ID]], [[3, NO_ID], [NO_ID, NO_ID]]]
