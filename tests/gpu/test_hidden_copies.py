"""No table, and nothing with an entry for each of its rows, moves between host and GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from simulated_gpu import crossings, needs_gpus

import tf_embag
from tf_embag.backends.portable import indexing

pytestmark = needs_gpus(1)

ROWS = 50_000
IDS = np.int64([[3, 7, 7], [ROWS - 1, 1, 20_000]])


def ranker():
    ids = keras.Input([3], dtype="int64", name="ids")
    bag = tf_embag.layers.EmbeddingBag(ROWS, 8, name="items")
    return keras.Model(ids, keras.layers.Dense(1, name="score")(bag(ids)))


@pytest.fixture
def logged(tmp_path):
    """A model whose log has a full file, and whose next step is traced."""
    model = ranker()
    model.compile(tf_embag.optimizers.Adagrad(0.5), "mse", jit_compile=False)
    log = tf_embag.ChangeLog(model, tmp_path)
    model.train_on_batch(IDS, np.ones(2))
    log.save()
    return model, log


def test_a_logged_step_keeps_its_marks_on_the_gpu(logged):
    model, log = logged
    with crossings() as sizes:
        model.train_on_batch(IDS, np.ones(2))
        log.save()
    assert max(sizes) < ROWS


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_only_the_changed_rows_reach_a_quantized_table(logged, tmp_path, mode, monkeypatch):
    monkeypatch.setattr(indexing, "_SPAN_BYTES", 2**18)  # so that there are several
    (model, log), follower = logged, ranker()
    table = follower.get_layer("items")
    table.quantize(mode)
    tf_embag.apply_changes(follower, tmp_path)
    model.train_on_batch(IDS, np.ones(2))
    log.save()
    with crossings() as sizes:
        tf_embag.apply_changes(follower, tmp_path)
        follower(IDS)
    assert max(sizes) < ROWS
    model.get_layer("items").quantize(mode)
    np.testing.assert_array_equal(table.embeddings, model.get_layer("items").embeddings)


def crossings_of_a_step(bag, ids, ragged=False):
    """The bytes of each copy in one step of `fit`, once it is traced."""
    inputs = keras.Input([None], dtype="int64", ragged=ragged)
    model = keras.Sequential([inputs, bag, keras.layers.Dense(1, activation="sigmoid")])
    model.compile(tf_embag.optimizers.Adagrad(), "binary_crossentropy", jit_compile=False)
    with tf.device("CPU"):
        ids = tf.ragged.constant(ids, tf.int64) if ragged else tf.constant(ids)
        batches = tf.data.Dataset.from_tensor_slices((ids, tf.ones(ids.shape[0]))).batch(1000)
    model.fit(batches, verbose=0, shuffle=False)
    steps = iter(batches.repeat())
    model.train_function(steps)
    with crossings() as sizes:
        model.train_function(steps)
    return [size for size in sizes if size]  # the others only say that a branch was not taken


def test_a_step_moves_the_batch_one_check_and_a_few_sizes():
    bag = tf_embag.layers.EmbeddingBag(ROWS, 32)
    sizes = crossings_of_a_step(bag, [[3, 7, 7], [], [9, 1]], ragged=True)
    ids, splits, labels, check = 40, 32, 12, 1
    assert sorted(size for size in sizes if size > 8) == [labels, splits, ids]
    assert sizes.count(check) == 1
    assert len(sizes) <= 8


@pytest.mark.parametrize(
    "options", [{"combiner": "max", "max_norm": 1.0}, {"scale_grad_by_freq": True}], ids=str
)
def test_no_option_moves_more_than_the_ids(options):
    ids = np.random.randint(ROWS, size=(4, 50))
    sizes = crossings_of_a_step(tf_embag.layers.EmbeddingBag(ROWS, 32, **options), ids)
    assert [size for size in sizes if size >= ids.size] == [ids.nbytes]


@pytest.mark.parametrize("traced", [False, True])
def test_the_one_check_still_names_the_fault(traced):
    table = tf_embag.Table("items", 10, 2)
    layer = tf_embag.layers.EmbeddingBagCollection({"seen": table, "liked": table})

    def look_up(ids):
        with tf.device("CPU"):  # a failure must outrank the cancellation of this device's work
            ids = tf.nest.map_structure(tf.identity, ids, expand_composites=True)
        outputs = layer(ids)
        with tf.device("CPU"):
            return tf.sin(outputs["seen"])

    look_up = tf.function(look_up) if traced else look_up
    good = tf.ragged.constant([[1], [2, 3]], tf.int64)
    fault = r"Id \W*10\W* at position \W*2\W* \(bag \W*1\W*\) of feature \W+liked"
    with pytest.raises(tf.errors.InvalidArgumentError, match=fault):
        look_up({"seen": good, "liked": good.with_values(np.int64([1, 2, 10]))})
    falling = tf.RaggedTensor.from_row_splits(good.values, np.int64([0, 4, 3]), validate=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Bad offset \W*4\W.*seen"):
        look_up({"seen": falling, "liked": good})


def test_rows_of_a_quantized_table_are_read_on_the_gpu():
    table = tf.Variable(np.arange(2 * ROWS).reshape(ROWS, 2).astype(np.uint8))
    with crossings() as sizes:
        assert indexing.gather_rows(table, [5, 1]).numpy().tolist() == [[10, 11], [2, 3]]
    assert max(sizes) < ROWS
