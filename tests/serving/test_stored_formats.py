"""Files that earlier releases wrote still open, and give what they gave. See make_stored.py."""

import json
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from make_stored import (
    STORED,
    assert_scores,
    batch,
    build_model,
    load_saved_model,
    plain_objects,
    train_step,
)

import tf_embag

RELEASES = sorted(STORED.iterdir())
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
NATIVE = pytest.param("native", marks=pytest.mark.native)

REQUEST = {
    "text": ["Lost card", "", "Où est ma card?"],
    "history_values": [1, 2, 2, 7, 0],
    "history_row_splits": [0, 3, 3, 5],
    "counts_values": [1.0, 0.5, 2.0, 3.0, 1.0],
    "counts_row_splits": [0, 3, 3, 5],
    "tags_indices": [[0, 0], [1, 0], [1, 1]],
    "tags_values": [3, 0, 4],
    "tags_dense_shape": [3, 2],
}
SERVER = """
signature = loaded.signatures["serving_default"]
specs = signature.structured_input_signature[1]
scores = signature(**{n: tf.constant(v, specs[n].dtype) for n, v in request.items()})["score"]
"""
WITHOUT_TF_EMBAG = "sys.modules['tf_embag'] = None"  # importing it now raises ImportError


def assert_resumes(model, folder):
    assert_scores(model(batch()), folder)
    train_step(model)
    assert_scores(model(batch()), folder, "scores_after_a_step")


@each_release
def test_a_keras_file_predicts_and_resumes_training(folder, backend):
    assert_resumes(keras.saving.load_model(folder / "model.keras"), folder)


@pytest.mark.parametrize("file", sorted(STORED.glob("*/*.weights.h5")), ids=lambda f: f.parent.name)
def test_a_weights_file_restores_tables_vocabulary_and_optimizer(file):
    model = build_model(tokens=["other", "tokens", "altogether"])
    model.optimizer.build(model.trainable_variables)
    model.load_weights(file)
    assert_resumes(model, file.parent)


@each_release
def test_a_checkpoint_restores_tables_vocabulary_and_optimizer(folder):
    model = build_model(tokens=["other", "tokens", "altogether"])
    tf_embag.checkpoint(model).read(str(folder / "checkpoint" / "step")).assert_consumed()
    assert_resumes(model, folder)


@each_release
@pytest.mark.parametrize("kind", [NATIVE, "portable"])
def test_a_saved_model_serves(folder, kind):
    names = {"tf": tf, "loaded": load_saved_model(folder / kind, folder.name), "request": REQUEST}
    exec(SERVER, names)
    assert_scores(names["scores"], folder)


@pytest.mark.native
@each_release
def test_a_native_saved_model_has_the_gradients_of_its_portable_twin(folder):
    def gradients(kind):
        loaded = load_saved_model(folder / kind, folder.name)  # which owns the variables
        serve = loaded.signatures["serving_default"]
        specs = serve.structured_input_signature[1]
        request = {name: tf.constant(x, specs[name].dtype) for name, x in REQUEST.items()}
        with tf.GradientTape() as tape:
            tape.watch(request["counts_values"])
            scores = serve(**request)["score"]
        found = tape.gradient(scores, [request["counts_values"], *serve.variables])
        return [tf.convert_to_tensor(one) for one in found if one is not None]

    native = gradients("native")
    assert len(native) == 6  # the weights, three tables, and a dense layer's two variables
    for own, expected in zip(native, gradients("portable"), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("portable", "setup"),
    [
        (True, WITHOUT_TF_EMBAG),
        pytest.param(False, "import tf_embag", marks=pytest.mark.native),
        pytest.param(
            False,
            f"{WITHOUT_TF_EMBAG}; tf.load_op_library({str(tf_embag.backends.library.PATH)!r})",
            marks=pytest.mark.native,
        ),
    ],
    ids=["portable without the package", "native after import", "native with the library alone"],
)
def test_a_new_export_serves_in_a_new_process(tmp_path, portable, setup):
    model = keras.saving.load_model(RELEASES[-1] / "model.keras")
    tf_embag.export(model, tmp_path, portable=portable)
    assert (b"EmbagDirectLookup" in (tmp_path / "saved_model.pb").read_bytes()) != portable
    script = [
        "import sys, tensorflow as tf",
        setup,
        f"loaded, request = tf.saved_model.load({str(tmp_path)!r}), {REQUEST!a}",
        SERVER,
        "print(scores.numpy().tolist())",
    ]
    command = [sys.executable, "-c", "\n".join(script)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert_scores(json.loads(printed), RELEASES[-1])


@each_release
def test_pickled_objects_open_and_work(folder):
    old, new = pickle.loads((folder / "objects.pickle").read_bytes()), plain_objects()
    assert old["builder"] == new["builder"]
    assert old["engine"].batch_size == 8
    assert old["engine"].optimizer.learning_rate == 0.5
    for name, count in (("words", 1), ("delimited", 2)):
        tokenizer = tf_embag.layers.Tokenizer(
            ["Lost", "my Card"], tokenizer=old[name], oov_buckets=0
        )
        assert tokenizer(tf.constant(["Lost,my Card"])).to_list() == [[0, 1][:count]]
    layers = [tf_embag.layers.EmbeddingBagCollection({"a": one["table"]}) for one in (old, new)]
    assert layers[0].get_config()["tables"] == layers[1].get_config()["tables"]
    np.testing.assert_array_equal(*(layer({"a": np.array([[1, 5, 2]])})["a"] for layer in layers))


@each_release
def test_stored_optimizers_keep_the_defaults_of_their_release(folder):
    split = keras.saving.load_model(folder / "model.keras").optimizer
    (rowwise,) = (x for x in split.optimizers if isinstance(x, tf_embag.optimizers.RowwiseAdagrad))
    pickled = pickle.loads((folder / "objects.pickle").read_bytes())["engine"].optimizer
    expected = [(0.1, 1e-7)] * 2 if folder.name < "0.3" else [(0, 1e-10), (0, 1e-20)]
    assert [(one.initial_accumulator_value, one.epsilon) for one in (rowwise, pickled)] == expected
