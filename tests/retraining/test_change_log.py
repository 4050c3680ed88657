"""Whatever writes to a trainer, a follower of its log comes to equal it."""

import contextlib
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from local_shards import splitting_tables
from rankers import (
    EVERY_USER,
    assert_same,
    batch,
    follower_of,
    ranker,
    state_of,
    stepper,
    tables,
    train,
)
from training import row_optimizer

import tf_embag
from tf_embag import ChangeLog, Keys, apply_changes, optimizers
from tf_embag.backends import library
from tf_embag.callbacks import SaveChanges
from tf_embag.distribute import rows
from tf_embag.keys.hashing import spread
from tf_embag.layers import EmbeddingBag, Tokenizer
from tf_embag.retraining import applying

slow = pytest.mark.slow


def names_in(folder):
    return [name.lstrip("0").removesuffix(".npz") for name in sorted(os.listdir(folder))]


def split():
    by_table = {"items": row_optimizer("rowwise"), "users": row_optimizer("adam")}
    return optimizers.Split(by_table, row_optimizer("momentum", learning_rate=0.01))


class Trainer:
    """A model, and each way of writing to it as a function of a seed."""

    def __init__(self, kind, folder, mirrored):
        self.kind, self.folder, self.mirrored = kind, folder, mirrored
        self.model = self.build()
        self.layer = self.model.get_layer("tables")
        self.checkpoint = tf_embag.checkpoint(self.model)
        self.checkpoint.write(f"{folder}/checkpoint")
        self.model.save_weights(f"{folder}/first.weights.h5")
        self.writers = [*self._steps(), self.look_up, self.overwrite]
        self.writers += [self.remove] if self.layer.key_map else []

    def build(self):
        keys = "hash" if self.kind == "xla" else Keys(min_count=2, evict="lfu", oov_buckets=2)
        dtype = "bfloat16" if self.kind == "half" else None
        scopes = {"mirrored": self.mirrored.scope, "sharded": lambda: splitting_tables(3)}
        with scopes.get(self.kind, contextlib.nullcontext)():
            return ranker(tables(keys=keys, dtype=dtype), split())

    def _steps(self):
        fused, two_step = stepper(self.model), stepper(self.model, change=_doubled)
        if self.kind == "mirrored":
            fused = _on_replicas(self.mirrored, fused)
            return [_traced(fused, "native"), _traced(fused, "portable")]
        steps = [lambda seed: fused(batch(seed)), _traced(fused, "native")]
        if self.kind != "quick":
            steps += [_traced(two_step, "native")]
            steps += [_traced(fused, "portable", jit_compile=self.kind == "xla")]
        return steps

    def look_up(self, seed):
        """Admits keys and clips rows, and updates nothing."""
        with tf_embag.backend(["native", "portable"][seed % 2]):
            self.model(batch(seed), training=True)

    def remove(self, seed):
        key_map = self.layer.key_map["users"]
        key_map.remove(batch(seed)["user"]) if seed % 2 else key_map.remove_idle(3)

    def overwrite(self, seed):
        if seed % 4 == 0:
            self.layer.set_tables({"tags": np.random.default_rng(seed).random((30, 2))})
        elif seed % 4 == 1:
            self.checkpoint.read(f"{self.folder}/checkpoint")
        elif seed % 4 == 2:
            self.model.load_weights(f"{self.folder}/first.weights.h5")
        else:
            weight = self.layer.weights[0]
            with self.model.distribute_strategy.scope():
                (optimizer := keras.optimizers.SGD()).build([weight])
            gradient = tf.ones(weight.shape, weight.dtype)
            self.model.distribute_strategy.run(lambda: optimizer.apply([gradient]))


def _doubled(gradient):
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(2 * gradient.values, gradient.indices, gradient.dense_shape)
    return gradient


def _on_replicas(strategy, step):
    def own_share(ids):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        step({name: tf.gather(own, 2 * replica + tf.range(2)) for name, own in ids.items()})

    return lambda ids: strategy.run(own_share, (ids,))


def _traced(step, backend, **options):
    """Traced now, before any log is open."""
    function = tf.function(lambda ids: step(ids), autograph=False, **options)
    with tf_embag.backend(backend):
        function(batch(0))
    return lambda seed: function(batch(seed))


