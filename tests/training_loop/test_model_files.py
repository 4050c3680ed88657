"""Saving, loading and exporting a `tf_embag.Model`."""

import pickle
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import batches, compiled, examples, functional, subclassed

import tf_embag

NAMES = ["numbers", "ragged", "sparse"]


@keras.saving.register_keras_serializable(package="tests")
class OwnStep(tf_embag.Model):
    pass


@pytest.mark.parametrize("base", [tf_embag.Model, OwnStep])
def test_a_model_loads_as_itself(tmp_path, base):
    model, (features, _) = compiled(functional(NAMES, base)), examples(3, NAMES)
    model.fit(batches(2, 2, NAMES), verbose=0)
    model.save(tmp_path / "model.keras")
    assert [path.name for path in tmp_path.iterdir()] == ["model.keras"]
    for copy in (
        keras.saving.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert type(copy) is type(model) and copy.optimizer.iterations == 1
        np.testing.assert_array_equal(copy(features), model(features))


def test_weights_move_between_it_and_a_keras_model_through_a_link(tmp_path):
    model, plain = functional(NAMES), functional(NAMES, keras.Model)
    link, file = tmp_path / "latest.weights.h5", tmp_path / "1.weights.h5"
    file.touch(0o600)
    link.symlink_to(file)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    model.save_weights(link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    plain.load_weights(file)
    np.testing.assert_equal(plain.get_weights(), model.get_weights())


KILLED = """
import os, signal, sys
import keras, tf_embag

ids = keras.Input((2,), dtype="int64")
model = tf_embag.Model(ids, tf_embag.layers.EmbeddingBag(9, 2)(ids))
model.layers[1].save_own_variables = lambda _: os.kill(os.getpid(), signal.SIGKILL)
if os.fork():
    os.wait()
    model.save(sys.argv[1])
model.save_weights(sys.argv[2])
"""


@pytest.mark.slow
def test_a_process_that_is_killed_while_saving_leaves_the_earlier_file(tmp_path):
    model, paths = functional(NAMES), [tmp_path / "model.keras", tmp_path / "model.weights.h5"]
    model.save(paths[0])
    model.save_weights(paths[1])
    done = subprocess.run([sys.executable, "-c", KILLED, *paths], check=False)
    assert done.returncode == -signal.SIGKILL and len(list(tmp_path.iterdir())) > 2
    loaded = keras.saving.load_model(paths[0])
    loaded.load_weights(paths[1])
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    model.save(paths[0])
    assert sorted(tmp_path.iterdir()) == paths


@pytest.mark.parametrize("make", [functional, pytest.param(subclassed, marks=pytest.mark.slow)])
def test_export_keeps_ragged_and_sparse_inputs(tmp_path, make):
    model, (features, _) = make(NAMES), examples(5, NAMES)
    model(examples(1, NAMES)[0])
    model.export(tmp_path)
    ragged, sparse = features["ragged"], features["sparse"]
    (served,) = (
        tf.saved_model.load(tmp_path)
        .signatures["serving_default"](
            numbers=features["numbers"],
            ragged_values=ragged.values,
            ragged_row_splits=ragged.row_splits,
            sparse_indices=sparse.indices,
            sparse_values=sparse.values,
            sparse_dense_shape=sparse.dense_shape,
        )
        .values()
    )
    np.testing.assert_allclose(served, model(features), rtol=1e-6)


@pytest.mark.slow
def test_export_of_dense_inputs_is_that_of_keras(tmp_path):
    model, (features, _) = functional(["pair", "numbers"]), examples(5, ["pair", "numbers"])
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(loaded.serve(features), model(features), rtol=1e-6)
