"""The lookups that exports trace, run eagerly and held to the reference."""

import numpy as np
import pytest
import reference
import tensorflow as tf
from batches import op_types

import tf_embag
from tf_embag import NO_ID, Feature, Table
from tf_embag._graphs import exporting
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection

TABLE = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32)
IDS = np.array([3, 0, NO_ID, 8, 8, 1, NO_ID, 0, 2, 4])
SPLITS = np.array([0, 0, 4, 6, 8, 10, 10])
WEIGHTS = np.array([2, 1, np.nan, -0.5, 1, -1, 1, 3, 0, 0], np.float32)  # two divisors are zero
COMBINERS = ["sum", "mean", "sqrtn", "max", None]


@pytest.fixture(params=["serving", "convertible"])
def graph(request):
    with tf_embag.backend("portable"), exporting(request.param):
        yield request.param


def ragged(values, splits=SPLITS):
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


def assert_close(actual, expected):
    np.testing.assert_allclose(getattr(actual, "flat_values", actual), expected, 1e-5, 1e-5)


@pytest.mark.parametrize("max_norm", [None, 1.5])
@pytest.mark.parametrize("storage", ["float32", "float64", "bfloat16", "int8", "int4"])
def test_every_combiner_and_storage_gives_the_references_answer(graph, storage, max_norm):
    options = {"padding_idx": -9, "max_norm": max_norm}
    packed = storage.startswith("int")
    table = Table("t", 9, 5, dtype=None if packed else storage, **options)
    layer = EmbeddingBagCollection({str(c): Feature(table, combiner=c) for c in COMBINERS})
    layer.set_tables({"t": TABLE})
    if packed:
        layer.quantize(storage)
    values = layer.get_tables()["t"]
    values = reference.dequantize(values, storage, 5) if packed else values.astype(np.float64)
    for weights in (None, WEIGHTS):
        given = None if weights is None else dict.fromkeys(layer.features, ragged(weights))
        pooled = layer(dict.fromkeys(layer.features, ragged(IDS)), given)
        for combiner in COMBINERS:
            expected = reference.pool(values, IDS, SPLITS, weights, combiner=combiner, **options)
            assert_close(pooled[str(combiner)], expected)


def test_every_form_of_ids_gives_the_same_answer(graph):
    layer, bags = EmbeddingBag.from_pretrained(TABLE), ragged(IDS)
    expected = reference.pool(TABLE, IDS, SPLITS)
    for pool in (layer, lambda *ids, **rest: tf_embag.embedding_bag(TABLE, *ids, **rest)):
        assert_close(pool(tf.cast(bags, tf.int32).with_row_splits_dtype(tf.int32)), expected)
        assert_close(pool(bags.to_sparse()), expected)
        assert_close(pool(IDS, offsets=SPLITS[:-1]), expected)
        assert_close(pool(tf.reshape(bags.to_tensor(NO_ID), [2, 3, 4])), expected.reshape(2, 3, 5))
        assert_close(pool(np.array([4, NO_ID])), [TABLE[4], np.zeros(5)])
        assert pool(bags[:0]).shape == (0, 5)


def mixed_collection(**settings):
    small = Table("small", 4, 2, combiner="sum", out_of_range="skip")
    large = Table("large", 9, 5, padding_idx=1)
    features = {"a": large, "b": small, "c": Feature(large, combiner="max", max_length=1)}
    layer = EmbeddingBagCollection(features, **settings)
    layer.set_tables({"small": TABLE[:4, :2], "large": TABLE})
    return layer


@pytest.mark.parametrize("weighted", [False, True])
def test_each_column_of_a_joined_batch_has_its_own_table_and_options(graph, weighted):
    bags = [[[8, 1, 2], [3, 7], [5, 99]], [[], [-4, 0], [NO_ID, 6]]]
    ids = tf.ragged.constant(bags, tf.int64)
    factor = 2 if weighted else 1
    a, b, c = TABLE[[8, 2]].mean(0), TABLE[[3, 0], :2] * factor, TABLE[5] * factor
    expected = [np.hstack([a, b[0], c]), np.hstack([0 * a, b[1], 0 * c])]
    uniform = tf.RaggedTensor.from_uniform_row_length(ids.values, 3)
    layer = mixed_collection(concatenate=True)
    for joined in (ids, uniform, ids.to_tensor(NO_ID)):
        weights = tf.ones_like(joined, tf.float32) * 2 if weighted else None
        assert_close(layer(joined, weights), expected)
    assert_close(mixed_collection()(np.array([[8, 3, 5], [1, 9, 0]]))["c"], TABLE[[5, 0]])


def test_an_ids_place_is_its_rank_in_its_bag_whatever_its_sparse_index(graph):
    table = Table("t", 9, 5, combiner="sum")
    placed = Feature(table, max_length=2, position_weights=True)
    layer = EmbeddingBagCollection({"cut": Feature(table, max_length=2), "placed": placed})
    layer.set_tables({"t": TABLE})
    layer.position_weights["placed"].assign([2, 3])
    ids = tf.SparseTensor([[0, 7], [0, 3], [0, 5], [1, 4], [1, 6]], [8, 1, 2, NO_ID, 4], [2, 9])
    pooled = layer({"cut": ids, "placed": ids})
    assert_close(pooled["cut"], [TABLE[1] + TABLE[2], TABLE[4]])
    assert_close(pooled["placed"], [2 * TABLE[1] + 3 * TABLE[2], 3 * TABLE[4]])


