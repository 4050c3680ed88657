"""Every argument of Keras's optimizers keeps its meaning for the rows that a step touches."""

import inspect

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
    eagerly,
    random_table,
)
from training import KERAS_RULES, RULES, in_graph, keras_optimizer, row_optimizer

from tf_embag import optimizers

pytestmark = pytest.mark.usefixtures("backend")

ARGUMENTS = {
    "schedule": {"learning_rate": keras.optimizers.schedules.ExponentialDecay(0.3, 1, 0.5)},
    "clipnorm": {"clipnorm": 0.5},
    "global_clipnorm": {"global_clipnorm": 0.5},
    "clipvalue": {"clipvalue": 0.5},
    "weight_decay": {"weight_decay": 0.5},
    "loss_scale_factor": {"loss_scale_factor": 128.0},
    "accumulation": {"gradient_accumulation_steps": 2},
    "accumulation, clipped and scaled": {
        "gradient_accumulation_steps": 2,
        "clipnorm": 0.5,
        "loss_scale_factor": 8.0,
        "weight_decay": 0.5,
    },
    "moving average": {"use_ema": True, "ema_momentum": 0.7},
    "moving average, written back": {
        "use_ema": True,
        "ema_momentum": 0.7,
        "ema_overwrite_frequency": 2,
    },
}
IDS = np.array([[1, 2, 2], [3, 1, 2]])
TABLE = random_table(40, 5)


def trained(optimizer, run=eagerly, batches=(IDS,) * 5, **options):
    """A table and a dense kernel after steps that use the table twice, so that rows repeat."""
    layer, kernel = bag_layer(TABLE, **options), keras.Variable(random_table(5, 3, seed=1))
    variables = [layer.embeddings, kernel]
    optimizer.build(variables)

    def step(ids):
        with tf.GradientTape() as tape:
            output = tf.matmul(layer(ids) + layer(ids[::-1, :1]), kernel)
            loss = optimizer.scale_loss(tf.reduce_sum(tf.sin(output)))
        optimizer.apply(tape.gradient(loss, variables), variables)

    step = run(step)
    for ids in batches:
        step(tf.constant(ids))
    optimizer.finalize_variable_values(variables)
    return layer.embeddings.numpy(), kernel.numpy()


@pytest.mark.slow_on_portable
@pytest.mark.parametrize(("run", "shift"), [(eagerly, 3), (in_graph, 5)], ids=["eager", "graph"])
@pytest.mark.parametrize("case", ARGUMENTS)
def test_touched_rows_move_as_with_keras_and_others_keep_their_bits(case, run, shift):
    rule = KERAS_RULES[(list(ARGUMENTS).index(case) + shift) % len(KERAS_RULES)]
    table, kernel = trained(row_optimizer(rule, **ARGUMENTS[case]), run)
    stock_table, stock_kernel = trained(keras_optimizer(rule, **ARGUMENTS[case]), sparse=False)
    assert_close(table[1:4], stock_table[1:4])
    assert_close(kernel, stock_kernel)
    assert_same_bits(np.delete(table, [1, 2, 3], 0), np.delete(TABLE, [1, 2, 3], 0))


@pytest.mark.parametrize("rule", ["adamw", "ftrl", "rowwise"])
def test_accumulation_equals_one_step_on_the_mean_gradient_when_rows_come_and_go(rule):
    first, second = [([0, 1], 2.0), ([1, 2], 4.0)], [([3], 6.0), ([2], -2.0)]
    accumulating, plain = row_optimizer(rule, gradient_accumulation_steps=2), row_optimizer(rule)
    table, expected = bag_layer().embeddings, bag_layer().embeddings
    for steps in (first, second):
        parts = [
            tf.IndexedSlices(tf.fill([len(rows), 2], size), tf.constant(rows))
            for rows, size in steps
        ]
        for part in parts:
            accumulating.apply([part], [table])
        rows, values = (
            tf.concat([getattr(p, name) for p in parts], 0) for name in ("indices", "values")
        )
        plain.apply([tf.IndexedSlices(values / 2, rows)], [expected])
    assert_close(table, expected.numpy())
    assert_same_bits(table[4:], E[4:])


def test_a_table_can_be_excluded_from_weight_decay():
    optimizer, layer = optimizers.SGD(1.0, weight_decay=0.5), bag_layer()
    optimizer.exclude_from_weight_decay([layer.embeddings])
    optimizer.apply([tf.IndexedSlices(tf.ones([1, 2]), tf.constant([1]))], [layer.embeddings])
    assert_equal(layer.embeddings[1], E[1] - 1)


def one_step_model(optimizer, **options):
    layer = bag_layer(**options)
    model = keras.Sequential([keras.Input([1], dtype="int32"), layer])
    model.compile(optimizer, lambda target, output: tf.reduce_sum(target * output))
    return model, layer.embeddings


