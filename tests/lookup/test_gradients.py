"""Gradients wherever TensorFlow can ask for them, and `take_grad`."""

import numpy as np
import pytest
import tensorflow as tf
from batches import (
    BAD_ARGUMENT,
    BAD_DATA,
    BAD_SHAPE,
    COMBINERS,
    FLOAT_TYPES,
    E,
    assert_close,
    assert_equal,
    assert_names,
    dense,
    ragged,
    random_batch,
    random_table,
    rows_of,
    table_gradient,
    with_unknown_shapes,
)

from tf_embag import NO_ID, embedding_bag, take_grad

pytestmark = pytest.mark.usefixtures("backend")

IDS = ragged([[0, 2, 2], [], [1]])
SUMMED = np.float32([[1, 1], [1, 1], [2, 2], [0, 0], [0, 0], [0, 0]])


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("combiner", COMBINERS)
def test_gradients_equal_numeric_slopes(combiner):
    def lookup(table, weights):
        output = embedding_bag(
            table, IDS, IDS.with_values(weights), combiner=combiner, max_norm=0.5
        )
        return rows_of(output)

    point = [random_table(3, 2, "float64", seed=2), np.array([0.5, -1.25, 2.0, 1.5])]
    exact, numeric = tf.test.compute_gradient(lookup, point, delta=1e-6)
    for ours, slopes in zip(exact, numeric, strict=True):
        np.testing.assert_allclose(ours, slopes, atol=1e-6)


@pytest.mark.parametrize("ids", [[[1, 1, 3]], [[1], [3], [1]]])
def test_scale_grad_by_freq_divides_by_the_count_in_the_whole_call(ids):
    table = tf.Variable(E)
    gradient = table_gradient(
        lambda: embedding_bag(table, ids, combiner="sum", scale_grad_by_freq=True), table
    )
    assert_equal(gradient[:, 0], [0, 1, 0, 1, 0, 0])


def test_a_sparse_gradient_knows_the_tables_shape_and_holds_only_real_rows():
    table = tf.Variable(E)
    with tf.GradientTape() as tape:
        output = embedding_bag(table, [[4, NO_ID, 4, 99, 1]], padding_idx=1, out_of_range="skip")
    gradient = tape.gradient(output, table)
    assert_equal(gradient.dense_shape, [6, 2])
    assert all(0 <= row < 6 for row in gradient.indices)
    table.scatter_sub(gradient)
    assert_equal(E[:, 0] - table[:, 0], [0, 0, 0, 0, 1, 0])


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("in_graph", [False, True])
def test_the_gradient_reaches_whatever_a_table_tensor_was_computed_from(in_graph):
    source = tf.Variable(E)

    def gradient():
        with tf.GradientTape() as tape:
            output = embedding_bag(3 * source, IDS, combiner="sum")
        return tape.gradient(output, source)

    assert_equal(dense((tf.function(gradient) if in_graph else gradient)()), 3 * SUMMED)


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("max_norm", [None, 100.0])
@pytest.mark.parametrize("tape_in_graph", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_gradients_come_out_of_nested_functions(depth, tape_in_graph, max_norm):
    table, weights = tf.Variable(E), tf.Variable(tf.ones([4]))

    def lookup(ids):
        weighted = ids.with_values(tf.convert_to_tensor(weights))
        return embedding_bag(table, ids, weighted, combiner="sum", max_norm=max_norm)

    for _ in range(depth):
        lookup = tf.function(lambda ids, inner=lookup: inner(ids), autograph=False)

    def gradients(ids):
        with tf.GradientTape() as tape:
            output = lookup(ids)
        return tape.gradient(output, [table, weights])

    to_table, to_weights = (with_unknown_shapes(gradients) if tape_in_graph else gradients)(IDS)
    assert isinstance(to_table, tf.IndexedSlices)
    assert_equal(dense(to_table), SUMMED)
    assert_equal(dense(to_weights), [3, 11, 11, 7])


def test_gradients_come_out_of_a_loop_and_a_branch():
    table = tf.Variable(E)

    @tf.function
    def gradient(turns):
        with tf.GradientTape() as tape:
            total = 0.0
            for turn in tf.range(turns):
                if turn > 0:
                    total += tf.reduce_sum(embedding_bag(table, IDS, combiner="sum"))
        return tape.gradient(total, table)

    assert_equal(dense(gradient(tf.constant(3))), 2 * SUMMED)


@pytest.mark.slow_on_portable
def test_tf_gradients_works_without_a_tape():
    table = tf.Variable(E)
    gradient = tf.function(lambda: tf.gradients(embedding_bag(table, IDS, combiner="sum"), table))
    assert_equal(dense(gradient()[0]), SUMMED)


def test_two_lookups_of_one_table_add_their_gradients():
    table = tf.Variable(E)
    gradient = table_gradient(
        lambda: embedding_bag(table, IDS, combiner="sum") + embedding_bag(table, [5, 2, 2]), table
    )
    assert_equal(gradient[:, 0], [1, 1, 4, 0, 0, 1])


def test_an_upstream_of_slices_is_taken():
    table = tf.Variable(E)
    gradient = table_gradient(lambda: tf.gather(embedding_bag(table, IDS), [2, 2]), table)
    assert_equal(gradient[:, 0], [0, 2, 0, 0, 0, 0])


def test_weights_get_a_gradient_through_a_frozen_table():
    weights = tf.Variable([[1.0, 1.0]])
    with tf.GradientTape() as tape:
        output = embedding_bag(tf.Variable(E, trainable=False), [[0, 2]], weights, combiner="sum")
    assert_equal(dense(tape.gradient(output, weights)), [[3, 11]])
    assert [id(variable) for variable in tape.watched_variables()] in ([], [id(weights)])


def test_asking_twice_gives_the_same_gradient_and_changes_no_table():
    table = tf.Variable(E)
    with tf.GradientTape(persistent=True) as tape:
        output = embedding_bag(table, IDS, max_norm=3.0)
    assert_equal(dense(tape.gradient(output, table)), dense(tape.gradient(output, table)))
    assert_equal(table, E)


def test_a_jacobian_is_right():
    table = tf.Variable(E)
    with tf.GradientTape(persistent=True) as tape:
        output = embedding_bag(table, IDS, combiner="sum", sparse=False)
    jacobian = tape.jacobian(output, table, experimental_use_pfor=False)
    assert_equal(jacobian[:, 0, :, 0], [[1, 0, 2, 0, 0, 0], [0] * 6, [0, 1, 0, 0, 0, 0]])


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize(
    ("power", "first", "second", "max_norm"),
    [(2, 0, 0, None), (1, 0, 1, None), (1, 1, 0, None), (1, 1, 1, None), (1, 0, 0, 1.0)],
    ids=["table twice", "table, weights", "weights, table", "weights twice", "through the clip"],
)
def test_a_second_derivative_is_right_or_an_error(
    backend, power, first, second, max_norm, in_graph
):
    batch = random_batch("dense", rows=4, lengths=(3, 3), weights="float64")
    point = [random_table(4, 3, "float64"), batch.weights.reshape(2, 3)]
    variables = [tf.Variable(value) for value in point]

    def derivative():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                ids = batch.ids.reshape(2, 3)
                loss = embedding_bag(variables[0], ids, variables[1], max_norm=max_norm) ** power
            size = tf.reduce_sum(tf.convert_to_tensor(inner.gradient(loss, variables[first])) ** 2)
        return outer.gradient(size, variables[second])

    def reference_size(step):
        table, weights = (
            value + step * (i == second) if i == second else value for i, value in enumerate(point)
        )
        batch.weights = weights.ravel()
        upstream = power * batch.pool(table, max_norm=max_norm) ** (power - 1)
        return np.sum(batch.gradients(table, upstream, max_norm=max_norm)[first] ** 2)

    run = tf.function(derivative, autograph=False) if in_graph else derivative
    if backend == "native":
        with pytest.raises((LookupError, NotImplementedError), match="portable"):
            run()
    else:
        steps = 1e-6 * np.eye(point[second].size).reshape(-1, *point[second].shape)
        slopes = [(reference_size(step) - reference_size(-step)) / 2e-6 for step in steps]
        np.testing.assert_allclose(dense(run()).ravel(), slopes, atol=1e-6)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(40,), (4, 5, 2), (0,)], ids=str)
