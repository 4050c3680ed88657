"""`row_l2` trains as if the loss held a penalty on each row that a step uses."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from batches import assert_close, assert_same_bits, bag_layer, random_batch, random_table
from local_shards import splitting_tables
from training import RULES, in_graph, reference_optimizer, row_optimizer, train, training_step

from tf_embag import optimizers
from tf_embag.layers import EmbeddingBag

BATCHES = [random_batch(rows=18, weights="float32", seed=seed) for seed in range(3)]


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_follows_the_reference_and_leaves_other_rows_alone(backend, rule):
    table = random_table(20, 19)
    layer, expected = bag_layer(table), reference_optimizer(rule, table)
    train(training_step(layer, row_optimizer(rule, row_l2=0.25)), table, BATCHES)
    for seed, batch in enumerate(BATCHES):
        expected.apply(batch.gradients(table, batch.upstream(table, "mean", seed))[0], 0.25)
    assert_close(layer.embeddings, expected.table)
    assert_same_bits(layer.embeddings[18:], table[18:])


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rule", ["adagrad", "rowwise"])
def test_the_step_stays_fused_and_has_the_bits_of_an_eager_one(rule, dtype):
    table, batch = random_table(20, 16, dtype), BATCHES[0]
    fused, eager = bag_layer(table), bag_layer(table)
    step = in_graph(training_step(fused, row_optimizer(rule, row_l2=0.25)))
    arguments = batch.arguments(), tf.constant(batch.upstream(table, "mean", 0))
    graph = step.get_concrete_function(*arguments).graph
    (update,) = (op for op in graph.get_operations() if op.type == "EmbagDirectUpdate")
    assert update.get_attr("round_sums") == [True]  # it takes the gradient op's inputs
    step(*arguments)
    training_step(eager, row_optimizer(rule, row_l2=0.25))(*arguments)
    assert_same_bits(fused.embeddings, eager.embeddings.numpy())


@pytest.mark.parametrize(
    ("options", "settings", "shards", "gradient"),
    [
        ({}, {}, 1, 3),
        ({}, {}, 2, 3),
        ({"sparse": False}, {}, 1, 3),
        ({"sparse": False, "dtype": "float16"}, {}, 1, 3),
        ({}, {"clipvalue": 0.5}, 1, 0.5),
        ({}, {"loss_scale_factor": 8}, 1, 3),
        ({}, {"gradient_accumulation_steps": 2}, 1, 3),
    ],
    ids=str,
)
def test_a_used_row_pays_once_after_clipping_and_a_dense_layer_never(
    options, settings, shards, gradient
):
    with splitting_tables(shards):
        layer = EmbeddingBag(4, 1, combiner="sum", embeddings_initializer="ones", **options)
        layer.build()
    kernel = keras.Variable([[1.0]])
    optimizer, weights = optimizers.SGD(0.25, row_l2=0.5, **settings), [*layer.weights, kernel]
    for _ in range(settings.get("gradient_accumulation_steps", 1)):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(
                tf.cast(layer(tf.constant([[2, 2, 2]])), "float32") * kernel
            )
        optimizer.apply(tape.gradient(loss, weights), weights)
    assert layer.embeddings.numpy()[:, 0].tolist() == [1, 1, 1 - 0.25 * (gradient + 1), 1]
    assert kernel.numpy() == 1 - 0.25 * gradient


def test_replicas_apply_it_once(mirrored):
    with mirrored.scope():
        (layer := EmbeddingBag(2, 1, embeddings_initializer="ones")).build()
        (optimizer := optimizers.SGD(0.25, row_l2=0.5)).build(layer.weights)

    def step():
        with tf.GradientTape() as tape:
            loss = layer(tf.constant([[1]]))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    in_graph(lambda: mirrored.run(step))()
    assert layer.embeddings.numpy()[:, 0].tolist() == [1, 1 - 0.25 * (2 + 1)]


def test_it_is_saved_and_checked():
    assert optimizers.Ftrl.from_config(optimizers.Ftrl(row_l2=0.5).get_config()).row_l2 == 0.5
    for bad, error in ((-1, ValueError), (float("nan"), ValueError), ("l2", TypeError)):
        with pytest.raises(error, match="row_l2 must be"):
            optimizers.Adam(row_l2=bad)


@pytest.mark.parametrize(
    ("rows", "regularizer", "make", "words"),
    [
        (2**17, "l2", optimizers.SGD, ["embeddings_regularizer", "row_l2"]),
        (2**17, None, keras.optimizers.Adagrad, ["Keras's own Adagrad", "tf_embag.optimizers"]),
        (2**17, None, keras.optimizers.SGD, None),
        (2**17, None, optimizers.Adagrad, None),
        (100, "l2", keras.optimizers.Adagrad, None),
    ],
)
def test_a_dense_update_of_a_large_table_is_pointed_out_once(rows, regularizer, make, words):
    layer = EmbeddingBag(rows, 8, embeddings_regularizer=regularizer, name="items")
    model = keras.Sequential([keras.Input([1], dtype="int64"), layer])
    model.compile(make(), "mse", run_eagerly=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model.train_on_batch(np.array([[1]]), np.ones((1, 8)))
    messages = [str(one.message) for one in caught if "'items'" in str(one.message)]
    assert len(messages) == bool(words)
    assert all(word in messages[0] for word in words or ())