@pytest.mark.slow_on_portable
def test_a_new_learning_rate_reaches_a_step_that_is_already_traced():
    model, table = one_step_model(optimizers.SGD(1.0))
    rates = keras.callbacks.LearningRateScheduler(lambda epoch: 10.0**epoch)
    model.fit(np.array([[1]]), np.ones([1, 2]), epochs=3, callbacks=[rates], verbose=0)
    assert_equal(table[1], E[1] - 111)


@pytest.mark.slow_on_portable
def test_a_constraint_holds_for_the_whole_table_after_the_update():
    constraint = keras.constraints.MaxNorm(5.0, axis=1)
    model, table = one_step_model(optimizers.SGD(1.0), embeddings_constraint=constraint)
    model.train_on_batch(np.array([[0]]), np.float32([[-5, -6]]))
    assert_close(table[0], [3, 4])
    assert_close(np.linalg.norm(table, axis=1), [5] * 6)


@pytest.mark.slow_on_portable
def test_a_regularizer_moves_the_whole_table():
    model, table = one_step_model(
        optimizers.SGD(1.0), embeddings_regularizer=keras.regularizers.L1(0.5)
    )
    model.train_on_batch(np.array([[0]]), np.ones([1, 2]))
    assert_equal(E[:, 0] - table[:, 0], [1.5] + [0.5] * 5)


@pytest.mark.slow_on_portable
def test_dynamic_loss_scaling_skips_a_step_that_overflows():
    optimizer = keras.optimizers.LossScaleOptimizer(row_optimizer("adagrad"), initial_scale=2.0**16)
    model, table = one_step_model(optimizer, dtype="mixed_float16")
    model.train_on_batch(np.array([[1]]), np.ones([1, 2]))
    assert_same_bits(table, E)
    model.train_on_batch(np.array([[1]]), np.ones([1, 2]))
    step = 0.125 / np.sqrt(1 + sum(RULES["adagrad"][1].values()))
    assert_close(E - table, np.outer([0, step, 0, 0, 0, 0], [1, 1]))


def test_weight_decay_may_be_a_variable():
    table, gradient = (
        tf.Variable([[2.0], [2.0]]),
        tf.IndexedSlices(tf.ones([1, 1]), tf.constant([0])),
    )
    optimizers.SGD(1.0, weight_decay=tf.Variable(0.25)).apply([gradient], [table])
    assert table.numpy().tolist() == [[0.5], [2.0]]


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW", "Ftrl"])
def test_a_signature_lists_keras_s_arguments_with_their_defaults(name):
    def defaults(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [
            (one.name, one.default)
            for one in parameters
            if one.name not in ("row_l2", "seed", "name")
        ]

    changed = {
        "Adagrad": {"learning_rate": 0.01, "initial_accumulator_value": 0.0, "epsilon": 1e-20},
        "Ftrl": {"learning_rate": 0.01, "initial_accumulator_value": None},
    }.get(name, {})
    assert defaults(optimizers) == list((dict(defaults(keras.optimizers)) | changed).items())
    assert getattr(optimizers, name)(0.5, seed=3).get_config()["seed"] == 3


def fit_with_averages(dtype):
    layer = bag_layer(np.linspace(-1, 1, 12).reshape(6, 2), dtype=dtype)
    model = keras.Sequential([keras.Input([1], dtype="int32"), layer])
    model.compile(optimizers.SGD(0.3, use_ema=True, ema_momentum=0.7), "mse", run_eagerly=True)
    for target in (1.0, -2.0, 3.0):
        model.train_on_batch(np.array([[1], [2]]), np.full([2, 2], target))
    return model, layer.embeddings, layer.plan().stores[layer.name].slots(model.optimizer)


# Keras 3.15 passes a tf.Variable to np.array, which NumPy 2 warns of.
swaps_through_numpy = pytest.mark.filterwarnings("ignore:__array__ implementation")


@swaps_through_numpy
@pytest.mark.slow_on_portable
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_swap_ema_weights_predicts_with_the_averages_and_then_restores_every_bit(dtype):
    model, table, slots = fit_with_averages(dtype)
    trained, average = table.numpy(), slots["average"][0].numpy()
    swap = keras.callbacks.SwapEMAWeights()
    output = model.predict(np.array([[1], [2]]), callbacks=[swap], verbose=0)
    if keras.__version__.startswith("3.15."):  # whose callback swaps back only after `evaluate`
        swap.on_test_end()
    np.testing.assert_array_equal(output.astype("float32"), average[1:3].astype(dtype).astype("f"))
    assert not np.array_equal(average[1:3].astype(dtype), trained[1:3])
    assert table.numpy().tobytes() == trained.tobytes()
    assert slots["average"][0].numpy().tobytes() == average.tobytes()


@swaps_through_numpy
def test_swap_ema_weights_on_each_epoch_leaves_the_averages_in_a_half_precision_table():
    model, table, slots = fit_with_averages("float16")
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    model.fit(np.array([[1]]), np.ones([1, 2]), epochs=2, callbacks=[swap], verbose=0)
    np.testing.assert_array_equal(table.numpy(), slots["average"][0].numpy())
