"""A new model takes over from an earlier one, in memory or in a file."""

import json
import pathlib
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from local_shards import splitting_tables
from rankers import EVERY_USER, assert_same, batch, ranker, state_of, tables, train
from training import RULES, row_optimizer

import tf_embag
from tf_embag import Keys, Table, optimizers
from tf_embag.distribute import rows
from tf_embag.layers import EmbeddingBag

SERVING = pathlib.Path(__file__).parents[1] / "serving"
OPTIMIZERS = {rule: lambda rule=rule: row_optimizer(rule) for rule in RULES} | {
    "split": lambda: optimizers.Split(
        {"items": row_optimizer("adam"), "tags": row_optimizer("rowwise")},
        keras.optimizers.Nadam(0.01),
    ),
    "average": lambda: row_optimizer("adam", use_ema=True, ema_overwrite_frequency=2),
    "accumulating": lambda: row_optimizer("adagrad", gradient_accumulation_steps=2),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(
        row_optimizer("adam"), dynamic_growth_steps=2
    ),
}
QUICK = ("rowwise", "split")


def hashed(**options):
    return tables(keys="hash", **options)


def saved(model, folder):
    model.save(folder / "old.keras")
    return folder / "old.keras"


def bag(*arguments, optimizer=None, **options):
    layer = EmbeddingBag(*arguments, name="items", **options)
    model = keras.Sequential([keras.Input([None], dtype="int64"), layer])
    if optimizer is not None:
        model.compile(optimizer, "mse", run_eagerly=True)
    return model


def table_of(model):
    return model.layers[0].get_tables()["items"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 200)


@pytest.fixture(params=["model", "file"])
def source(request, tmp_path):
    return lambda model: model if request.param == "model" else saved(model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in OPTIMIZERS]
)
def test_a_grown_and_reordered_model_goes_on_as_the_old_one_would(rule, source):
    old = train(ranker(hashed(), OPTIMIZERS[rule](), dropout=0), range(3))
    new = ranker(dict(reversed(hashed(items=55).items())), OPTIMIZERS[rule](), dropout=0)
    first = state_of(new)["items"]
    report = tf_embag.warm_start(new, source(old))
    assert (report.fresh, report.dropped) == ([], [])
    assert report.optimizer_state == report.copied
    assert {"items", "tags", "users", "hidden/kernel"} < set(report.copied)
    ours, theirs = (state_of(train(model, range(3, 6))) for model in (new, old))
    assert_same(ours, theirs | {"items": np.concatenate([theirs["items"], first[40:]])})


def test_dropout_goes_on_where_a_model_in_memory_left_it():
    old, new = train(ranker(hashed(), optimizers.SGD()), [0]), ranker(hashed(), optimizers.SGD())
    tf_embag.warm_start(new, old)
    assert_same(state_of(train(new, [1])), state_of(train(old, [1])))


def test_features_may_be_added_and_dropped(source):
    old = train(ranker(hashed(), optimizers.Adam(0.1)), [0])
    features = hashed() | {"city": Table("cities", 9, 3)}
    del features["user"]
    new = ranker(features, optimizers.Adam(0.1))
    before = state_of(new)
    report = tf_embag.warm_start(new, source(old))
    assert (report.fresh, report.dropped) == (["cities"], ["users"])
    after, theirs = state_of(new), state_of(old)
    del theirs["users"]
    # The columns were the unnamed bag, history, tags and user. Now city comes second.
    kernel = np.concatenate([theirs[0][:2], before[0][2:5], theirs[0][2:8]])
    assert_same(after, theirs | {"cities": before["cities"], 0: kernel})
    assert new.optimizer.iterations == 1


@pytest.mark.native
@pytest.mark.parametrize("initializer", ["uniform", "ones"])
def test_later_keys_start_as_in_the_old_table_unless_the_initializer_is_new(initializer, source):
    old, new = bag(9, 2, keys=Keys()), bag(20, 2, keys=Keys(), embeddings_initializer=initializer)
    tf_embag.warm_start(new, source(old))
    ours, theirs = (model(EVERY_USER[:3], training=True) for model in (new, old))
    np.testing.assert_array_equal(ours, theirs if initializer == "uniform" else np.ones((3, 2)))


