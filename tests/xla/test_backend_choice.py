"""Which backend a trace gets."""

import pytest
import tensorflow as tf
from batches import E, assert_equal, bag_layer, dense, native_ops, op_types, under_xla
from training import in_graph, row_optimizer, training_step

import tf_embag

IDS = tf.constant([[0, 2]])


def lookup(ids):
    return tf_embag.embedding_bag(E, ids)


@pytest.mark.native
def test_the_cpu_gets_the_native_op_by_default():
    assert native_ops(lookup, IDS) == ["EmbagDirectLookup"]
    assert tf_embag.runtime().backend == "native"
    assert tf_embag.runtime().instruction_set in ("baseline", "avx2", "avx512")


@pytest.mark.native
def test_a_forced_backend_ends_with_its_block_even_after_an_error():
    with tf_embag.backend("portable"):
        with pytest.raises(ZeroDivisionError), tf_embag.backend("native"):
            assert native_ops(lookup, IDS) == ["EmbagDirectLookup"]
            raise ZeroDivisionError
        assert native_ops(lookup, IDS) == []
    assert native_ops(lookup, IDS) == ["EmbagDirectLookup"]


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="portable"), tf_embag.backend("fast"):
        pass


def test_a_portable_training_step_holds_only_stock_ops():
    with tf_embag.backend("portable"):
        step = training_step(bag_layer(max_norm=1.0), row_optimizer("adam"))
        graph = in_graph(step).get_concrete_function({"ids": IDS}, tf.ones([1, 2])).graph
    assert not [op for op in op_types(graph.as_graph_def()) if "Embag" in op or "PyFunc" in op]


@pytest.mark.native
@pytest.mark.parametrize(("forward", "backward"), [("native", "portable"), ("portable", "native")])
def test_a_gradient_follows_its_forward_pass(forward, backward):
    table = tf.Variable(E)

    def gradient(ids):
        with tf_embag.backend(forward), tf.GradientTape() as tape:
            output = tf_embag.embedding_bag(table, ids)
        with tf_embag.backend(backward):
            return tape.gradient(output, table)

    assert ("EmbagDirectTableGrad" in native_ops(gradient, IDS)) == (forward == "native")
    assert_equal(dense(gradient(IDS))[:, 0], [0.5, 0, 0.5, 0, 0, 0])


def test_a_function_first_traced_under_xla_also_runs_outside_it():
    inner = in_graph(lookup)
    assert_equal(under_xla(lambda ids: inner(ids))(IDS), [E[1]])
    assert_equal(inner(IDS), [E[1]])


def test_a_function_traced_under_the_portable_backend_can_meet_xla_later():
    with tf_embag.backend("portable"):
        traced = in_graph(lookup).get_concrete_function(IDS)
    assert_equal(under_xla(lambda ids: traced(ids))(IDS), [E[1]])
    # XLA drops the graph's assertions, so the bad id must show in the output.
    assert_equal(under_xla(lambda ids: traced(ids))(IDS + 4), [[float("nan")] * 2])


@pytest.mark.native
def test_a_function_traced_with_the_native_op_fails_under_xla_naming_the_op():
    traced = in_graph(lookup).get_concrete_function(IDS)
    with pytest.raises(tf.errors.InvalidArgumentError, match="EmbagDirectLookup"):
        under_xla(lambda ids: traced(ids))(IDS)
