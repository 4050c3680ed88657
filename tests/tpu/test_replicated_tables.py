"""Without an engine, a TPU step is stock ops on replicated tables."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import INPUTS
from click_models import batches as click_batches
from conformance import collection, collection_batches, per_replica, stepper
from stand_ins import tpu_strategy
from traces import bridged, left_in_the_step, ops_of, trace, waits_for_host

import tf_embag
from tf_embag import optimizers

SHAPE = [1000, 6]
slow = pytest.mark.slow


@pytest.fixture
def strategy():
    with tpu_strategy() as strategy:
        yield strategy


def assert_stays_on_the_chip(function):
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
    unlisted = {node.op for node in nodes if not hasattr(tf.raw_ops, node.op)}
    assert unlisted <= {"XlaSetDynamicDimensionSize"}  # which TPUStrategy itself uses
    assert not any("_xla_outside_compilation" in node.attr for node in nodes)
    host, chip = bridged(function)
    assert "tf_device.launch" not in host and not waits_for_host(chip)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda: optimizers.Adagrad(), {}),
        pytest.param(lambda: optimizers.RowwiseAdagrad(), {"combiner": "max"}, marks=slow),
        pytest.param(lambda: optimizers.SGD(momentum=0.9), {"max_norm": 1.0}, marks=slow),
        pytest.param(lambda: optimizers.AdamW(clipnorm=1.0), {"dtype": "bfloat16"}, marks=slow),
        pytest.param(
            lambda: optimizers.Split(optimizers.Ftrl(), "adam"),
            {"scale_grad_by_freq": True, "combiner": "sqrtn"},
            marks=slow,
        ),
    ],
)
def test_the_step_of_fit_stays_on_the_chip_and_makes_nothing_of_a_tables_size(
    strategy, optimizer, options
):
    with strategy.scope():
        bag = tf_embag.layers.EmbeddingBag(*SHAPE, **options)
        model = keras.Sequential([keras.Input((3,), dtype="int32"), bag, keras.layers.Dense(1)])
        model.compile(optimizer(), "mse")
        model.optimizer.build(model.trainable_variables)
    batch = per_replica(strategy, [(tf.ones([4, 3], tf.int32), tf.ones([4, 1]))] * 2)
    function = trace(strategy, model.train_step, batch)
    assert_stays_on_the_chip(function)
    # Under XLA a variable's read is the variable itself.
    ops = [op for op in function.graph.get_operations() if op.type != "ReadVariableOp"]
    tensors = [tensor for op in ops for tensor in op.outputs]
    assert all(tensor.shape.is_fully_defined() for tensor in tensors if tensor.dtype.is_floating)
    assert not [x.name for x in tensors if x.shape.rank and x.shape[0] == SHAPE[0]]


@pytest.mark.parametrize(("bags", "largest"), [(10, 2 * 30), (400, 1000), (None, 1000)])
def test_the_cores_exchange_the_touched_rows_or_the_table_whichever_is_less(
    strategy, bags, largest
):
    with strategy.scope():
        layer, optimizer = tf_embag.layers.EmbeddingBag(*SHAPE), optimizers.SGD()
        optimizer.build([layer.embeddings])
    batch = tf.TensorSpec([bags, 3], tf.int32), None, None, tf.TensorSpec([bags, SHAPE[1]])
    function = stepper(strategy, layer, optimizer).get_concrete_function(batch)
    sizes = [op.inputs[0].shape.num_elements() for op in ops_of(function, "CrossReplicaSum")]
    assert max(sizes) == largest * SHAPE[1]


@slow
def test_our_model_exchanges_only_the_rows_of_ragged_and_sparse_ids(strategy):
    def trained():
        start = keras.initializers.RandomUniform(seed=0)
        shared = tf_embag.Table("shared", 10_000, 6, embeddings_initializer=start)
        hashed = tf_embag.Table("hashed", 10_000, 6, embeddings_initializer=start, keys="hash")
        bags = tf_embag.layers.EmbeddingBagCollection(
            {"ragged": shared, "sparse": shared, "cut": tf_embag.Feature(hashed, max_length=2)},
            concatenate=True,
        )
        inputs = {name: keras.Input(**INPUTS[name], name=name) for name in ("ragged", "sparse")}
        model = tf_embag.Model(inputs, bags(inputs | {"cut": inputs["ragged"]}))
        model.compile(optimizers.Adam(0.1), "mse")
        model.fit(click_batches(8, 4, list(inputs)), verbose=0)
        return model

    with strategy.scope():
        model = trained()
    for ours, alone in zip(model.get_weights(), trained().get_weights(), strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-5)
    (function,) = model.train_function._graphs[0].by_layout.values()
    assert_stays_on_the_chip(function)
    assert all(
        x.shape.is_fully_defined()
        for op in ops_of(function, "TPUReplicatedInput")
        for x in op.inputs
    )
    sizes = [op.inputs[0].shape.num_elements() for op in ops_of(function, "CrossReplicaSum")]
    assert max(sizes) < 400 * 6


@slow
def test_a_custom_loop_over_every_form_of_ids_stays_on_the_chip(strategy):
    layer, optimizer = collection(strategy, on_engine=False)
    _, batches = collection_batches(strategy, np.random.default_rng(0))
    run = stepper(strategy, layer, optimizer)
    assert_stays_on_the_chip(run.get_concrete_function(per_replica(strategy, batches)))


def test_both_bridges_show_a_trip_to_the_host_when_there_is_one(strategy):
    def step(x):
        return tf.compat.v1.tpu.outside_compilation(tf.sin, x * 2) * 3

    function = trace(strategy, step, tf.ones([2]))
    assert waits_for_host(bridged(function)[1]) and left_in_the_step(function)


def test_a_replica_refuses_any_ordinal_but_its_own(strategy):
    def step(ids):
        return tf_embag.lookup_batch([tf.ones([3, 2])], [[]], [ids], device_ordinal=1)

    with pytest.raises(ValueError, match=r"device_ordinal=1 .* Use -1"):
        trace(strategy, step, tf.constant([1]))
