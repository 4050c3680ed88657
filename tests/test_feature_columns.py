"""The manual's port of `tf.feature_column` equals TensorFlow's own columns."""

import contextlib
import pathlib
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_embag
from tf_embag.layers import EmbeddingBag

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "migration.md"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The names that the section's code defines."""
    section = PAGE.read_text("utf-8").split("## From `tf.feature_column`")[1].split("\n## ")[0]
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
    names = {"keras": keras, "np": np, "tf": tf, "tf_embag": tf_embag, "__name__": __name__}
    with contextlib.chdir(folder := tmp_path_factory.mktemp("columns")):
        exec(code, names)
    return names | {"checkpoint": str(folder / names["checkpoint"])}


def awkward_batch(size=300):
    random = np.random.default_rng(0)
    tags = random.choice(["", "new", "sale", "é", "7"], (size, 3))
    return {
        "country": random.choice(["", "de", "fr", "jp", "FR", "peru", "日本", "x"], (size, 1)),
        "age": random.choice(np.float32([-1, 0, 17.9, 18, 35, 60, 99]), (size, 1)),
        "tags": tags,
        "tag_weights": np.where(tags == "", 0, random.normal(1, 1, tags.shape)).astype("f4"),
        "item": random.choice([-2, -1, 0, 5, 2**62], (size, 1)),
        "seen": random.integers(-1, 3, (size, 4)),
    }


def by_columns(columns, batch, checkpoint):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tensors = {name: tf.constant(values) for name, values in batch.items()}
        output = tf.compat.v1.feature_column.input_layer(tensors, columns)
        tf.compat.v1.train.Saver().restore(session, checkpoint)
        session.run(tf.compat.v1.tables_initializer())
        return session.run(output)


def test_the_port_and_its_export_equal_the_columns(page, tmp_path):
    batch = awkward_batch()
    expected = by_columns(page["old_columns"], batch, page["checkpoint"])
    tensors = {name: tf.constant(values) for name, values in batch.items()}
    inputs = {x: keras.Input(y.shape[1:], dtype=y.dtype.name, name=x) for x, y in tensors.items()}
    model = tf_embag.Model(inputs, {"vectors": page["ported"](inputs)})
    np.testing.assert_allclose(model(tensors)["vectors"], expected, atol=1e-6)
    tf_embag.export(model, tmp_path)
    server = tf.saved_model.load(tmp_path)
    served = server.signatures["serving_default"](**tensors)["vectors"]
    np.testing.assert_allclose(served, expected, atol=1e-6)


def test_a_vocabulary_without_buckets_and_max_norm_are_ported_as_the_page_says(page, tmp_path):
    columns, table = page["columns"], np.random.default_rng(0).normal(size=(3, 2)).astype("f4")
    country = columns.categorical_column_with_vocabulary_list("country", page["COUNTRIES"])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        name = "input_layer/country_embedding/embedding_weights"
        session.run(tf.compat.v1.Variable(table, name=name).initializer)
        checkpoint = tf.compat.v1.train.Saver().save(session, str(tmp_path / "old"))
    values = awkward_batch()["country"].reshape(-1, 3)
    column = columns.embedding_column(country, 2, max_norm=0.3)
    expected = by_columns([column], {"country": values}, checkpoint)
    vocabulary = tf.lookup.KeyValueTensorInitializer(page["COUNTRIES"], tf.range(3))
    ids = tf.lookup.StaticHashTable(vocabulary, -1).lookup(tf.constant(values))
    bag = EmbeddingBag.from_pretrained(table, max_norm=0.3, out_of_range="skip")
    np.testing.assert_allclose(bag(ids), expected, atol=1e-6)


def test_given_rows_are_hashed_only_if_their_owner_says_that_the_hash_is_ours():
    trained, keys = EmbeddingBag(9, 2, keys="hash"), tf.constant(["a", "b", "c"])
    (table,) = trained.get_tables().values()
    packed = tf_embag.quantization.pack(table, "int8")
    for make in (
        lambda **options: EmbeddingBag.from_pretrained(table, keys="hash", **options),
        lambda **options: EmbeddingBag.from_packed(packed, "int8", keys="hash", **options),
    ):
        with pytest.raises(ValueError, match="same_hash=True"):
            make()
        np.testing.assert_allclose(make(same_hash=True)(keys), trained(keys), atol=1e-3)
    with pytest.raises(ValueError, match="would send the keys to other rows"):
        EmbeddingBag.from_pretrained(table, keys="hash", same_hash=True, input_dim=10)
