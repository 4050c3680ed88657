"""A target either comes to compute what the logged model does, or is refused."""

import gc
import os
import pathlib
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from rankers import assert_same, batch, ranker, state_of, stepper, tables, train

import tf_embag
from tf_embag import ChangeLog, Feature, Table, apply_changes, optimizers
from tf_embag.callbacks import SaveChanges
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection, Tokenizer


def joined(order="ab", concatenate=True, table=(), feature=()):
    items = Table("items", 6, 2, **dict(table))
    features = {"a": Feature(items, **dict(feature)), "b": items}
    inputs = {name: keras.Input([2], dtype="int64", name=name) for name in "ab"}
    layer = EmbeddingBagCollection({x: features[x] for x in order}, concatenate=concatenate)
    vectors = layer(inputs)
    vectors = vectors if concatenate else keras.layers.Concatenate()([vectors[x] for x in order])
    return keras.Model(inputs, keras.layers.Dense(1)(vectors))


def table_only(optimizer=None):
    model = keras.Sequential([keras.Input([1], dtype="int64"), EmbeddingBag(9, 2)])
    if optimizer is not None:
        model.compile(optimizer, "mse")
    return model


def assert_refused(target, folder, message):
    before = target.get_weights()
    with pytest.raises(ValueError, match=message):
        apply_changes(target, folder)
    assert_same(dict(enumerate(target.get_weights())), dict(enumerate(before)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": "ba"}, r"order of the features.*\['a', 'b'\] in the file and \['b', 'a'\]"),
        ({"order": "ba", "concatenate": False}, "first column of 'items' for 'a' in 'Dense' is 0"),
        ({"feature": {"combiner": "sum"}}, "combiner of 'items' for 'a' is 'mean' in the file"),
        ({"feature": {"max_length": 1}}, "max_length of 'items' for 'a' is None"),
        ({"table": {"padding_idx": 0}}, "padding_idx of 'items' is None in the file and 0"),
        ({"table": {"max_norm": 1}}, "max_norm of 'items'"),
    ],
)
def test_a_target_that_reads_its_tables_in_another_way_is_refused(options, message, tmp_path):
    ChangeLog(joined(), tmp_path).save()
    assert_refused(joined(**options), tmp_path, message)


def test_a_target_may_differ_where_it_computes_the_same(tmp_path):
    model = joined(table={"padding_idx": -1})
    ChangeLog(model, tmp_path).save()
    options = {"padding_idx": 5, "out_of_range": "skip", "sparse": False, "trainable": False}
    apply_changes(target := joined(concatenate=False, table=options), tmp_path)
    ids = {"a": np.array([[1, 5]]), "b": np.array([[2, 3]])}
    np.testing.assert_array_equal(target(ids), model(ids))


def test_an_export_with_another_order_of_features_is_refused(tmp_path):
    ChangeLog(joined(), tmp_path / "log").save()
    tf_embag.export(joined("ba"), tmp_path / "export")
    with pytest.raises(ValueError, match="order of the features"):
        apply_changes(tf.saved_model.load(tmp_path / "export"), tmp_path / "log")


def classifier(numberer):
    return keras.Sequential([keras.Input([1], dtype="string"), numberer, EmbeddingBag(9, 2)])


@pytest.mark.parametrize("changed", ["trainer", "target"])
@pytest.mark.parametrize("kind", [Tokenizer, keras.layers.StringLookup])
def test_a_vocabulary_that_changes_between_two_files_is_noticed(kind, changed, tmp_path):
    models = {name: classifier(kind(vocabulary=["a", "b"])) for name in ("trainer", "target")}
    log = ChangeLog(models["trainer"], tmp_path)
    log.save()
    assert apply_changes(models["target"], tmp_path) == 1
    models[changed].layers[0].set_vocabulary(["b", "a"])
    log.save()
    assert_refused(models["target"], tmp_path, "vocabulary")
    for model in models.values():
        model.layers[0].set_vocabulary(["b", "a"])
    log.save()
    assert apply_changes(models["target"], tmp_path) > 0


def test_a_target_that_makes_other_ids_of_its_strings_is_refused(tmp_path):
    for name, make in {
        "salt": lambda n: keras.layers.Hashing(9, salt=n),
        "word_ngrams": lambda n: Tokenizer(["a"], word_ngrams=n),
    }.items():
        ChangeLog(classifier(make(1)), tmp_path / name).save()
        assert_refused(classifier(make(2)), tmp_path / name, f"the {name} of")


@pytest.mark.native
def test_a_trainer_rolls_back_after_each_bad_step(tmp_path):
    model = train(ranker(optimizer=optimizers.Adam(0.1)), [0])
    log = ChangeLog(model, tmp_path, optimizer=True)
    log.save()
    train(model, [1])
    log.save()
    good = state_of(model, optimizer=True)
    for seed in (2, 3):
        stepper(model, change=lambda gradient: tf.scalar_mul(np.nan, gradient))(batch(seed))
        assert np.isnan(state_of(model)["items"]).any()
        assert apply_changes(model, tmp_path) == 2
        assert_same(state_of(model, optimizer=True), good)
        assert apply_changes(model, tmp_path) == 0