@pytest.mark.native
@pytest.mark.parametrize(
    "kind",
    ["quick", *(pytest.param(x, marks=slow) for x in ("half", "xla", "sharded", "mirrored"))],
)
def test_a_follower_equals_the_trainer_and_resumes_to_the_same_bits(
    kind, tmp_path, mirrored, monkeypatch
):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 160)
    random, trainer = np.random.default_rng(17), Trainer(kind, tmp_path, mirrored)
    model, resumed = trainer.model, trainer.build()
    served = ranker(dict(reversed(trainer.layer.features.items())))
    logs = [
        (ChangeLog(model, tmp_path / "weights"), served, False),
        (ChangeLog(model, tmp_path / "training", optimizer=True), resumed, True),
    ]
    turns = [
        (write, turn) for write in trainer.writers for turn in range(2 if kind == "quick" else 4)
    ]
    for place in random.permutation(len(turns)):
        write, turn = turns[place]
        write(4 * int(place) + turn)
        for log, follower, with_state in logs:
            if random.random() < 0.7:
                log.save(full=random.random() < 0.05)
                if random.random() < 0.7:
                    assert apply_changes(follower, log.folder) > 0
                    assert_same(state_of(follower, with_state), state_of(model, with_state))
    logs[1][0].save()
    apply_changes(resumed, tmp_path / "training")
    for one in (model, resumed):
        step = stepper(one)
        step = tf.function(_on_replicas(mirrored, step)) if kind == "mirrored" else step
        for seed in range(100, 104):
            step(batch(seed))
    assert_same(state_of(resumed, True), state_of(model, True))


def test_a_file_holds_the_changed_rows_and_little_else(backend, tmp_path):
    layer, optimizer = EmbeddingBag(20_000, 64), optimizers.Adagrad()
    layer.build()
    log = ChangeLog(layer, tmp_path)
    assert os.path.getsize(log.save()) > 20_000 * 256
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(np.arange(0, 20_000, 100)[None]))
    optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    assert 200 * 256 < os.path.getsize(log.save()) < 1.05 * 200 * 256
    assert os.path.getsize(log.save()) < 1000


def test_a_follower_starts_from_the_last_full_file_and_applies_each_file_once(tmp_path):
    model = ranker(tables(keys="hash"), optimizers.SGD(0.1))
    log, follower = ChangeLog(model, tmp_path), ranker(tables(keys="hash"))
    assert apply_changes(follower, tmp_path) == 0
    paths = [log.save(full=step == 2) for step in range(4) if train(model, [step])]
    assert names_in(tmp_path) == ["1.full", "2.changes", "3.full", "4.changes"]
    assert (apply_changes(follower, tmp_path), apply_changes(follower, tmp_path)) == (2, 0)
    os.remove(paths[0]), os.remove(paths[1])
    assert_same(state_of(follower), state_of(model))
    assert_same(state_of(follower_of(tmp_path, tables(keys="hash"))), state_of(model))


@pytest.mark.native
def test_a_restarted_trainer_continues_the_log_and_a_follower_passes_it_on(tmp_path, monkeypatch):
    monkeypatch.setattr(applying, "_HELD_BYTES", 100)  # each file is read twice
    first, second = tmp_path / "first", tmp_path / "second"
    ChangeLog(train(ranker(optimizer=split()), [0]), first, optimizer=True).save()
    relay, restarted = follower_of(first), follower_of(first, optimizer=split())
    log, passed_on = ChangeLog(restarted, first, optimizer=True), ChangeLog(relay, second)
    for seed in (1, 2):
        train(restarted, [seed])
        log.save()
        assert apply_changes(relay, first) == 1
        passed_on.save()
    assert names_in(first) == ["1.full", "2.full", "3.changes"]
    assert_same(state_of(follower_of(second)), state_of(restarted))
    # An optimizer that comes late gets the state of the earlier files too.
    relay.compile(split(), "mse")
    assert apply_changes(relay, first) == 2
    assert_same(state_of(relay, True), state_of(restarted, True))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(0.1),
        pytest.param(lambda: keras.optimizers.Adafactor(0.1), marks=slow),
        pytest.param(lambda: row_optimizer("adam", use_ema=True), marks=slow),
        pytest.param(lambda: row_optimizer("ftrl", gradient_accumulation_steps=2), marks=slow),
        pytest.param(lambda: keras.optimizers.LossScaleOptimizer(split()), marks=slow),
    ],
    ids=["keras", "factored", "average", "accumulating", "scaled"],
)
def test_training_resumes_with_optimizers_that_write_any_row(optimizer, tmp_path):
    model, resumed = (ranker(tables(keys="hash"), optimizer()) for _ in range(2))
    log = ChangeLog(model, tmp_path, optimizer=True)
    for seed in range(3):
        train(model, [seed])
        log.save()
    apply_changes(resumed, tmp_path)
    assert_same(state_of(train(resumed, [4]), True), state_of(train(model, [4]), True))