def test_concatenated_features_need_one_batch_size(graph):
    ids = {"a": np.array([1, 2]), "b": np.array([1]), "c": np.array([1, 2])}
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'a', 'b', 'c'.*2 1 2.*examples"):
        mixed_collection(concatenate=True)(ids)


def test_max_keeps_nan_and_infinities(graph):
    table = np.array([[np.nan, -np.inf, np.inf, -np.inf], [1, -np.inf, -np.inf, -2]], np.float32)
    pooled = tf_embag.embedding_bag(table, [[0, 1], [1, 0], []], combiner="max")
    np.testing.assert_array_equal(pooled, [[np.nan, -np.inf, np.inf, -2]] * 2 + [[0] * 4])


@pytest.mark.parametrize("weight", [1e-30, 1e30])
def test_sqrtn_takes_weights_whose_squares_do_not_fit(graph, weight):
    pooled = tf_embag.embedding_bag(TABLE, [[1, 2]], np.float32([[weight] * 2]), combiner="sqrtn")
    assert_close(pooled, [TABLE[[1, 2]].sum(0) / 2**0.5])


@pytest.mark.parametrize("bad", [9, -1, 2**32 + 1])
def test_a_bad_id_is_an_error_in_a_server_and_nan_in_a_converted_file(graph, bad):
    layer, ids = mixed_collection(), np.array([[0, 0, 0], [2, 0, bad]])
    if graph == "serving":
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{bad}.*outside table"):
            tf_embag.embedding_bag(TABLE, ids)
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{bad}.*'c'.*'large'.*\b9\b"):
            layer(ids)
        return
    pooled = layer(ids)
    assert_close(pooled["c"], [TABLE[0], [np.nan] * 5])
    assert_close(pooled["a"], TABLE[[0, 2]])


def many_features(storage, combiner):
    """Nine features of each form, with other options and batch sizes, and their ids."""
    features, ids, forms = (
        {},
        {},
        {
            "ragged": lambda bags: bags,
            "dense": lambda bags: tf.cast(bags.to_tensor(NO_ID), tf.int32),
            "single": lambda bags: bags.values,
        },
    )
    for i, (form, make) in enumerate(list(forms.items()) * 9):
        options = [{}, {"padding_idx": 8}, {"out_of_range": "skip"}][i // 3 % 3]
        table = Table(f"t{i}", 9, 5, combiner=combiner, **options)
        features[f"{form}{i}"] = Feature(table, max_length=2 if i % 4 else None)
        ids[f"{form}{i}"] = make(ragged(IDS)[: i % 7])
    layer = EmbeddingBagCollection(features)
    layer.set_tables({f"t{i}": TABLE + i for i in range(len(features))})
    if storage != "float32":
        layer.quantize(storage)
    return layer, ids


@pytest.mark.parametrize(
    ("storage", "combiner"), [("float32", "mean"), ("float32", "max"), ("int4", "sqrtn")]
)
def test_many_features_that_are_served_together_give_their_own_answers(storage, combiner):
    layer, ids = many_features(storage, combiner)
    expected = layer(ids)
    with tf_embag.backend("portable"), exporting("serving"):
        pooled = layer(ids)
    for name in ids:
        assert pooled[name].shape == expected[name].shape
        assert pooled[name].dtype == expected[name].dtype
        np.testing.assert_allclose(pooled[name], expected[name], 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("ids", "fault"),
    [
        (ragged([1, 2, 9], [0, 1, 3]), r"\[9\] at position \[2\] \(bag \[1\]\).*ragged9.*t9"),
        (ragged([1, 2, 3], [0, 1, 2]), r"ragged9.*end at \[3\]"),
        (ragged([1, 2, 3], [1, 1, 3]), "ragged9.*start at 0"),
        (ragged([1, 2, 3], [0, 4, 3]), "ragged9.*never fall"),
    ],
)
def test_the_feature_at_fault_is_named_among_many(ids, fault):
    layer, good = many_features("float32", "sum")
    refusal = pytest.raises(tf.errors.InvalidArgumentError, match=fault)
    with tf_embag.backend("portable"), exporting("serving"), refusal:
        layer(good | {"ragged9": ids})


@pytest.mark.native
@pytest.mark.slow
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_keyed_table_adds_few_nodes_to_a_portable_graph(is_ragged):
    def nodes(count):
        tables = {f"t{i}": Table(f"t{i}", 9, 5, keys=tf_embag.Keys()) for i in range(count)}
        layer = EmbeddingBagCollection(tables, concatenate=True)
        keys = {name: tf.constant([name, "", "both"]) for name in tables}
        keys = {name: ragged(one, [0, 2, 3]) if is_ragged else one for name, one in keys.items()}
        expected = layer(keys, training=True)
        with tf_embag.backend("portable"), exporting("serving"):
            serve = tf.function(layer).get_concrete_function(keys)
        assert_close(serve(keys), expected)
        return sum(
            op not in ("Placeholder", "Const") for op in op_types(serve.graph.as_graph_def())
        )

    assert (nodes(16) - nodes(8)) / 8 <= 25
