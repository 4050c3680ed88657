"""Where Keras offers no hook we use a private one. Losing it must never give a wrong result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import optimizer as keras_tf_optimizer

import tf_embag
from tf_embag._internals import (
    keras_files,
    keras_layers,
    keras_optimizers,
    keras_trainer,
    keras_weights,
)
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection
from tf_embag.optimizers import SGD
from tf_embag.tables.weights import TableWeight

IDS, TARGET = np.array([[1, 2]]), np.ones((1, 2))


def model_of(optimizer=None, **options):
    bag = EmbeddingBag(6, 2, name="bag", **options)
    model = keras.Sequential([keras.Input([2], dtype="int64"), bag])
    if optimizer is not None:
        model.compile(optimizer, "mse")
    return model


def assert_followed(model, log):
    log.save()
    tf_embag.apply_changes(follower := model_of(), log.folder)
    np.testing.assert_equal(follower.get_weights(), model.get_weights())


@pytest.fixture
def without_constraint_hook(monkeypatch):
    monkeypatch.delattr(TableWeight, "constraint")


@pytest.mark.usefixtures("without_constraint_hook")
def test_a_log_follows_an_optimizer_that_never_asks_for_the_constraint(tmp_path):
    model = model_of(ours := SGD(0.1))
    (log := tf_embag.ChangeLog(model, tmp_path)).save()
    model.train_on_batch(IDS, TARGET)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    for ids in (IDS + 2, IDS + 3):
        model.train_on_batch(ids, TARGET)
        assert_followed(model, log)
    assert ours.iterations == 1  # it is still alive, and still built for the table


def test_a_log_follows_a_restore_that_no_weight_hears_of(monkeypatch, tmp_path):
    monkeypatch.delattr(keras_weights.AdoptingWeight, "_restore_from_tensors")
    model = model_of(trainable=False)
    (log := tf_embag.ChangeLog(model, tmp_path / "log")).save()
    path = tf.train.Checkpoint(model_of().layers[0]).write(tmp_path / "step")
    tf.train.Checkpoint(model.layers[0]).read(path).assert_consumed()
    for base in keras.Variable.__mro__:
        if "_restore_from_tensors" in vars(base):
            monkeypatch.delattr(base, "_restore_from_tensors")
    assert_followed(model, log)


def test_a_row_optimizer_refuses_a_keras_that_would_bypass_its_update(monkeypatch):
    monkeypatch.delattr(keras_tf_optimizer.base_optimizer.BaseOptimizer, "_backend_apply_gradients")
    with pytest.raises(RuntimeError, match="Upgrade tf_embag"):
        SGD()


@pytest.mark.filterwarnings("ignore:Skipping nested container")
def test_skip_mismatch_says_so_when_it_cannot_load_a_part_of_a_layer(monkeypatch, tmp_path):
    def make(rows):
        tables = {"a": tf_embag.Table("a", 6, 2), "b": tf_embag.Table("b", rows, 2)}
        inputs = {name: keras.Input([2], dtype="int64", name=name) for name in tables}
        return keras.Model(inputs, EmbeddingBagCollection(tables)(inputs))

    monkeypatch.setattr(keras_files, "_LOADER", "renamed")
    make(6).save_weights(path := tmp_path / "model.weights.h5")
    before = (model := make(7)).get_weights()
    with pytest.warns(UserWarning, match=r"(?s)could not be loaded.*None of its tables was loaded"):
        model.load_weights(path, skip_mismatch=True)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_an_unknown_swap_of_averages_gives_keras_s_result_or_an_error(monkeypatch):
    def predict(dtype):
        model = model_of(SGD(0.3, use_ema=True, ema_momentum=0.5), dtype=dtype)
        model.run_eagerly = True
        for target in (TARGET, -TARGET):
            model.train_on_batch(IDS, target)
        average = model.optimizer.variables[2].numpy()[IDS].mean(1)
        assert not np.allclose(model(IDS), average, atol=1e-3)
        return model.predict(IDS, callbacks=[keras.callbacks.SwapEMAWeights()], verbose=0), average

    monkeypatch.setattr(keras_optimizers, "_SWAP_WISHES", {})
    np.testing.assert_allclose(*predict("float32"), atol=1e-6)
    with pytest.raises(TypeError, match="keep the weight in float32"):
        predict("float16")


@pytest.mark.native
def test_keras_s_optimizer_is_refused_although_it_cannot_be_named(monkeypatch):
    monkeypatch.setattr(keras_optimizers, "calling_optimizer", lambda: None)
    with pytest.raises(TypeError, match="Keras's own optimizers"):
        model_of("adam", keys=tf_embag.Keys()).train_on_batch(IDS, TARGET)


@pytest.mark.native
def test_xla_refuses_keys_if_auto_could_not_be_kept_from_it(monkeypatch):
    monkeypatch.setattr(keras_layers, "resolving_auto_jit", lambda: None)
    model = model_of(keys=tf_embag.Keys())
    model.compile(SGD(), "mse", jit_compile=keras.src.trainers.trainer.model_supports_jit(model))
    with pytest.raises(ValueError, match="jit_compile=False"):
        model.train_on_batch(IDS, TARGET)


@pytest.mark.parametrize("hook", ["_convert_inputs_to_tensors", "_maybe_symbolic_build"])
def test_a_model_refuses_a_keras_that_would_not_call_it(hook, monkeypatch):
    for owner in keras_trainer.Functional.__mro__:
        if hook in vars(owner):
            monkeypatch.delattr(owner, hook)
    with pytest.raises(RuntimeError, match=rf"{hook}.*use keras\.Model"):
        tf_embag.Model()