def test_a_custom_loop_passes_its_optimizer(tmp_path):
    model, resumed = (ranker(tables(keys="hash")) for _ in range(2))
    with pytest.raises(ValueError, match="Compile it first, or pass the optimizer"):
        ChangeLog(model, tmp_path, optimizer=True)
    ours, theirs = optimizers.Adam(0.1), optimizers.Adam(0.1)
    stepper(model, ours)(batch(0))
    ChangeLog(model, tmp_path, optimizer=ours).save()
    apply_changes(resumed, tmp_path, optimizer=theirs)
    assert_same(dict(enumerate(theirs.variables)), dict(enumerate(ours.variables)))
    other = ranker(tables(keys="hash"), optimizers.Adagrad())
    with pytest.warns(
        UserWarning, match="only the weights are applied.*only the file has '.*/momentum'"
    ):
        apply_changes(other, tmp_path)
    assert_same(state_of(other), state_of(model))


@pytest.mark.parametrize(
    ("every", "per_call", "files"), [("epoch", 1, 3), (4, 1, 4), (2, 3, 6), (100, 1, 1)]
)
def test_the_callback_saves_on_time_and_at_the_end(every, per_call, files, tmp_path):
    model, follower = (
        keras.Sequential([keras.Input([1], dtype="int64"), EmbeddingBag(9, 2)]) for _ in "ab"
    )
    model.compile(optimizers.SGD(0.1), "mse", steps_per_execution=per_call)
    callbacks = [SaveChanges(tmp_path, every)]
    model.fit(np.arange(5)[:, None], np.ones((5, 2)), 1, epochs=3, verbose=0, callbacks=callbacks)
    assert apply_changes(follower, tmp_path) == files
    np.testing.assert_array_equal(follower.weights[0], model.weights[0])


def test_the_callback_saves_a_dense_weight_that_is_assigned_as_fit_ends(tmp_path):
    model, follower = (
        keras.Sequential(
            [keras.Input([1], dtype="int64"), EmbeddingBag(9, 2), keras.layers.Dense(2)]
        )
        for _ in "ab"
    )
    model.compile(optimizers.SGD(0.1), "mse")
    halve = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: model.weights[1].assign(model.weights[1] / 2)
    )
    model.fit(
        np.arange(5)[:, None], np.ones((5, 2)), verbose=0, callbacks=[halve, SaveChanges(tmp_path)]
    )
    assert apply_changes(follower, tmp_path) == 2
    np.testing.assert_array_equal(follower.weights[1], model.weights[1])


@pytest.mark.native
def test_the_callback_saves_a_removal_that_follows_the_last_step(tmp_path):
    model, follower = (
        keras.Sequential([keras.Input([1], dtype="int64"), EmbeddingBag(9, 2, keys=Keys())])
        for _ in "ab"
    )
    model.compile(optimizers.SGD(0.1), "mse")
    forget = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.layers[0].key_map.remove([3])
    )
    model.fit(
        np.arange(5)[:, None],
        np.ones((5, 2)),
        verbose=0,
        callbacks=[forget, SaveChanges(tmp_path, 1)],
    )
    assert apply_changes(follower, tmp_path) == 2
    assert follower.layers[0].key_map.contains([2, 3]).numpy().tolist() == [True, False]


