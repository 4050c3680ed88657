"""Both layers survive configs, `.keras` files and checkpoints."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from batches import (
    E,
    assert_close,
    assert_equal,
    assert_same_bits,
    bag_layer,
    keras_input,
    ragged,
    random_batch,
    random_table,
    table_gradient,
)

import tf_embag
from tf_embag import Table
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection

EVERY_OPTION = {
    "combiner": "sqrtn",
    "include_last_offset": True,
    "padding_idx": -2,
    "max_norm": 1.5,
    "norm_type": np.inf,
    "scale_grad_by_freq": True,
    "sparse": False,
    "out_of_range": "skip",
    "embeddings_initializer": keras.initializers.Constant(2.0),
    "embeddings_regularizer": keras.regularizers.L1(0.5),
    "embeddings_constraint": keras.constraints.NonNeg(),
}


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


def through_json(layer):
    text = json.dumps(keras.saving.serialize_keras_object(layer))
    return keras.saving.deserialize_keras_object(json.loads(text))


@pytest.mark.parametrize("kind", ["bag", "collection"])
def test_every_option_survives_the_config(kind):
    batch = random_batch("row_splits", rows=9)
    given = batch.arguments()
    if kind == "bag":
        layer = through_json(EmbeddingBag(7, 3, **EVERY_OPTION, dtype="float64"))
        table, lookup = layer.embeddings, lambda: layer(**given)
    else:
        features = {"x": Table("t", 7, 3, **EVERY_OPTION)}
        layer = through_json(EmbeddingBagCollection(features, dtype="float64"))
        table = layer.embeddings["t"]
        lookup = lambda: layer({"x": given["ids"]}, offsets={"x": given["offsets"]})["x"]  # noqa: E731

    assert_equal(table[:, 0], [2, 2, 2, 2, 2, 0, 2])
    assert_equal(layer.losses, [18])
    assert isinstance(table.constraint, keras.constraints.NonNeg)
    values = 2 * random_table(7, 3, "float64")
    table.assign(values)
    meaning = {k: EVERY_OPTION[k] for k in ("combiner", "padding_idx", "max_norm", "norm_type")}
    with tf.GradientTape() as tape:
        output = lookup()
    gradient = tape.gradient(output, table)
    assert isinstance(gradient, tf.Tensor)
    assert_close(output, batch.pool(values, **meaning))
    expected, _ = batch.gradients(values, np.ones([8, 3]), **meaning, scale_grad_by_freq=True)
    assert_close(gradient, expected)


def test_no_combiner_and_the_mode_survive_the_config():
    layer = through_json(EmbeddingBag(6, 2, combiner=None, mode_override="backward_pass_only"))
    assert_equal(layer(np.array([[1, 2, 3]])), np.zeros([1, 3, 2]))


def test_numpy_numbers_as_options_can_be_saved():
    layer = EmbeddingBag(np.int64(6), np.int32(2), padding_idx=np.int64(1), max_norm=np.float32(9))
    assert_equal(through_json(layer).embeddings[1], [0, 0])


@pytest.mark.parametrize("form", ["ragged", "sparse", "dense", "offsets"])
def test_a_functional_model_gives_the_same_bits_after_loading(form, tmp_path):
    given = {
        k: v for k, v in random_batch(form, weights="float32").arguments().items() if v is not None
    }
    inputs = {name: keras_input(value, name=name) for name, value in given.items()}
    model = keras.Model(inputs, EmbeddingBag(11, 5, padding_idx=3)(**inputs))
    assert_same_bits(reloaded(model, tmp_path)(given), model(given))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_a_table_keeps_its_type_and_bits_in_a_file(dtype, tmp_path):
    table = random_table(dtype=dtype)
    model = keras.Sequential([keras.Input([3], dtype="int32"), bag_layer(table)])
    assert_same_bits(reloaded(model, tmp_path).layers[0].embeddings.numpy(), table)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_pretrained_table_is_stored_once_as_a_weight(freeze, tmp_path):
    table = random_table(4_000, 32)
    layer = EmbeddingBag.from_pretrained(table, freeze=freeze, padding_idx=0)
    model = keras.Sequential([keras.Input([3], dtype="int32"), layer])
    loaded = reloaded(model, tmp_path)
    assert_same_bits(loaded.layers[0].embeddings, table)
    assert len(loaded.trainable_weights) == (0 if freeze else 1)
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert archive.getinfo("config.json").file_size < 10_000
        assert sum(entry.file_size for entry in archive.infolist()) < 1.1 * table.nbytes


def collection_model():
    films = Table("films", 6, 2, combiner="sum")
    # The names are out of alphabetical order, and the tables have one shape, to catch a swap.
    features = {"z": Table("users", 6, 2), "seen": films, "a": Table("ads", 6, 2, trainable=False)}
    layer = EmbeddingBagCollection(features | {"film": films}, name="bags")
    given = dict.fromkeys(["z", "seen", "a", "film"], ragged([[0, 2], [], [5]]))
    inputs = {name: keras_input(ids, name=name) for name, ids in given.items()}
    return keras.Model(inputs, layer(inputs)), given


@pytest.mark.parametrize("way", ["keras", "weights", "tf.train.Checkpoint", "tf_embag.checkpoint"])
def test_a_collections_tables_come_back_under_their_names(way, tmp_path):
    (model, given), (loaded, _) = collection_model(), collection_model()
    if way == "keras":
        loaded = reloaded(model, tmp_path)
    elif way == "weights":
        model.save_weights(tmp_path / "model.weights.h5")
        loaded.load_weights(tmp_path / "model.weights.h5")
    else:
        checkpoint = tf.train.Checkpoint if way == "tf.train.Checkpoint" else tf_embag.checkpoint
        checkpoint(loaded).restore(checkpoint(model).save(str(tmp_path / "step")))
    assert (len(loaded.weights), len(loaded.trainable_weights)) == (3, 2)
    for name, table in model.get_layer("bags").embeddings.items():
        assert_same_bits(loaded.get_layer("bags").embeddings[name], table)
    tf.nest.map_structure(assert_same_bits, loaded(given), model(given))


def test_a_frozen_table_stays_frozen_when_its_collection_is_thawed():
    model, _ = collection_model()
    model.trainable = False
    assert not model.trainable_weights
    model.trainable = True
    assert len(model.trainable_weights) == 2


def test_a_loaded_table_still_learns(backend, tmp_path):
    model = reloaded(keras.Sequential([keras.Input([1], dtype="int32"), bag_layer(E)]), tmp_path)
    gradient = table_gradient(lambda: model(np.array([[4]])), model.trainable_weights[0])
    assert_equal(gradient[:, 0], [0, 0, 0, 0, 1, 0])


@pytest.mark.filterwarnings("ignore:Skipping nested container")  # Keras retries a failed layer
@pytest.mark.parametrize("way", ["weights", "checkpoint"])
@pytest.mark.parametrize(
    ("saved", "own"), [(None, "hash"), ("hash", None), (tf_embag.Keys(), "hash")], ids=str
)
def test_a_table_whose_rows_stand_for_other_ids_is_refused(way, saved, own, tmp_path):
    source, target = (
        keras.Sequential([keras.Input([1], dtype="int64"), EmbeddingBag(6, 2, keys=x, name="t")])
        for x in (saved, own)
    )
    before = target.get_weights()
    source.save_weights(file := tmp_path / "model.weights.h5")
    path = tf_embag.checkpoint(source).write(tmp_path / "step")
    with pytest.raises(ValueError, match=r"'t'.*was saved with keys=.*other ids"):
        target.load_weights(file) if way == "weights" else tf_embag.checkpoint(target).read(path)
    np.testing.assert_equal(target.get_weights(), before)
