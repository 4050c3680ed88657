"""`tf.vectorized_map`, forward mode, and the device that the gradient ops run on."""

import numpy as np
import pytest
import tensorflow as tf
from batches import E, assert_equal, bag_layer
from training import in_graph

import tf_embag

UNSUPPORTED = NotImplementedError, tf.errors.InvalidArgumentError
IDS = [[1, 1], [2, 4]]


def through_the_function():
    table = tf.Variable(E)
    return table, lambda *given: tf_embag.embedding_bag(table, *given, combiner="sum")


def through_a_layer():
    layer = bag_layer(combiner="sum")
    return layer.embeddings.value, layer


each_route = pytest.mark.parametrize("route", [through_the_function, through_a_layer])


@each_route
@pytest.mark.slow_on_portable
def test_vectorized_map_gives_each_example_its_own_gradient(backend, route):
    table, lookup = route()

    def of_one(example):
        ids, weights = example
        with tf.GradientTape() as tape:
            tape.watch(weights)
            output = lookup(ids[None], weights[None])
        of_table, of_weights = tape.gradient(output, [table, weights])
        return tf.convert_to_tensor(of_table), of_weights

    of_tables, of_weights = tf.vectorized_map(of_one, (tf.constant(IDS), tf.ones([2, 2])))
    assert_equal(of_tables[:, :, 0], [[0, 2, 0, 0, 0, 0], [0, 0, 1, 0, 1, 0]])
    assert_equal(of_weights, np.sum(E, 1)[np.array(IDS)])


def forward_derivative(lookup):
    weights = tf.ones([2, 2])
    with tf.autodiff.ForwardAccumulator(weights, tf.constant([[1.0, 0], [0, 1]])) as accumulator:
        output = lookup(tf.constant(IDS), weights)
    return accumulator.jvp(output)


@each_route
def test_forward_mode_works_on_the_portable_backend(route):
    with tf_embag.backend("portable"):
        assert_equal(forward_derivative(route()[1]), np.asarray(E)[[1, 4]])


@each_route
@pytest.mark.native
@pytest.mark.parametrize("wrap", [lambda lookup: lookup, in_graph], ids=["eager", "nested"])
def test_forward_mode_on_the_native_backend_names_the_portable_one(route, wrap):
    with tf_embag.backend("native"), pytest.raises(UNSUPPORTED, match="portable"):
        forward_derivative(wrap(route()[1]))


@each_route
@pytest.mark.native
def test_forward_mode_inside_a_function_names_the_portable_backend(route):
    lookup = route()[1]
    with tf_embag.backend("native"), pytest.raises(UNSUPPORTED, match="portable"):
        in_graph(lambda: forward_derivative(lookup))()
    with tf_embag.backend("portable"):
        assert_equal(in_graph(lambda: forward_derivative(lookup))(), np.asarray(E)[[1, 4]])


@pytest.mark.native
def test_a_second_derivative_through_a_function_names_the_portable_backend():
    table, lookup = through_the_function()
    nested, weights = in_graph(lambda w: lookup(tf.constant(IDS), w)), tf.ones([2, 2])
    with tf_embag.backend("native"), pytest.raises(UNSUPPORTED, match="portable"):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(weights)
                output = nested(weights)
            first = inner.gradient(output, weights)
        outer.gradient(first, table)


def devices_of_our_ops(function):
    with tf_embag.backend("native"):
        ops = in_graph(function).get_concrete_function().graph.get_operations()
    return {
        op.type: tf.DeviceSpec.from_string(op.device).device_index
        for op in ops
        if op.type.startswith("Embag")
    }


@each_route
@pytest.mark.native
def test_the_gradient_ops_run_on_the_device_of_the_table(route):
    with tf.device("CPU:1"):
        table, lookup = route()
    optimizer = tf_embag.optimizers.SGD(1.0, clipvalue=1.0)
    optimizer.build([table])

    def step():
        with tf.GradientTape() as tape:
            output = lookup(tf.constant(IDS))
        gradient = tape.gradient(output, table)
        optimizer.apply([tf.IndexedSlices(2 * gradient.values, gradient.indices)])

    devices = devices_of_our_ops(step)
    assert "EmbagDirectTableGrad" in devices
    assert {index for kind, index in devices.items() if "Update" not in kind} == {1}


@pytest.mark.native
def test_a_lookup_of_a_constant_table_runs_on_its_device():
    with tf.device("CPU:1"):
        table = tf.identity(tf.constant(E))
    assert devices_of_our_ops(lambda: tf_embag.embedding_bag(table, IDS)) == {
        "EmbagDirectLookup": 1
    }
