"""The default settings train a table whose gradients are averaged over a large batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_embag import optimizers

ADAPTIVE = ["Adagrad", "RowwiseAdagrad", "Ftrl"]


def after_a_step(optimizer, gradient, dtype="float32", sparse=True, jit_compile=False):
    table = tf.Variable(tf.zeros(np.shape(gradient), dtype))
    optimizers.mark_table(table, "t")
    optimizer.build([table])

    def step(values):
        rows = tf.range(len(gradient))
        optimizer.apply([tf.IndexedSlices(values, rows) if sparse else values], [table])

    (tf.function(step, jit_compile=True) if jit_compile else step)(tf.constant(gradient, dtype))
    return table.numpy().astype("float64")


@pytest.mark.parametrize("name", ADAPTIVE)
def test_the_first_step_is_the_rate_for_a_gradient_from_a_large_batch(name, backend):
    gradient = np.array([[0.05, -0.05]]) / 4096
    found = after_a_step(getattr(optimizers, name)(), gradient)
    np.testing.assert_allclose(found, [[-0.01, 0.01]], rtol=1e-4)


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float16", {}),
        ("bfloat16", {}),
        ("float64", {}),
        ("float16", {"sparse": False}),
        ("float32", {"sparse": False}),
    ],
    ids=str,
)
def test_zero_and_tiny_gradients_take_finite_steps(name, dtype, options, backend):
    check_finite_steps(name, dtype, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTIVE)
def test_zero_and_tiny_gradients_take_finite_steps_under_xla(name):
    check_finite_steps(name, "float16", jit_compile=True)


def check_finite_steps(name, dtype, **options):
    gradient = [[0.0, 0.0], [0.0, 1.0], [1e-19, 1e-30], [1e-7, 0.0]]
    found = after_a_step(getattr(optimizers, name)(), gradient, dtype, **options)
    assert np.abs(found).max() < 0.015  # which NaN is not
    assert found[:2, 0].tolist() == [0, 0]
    assert found[1, 1] < -0.009


@pytest.mark.parametrize(
    "option", [{"l2_shrinkage_regularization_strength": 0.1}, {"learning_rate_power": -1.0}]
)
def test_ftrl_keeps_a_large_accumulator_where_a_small_one_would_explode(option):
    table, optimizer = tf.Variable([[0.05, 0.05]]), optimizers.Ftrl(**option)
    optimizer.apply([tf.IndexedSlices(tf.constant([[1e-6, 0.0]]), tf.constant([0]))], [table])
    assert np.abs(table.numpy()).max() <= 0.05


@pytest.mark.parametrize("name", ADAPTIVE)
def test_a_config_holds_the_settings_whose_defaults_may_change(name):
    settings = {"learning_rate": 0.125, "initial_accumulator_value": 0.1}
    settings |= {} if name == "Ftrl" else {"epsilon": 1e-7}
    saved = keras.optimizers.serialize(getattr(optimizers, name)(**settings))
    assert settings.items() <= keras.optimizers.deserialize(saved).get_config().items()


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_keras_s_epsilon_leaves_adam_most_of_its_first_step_at_a_large_batch(name):
    found = after_a_step(getattr(optimizers, name)(), np.array([[0.05]]) / 4096)
    assert -0.001 < found.item() < -0.00075