@pytest.mark.parametrize("optimizer", [optimizers.SGD, keras.optimizers.SGD])
def test_a_target_with_nothing_but_a_table_rolls_back_only_when_it_has_trained(optimizer, tmp_path):
    model = table_only(optimizer(0.1))
    ChangeLog(model, tmp_path).save()
    good = model.get_weights()[0]
    for _ in range(3):
        model.train_on_batch(np.array([[3]]), np.ones((1, 2)))
        assert [apply_changes(model, tmp_path) for _ in range(2)] == [1, 0]
        np.testing.assert_array_equal(model.weights[0], good)


@pytest.mark.native
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.set_weights(ranker(tables(users=40)).get_weights()),
        lambda model: model.get_layer("tables").set_tables({"items": np.ones((40, 4))}),
        lambda model: model.get_layer("score").bias.assign([7.0]),
        lambda model: model.get_layer("tables").key_map["users"].remove(batch(0)["user"]),
    ],
    ids=["set_weights", "set_tables", "a dense weight", "keys"],
)
def test_a_target_that_has_been_edited_starts_again_from_the_full_file(edit, tmp_path):
    model = train(ranker(tables(users=40), optimizers.SGD(0.1)), [0])
    target = ranker(tables(users=40))
    log = ChangeLog(model, tmp_path)
    log.save()
    apply_changes(target, tmp_path)
    target(batch(5))
    train(model, [1])
    log.save()
    assert apply_changes(target, tmp_path) == 1
    edit(target)
    log.save()
    assert apply_changes(target, tmp_path) == 3
    assert_same(state_of(target), state_of(model))


def test_a_follower_gets_the_rows_that_an_optimizer_of_ones_own_has_trained(tmp_path):
    model, follower = table_only(), table_only()
    log = ChangeLog(model, tmp_path)
    log.save()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(np.array([[3]])))
    model.weights[0].value.scatter_sub(tape.gradient(loss, model.weights)[0])
    log.save()
    apply_changes(follower, tmp_path)
    np.testing.assert_array_equal(follower.weights[0], model.weights[0])


@pytest.mark.parametrize("keys", [None, pytest.param(tf_embag.Keys(), marks=pytest.mark.native)])
def test_following_a_log_keeps_no_target_alive(keys, tmp_path):
    layer = EmbeddingBag(9, 2, keys=keys)
    layer.build()
    ChangeLog(layer, tmp_path).save()
    apply_changes(layer, tmp_path)
    alive, layer = weakref.ref(layer), None
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("order", [1, -1], ids=["after", "before"])
def test_the_callback_saves_the_weights_that_early_stopping_restores(order, tmp_path):
    model, follower = table_only(optimizers.SGD(0.1)), table_only()
    worst = keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    callbacks = [worst, SaveChanges(tmp_path)][::order]
    for _ in range(2):
        history = model.fit(
            np.arange(5)[:, None], np.ones((5, 2)), epochs=3, verbose=0, callbacks=callbacks
        )
    assert apply_changes(follower, tmp_path) == 6
    np.testing.assert_array_equal(follower.weights[0], model.weights[0])
    assert "on_train_end" not in vars(history)


@pytest.mark.parametrize("lost", [False, True], ids=["History is first", "Keras keeps none"])
def test_the_callback_refuses_a_run_whose_last_weights_it_might_miss(lost, tmp_path, monkeypatch):
    callbacks = (
        [SaveChanges(tmp_path)] if lost else [keras.callbacks.History(), SaveChanges(tmp_path)]
    )
    model = table_only(optimizers.SGD(0.1))
    if lost:
        monkeypatch.setattr(
            type(model), "history", property(lambda _: None, lambda *_: None), False
        )
    with pytest.raises(ValueError, match="History last"):
        model.fit(np.arange(5)[:, None], np.ones((5, 2)), verbose=0, callbacks=callbacks)


@pytest.mark.parametrize("kept", [None, 100], ids=["whole", "in part"])
def test_a_log_goes_on_after_a_rename_that_copies_and_then_fails(kept, tmp_path, monkeypatch):
    def copy_and_fail(source, target):
        pathlib.Path(target).write_bytes(pathlib.Path(source).read_bytes()[:kept])
        raise tf.errors.UnavailableError(None, None, "the delete timed out")

    model, follower = table_only(optimizers.SGD(0.1)), table_only()
    log = ChangeLog(model, tmp_path)
    log.save()
    apply_changes(follower, tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(tf.io.gfile, "rename", copy_and_fail)
        for row in (1, 2):
            model.train_on_batch(np.array([[row]]), np.ones((1, 2)))
            with pytest.raises(OSError, match="the delete timed out"):
                log.save()
    assert os.path.basename(log.save()) == f"0000000004.{'full' if kept else 'changes'}.npz"
    assert apply_changes(follower, tmp_path) == (1 if kept else 3)
    np.testing.assert_array_equal(follower.weights[0], model.weights[0])
