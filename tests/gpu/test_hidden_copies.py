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


def test_rows_of_a_quantized_table_are_read_on_the_gpu():
    table = tf.Variable(np.arange(2 * ROWS).reshape(ROWS, 2).astype(np.uint8))
    with crossings() as sizes:
        assert indexing.gather_rows(table, [5, 1]).numpy().tolist() == [[10, 11], [2, 3]]
    assert max(sizes) < ROWS
