"""What `get_weights`, `set_weights`, `set_tables` and exports make of a table's keys."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keyed_models import WIDTH, compiled, held, keyed_layer, rows_of, train
from local_shards import splitting_tables

import tf_embag
from tf_embag import Keys
from tf_embag.optimizers import Adagrad, Adam, Ftrl

pytestmark = pytest.mark.native

KEYS = [0, -1, 7, 2**63 - 1, -(2**63) + 1, 2**53 + 1]


def built(rows=16, keys=None, shards=1):
    with splitting_tables(shards):
        (layer := keyed_layer(rows, keys, name="bag")).build()
    return layer


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    "blend",
    [lambda w: np.mean([w, w], 0), lambda w: 0.3 * w + 0.7 * w, lambda w: sum([w / 7] * 7)],
    ids=["mean", "weighted", "sevenths"],
)
def test_an_average_of_equal_models_keeps_every_key(blend, shards):
    layer, other = (built(keys=Keys(oov_buckets=1), shards=shards) for _ in range(2))
    train(layer, Adagrad(), KEYS)
    train(other, Adagrad(), [99])
    other.set_weights([blend(weight) for weight in layer.get_weights()])
    assert held(other, [*KEYS, 99]) == set(KEYS)
    np.testing.assert_allclose(rows_of(other, KEYS), rows_of(layer, KEYS), 1e-5)
    assert [other.key_map.stats()[x] for x in ("held", "admitted", "removed")] == [6, 7, 1]


@pytest.mark.parametrize("theirs", [[1, 3], [1]])
def test_an_average_of_other_keys_is_refused_and_keeps_the_keys(theirs):
    layer, other = built(), built()
    train(layer, Adagrad(), [1, 2])
    train(other, Adagrad(), theirs)
    pairs = zip(layer.get_weights(), other.get_weights(), strict=True)
    with pytest.raises(ValueError, match=r"'bag'.*row 1 is no key.*averaged only"):
        layer.set_weights([np.mean(pair, 0) for pair in pairs])
    assert held(layer, range(5)) == {1, 2}


def test_weights_that_were_rounded_or_have_other_shared_rows_are_refused():
    train(layer := built(keys=Keys(oov_buckets=1)), Adagrad(), KEYS)
    with pytest.raises(ValueError, match="must stay float64"):
        layer.set_weights([weight.astype("float32") for weight in layer.get_weights()])
    with pytest.raises(ValueError, match="same oov_buckets"):
        built().set_weights(layer.get_weights())


@pytest.mark.parametrize("make", [lambda: Ftrl(0.1), lambda: Adam(0.1, use_ema=True)])
def test_keys_that_early_stopping_brings_back_get_no_other_keys_state(make):
    keys = np.arange(64)
    model = compiled(layer := built(64), make())
    train(layer, model.optimizer, keys)
    (stopping := keras.callbacks.EarlyStopping("loss", restore_best_weights=True)).set_model(model)
    stopping.on_train_begin()
    stopping.on_epoch_end(0, {"loss": 1.0})
    for _ in range(3):
        train(layer, model.optimizer, keys + 100)
    assert not held(layer, keys)
    stopping.on_train_end()

    fresh = compiled(built(64), make())
    fresh.set_weights(model.get_weights())
    fresh.optimizer.build(fresh.trainable_weights)
    fresh.optimizer.iterations.assign(4)
    for one in (model, fresh):
        train(one.layers[-1], one.optimizer, keys)
    assert held(layer, keys) == set(keys)
    np.testing.assert_array_equal(rows_of(layer, keys), rows_of(fresh.layers[-1], keys))


def test_keys_that_stay_in_their_rows_keep_their_state():
    train(layer := built(2), optimizer := Adagrad(), [1, 2])
    weights = layer.get_weights()
    train(layer, optimizer, [1, 3])
    before = optimizer.variables[-1].numpy()
    layer.set_weights(weights)
    np.testing.assert_array_equal(optimizer.variables[-1], before * [[1], [0]])


def ten_small_tables():
    inputs = {f"t{i}": keras.Input((), dtype="int64", name=f"t{i}") for i in range(10)}
    tables = {name: tf_embag.Table(name, 100, 16, keys=Keys(min_count=2)) for name in inputs}
    return keras.Model(inputs, tf_embag.layers.EmbeddingBagCollection(tables)(inputs))


def test_the_weights_hold_two_numbers_for_each_key_and_no_counter():
    model = ten_small_tables()
    assert model.count_params() == 10 * 100 * (16 + 2)
    assert all(weight.dtype.kind == "f" for weight in model.get_weights())


@pytest.mark.parametrize("export", [tf_embag.export, lambda m, path: m.export(path, verbose=False)])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_export_holds_no_counter(export, tmp_path):
    export(ten_small_tables(), tmp_path)
    assert sum(file.stat().st_size for file in (tmp_path / "variables").iterdir()) < 250_000


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_checkpoint_of_the_lists_of_weights_resumes_training(shards, in_background, tmp_path):
    def trained(keys):
        train(layer := built(shards=shards), optimizer := Adagrad(), keys)
        return layer, optimizer, tf.train.Checkpoint(a=optimizer.variables, b=layer.weights)

    (layer, optimizer, saving), (other, others, loading) = trained(KEYS), trained([99])
    options = tf.train.CheckpointOptions(enable_async=in_background)
    saving.save(str(tmp_path / "lists"), options)
    saving.sync()
    loading.restore(tf.train.latest_checkpoint(tmp_path)).assert_consumed()
    assert held(other, [*KEYS, 99]) == set(KEYS)
    train(layer, optimizer, KEYS)
    train(other, others, KEYS)
    np.testing.assert_array_equal(rows_of(other, KEYS), rows_of(layer, KEYS))


def test_a_saved_model_may_list_the_weights(tmp_path):
    train(layer := built(), Adagrad(), KEYS)
    module = tf.Module()
    module.layer, module.weights = layer, layer.weights
    module.rows = tf.function(lambda: layer(tf.constant(KEYS)[:, None]), input_signature=[])
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_array_equal(loaded.rows(), rows_of(layer, KEYS))
    np.testing.assert_equal([weight.numpy() for weight in loaded.weights], layer.get_weights())


def test_tensorboard_draws_the_weights(tmp_path):
    model = compiled(built(keys=Keys(min_count=2)))
    board = keras.callbacks.TensorBoard(tmp_path, histogram_freq=1, write_images=True)
    model.fit(tf.ragged.constant([[1], [1]], tf.int64), np.ones((2, WIDTH)), callbacks=[board])
    assert any(b"keys/image" in file.read_bytes() for file in (tmp_path / "train").iterdir())


def test_a_stateless_call_takes_and_returns_the_keys():
    train(layer := built(), Adagrad(), KEYS)

    @tf.function
    def call(keys):
        rows, (own,) = layer.stateless_call(
            layer.trainable_variables, layer.non_trainable_variables, keys
        )
        layer.non_trainable_variables[0].assign(own)
        return rows

    np.testing.assert_array_equal(call(tf.constant(KEYS)), rows_of(layer, KEYS))
    assert held(layer, KEYS) == set(KEYS)


def test_set_tables_refuses_rows_that_no_key_would_keep():
    train(layer := built(), Adagrad(), [1])
    with pytest.raises(ValueError, match=r"'bag'.*holds no key.*key_map\.assign"):
        built().set_tables(layer.get_tables())
    layer.set_tables({"bag": np.ones((16, WIDTH))})
    assert rows_of(layer, [1]).tolist() == [[1] * WIDTH]
