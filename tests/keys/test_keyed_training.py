"""Admission, eviction and removal, and what they do to rows and optimizer state."""

import collections
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keyed_models import (
    WIDTH,
    compiled,
    held,
    keyed_layer,
    loss_of,
    rows_of,
    seeded_normal,
    train,
    training_meanwhile,
)

import tf_embag
from tf_embag import Keys
from tf_embag.layers import EmbeddingBag, compilation
from tf_embag.lookup.plan import Plan
from tf_embag.optimizers import SGD, Adagrad, Adam, AdamW, Ftrl, RowwiseAdagrad, Split

pytestmark = pytest.mark.native

OPTIMIZERS = {
    "sgd": lambda: SGD(0.1),
    "momentum": lambda: SGD(0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda: Adagrad(0.1, initial_accumulator_value=0.3),
    "rowwise": lambda: RowwiseAdagrad(0.1),
    "amsgrad": lambda: Adam(0.1, amsgrad=True),
    "adamw": lambda: AdamW(0.1, weight_decay=0.1),
    "ftrl": lambda: Ftrl(0.1, l1_regularization_strength=0.01),
    "clipped": lambda: Adam(0.1, clipnorm=1.0),
    "accumulated": lambda: Adagrad(0.1, gradient_accumulation_steps=2),
    "averaged": lambda: Adagrad(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "split": lambda: Split(Adagrad(0.1), "sgd"),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(Adagrad(0.1)),
}
VOCABULARY = np.array([0, -5, 2**40, 2**62, 17, 99])


def check_against_known_vocabulary(make_optimizer, traced=False, **options):
    options = {"embeddings_initializer": "zeros", "combiner": "sum"} | options
    keyed, plain = keyed_layer(6, **options), EmbeddingBag(6, WIDTH, **options)
    batches = np.random.default_rng(0).integers(0, [[[2]], [[4]], [[5]], [[6]]], (4, 3, 2))
    for layer, ids in ((keyed, VOCABULARY[batches]), (plain, batches)):
        step = (tf.function if traced else lambda f: f)(train)
        optimizer = make_optimizer()
        for batch in ids:
            step(layer, optimizer, tf.constant(batch))
    assert rows_of(plain, range(6)).any()
    np.testing.assert_array_equal(rows_of(keyed, VOCABULARY), rows_of(plain, range(6)))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_equals_a_table_whose_vocabulary_was_known(name):
    check_against_known_vocabulary(OPTIMIZERS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_traced_training_equals_a_table_whose_vocabulary_was_known(name):
    check_against_known_vocabulary(OPTIMIZERS[name], traced=True)


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 0.1},
        {"scale_grad_by_freq": True, "combiner": "sqrtn"},
        {"sparse": False},
        {"dtype": "float64", "combiner": None},
        {"embeddings_constraint": "max_norm"},
    ],
    ids=str,
)
def test_options_train_as_in_a_plain_table(options):
    check_against_known_vocabulary(OPTIMIZERS["adagrad"], **options)