def test_take_grad_sums_the_rows_that_have_each_id(shape, dtype):
    ids = np.random.default_rng(0).integers(9, size=shape)
    upstream = random_table(ids.size, 19, dtype).reshape(*shape, 19)
    expected = np.zeros([11, 19])
    np.add.at(expected, ids, upstream.astype(np.float64))
    gradient = take_grad(ids, upstream, 11)
    assert isinstance(gradient, tf.Tensor)
    assert gradient.dtype == dtype
    assert_close(gradient, expected)


def test_take_grad_adds_half_types_in_float32():
    assert_equal(take_grad(np.zeros(4096, np.int32), tf.ones([4096, 1], tf.float16), 1), [[4096]])


def test_take_grad_works_in_a_graph_and_leaves_no_id_out():
    run = with_unknown_shapes(lambda ids, upstream: take_grad(ids, upstream, 3))
    assert_equal(run(tf.constant([2, NO_ID, 2]), tf.constant(E[:3])), [[0, 0], [0, 0], [6, 8]])


@pytest.mark.parametrize("bad", [-1, 77, 2**32 + 1])
def test_take_grad_names_an_id_out_of_range(bad):
    with pytest.raises(BAD_DATA) as raised:
        take_grad(np.array([0, bad]), E[:2], 77)
    assert_names(raised, bad)


@pytest.mark.parametrize("shape", [(3, 2, 4), (5, 4), (2, 3)], ids=str)
def test_take_grad_needs_one_row_for_each_id(shape):
    with pytest.raises(BAD_SHAPE, match="grad"):
        take_grad(np.zeros([2, 3], int), np.ones(shape, np.float32), 4)


@pytest.mark.parametrize("input_dim", [-1, 2.5, 2**62])
def test_take_grad_refuses_a_bad_input_dim(input_dim):
    with pytest.raises(BAD_ARGUMENT, match=r"input_dim|rows"):
        take_grad([0], E[:1], input_dim)
