"""Layers, optimizers and checkpoints with sharded tables, in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from batches import E, assert_close, assert_equal, assert_same_bits, bag_layer, ragged
from local_shards import sharded, splitting_tables
from scenarios import CASES, Case, Job

import tf_embag
from tf_embag._internals.tf_variables import ShardedVariable
from tf_embag.initializers import TensorBuilder
from tf_embag.layers import EmbeddingBag
from tf_embag.tables import initial_values

CLIPPED = [Case(settings={name: 0.05}) for name in ("clipnorm", "global_clipnorm", "clipvalue")]
IDS = ragged([[5, 0], [], [2, 3, 3]])


def first_values(initializer, shards=2, rows=6, **options):
    with splitting_tables(shards):
        layer = EmbeddingBag(rows, 2, embeddings_initializer=initializer, **options)
        return layer.embeddings.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES + CLIPPED, ids=str)
def test_shards_reach_one_devices_weights(backend, case):
    Job(case, splitting_tables(3)).train_alone().assert_matches(Job(case).train_alone())


def test_rounding_is_keyed_on_the_whole_tables_rows(backend):
    def step(shards):
        with splitting_tables(shards):
            layer = bag_layer(np.ones([6, 64], np.float16), combiner="sum")
        with tf.GradientTape() as tape:
            output = layer(tf.range(6))
        gradients = tape.gradient(output, layer.trainable_weights)
        tf_embag.optimizers.SGD(2.0**-12).apply(gradients, layer.trainable_weights)
        return layer.embeddings.numpy()

    assert len(np.unique(step(1), axis=0)) == 6
    assert_same_bits(step(3), step(1))


def test_embeddings_is_a_sharded_variable_with_a_weight_for_each_shard():
    with splitting_tables(3):
        layer = bag_layer()
    assert isinstance(layer.embeddings, ShardedVariable)
    assert [tuple(weight.shape) for weight in layer.trainable_weights] == [(2, 2)] * 3
    assert_equal(layer.embeddings.numpy(), E)


def test_a_model_that_keras_builds_symbolically_gets_shards():
    class Unbuilt(keras.Model):
        def __init__(self):
            super().__init__()
            self.bag = EmbeddingBag(6, 2, embeddings_initializer="ones")

        def call(self, ids):
            return self.bag(ids)

    model = Unbuilt()
    with splitting_tables(2):
        assert_equal(model(tf.constant([[0, 5]])), [[1, 1]])
    assert len(model.trainable_weights) == 2


@pytest.mark.parametrize(
    "initializer",
    [
        "uniform",
        keras.initializers.RandomNormal(seed=1),
        TensorBuilder("he_normal", (6, 2)).seed(1),
        "orthogonal",
    ],
    ids=["unseeded", "seeded", "builder", "whole"],
)
def test_shards_start_different(initializer):
    assert len(np.unique(first_values(initializer))) == 12


def test_a_seed_gives_the_same_shards_again():
    initializer = keras.initializers.RandomNormal(seed=1)
    assert_same_bits(first_values(initializer), first_values(initializer))


def test_shards_are_drawn_with_the_whole_tables_fans():
    values = first_values(keras.initializers.LecunNormal(seed=0), shards=4, rows=10_000)
    assert values.std() == pytest.approx(0.01, rel=0.03)


def test_the_padding_row_starts_at_zero_in_its_shard():
    assert_equal(first_values("ones", padding_idx=-3)[:, 0], [1, 1, 1, 0, 1, 1])


def test_a_large_table_needs_an_initializer_that_draws_a_part(monkeypatch):
    def by_part(shape, dtype, partition_shape, partition_offset):
        return E[partition_offset[0] :][: partition_shape[0]]

    assert_equal(first_values(lambda shape, dtype: E), E)
    monkeypatch.setattr(initial_values, "MAX_WHOLE_BYTES", E.nbytes - 1)
    assert_equal(first_values(by_part), E)
    with pytest.raises(ValueError, match="partition_offset"):
        first_values(lambda shape, dtype: E)


def test_a_regularizer_and_a_constraint_see_the_whole_table():
    def step(layer):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(IDS)) + sum(layer.losses)
        gradients = tape.gradient(loss, layer.trainable_weights)
        tf_embag.optimizers.SGD(0.5).apply(gradients, layer.trainable_weights)
        return layer.embeddings.numpy()

    options = {"embeddings_regularizer": "orthogonal_regularizer"}
    options["embeddings_constraint"] = keras.constraints.MaxNorm(3, axis=0)
    with splitting_tables(2), pytest.warns(UserWarning, match="row_l2"):
        layer = bag_layer(**options)
    assert_close(step(layer), step(bag_layer(**options)))


def test_a_sharded_table_is_left_out_of_weight_decay():
    with splitting_tables(2):
        layer = bag_layer(combiner="sum")
    optimizer = tf_embag.optimizers.SGD(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([layer.embeddings])
    with tf.GradientTape() as tape:
        output = layer(tf.range(6))
    optimizer.apply(tape.gradient(output, layer.trainable_weights), layer.trainable_weights)
    assert_equal(layer.embeddings.numpy(), E - 1)


def test_a_weight_that_is_itself_sharded_is_refused():
    with pytest.raises(ValueError, match="MinSizePartitioner"):
        tf_embag.optimizers.SGD().build([sharded(E)])


@pytest.mark.parametrize("shards_after", [1, 2])
def test_a_sharded_layer_quantizes(backend, shards_after):
    with splitting_tables(3):
        layer = bag_layer()
    plain = bag_layer()
    plain.quantize("int8")
    with splitting_tables(shards_after):
        layer.quantize("int8")
    assert len(layer.weights) == shards_after
    assert_close(layer(IDS), plain(IDS))


def test_keras_files_hold_the_whole_table(tmp_path):
    def model(shards, table):
        with splitting_tables(shards):
            return keras.Sequential([keras.Input([None], dtype="int64"), bag_layer(table)])

    model(3, E).save_weights(tmp_path / "model.weights.h5")
    loaded = model(2, E * 0)
    loaded.load_weights(tmp_path / "model.weights.h5")
    assert_equal(loaded.layers[0].embeddings.numpy(), E)


def split():
    tables = {"items": tf_embag.optimizers.RowwiseAdagrad(0.1), "users": "adam"}
    return tf_embag.optimizers.Split(tables, tf_embag.optimizers.Adam(use_ema=True))


@pytest.mark.parametrize(("before", "after"), [(3, 2), (11, 1), (1, 3)])
def test_a_checkpoint_restores_with_any_number_of_shards(tmp_path, before, after):
    saved, fresh = (Job(Case(collection=True), splitting_tables(n), split) for n in (before, after))
    rng = np.random.default_rng(0)
    for variable in saved.model.variables + saved.optimizer.variables:
        variable.assign(rng.uniform(1, 9, variable.shape))
    path = tf_embag.checkpoint(saved.model, saved.optimizer).save(str(tmp_path / "step"))
    tf_embag.checkpoint(fresh.model, fresh.optimizer).restore(path).assert_consumed()
    for restored, original in zip(fresh.state(), saved.state(), strict=True):
        assert_same_bits(restored.numpy(), original.numpy())
    for name, table in saved.model.bag.embeddings.items():
        assert_same_bits(fresh.model.bag.embeddings[name].numpy(), table.numpy())


def test_a_checkpoint_holds_a_tokenizers_vocabulary(tmp_path):
    def model(words):
        tokenizer = tf_embag.layers.Tokenizer(words)
        return keras.Sequential([keras.Input([], dtype="string"), tokenizer, EmbeddingBag(9, 2)])

    saved, fresh = model(["a", "b"]), model(["b", "a"])
    path = tf_embag.checkpoint(saved).save(str(tmp_path / "step"))
    tf_embag.checkpoint(fresh).restore(path).assert_consumed()
    assert_same_bits(fresh(tf.constant(["a"])), saved(tf.constant(["a"])))


def test_a_float16_table_changes_its_shards_through_a_weights_file_alone(tmp_path):
    def model(shards):
        with splitting_tables(shards):
            layer = tf_embag.layers.EmbeddingBag(6, 2, dtype="float16")
            return keras.Sequential([keras.Input([1], dtype="int64"), layer])

    saved, same, other = model(2), model(2), model(3)
    path = tf_embag.checkpoint(saved).write(tmp_path / "step")
    with pytest.raises(ValueError, match=r"float16.*save_weights"):
        tf_embag.checkpoint(other).read(path)
    tf_embag.checkpoint(same).read(path).assert_consumed()
    same.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(*(np.concatenate(one.get_weights()) for one in (other, saved)))


@pytest.mark.slow
@pytest.mark.parametrize("portable", [pytest.param(False, marks=pytest.mark.native), True])
def test_a_sharded_table_with_weighted_ids_is_exported(portable, tmp_path):
    with splitting_tables(2):
        layer = bag_layer()
    inputs = [keras.Input([2], dtype=kind, name=kind) for kind in ("int64", "float32")]
    tf_embag.export(keras.Model(inputs, {"v": layer(*inputs)}), tmp_path, portable=portable)
    loaded = tf.saved_model.load(tmp_path)
    ids, weights = tf.constant([[5, 0]], tf.int64), tf.constant([[1.0, 3]])
    answer = loaded.signatures["serving_default"](int64=ids, float32=weights)
    assert_close(answer["v"], [(E[5] + 3 * E[0]) / 4])
