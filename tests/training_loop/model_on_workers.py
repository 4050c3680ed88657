"""Tests that each of two workers runs. test_model_clusters.py starts them."""

import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import assert_same_run, batches, compiled, counter, functional, run, subclassed

import tf_embag
from tf_embag.layers import EmbeddingBag

STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()  # must come before TensorFlow's first op
INDEX = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
SHARED = Path(os.environ["SHARED"])


def each_id():
    return tf.data.Dataset.range(11).map(lambda i: (i, 0.0))


@pytest.mark.parametrize("make", [functional, subclassed])
def test_workers_match_one_device_with_odd_batches_and_one_that_leaves_a_worker_empty(make):
    with STRATEGY.scope():
        model = compiled(make())
    data = batches(11, 5), batches(7, 6, seed=1)
    assert_same_run(run(model, *data), run(compiled(make()), *data))


def test_each_example_is_used_once_however_the_workers_read():
    model, seen = counter(STRATEGY, 11), 0
    own = tf.data.Options()
    own.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    for data in [
        each_id().shard(1, 0).shuffle(11, seed=INDEX).batch(4),
        each_id().shard(2, INDEX).batch(5),  # the chief has a batch more
        each_id().take(0 if INDEX == 0 else 11).batch(4).with_options(own),
    ]:
        model.fit(data, epochs=2, verbose=0)
        seen += 2
        np.testing.assert_array_equal(model.get_weights()[0], np.full((11, 1), -seen))
    model.fit(np.arange(11), np.zeros(11), batch_size=4, verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], np.full((11, 1), -seen - 1))


def test_shares_that_are_not_declared_are_refused(tmp_path):
    model, ids = counter(STRATEGY, 11), np.arange(10)[INDEX::2]
    (path := tmp_path / f"part{INDEX}.csv").write_text("id,y\n" + "".join(f"{i},0\n" for i in ids))
    for data in [
        [ids, np.zeros(5)],
        [each_id().skip(5 * INDEX).take(5).batch(4)],
        [tf.data.TextLineDataset(path).map(lambda line: (0, 0.0)).batch(4)],
        [tf_embag.dataset(path, 4, label="y").map(lambda x, y: (x["id"], y))],
        [tf_embag.dataset({"id": ids, "y": 0 * ids}, 4, label="y").map(lambda x, y: (x["id"], y))],
    ]:
        with pytest.raises(ValueError, match="different files or values"):
            model.fit(*data, verbose=0)


def test_only_the_chief_writes_files(tmp_path):
    model = counter(STRATEGY, 11)
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "models/{epoch}.keras"),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.BackupAndRestore(tmp_path / "backup", delete_checkpoint=False),
        tf_embag.callbacks.SaveChanges(tmp_path / "changes"),
    ]
    model.fit(each_id().batch(4), callbacks=callbacks, verbose=0)
    model.save_weights(tmp_path / "last.weights.h5")
    written = {path.name for path in tmp_path.iterdir()}
    expected = {"models", "log.csv", "backup", "changes", "last.weights.h5"}
    assert written == (set() if INDEX else expected)
    with pytest.raises(ValueError, match=r"\[1, 0\].*every worker can read"):
        model.fit(each_id().batch(4), epochs=2, callbacks=callbacks[2:3], verbose=0)


def test_every_worker_resumes_from_the_chiefs_backup():
    backup = keras.callbacks.BackupAndRestore(SHARED / "backup", delete_checkpoint=False)
    counter(STRATEGY, 11).fit(each_id().batch(4), callbacks=[backup], verbose=0)
    model = counter(STRATEGY, 11)
    model.evaluate(each_id().batch(4), verbose=0)  # by now the chief has written the backup
    assert model.fit(each_id().batch(4), epochs=3, callbacks=[backup], verbose=0).epoch == [1, 2]
    np.testing.assert_array_equal(model.get_weights()[0], np.full((11, 1), -3))


def test_a_file_of_strings_trains_keyed_tables_and_the_chief_exports_them(tmp_path):
    lines = [f"user{i}\t{i % 2}\n" for i in range(11)]
    (tmp_path / "clicks.tsv").write_text("".join(["user\tclicked\n", *lines]))
    for shard in (None, (INDEX, 2)):
        with STRATEGY.scope():
            user = keras.Input((), dtype="string", name="user")
            bag = EmbeddingBag(32, 1, keys=tf_embag.Keys(min_count=2))
            model = tf_embag.Model({"user": user}, {"score": bag(user)})
            model.compile(tf_embag.optimizers.Adagrad(), "mse")
        how = {"inputs": model, "label": "clicked", "shuffle": True, "shard": shard}
        for admitted in (0, 11):  # a key that was read twice in an epoch would come early
            model.fit(tf_embag.dataset(tmp_path / "clicks.tsv", 5, **how), verbose=0)
            assert len(bag.key_map) == admitted
    tf_embag.export(model, tmp_path / "export")
    assert (tmp_path / "export").exists() == model.is_chief == (INDEX == 0)
    if model.is_chief:
        users = tf.constant(["user1", "nobody"])
        served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"](user=users)
        np.testing.assert_allclose(served["score"], bag(users), rtol=1e-6)
