"""A GPU's gathers and scatters compute row x width in the type of their indices.

These tests only trace, so they need neither a GPU nor the memory for the table.
"""

import pytest
import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

import tf_embag

SHAPE = (17_000_000, 128)  # the rows fit in an int32, and the values do not


@pytest.fixture(autouse=True)
def unallocated_tables():
    def create(next_creator, **arguments):
        if tuple(arguments.get("shape") or ()) != SHAPE:
            return next_creator(**arguments)
        return resource_variable_ops.UninitializedVariable(**arguments)

    with tf.variable_creator_scope(create), tf_embag.backend("portable"):
        yield


def index_types(function):
    """By type of op, the types of the indices with which `function` addresses the table."""
    found = {}
    graph = (
        tf.function(function, autograph=False)
        .get_concrete_function(tf.TensorSpec([4, 3], tf.int32))
        .graph
    )
    for op in graph.get_operations():
        if "Gather" in op.type or "Scatter" in op.type:
            target = op.inputs[0]
            if target.dtype == tf.resource:
                target = resource_variable_ops.get_eager_safe_handle_data(target).shape_and_type[0]
            if tf.TensorShape(target.shape).as_list() == list(SHAPE):
                found.setdefault(op.type, set()).add(op.inputs[1].dtype)
    return found


@pytest.mark.parametrize(
    ("options", "settings", "scatter"),
    [
        ({"max_norm": 1.0}, {}, "ResourceScatterUpdate"),
        ({"combiner": "max"}, {"gradient_accumulation_steps": 2}, "ResourceScatterAdd"),
    ],
)
def test_a_step_addresses_a_large_table_with_int64(options, settings, scatter):
    layer = tf_embag.layers.EmbeddingBag(*SHAPE, **options)
    layer.build()
    optimizer = tf_embag.optimizers.SGD(**settings)

    def step(ids):
        with tf.GradientTape() as tape:
            pooled = layer(ids, training=True)
        optimizer.apply([tape.gradient(pooled, layer.embeddings)], [layer.embeddings])

    assert index_types(step) == {"ResourceGather": {tf.int64}, scatter: {tf.int64}}
