"""`TableStats` adds each table's health to the logs, and to TensorBoard."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.projector import ProjectorConfig

from tf_embag import Keys, Table, optimizers
from tf_embag.callbacks import TableStats
from tf_embag.layers import EmbeddingBagCollection

pytestmark = pytest.mark.native

TABLES = {
    "plain": Table("plain", 10, 2, dtype="bfloat16"),
    "keyed": Table('k"é', 3, 2, keys=Keys(min_count=2)),
    "frozen": Table("frozen", 9, 4, trainable=False, embeddings_initializer="ones"),
}


class Subclassed(keras.Model):
    def __init__(self, tables):
        super().__init__()
        self.bags = EmbeddingBagCollection(tables, concatenate=True)

    def call(self, ids, training=None):
        columns = self.bags(dict.fromkeys(self.bags.features, ids), training=training)
        return keras.ops.sum(columns, 1)


def fit(model, callback, ids, **options):
    ids, options = np.array(ids), {"shuffle": False, "verbose": 0} | options
    return model.fit(ids, np.full(len(ids), 50.0), callbacks=[callback], **options).history


def test_the_logs_and_tensorboard_show_use_norms_and_rates(tmp_path):
    (model := Subclassed(TABLES)).compile(optimizers.Adagrad(0.1), "mse", run_eagerly=True)
    callback = TableStats(tmp_path)
    logs = fit(model, callback, [1, 1, 2, 2, 3, 4], batch_size=2, epochs=2)
    assert logs["plain_rows_in_use"] == [0.4, 0.4]
    assert logs['k"é_rows_in_use'] == pytest.approx([2 / 3, 1])
    rates = [logs[f'k"é_{kind}_rate'] for kind in ("admission", "eviction", "miss")]
    np.testing.assert_allclose(rates, np.array([[2, 2], [0, 1], [2, 0]]) / 3)
    keys, vectors = model.bags.key_map['k"é'].items()
    used = model.bags.get_tables()["plain"][1:5].astype(np.float32)
    for name, rows in (("plain", used), ('k"é', vectors), ("frozen", np.ones((1, 4)))):
        assert logs[f"{name}_mean_norm"][-1] == pytest.approx(np.linalg.norm(rows, axis=1).mean())
    assert "frozen_rows_in_use" not in logs

    events = EventAccumulator(str(tmp_path)).Reload()
    assert "plain/rows_in_use" in events.PluginTagToContent("scalars")
    points = [(x.step, tf.make_ndarray(x.tensor_proto)) for x in events.Tensors("frozen/mean_norm")]
    assert points == [(0, 2), (1, 2)]
    text = (tmp_path / "projector_config.pbtxt").read_text(encoding="utf-8")
    shown = {x.tensor_name: x for x in text_format.Parse(text, ProjectorConfig()).embeddings}
    np.testing.assert_allclose(np.loadtxt(tmp_path / shown['k"é'].tensor_path), vectors, 1e-6)
    assert np.loadtxt(tmp_path / shown['k"é'].metadata_path).tolist() == keys.tolist()
    assert np.loadtxt(tmp_path / shown["plain"].metadata_path).tolist() == [1, 2, 3, 4]

    assert fit(model, callback, [8])["plain_rows_in_use"] == [0.5]


@pytest.mark.parametrize("optimizer", [optimizers.Adagrad, keras.optimizers.Adam])
def test_the_share_of_hashed_rows_in_use_is_about_the_share_of_keys_that_collide(optimizer):
    model = Subclassed({"h": Table("h", 2000, 2, keys="hash")})
    model.compile(optimizer(), "mse")
    (in_use,) = fit(model, TableStats(), range(2800), batch_size=2800)["h_rows_in_use"]
    vectors = model.bags({"h": np.arange(2800)})
    counts = np.unique(vectors, axis=0, return_counts=True)[1]
    assert in_use == len(counts) / 2000
    assert in_use == pytest.approx(counts[counts > 1].sum() / 2800, abs=0.03)
