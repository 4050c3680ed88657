"""Every way into a lookup takes the same route, on which each table's place is its own affair."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from batches import BAD_DATA, E, assert_equal, op_types, ragged
from local_shards import splitting_tables

import tf_embag

pytestmark = pytest.mark.native

BAGS = ragged([[1, 2], [], [3]])


def nodes(function, *arguments):
    graph = tf.function(function, autograph=False).get_concrete_function(*arguments).graph
    return [op for op in op_types(graph.as_graph_def()) if op not in ("Placeholder", "Const")]


@pytest.mark.parametrize("ids", [BAGS, BAGS.to_sparse(), BAGS.to_tensor()])
def test_embedding_bag_takes_a_few_nodes_in_every_form(ids):
    table = tf.Variable(E)
    assert len(nodes(lambda ids: tf_embag.embedding_bag(table, ids), ids)) <= 4


def partly_sharded(**options):
    """A layer whose table "large" has two shards, and whose other tables are whole."""
    tables = {name: tf_embag.Table(name, 6, 2, **options) for name in ("a", "large", "b")}
    layer = tf_embag.layers.EmbeddingBagCollection(tables, concatenate=True)
    with splitting_tables(2, only="large"):
        layer.set_tables(dict.fromkeys(tables, E))
    return layer


def test_local_tables_take_one_op_call_beside_a_sharded_one():
    layer = partly_sharded(combiner="sum")
    ids = dict.fromkeys(layer.features, BAGS)
    graph = tf.function(layer).get_concrete_function(ids).graph
    ours = [op for op in graph.get_operations() if op.type.startswith("EmbagDirect")]
    assert [op.get_attr("table_names") for op in ours] == [[b"a", b"b"], [b"large"], [b"large"]]
    assert_equal(layer(ids), np.tile([E[1] + E[2], [0, 0], E[3]], 3))


@pytest.mark.parametrize("at_fault", ["a", "large"])
def test_no_table_is_written_when_another_places_data_is_bad(at_fault):
    layer, optimizer = partly_sharded(max_norm=1.0), tf_embag.optimizers.SGD(1.0)
    optimizer.build(layer.trainable_weights)

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            output = layer(ids, training=True)
        optimizer.apply(tape.gradient(output, layer.trainable_weights))

    with pytest.raises(BAD_DATA, match="outside table"):
        step(dict.fromkeys(layer.features, BAGS) | {at_fault: BAGS + 3})
    for table in layer.get_tables().values():
        assert_equal(table, E)


@pytest.mark.slow
def test_importing_the_package_does_not_watch_other_functions():
    program = (
        "from tensorflow.python.framework import auto_control_deps as a\n"
        "resolvers = a._acd_resource_resolvers_registry.list\n"
        "before = set(resolvers()); import tf_embag\n"
        "assert set(resolvers()) == before\n"
        "tf_embag.embedding_bag([[1.0]], [0])\n"
        "assert set(resolvers()) > before\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
