"""`items`, `assign` and `admitting`, and the guard against steps that never end."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keyed_models import WIDTH, compiled, held, keyed_layer, loss_of, rows_of, train
from local_shards import splitting_tables

import tf_embag
from tf_embag import Keys
from tf_embag.optimizers import SGD, Adagrad

pytestmark = pytest.mark.native


def built(rows=8, keys=None, shards=1, **options):
    with splitting_tables(shards):
        (layer := keyed_layer(rows, keys, name="bag", **options)).build()
    return layer


def vectors_for(keys):
    return np.outer(keys, np.arange(1, WIDTH + 1)).astype(np.float32)


def as_dict(layer):
    keys, vectors = layer.key_map.items()
    assert (keys.dtype, vectors.shape) == (np.int64, (len(keys), WIDTH))
    return dict(zip(keys.tolist(), vectors.tolist(), strict=True))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("mode", [None, "int8", "int4"])
def test_items_are_the_keys_with_a_row_and_what_a_lookup_reads(mode, shards):
    layer = built(16, Keys(min_count=2, oov_buckets=2), shards)
    assert as_dict(layer) == {}
    train(layer, SGD(0.1), ["a", "a", "b", "c", "c"])
    if mode:
        layer.quantize(mode)
    keys, vectors = layer.key_map.items()
    assert set(keys) == set(tf_embag.encode_keys(["a", "c"]).numpy())
    np.testing.assert_allclose(vectors, rows_of(layer, keys), atol=1e-6)


@pytest.mark.parametrize("shards", [1, 3])
def test_assign_fills_every_row_whatever_the_count_and_the_shards(shards):
    layer, optimizer = built(41, Keys(min_count=2, evict=None, oov_buckets=1), shards), Adagrad()
    train(layer, optimizer, [*range(10)] * 2)
    first, state = as_dict(layer), state_by_key(layer, optimizer)
    layer.key_map.assign(range(5, 40), vectors_for(range(5, 40)))
    assert as_dict(layer) == first | dict(enumerate(vectors_for(range(5, 40)).tolist(), 5))
    np.testing.assert_array_equal(rows_of(layer, range(5, 40)), vectors_for(range(5, 40)))
    assert state_by_key(layer, optimizer) == state | dict.fromkeys(range(5, 40), 0)
    assert all(state.values())
    assert [layer.key_map.stats()[name] for name in ("held", "admitted", "removed")] == [40, 40, 0]


def state_by_key(layer, optimizer):
    keys = layer.key_map.items()[0]
    slot = np.concatenate(layer.plan().stores["bag"].slots(optimizer)["accumulator"])
    return dict(zip(keys, slot[layer.key_map.find(tf.constant(keys))[0], 0], strict=True))


def test_an_assigned_vector_is_where_training_starts():
    (layer := built()).key_map.assign(["a"], [[0.0] * WIDTH])
    train(layer, Adagrad(0.5), ["a"])
    np.testing.assert_allclose(rows_of(layer, ["a"]), [[0.5] * WIDTH])


@pytest.mark.parametrize(("evict", "kept"), [("lru", 2), ("lfu", 1)])
def test_assign_evicts_by_the_policy_but_none_of_its_own_keys(evict, kept):
    layer, optimizer = built(4, Keys(evict=evict)), SGD()
    for batch in ([0], [1, 1], [2]):
        train(layer, optimizer, batch)
    layer.key_map.assign([0, 8, 9], vectors_for([0, 8, 9]))
    assert held(layer, range(10)) == {0, kept, 8, 9}
    assert (layer.key_map.stats()["evicted"], layer.key_map.stats()["removed"]) == (1, 0)


@pytest.mark.parametrize(
    ("evict", "keys", "vectors", "words"),
    [
        (None, [1, 5, 6], None, "room for 1 more keys, and 2"),
        ("lru", [5, 6, 7, 8], None, "room for 3 more keys, and 4"),
        ("lru", [5, 6, 5], None, "positions 0 and 2"),
        ("lru", [5, tf_embag.NO_ID], None, "position 1"),
        ("lru", [5, 77], None, "padding key"),
        ("lru", {5, 6}, None, "has no order"),
        ("lru", [[5]], np.ones((1, WIDTH)), "must be a vector"),
        ("lru", [5], np.ones((1, 3)), r"shape \(1, 4\)"),
    ],
)
def test_a_refused_assign_changes_nothing(evict, keys, vectors, words):
    train(layer := built(4, Keys(evict=evict), padding_idx=77), SGD(), [1, 2])
    layer.key_map.assign([3], vectors_for([3]))  # which no later assign may evict before a step
    before = as_dict(layer), layer.key_map.stats()
    with pytest.raises(ValueError, match=words):
        layer.key_map.assign(keys, np.ones((len(keys), WIDTH)) if vectors is None else vectors)
    assert (as_dict(layer), layer.key_map.stats()) == before


def test_the_keys_and_values_of_a_dict_can_be_assigned():
    layer, vectors = built(), dict(zip([9, 2], vectors_for([9, 2]).tolist(), strict=True))
    layer.key_map.assign(vectors.keys(), vectors.values())
    assert as_dict(layer) == vectors


@pytest.mark.parametrize("keys", [["a", None], ["a", 7], pd.Series(["a", np.nan])], ids=range(3))
def test_a_key_that_is_no_string_among_strings_is_named(keys):
    with pytest.raises(TypeError, match="position 1 holds"):
        built().key_map.assign(keys, np.ones((2, WIDTH)))


@pytest.mark.parametrize("shards_asked", [1, 3])
def test_a_sharded_table_removes_and_saves_its_keys_once_quantized(shards_asked, tmp_path):
    layer, keys = built(12, shards=2), np.arange(1, 13)
    layer.key_map.assign(keys, vectors_for(keys))
    with splitting_tables(shards_asked):  # packed rows are smaller, so a partitioner makes fewer
        layer.quantize("int8")
    kept = {key: row for key, row in as_dict(layer).items() if key % 2}
    assert layer.key_map.remove(keys[1::2]) == 6
    assert as_dict(layer) == kept
    compiled(layer).save(tmp_path / "model.keras")
    assert as_dict(keras.saving.load_model(tmp_path / "model.keras").get_layer("bag")) == kept
    path, other = tf_embag.checkpoint(layer).write(tmp_path / "step"), built(12, quantized="int8")
    tf_embag.checkpoint(other).read(path).assert_consumed()
    assert as_dict(other) == kept


def test_a_quantized_table_takes_no_keys():
    (layer := built()).quantize("int8")
    with pytest.raises(ValueError, match="'bag' is quantized"):
        layer.key_map.assign([1], vectors_for([1]))


def test_a_follower_gets_assigned_keys_and_new_vectors(tmp_path):
    layer, follower = built(), built()
    train(layer, SGD(), [1, 2])
    (log := tf_embag.ChangeLog(layer, tmp_path)).save()
    layer.key_map.assign([2, 3], vectors_for([2, 3]))
    log.save()
    tf_embag.apply_changes(follower, tmp_path)
    assert as_dict(follower) == as_dict(layer)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_traced_step_stops_and_resumes_admitting(shards):
    layer, optimizer = built(8, Keys(min_count=2, evict="lfu"), shards), SGD(0.1)
    optimizer.build(layer.trainable_weights)
    step = tf.function(lambda keys: train(layer, optimizer, keys), autograph=False)
    step(tf.constant([1, 1, 2]))
    before, weights = rows_of(layer, [1]), layer.get_weights()
    layer.key_map.admitting = False
    step(tf.constant([1, 2, 3]))
    step(tf.constant([4, 4, 4]))
    assert held(layer, range(5)) == {1}
    assert (rows_of(layer, [1]) != before).all()

    layer.key_map.remove([1])
    layer.set_weights(weights)
    assert layer.key_map.admitting is False
    layer.key_map.admitting = True
    step(tf.constant([2, 3, 4]))  # 3 and 4 were not counted meanwhile
    assert held(layer, range(5)) == {1, 2}
    assert step.experimental_get_tracing_count() == 1


def test_a_table_that_admits_nothing_trains_without_being_told_to():
    (layer := built()).key_map.assign([1], [[0.0] * WIDTH])
    layer.key_map.admitting = False
    with tf.GradientTape() as tape:
        loss = loss_of(layer(tf.constant([1])))
    SGD(0.5).apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    assert rows_of(layer, [1]).tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize("traced", [False, True])
def test_training_that_never_ends_a_step_is_refused(traced):
    layer = built()

    def step(keys):
        with tf.GradientTape() as tape:
            loss = loss_of(layer(keys, training=True))
        layer.embeddings.value.scatter_sub(tape.gradient(loss, layer.embeddings))

    step = tf.function(step, autograph=False) if traced else step
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'bag'.*tf_embag\.optimizers"):
        for key in range(101):
            step(tf.constant([key]))


def test_calls_without_a_gradient_and_long_steps_are_not_refused():
    layer = built()
    admit = tf.function(lambda: layer(tf.constant([1]), training=True), autograph=False)
    optimizer = SGD(gradient_accumulation_steps=120)
    step = tf.function(lambda: train(layer, optimizer, [2]), autograph=False)
    for function in (admit, step):
        for _ in range(120):
            function()
    assert (held(layer, range(3)), layer.key_map.stats()["steps"]) == ({1, 2}, 1)


def test_assign_and_set_weights_reach_every_replica(mirrored):
    with mirrored.scope():
        layer, other = built(), built()
        SGD(momentum=0.5).build(other.trainable_weights)
    layer.key_map.assign([3, 4], vectors_for([3, 4]))
    other.set_weights(layer.get_weights())
    for one in (layer, other):
        read = tf.function(lambda bag=one: mirrored.run(lambda: bag(tf.constant([3, 4]))))
        np.testing.assert_array_equal(read().values, [vectors_for([3, 4])] * 2)


@pytest.mark.parametrize("how", ["eagerly", "traced", "sharded", "on replicas"])
def test_a_table_whose_output_the_loss_ignores_still_ends_its_steps(how, mirrored):
    strategy = mirrored if how == "on replicas" else tf.distribute.get_strategy()
    tables = {name: tf_embag.Table(name, 2, WIDTH, keys=Keys()) for name in ("a", "b", "absent")}
    with strategy.scope(), splitting_tables(2 if how == "sharded" else 1):
        (layer := tf_embag.layers.EmbeddingBagCollection(tables)).build()
        (optimizer := Adagrad()).build(weights := layer.trainable_weights)

    def step(keys):
        with tf.GradientTape() as tape:
            loss = loss_of(layer({"a": keys, "b": keys}, training=True)["a"])
        optimizer.apply(tape.gradient(loss, weights), weights)

    def run(keys):
        strategy.run(step, (keys,))

    run = run if how == "eagerly" else tf.function(run, autograph=False)
    with pytest.warns(UserWarning) as caught:
        for key in range(4):
            run(tf.constant([key]))
    assert any("'b' is looked up" in str(one.message) for one in caught)
    stats = {name: key_map.stats() for name, key_map in layer.key_map.items()}
    assert stats["b"] == stats["a"]
    assert (stats["b"]["steps"], stats["b"]["admitted"], stats["absent"]["steps"]) == (4, 4, 0)
    facts = tf_embag.summary(layer, optimizer)
    assert [facts[name]["update"] == "frozen" for name in tables] == [False, True, True]