def test_another_rule_starts_its_state_and_its_count_afresh(source):
    old, new = bag(5, 2, optimizer=optimizers.Adagrad()), bag(5, 2, optimizer=optimizers.Adam())
    old.train_on_batch(np.array([[1]]), np.ones((1, 2)))
    assert tf_embag.warm_start(new, source(old)).optimizer_state == []
    assert new.optimizer.iterations == 0
    np.testing.assert_array_equal(table_of(new), table_of(old))


def test_the_learning_rate_stays_the_new_models_and_new_rows_average_from_their_values():
    old = bag(3, 2, optimizer=optimizers.SGD(0.5, use_ema=True))
    new = bag(6, 2, optimizer=optimizers.SGD(0.25, use_ema=True))
    old.train_on_batch(np.array([[1]]), np.ones((1, 2)))
    tf_embag.warm_start(new, old)
    assert (new.optimizer.learning_rate, new.optimizer.iterations) == (0.25, 1)
    np.testing.assert_array_equal(new.optimizer.variables[-1], table_of(new))


@pytest.mark.parametrize(("shards", "old_shards"), [(1, 1), (3, 2)])
def test_remap_moves_rows_and_their_state(shards, old_shards, source):
    with splitting_tables(old_shards):
        old = bag(50, 4, optimizer=optimizers.RowwiseAdagrad(0.1))
    old.train_on_batch(np.arange(50)[:, None], np.random.rand(50, 4))
    with splitting_tables(shards):
        new = bag(45, 4, optimizer=optimizers.RowwiseAdagrad(0.1))
    first, remap = table_of(new), np.random.randint(-1, 50, 45)
    remap[[3, 44]] = -1
    tf_embag.warm_start(new, source(old), remap={"items": remap[:44]})
    np.testing.assert_array_equal(
        table_of(new), np.where(remap[:, None] < 0, first, table_of(old)[remap])
    )
    ours, theirs = (np.concatenate(x.optimizer.variables[2:]) for x in (new, old))
    np.testing.assert_array_equal(ours, np.where(remap < 0, np.float32(0), theirs[remap]))


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("shards", [1, 3])
def test_a_larger_keyed_table_keeps_every_key_and_trains_on(shards, source):
    old = train(ranker(tables(users=40), optimizers.Adam(0.1), dropout=0), range(3))
    with splitting_tables(shards):
        new = ranker(tables(users=200), optimizers.Adam(0.1), dropout=0)
    tf_embag.warm_start(new, source(old))
    assert_same(state_of(new), state_of(old))
    ours, theirs = state_of(train(new, [0, 1])), state_of(train(old, [0, 1]))
    # A sharded lookup adds a bag's rows in another order.
    np.testing.assert_allclose(ours["users"], theirs["users"], rtol=0 if shards == 1 else 1e-5)


@pytest.mark.native
def test_a_keyed_table_that_has_trained_hands_no_state_to_the_sources_keys():
    old = train(ranker(optimizer=optimizers.SGD(), dropout=0), [0])
    new = train(ranker(optimizer=optimizers.Adam(), dropout=0), [1])
    tf_embag.warm_start(new, old)
    slots = new.get_layer("tables").plan().stores["users"].slots(new.optimizer)
    assert [np.count_nonzero(slot.numpy()[2:]) for (slot,) in slots.values()] == [0, 0]
    assert_same(state_of(new), state_of(old))


@pytest.mark.native
def test_a_smaller_keyed_table_keeps_the_keys_that_its_policy_would(source):
    old, new = (bag(rows, 2, keys=Keys(), optimizer=optimizers.SGD(0.1)) for rows in (10, 3))
    for key in EVERY_USER[:6]:
        old.train_on_batch(key[None], np.ones((1, 2)))
    tf_embag.warm_start(new, source(old))
    assert new.layers[0].key_map.contains(EVERY_USER[:6, 0]).numpy().tolist() == [0, 0, 0, 1, 1, 1]
    np.testing.assert_array_equal(new(EVERY_USER[3:6]), old(EVERY_USER[3:6]))


@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
def test_a_float_table_starts_from_a_half_precision_or_a_quantized_one(kind, source):
    old, new = bag(20, 4, dtype="bfloat16" if kind == "bfloat16" else None), bag(30, 4)
    if kind == "int8":
        old.layers[0].quantize("int8")
    tf_embag.warm_start(new, source(old))
    expected = (
        tf_embag.quantization.unpack(table_of(old), kind) if kind == "int8" else table_of(old)
    )
    np.testing.assert_array_equal(table_of(new)[:20], expected.astype("f4"))