@pytest.mark.native
@pytest.mark.parametrize("shards", [1, 2])
def test_a_follower_without_optimizer_state_knows_how_idle_its_keys_are(shards, tmp_path):
    with splitting_tables(shards):
        model, follower = ranker(optimizer=optimizers.SGD()), ranker()
    log = ChangeLog(model, tmp_path)
    for seed in range(3):
        train(model, [seed])
        log.save()
    apply_changes(follower, tmp_path)
    ours, theirs = (one.get_layer("tables").key_map["users"] for one in (follower, model))
    assert ours.stats() == theirs.stats()
    assert 0 < ours.remove_idle(1) == theirs.remove_idle(1)
    assert_same(state_of(follower), state_of(model))


@pytest.mark.native
def test_without_the_op_library_a_target_with_keys_is_left_alone(tmp_path, monkeypatch):
    ChangeLog(ranker(), tmp_path).save()
    before = state_of(follower := ranker())
    monkeypatch.setattr(library, "PROBLEM", f"To build it, run `{library.REBUILD}`.")
    with pytest.raises(RuntimeError, match=r"'users' has Keys.*tf_embag rebuild"):
        apply_changes(follower, tmp_path)
    assert_same(state_of(follower), before)


@pytest.mark.parametrize("every", [0, True, 1.5, "batch", None])
def test_the_callback_refuses_a_bad_interval(every, tmp_path):
    with pytest.raises(ValueError, match='every must be "epoch" or a positive number'):
        SaveChanges(tmp_path, every)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (tables(items=41, keys="hash"), "'items' is {'rows': 40, .* and {'rows': 41"),
        (tables(keys=None), "'users' is .*'hash'} in the file and .*None} in the target"),
        (tables(keys="hash") | {"z": tf_embag.Table("z", 2, 2)}, "only the target has 'z'"),
        (
            tables(keys="hash") | {"z": tables()["history"]},
            r"features of 'items' is \['history'\] in the file and \['history', 'z'\]",
        ),
    ],
)
def test_a_target_of_another_shape_is_refused_and_left_alone(features, message, tmp_path):
    ChangeLog(ranker(tables(keys="hash")), tmp_path).save()
    target = ranker(features)
    before = state_of(target)
    with pytest.raises(ValueError, match=message):
        apply_changes(target, tmp_path)
    assert_same(state_of(target), before)


def test_a_target_with_another_dense_layer_is_refused(tmp_path):
    ChangeLog(keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]), tmp_path).save()
    with pytest.raises(ValueError, match=r"'Dense' are \[\(3, 2\), \(2,\)\] in the file and \[\(4"):
        apply_changes(keras.Sequential([keras.Input([4]), keras.layers.Dense(2)]), tmp_path)


def test_a_target_with_another_vocabulary_is_refused(tmp_path):
    def classifier(tokens):
        layers = [keras.Input([], dtype="string"), Tokenizer(tokens), EmbeddingBag(9, 2)]
        return keras.Sequential(layers)

    ChangeLog(classifier(["a", "b"]), tmp_path).save()
    assert apply_changes(classifier(["a", "b"]), tmp_path) == 1
    with pytest.raises(ValueError, match="a Tokenizer has another vocabulary"):
        apply_changes(classifier(["b", "a"]), tmp_path)


@pytest.mark.slow
@pytest.mark.native
def test_keys_follow_the_trainers_shards_or_none(tmp_path):
    with splitting_tables(2):
        model, alike = ranker(optimizer=split()), ranker()
    with splitting_tables(3):
        other = ranker()
    # Crowding the keys into one shard moves the bound between the two.
    crowded = ranker(tables(users=100))
    keys = EVERY_USER[:, 0]
    keys = tf.boolean_mask(keys, spread(keys) < 0)[:10, None]
    crowded.get_layer("tables")({"user": keys}, training=True)
    log = ChangeLog(train(model, [0]), tmp_path)
    for change in (lambda: None, lambda: tf_embag.warm_start(model, crowded)):
        change()
        log.save()
        apply_changes(alike, tmp_path)
        assert_same(state_of(alike), state_of(model))
    assert_same(state_of(follower_of(tmp_path)), state_of(model))
    with pytest.raises(ValueError, match="'users' has keys, and other shards"):
        apply_changes(other, tmp_path)