def test_the_portable_lookup_and_update_train_a_keyed_table():
    with tf_embag.backend("portable"):
        check_against_known_vocabulary(OPTIMIZERS["rowwise"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_key_that_takes_a_freed_row_trains_as_in_a_new_table(name):
    results = []
    for earlier, removes in (([tf_embag.NO_ID], False), ([1], False), ([1], True)):
        layer, optimizer = (
            keyed_layer(1, embeddings_initializer=seeded_normal()),
            OPTIMIZERS[name](),
        )
        for _ in range(2):
            train(layer, optimizer, earlier)
        if removes:
            layer.key_map.remove(earlier)
        for _ in range(2):
            train(layer, optimizer, [2])
        results.append(rows_of(layer, [2]))
    assert results[0].all()
    np.testing.assert_array_equal(results[1:], results[:1] * 2)


def test_an_optimizer_that_is_built_after_the_lookup_was_traced_still_starts_rows_afresh():
    layer, new = (keyed_layer(1, embeddings_initializer=seeded_normal()) for _ in range(2))
    traced = tf.function(lambda keys: layer(keys, training=True))
    traced(tf.constant([1]))
    optimizer = Adagrad(0.1)
    for key in (1, 2):
        with tf.GradientTape() as tape:
            loss = loss_of(traced(tf.constant([key])))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    train(new, Adagrad(0.1), [2])
    np.testing.assert_array_equal(rows_of(layer, [2]), rows_of(new, [2]))


def test_three_keys_for_two_rows_leave_one_without_and_evict_none_of_the_step():
    layer, optimizer = keyed_layer(2), SGD(0.1)
    train(layer, optimizer, [8, 9])
    assert np.array(train(layer, optimizer, [1, 2, 3, 3])).any(1).tolist() == [1, 1, 0, 0]
    layer(tf.constant([1, 4]), training=True)
    layer(tf.constant([5]), training=True)  # in the same step
    assert held(layer, range(10)) == {1, 4}
    totals = {"admitted": 5, "evicted": 3, "removed": 0, "missed": 3, "steps": 2}
    assert layer.key_map.stats() == {"held": 2, "capacity": 2, **totals}


def test_a_step_lasts_until_accumulated_gradients_are_applied():
    layer, optimizer = keyed_layer(1), OPTIMIZERS["accumulated"]()
    for key, owner in ((1, 1), (2, 1), (3, 3)):
        train(layer, optimizer, [key])
        assert held(layer, range(4)) == {owner}


@pytest.mark.parametrize(("evict", "kept"), [("lru", {2, 3}), ("lfu", {1, 3}), (None, {1, 2})])
def test_a_full_table_follows_its_policy(evict, kept):
    layer, optimizer = keyed_layer(2, Keys(evict=evict)), SGD(0.1)
    for batch in ([1, 1], [1, 2], [2], [3]):
        train(layer, optimizer, batch)
    assert held(layer, range(4)) == kept


def test_keys_share_trainable_buckets_until_they_are_seen_often_enough():
    layer = keyed_layer(4, Keys(min_count=3, oov_buckets=1), embeddings_initializer="zeros")
    train(layer, SGD(0.1), [1, 2, 2])
    assert len(layer.key_map) == 0
    assert rows_of(layer, [77]).all()
    assert np.array(train(layer, SGD(0.1), [1, 2])).any(1).tolist() == [True, False]
    assert held(layer, [1, 2]) == {2}


def test_removal_wipes_rows_and_optimizer_state():
    layer, optimizer = keyed_layer(3), Adagrad(0.1, initial_accumulator_value=0.5)
    for batch in (["a"], ["b"], ["c"]):
        train(layer, optimizer, batch)
    assert layer.key_map.remove_idle(2) == 1
    assert layer.key_map.remove(["c", "c", "never"]) == 1
    assert held(layer, ["a", "b", "c"]) == {"b"}
    assert np.array(layer.embeddings).any(1).tolist() == [False, True, False]
    assert (np.array(optimizer.variables[-1]) == 0.5).all(1).tolist() == [True, False, True]


def test_the_gradient_of_a_key_removed_within_its_step_reaches_no_other_key():
    layer, optimizer = keyed_layer(1), SGD(0.1)
    with tf.GradientTape() as tape:
        loss = loss_of(layer(tf.constant([1]), training=True))
    layer.key_map.remove([1])
    assert not np.array(layer(tf.constant([2]), training=True)).any()
    optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    assert not np.array(layer.embeddings).any()
    layer(tf.constant([2]), training=True)
    layer.key_map.remove([2])  # without a tape no gradient can come, so the row is free at once
    layer(tf.constant([3]), training=True)
    assert held(layer, range(4)) == {3}


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [
        (keras.initializers.RandomNormal(2.0, 0.5), 2.0, 0.5),
        ("glorot_normal", 0.0, (2 / 3004) ** 0.5),
        (tf_embag.initializers.TensorBuilder("lecun_uniform", (3000, 4)).fan_in(4).gain(3), 0, 1.5),
        (lambda shape, dtype: keras.random.uniform(shape, 0, 12, dtype), 6.0, 12**0.5),
    ],
)
def test_new_rows_follow_the_initializer_and_differ(initializer, mean, deviation):
    layer = keyed_layer(3000, embeddings_initializer=initializer, dtype="float32")
    layer.embeddings.assign(np.full((3000, WIDTH), 99.0))
    rows = np.array(layer(tf.range(3000), training=True))
    assert len(np.unique(rows, axis=0)) == 3000
    assert abs(rows.mean() - mean) < 0.05 * deviation
    assert rows.std() == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_rows_are_drawn_and_trained(dtype):
    layer = keyed_layer(1, dtype=dtype, embeddings_initializer="ones")
    optimizer = Adagrad(0.25, initial_accumulator_value=0.0)
    for key in (1, 2):
        assert train(layer, optimizer, [key]).numpy().tolist() == [[1] * WIDTH]
        assert rows_of(layer, [key]).tolist() == [[1, 1.25, 1.25, 1.25]]


def test_fit_trains_on_strings_and_evaluate_admits_none():
    model = compiled(layer := keyed_layer(), Adagrad(0.5), "string")
    keys, labels = tf.ragged.constant([["a"], ["b", "c"]]), np.array([[1.0] * 4, [-1.0] * 4])
    unseen = tf.ragged.constant([["d"], ["e"]])
    model.fit(keys, labels, epochs=8, verbose=0)
    assert model.evaluate(unseen, labels, verbose=0) == 1
    np.testing.assert_allclose(model(keys), labels, atol=0.1)
    assert (len(layer.key_map), layer.key_map.stats()["steps"]) == (3, 8)


def test_another_optimizer_is_refused_by_name_even_after_one_of_ours():
    model = compiled(layer := keyed_layer(name="films"))
    keys = tf.ragged.constant([[1]], tf.int64)
    train(model, model.optimizer, keys)
    before = layer.get_weights()
    model.compile("rmsprop", "mse")
    with pytest.raises(TypeError, match=r"'films'.*Keras's own RMSprop.*tf_embag\.optimizers"):
        model.train_on_batch(keys, np.ones((1, WIDTH)))
    np.testing.assert_equal(layer.get_weights(), before)
    with pytest.raises(TypeError, match="Keras's own SGD"):
        train(layer, Split(keras.optimizers.SGD(), SGD()), [1])
    train(keyed_layer(keys="hash"), keras.optimizers.SGD(), [1])


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_model_that_hides_training_from_its_table_is_refused(eagerly):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.bag = keyed_layer(name="films")

        def call(self, keys):
            return self.bag(keys)

    model = Model()
    train(model.bag, SGD(), [1])  # which must not excuse the later steps
    model.compile(SGD(), "mse", run_eagerly=eagerly)
    with pytest.raises(ValueError, match=r"'films'.*admit no keys.*`training` argument"):
        model.train_on_batch(np.array([[1]]), np.ones((1, WIDTH)))


def test_auto_leaves_xla_off_for_a_map(monkeypatch):
    monkeypatch.setattr(compilation.keras_layers, "resolving_auto_jit", lambda: True)
    monkeypatch.setattr(compilation, "auto_may_choose_xla", lambda model: True)
    assert not keyed_layer().supports_jit
    assert keyed_layer(keys="hash").supports_jit


def test_the_map_takes_under_40_bytes_a_row():
    layer = keyed_layer(100_000)
    layer.build(None)
    assert (
        sum(part.numpy().nbytes for part in layer.plan().stores[layer.name].keys.variables())
        < 40 * 100_000
    )


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("traced", [False, True])
def test_a_row_that_changes_hands_during_a_lookup_is_not_read(backend, traced, monkeypatch):
    layer, optimizer = keyed_layer(2), SGD(0.0)
    train(layer, optimizer, [1, 2])
    expected = rows_of(layer, [[2]])
    pool, evictions = Plan._look_up_rows, [[2, 3]]

    def evict(_):
        if evictions:
            with monkeypatch.context() as patch:
                patch.setattr(Plan, "_look_up_rows", pool)
                train(layer, optimizer, evictions.pop())

    def pool_after_eviction(plan, inputs, options):
        rows = inputs["ids"].as_given().tensor.ids
        done = tf.py_function(evict, [rows], [])
        with tf.control_dependencies([done] if traced else []):
            return pool(plan, inputs, options)

    monkeypatch.setattr(Plan, "_look_up_rows", pool_after_eviction)
    read = tf.function(layer) if traced else layer
    np.testing.assert_array_equal(read(tf.constant([[1, 2]])), expected)
    assert not evictions


def test_a_traced_lookup_reads_the_table_only_after_the_maps_version(backend):
    (layer := keyed_layer()).build()
    graph = tf.function(lambda: layer(tf.constant([[1, 2]]))).get_concrete_function().graph
    inner = {id(outer): handle for outer, handle in graph.captures}
    table = inner[id(layer.embeddings.value.handle)]
    after = {inner[id(layer.key_map.shards[0].variables.control.handle)].op}
    for op in graph.get_operations():
        if after & {*op.control_inputs, *(tensor.op for tensor in op.inputs)}:
            after.add(op)
    assert set(table.consumers()) <= after


def test_lookups_beside_training_see_a_keys_own_row_or_none():
    keys = tf.range(64)
    first_rows = np.array(
        keyed_layer(64, embeddings_initializer=seeded_normal())(keys, training=True)
    )
    layer, optimizer = keyed_layer(8, embeddings_initializer=seeded_normal()), SGD(0.0)
    step = tf.function(lambda number: train(layer, optimizer, (number * 8 + keys[:8]) % 64))
    traced, seen = tf.function(layer), collections.Counter()

    def read(function):
        while layer.key_map.stats()["steps"] < 150:
            rows = np.array(function(keys))
            found = rows.any(1)
            np.testing.assert_array_equal(rows[found], first_rows[found])
            seen.update(np.flatnonzero(found))

    with training_meanwhile(lambda n: step(tf.constant(n))), ThreadPoolExecutor(2) as pool:
        list(pool.map(read, [layer, traced]))
    assert len(seen) > 8