class Unregistered(keras.Model):
    def __init__(self, rows, **options):
        super().__init__(**options)
        self.rows = rows
        self.towers = [[EmbeddingBag(rows, 2), keras.layers.Dense(2)], [EmbeddingBag(rows, 2)]]
        self.scale = keras.layers.Normalization()

    def build(self, shape):
        self.call(keras.Input([None], dtype="int64"))

    def call(self, ids):
        (first, dense), (second,) = self.towers
        return self.scale(dense(first(ids)) + 2 * second(ids))

    def get_config(self):
        return {"rows": self.rows}


def test_a_subclassed_model_with_unnamed_tables_is_matched_in_order(source):
    old, new, ids = Unregistered(5), Unregistered(8), tf.constant([[1, 4]])
    old(ids), new(ids)
    old.scale.adapt(np.random.rand(9, 2))
    assert tf_embag.warm_start(new, source(old)).fresh == []
    np.testing.assert_array_equal(new(ids), old(ids))


def test_the_last_releases_file_starts_a_model_that_trains_on_to_the_stored_scores(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(SERVING)])
    import make_stored

    model, folder = make_stored.build_model(), SERVING / "stored" / "0.1.0"
    expected = json.loads((folder / "expected.json").read_text())
    report = tf_embag.warm_start(model, folder / "model.keras")
    assert {"items", "tags", "words", "score/kernel"} < set(report.optimizer_state)
    make_stored.train_step(model)
    np.testing.assert_allclose(model(make_stored.batch()), expected["scores_after_a_step"], 1e-5)


@pytest.mark.parametrize(
    ("features", "remap", "message"),
    [
        ({"user": Table("users", 12, 5, keys="hash")}, {}, "'users' has the width 5, and had 4"),
        ({"user": Table("users", 13, 4, keys="hash")}, {}, "'users' has 13 rows.*hash anew"),
        ({"user": Table("users", 12, 4)}, {}, "'users' takes ids and took hashed keys"),
        ({"user": Table("users", 12, 4, keys=Keys())}, {"users": [0]}, "Leave it out of remap"),
        (hashed(items=39), {}, "'items' has 39 rows and had 40.*remap="),
        ({}, {"tags": [0, 30]}, r"remap\['tags'\]\[1\] is 30, but the old table has 30 rows"),
        ({}, {"tags": [-2]}, r"remap\['tags'\]\[0\] is -2"),
        ({}, {"tags": [0.5]}, "must be a vector of integers"),
        ({}, {"tags": [0] * 31}, r"table's 30 rows; got int64 of shape \(31,\)"),
        ({}, {"tag": [0]}, r"remap names \['tag'\]"),
    ],
)
def test_a_table_that_cannot_be_carried_over_is_refused_before_any_write(features, remap, message):
    new = ranker(hashed() | features)
    before = new.get_weights()
    with pytest.raises(ValueError, match=message):
        tf_embag.warm_start(new, ranker(hashed()), remap=remap)
    assert_same(dict(enumerate(new.get_weights())), dict(enumerate(before)))


def test_a_saved_model_that_keras_cannot_build_again_is_refused(tmp_path):
    class Shifted(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.bag = EmbeddingBag(9, 2)

        def call(self, ids):
            return self.bag(tf.bitwise.right_shift(ids, 1))  # which takes no floats

    (model := Shifted())(tf.constant([[4]]))
    with pytest.raises(ValueError, match="could not build that layer"), pytest.warns(UserWarning):
        tf_embag.warm_start(model, saved(model, tmp_path))


def test_a_bad_source_is_refused_by_name(tmp_path):
    new, path = bag(5, 2), saved(bag(5, 2), tmp_path)
    with pytest.raises(FileNotFoundError, match=r"none\.keras"):
        tf_embag.warm_start(new, tmp_path / "none.keras")
    with pytest.raises(TypeError, match=r"path of a \.keras file.*got a dict"):
        tf_embag.warm_start(new, batch(0))
    with pytest.raises(ValueError, match="has no variables yet"):
        tf_embag.warm_start(EmbeddingBag(5, 2), new)
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        place = archive.getinfo("model.weights.h5").header_offset + 3000
    for damaged in (b"", whole[:-9], whole[:place] + b"\x55" + whole[place + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"old\.keras is no \.keras file, or is damaged"):
            tf_embag.warm_start(new, path)
