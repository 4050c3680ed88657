"""Raw keys in every form read what a plain table reads for their rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keyed_models import WIDTH, compiled, held, keyed_layer, loss_of, rows_of, train

import tf_embag
from tf_embag import NO_ID, Feature, Keys, Table
from tf_embag.backends import library
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection
from tf_embag.optimizers import SGD

pytestmark = pytest.mark.native

WORDS = tf.constant(["ann", "bo", "cy", "di", "ed", ""])
NUMBERS = tf.constant([0, -1, 2**63 - 1, -(2**63), 2**32, NO_ID], tf.int64)
PLAIN_IDS = tf.constant([0, 1, 2, 3, 4, NO_ID], tf.int64)
BAGS = tf.ragged.constant([[0, 1, 5, 0], [], [4], [2, 3]])
FORMS = {
    "vector": lambda keys: {"ids": keys},
    "dense": lambda keys: {"ids": tf.gather(keys, BAGS.to_tensor(5))},
    "ragged": lambda keys: {"ids": tf.gather(keys, BAGS)},
    "nested": lambda keys: {
        "ids": tf.gather(keys, tf.RaggedTensor.from_row_splits(BAGS, [0, 1, 4]))
    },
    "sparse": lambda keys: {"ids": tf.gather(keys, BAGS).to_sparse()},
    "offsets": lambda keys: {"ids": keys, "offsets": tf.constant([0, 2, 2])},
    "weights": lambda keys: {"ids": tf.gather(keys, BAGS), "weights": tf.cast(BAGS, "float32") + 1},
    "masked": lambda keys: {"ids": keys[None], "mask": tf.constant([[1, 0, 1, 1, 0, 1]]) > 0},
}


def flat(output):
    return np.array(getattr(output, "flat_values", output))


def plain_twin(layer, keys, **options):
    """A plain layer whose row i is what `layer` reads for key i."""
    return EmbeddingBag.from_pretrained(flat(layer(keys[:5])), **options)


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("kind", [Keys(), "hash"], ids=["map", "hash"])
@pytest.mark.parametrize(("keys", "combiner"), [(WORDS, "mean"), (NUMBERS, None), (NUMBERS, "max")])
def test_every_form_reads_its_keys_rows(backend, kind, keys, combiner):
    layer = keyed_layer(keys=kind, combiner=combiner)
    layer(keys, training=True)
    plain = plain_twin(layer, keys, combiner=combiner)
    for name, form in FORMS.items():
        if (name, combiner) != ("weights", "max"):
            expected = flat(plain(**form(PLAIN_IDS)))
            np.testing.assert_array_equal(flat(layer(**form(keys))), expected, name)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_admits_the_keys_that_count(name):
    layer = keyed_layer()
    output = layer(**FORMS[name](WORDS), training=True)
    expected = {"ann", "cy", "di"} | (set() if name == "masked" else {"bo", "ed"})
    assert held(layer, ["ann", "bo", "cy", "di", "ed", ""]) == expected
    assert len(layer.key_map) == len(expected)
    np.testing.assert_array_equal(flat(output), flat(layer(**FORMS[name](WORDS))))


def test_an_unseen_key_gives_the_same_answer_twice_and_adds_nothing(backend):
    for keys, is_left_out in ((Keys(min_count=2), True), (Keys(oov_buckets=2), False)):
        layer = keyed_layer(keys=keys)
        layer(tf.constant([1, 1]), training=True)
        before = layer.get_weights()
        first, second = rows_of(layer, [7, 7]), rows_of(layer, [7, 7])
        layer(tf.constant([7, 7]), training=True, mode_override="inference")
        np.testing.assert_array_equal(first, second)
        assert first.any() != is_left_out
        np.testing.assert_equal(layer.get_weights(), before)


@pytest.mark.slow_on_portable
def test_a_key_without_a_row_is_left_out_of_the_mean_and_the_mask(backend):
    pooled, unpooled = keyed_layer(combiner="mean"), keyed_layer(combiner=None)
    for layer in (pooled, unpooled):
        layer(tf.constant([[5]]), training=True)
    np.testing.assert_array_equal(rows_of(pooled, [[5, 6]]), rows_of(pooled, [[5]]))
    assert tf.function(lambda x: unpooled(x)._keras_mask)(
        [[5, 6]] * tf.ones([], "int32")
    ).numpy().tolist() == [[True, False]]


def test_one_number_is_one_key_in_every_type_and_a_string_is_its_fingerprint():
    layer = keyed_layer()
    for dtype in ("uint8", "int16", "int32", "uint64"):
        layer(tf.constant([200], dtype), training=True)
    layer(tf.constant(["200"]), training=True)
    assert len(layer.key_map) == 2
    assert layer.key_map.contains(tf_embag.encode_keys(["200"])).numpy().all()
    assert layer.key_map.contains([["200"], ["7", "200"]]).to_list() == [[True], [False, True]]


def test_python_values_name_the_same_keys_as_tensors():
    layer = keyed_layer()
    for keys in (tf.constant([2**63], tf.uint64), tf.constant([-1]), tf.constant([b"id\0"])):
        layer(keys, training=True)
    assert layer.key_map.contains([2**63, -1, 2**64 - 2]).numpy().tolist() == [True, True, False]
    assert b"id\0" in layer.key_map
    assert "id" not in layer.key_map
    with pytest.raises((TypeError, ValueError)):
        layer.key_map.contains(["a", 5])
    assert layer.key_map.remove({-1, 2**63}) == 2


def test_join_encodes_strings_in_an_input_pipeline():
    layer = mixed_collection()
    (joined,) = tf.data.Dataset.from_tensors(MIXED).map(layer.join)
    assert joined[:, 0].to_list() == tf_embag.encode_keys([["ann"], ["bo"]]).numpy().tolist()
    assert joined[:, 1].to_list() == [[23], [3]]


@pytest.mark.parametrize("kind", [Keys(oov_buckets=1), "hash"], ids=["map", "hash"])
@pytest.mark.parametrize("padding", [0, -1, 2**63 + 5])
def test_the_padding_is_a_key_and_no_row(backend, kind, padding):
    layer = keyed_layer(rows=2, keys=kind, padding_idx=padding, embeddings_initializer="ones")
    keys = tf.constant(np.array([padding, *range(1, 9)], "uint64" if padding > 0 else "int64"))
    for training in (True, False):
        assert flat(layer(keys, training=training))[:, 0].tolist() == [0] + [1] * 8
    assert EmbeddingBag.from_config(layer.get_config()).padding_idx == padding


@pytest.mark.slow
def test_hashing_spreads_patterned_keys_alike_on_both_backends_and_under_xla():
    table = np.arange(100.0)[:, None]
    layer = EmbeddingBag.from_pretrained(table, keys="hash", same_hash=True)
    keys = tf.range(20_000, dtype=tf.int64) * 2**32
    rows = flat(layer(keys))[:, 0].astype(int)
    assert np.bincount(rows, minlength=100).min() > 140
    np.testing.assert_array_equal(tf.function(layer, jit_compile=True)(keys)[:, 0], rows)
    assert layer.key_map is None


def mixed_collection(**options):
    users, items = (
        Table("users", 9, WIDTH, keys=Keys(oov_buckets=2)),
        Table("items", 9, WIDTH, keys=Keys()),
    )
    features = {
        "user": users,
        "hour": Table("hours", 24, WIDTH),
        "recent": Feature(items, combiner="sum", max_length=2, position_weights=True),
        "tag": Table("tags", 5, WIDTH, keys="hash", padding_idx=3),
        "item": items,
    }
    return EmbeddingBagCollection(features, **options)


MIXED = {
    "user": tf.constant(["ann", "bo"]),
    "hour": tf.constant([23, 3]),
    "recent": tf.ragged.constant([["a", "b", "late"], ["b"]]),
    "tag": tf.ragged.constant([[3, 10**12], []], tf.int64),
    "item": tf.constant([["c"], ["a"]]),
}


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("dense", [False, True])
def test_a_joined_batch_of_keys_and_ids_equals_the_dict(backend, dense, tmp_path):
    by_dict, by_joined = mixed_collection(concatenate=True), mixed_collection(concatenate=True)
    by_dict.build(None), by_joined.build(None)
    path = tf_embag.checkpoint(by_dict).write(tmp_path / "step")  # and what new rows are drawn from
    tf_embag.checkpoint(by_joined).read(path).assert_consumed()
    joined = by_joined.join(MIXED)
    joined = joined.to_tensor(NO_ID) if dense else joined
    np.testing.assert_allclose(train(by_joined, SGD(0.1), joined), train(by_dict, SGD(0.1), MIXED))
    assert by_joined.key_map.keys() == {"users", "items"}
    assert by_joined.key_map["items"].contains(["a", "b", "c", "late"]).numpy().tolist() == [
        1,
        1,
        1,
        0,
    ]
    unseen = MIXED | {"user": tf.constant(["zed", "bo"])}
    joined = by_joined.join(unseen).to_tensor(NO_ID) if dense else by_joined.join(unseen)
    np.testing.assert_allclose(by_joined(joined), by_dict(unseen), rtol=1e-6)


def test_one_node_maps_all_features_and_the_update_stays_fused():
    layer, optimizer = mixed_collection(), SGD(0.1)
    graph = tf.function(lambda: train(layer, optimizer, MIXED)).get_concrete_function().graph
    ops = [op.type for op in graph.get_operations()]
    assert ops.count("EmbagAdmitKeys") == 1
    assert "EmbagDirectUpdate" in ops
    assert "EmbagUpdate" not in ops


def test_a_traced_call_that_only_reads_still_has_gradients():
    layer, keys = keyed_layer(), tf.ragged.constant([[5, 6], [7]])
    layer(keys[:1], training=True)
    weights = tf.ones_like(keys, tf.float32)

    def gradients():
        with tf.GradientTape() as tape:
            tape.watch(weights.values)
            loss = loss_of(layer(keys, weights))
        return tape.gradient(loss, [layer.embeddings, weights.values])

    (table, by_weight), expected = tf.function(gradients)(), gradients()
    assert table.indices.numpy().tolist() == [0, 1]
    np.testing.assert_array_equal(table.values, expected[0].values)
    np.testing.assert_array_equal(by_weight, expected[1])


def test_frozen_tables_admit_nothing_beside_those_that_train():
    frozen = Table("frozen", 4, WIDTH, keys=Keys(), trainable=False)
    layer = EmbeddingBagCollection({"a": frozen, "b": Table("live", 4, WIDTH, keys=Keys())})
    layer(tf.constant([["x", "y"]]), training=True)
    layer.trainable = False
    layer(tf.constant([["x", "z"]]), training=True)
    assert {name: len(keys) for name, keys in layer.key_map.items()} == {"frozen": 0, "live": 1}


def test_stock_ops_find_keys_that_lie_beyond_their_own_bucket():
    layer = keyed_layer(rows=3000)
    layer(tf.range(3000), training=True)
    layer.key_map.remove(range(0, 3000, 7))
    assert layer.key_map.shards[0].variables.buckets.numpy()[:, -1].sum() > 20
    expected = rows_of(layer, range(4000))
    with tf_embag.backend("portable"):
        np.testing.assert_array_equal(rows_of(layer, range(4000)), expected)


def test_without_the_op_library_a_model_loads_and_reads_but_cannot_train(tmp_path, monkeypatch):
    model = compiled(keyed_layer(), dtype="string")
    keys = tf.gather(WORDS, BAGS)
    train(model, model.optimizer, keys[2:])
    model.save(tmp_path / "model.keras")
    expected = model(keys)
    monkeypatch.setattr(library, "PROBLEM", f"To build it, run `{library.REBUILD}`.")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(keys), expected)
    with pytest.raises(RuntimeError, match="python -m tf_embag rebuild"):
        loaded(keys, training=True)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: EmbeddingBag(4, 2)(WORDS), TypeError, 'keys="hash"'),
        (lambda: mixed_collection()(tf.fill([1, 5], "a")), TypeError, "keys="),
        (lambda: mixed_collection()(tf.ones([1, 5])), TypeError, "strings or integers"),
        (lambda: keyed_layer()(tf.ones([2])), TypeError, "strings or integers; got float32"),
        (lambda: keyed_layer(keys="map"), ValueError, '"hash" or a tf_embag.Keys'),
        (lambda: keyed_layer(keys=Keys), ValueError, '"hash" or a tf_embag.Keys'),
        (lambda: keyed_layer(4, Keys(oov_buckets=4)), ValueError, "leaves none for keys"),
        (lambda: Keys(min_count=0), ValueError, "min_count"),
        (lambda: Keys(evict="fifo"), ValueError, "'lru', 'lfu', None"),
        (lambda: tf_embag.encode_keys([2**64]), ValueError, "as a string"),
        (lambda: keyed_layer().key_map.remove_idle(-1), ValueError, "steps"),
        (lambda: tf.function(keyed_layer().key_map.remove)([1]), ValueError, "between steps"),
        (lambda: EmbeddingBag.from_pretrained([[1.0]], keys=Keys()), ValueError, "assign"),
        (lambda: tf.function(keyed_layer(), jit_compile=True)(NUMBERS), ValueError, 'keys="hash"'),
        (
            lambda: tf.function(keyed_layer(keys="hash"), jit_compile=True)(WORDS),
            TypeError,
            "layer.join",
        ),
        (lambda: keyed_layer(engine=tf_embag.TPUEngine(SGD(), 2)), ValueError, r"Keys\(...\)"),
    ],
)
def test_bad_use_names_the_fix(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_bad_offsets_or_weights_admit_nothing():
    layer, keys = keyed_layer(), tf.ragged.constant([[1, 2], [3]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="offset"):
        layer(keys.values, offsets=tf.constant([0, 9]), training=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="weights"):
        layer(keys, tf.ragged.constant([[1.0], [1, 1]]), training=True)
    assert len(layer.key_map) == 0


def test_the_ops_refuse_variables_and_rows_that_are_not_a_maps():
    ops, own = library.ops(), keyed_layer().key_map.shards[0].variables
    handles = [variable.handle for variable in own]
    rows, entries = tf.constant([8], tf.int64), tf.zeros([1, 2], tf.int64)
    table = tf.Variable(tf.zeros([9, 2]))
    for call in (
        lambda: ops.embag_place_keys(*handles, rows, entries),
        lambda: ops.embag_place_keys(*handles, rows - 1, entries[:0]),
        lambda: ops.embag_release_rows(*handles, -rows),
        lambda: ops.embag_unlink_keys(*handles[::-1], rows),
        lambda: ops.embag_end_step(*handles, rows, 0, 0),
        lambda: ops.embag_write_rows([table.handle], rows, [tf.zeros([1, 3])]),
        lambda: ops.embag_write_rows([table.handle], rows + 1, [tf.zeros([1, 2])]),
        lambda: ops.embag_draw_rows(tf.zeros([0, 2]), entries),
        lambda: ops.embag_snapshot([table.handle], [tf.int64]),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError):
            call()
