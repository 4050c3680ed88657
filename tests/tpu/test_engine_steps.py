"""The ops that a layer on an engine traces, and the steps that it refuses."""

import gc
import re
import subprocess
import sys
import weakref
from pathlib import Path

import click_models
import keras
import numpy as np
import pytest
import tensorflow as tf
from conformance import (
    BAGS,
    LENGTH,
    ROWS,
    WIDTH,
    check_features,
    check_training,
    collection,
    collection_batches,
    everywhere,
    featured,
    featured_batch,
    featured_stepper,
    of_any_size,
    per_replica,
    small_layer,
    stepper,
    train,
)
from stand_ins import HOST, assignment, mlir_bridge_is_on, tpu_strategy
from tensorflow.core.protobuf.tpu.tpu_embedding_configuration_pb2 import TPUEmbeddingConfiguration
from traces import bridged, left_in_the_step, ops_of, trace, waited_for, waits_for_host

import tf_embag
from tf_embag import Table, TPUEngine, optimizers
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection

ENQUEUE = "EnqueueTPUEmbeddingArbitraryTensorBatch"
SEND = "SendTPUEmbeddingGradients"
IDS = np.array([[1, 2], [3, 4]])


@pytest.fixture
def v1():
    with tpu_strategy("V1") as strategy:
        yield strategy


@pytest.fixture
def v2():
    with tpu_strategy("V2") as strategy:
        yield strategy


def mode_of(enqueue):
    return tf.get_static_value(enqueue.inputs[-1]).item()


def two_tables(strategy, **limits):
    items, users = Table("items", ROWS, WIDTH, combiner="sqrtn"), Table("users", 9, 4, mode="sum")
    with strategy.scope():
        rules = {"items": optimizers.Adam(), "users": optimizers.SGD()}
        layer = EmbeddingBagCollection(
            {"seen": items, "user": users, "next": items}, engine=TPUEngine(rules, BAGS, **limits)
        )
        layer.build()
    return layer


def trace_gradient(strategy, layer, ids, **call):
    def step(ids):
        with tf.GradientTape() as tape:
            outputs = layer(ids, **call)
        tape.gradient(outputs, layer.trainable_weights)
        return outputs

    return trace(strategy, step, ids)


def test_v1_gets_the_tables_features_combiners_and_optimizers(v1):
    layer = two_tables(v1)
    ids = {"seen": tf.ragged.constant([[1], [2, 3]]), "user": tf.constant([1, 2])}
    function = trace_gradient(v1, layer, ids, training=True)
    (enqueue,), (send,) = ops_of(function, ENQUEUE), ops_of(function, SEND)
    assert enqueue.get_attr("combiners") == [b"sum", b"sum"]
    assert enqueue.get_attr("device_ordinal") == -1
    config = TPUEmbeddingConfiguration.FromString(send.get_attr("config"))
    assert [(f.name, f.table_id, f.input_shape) for f in config.feature_descriptor] == [
        ("seen", 0, [BAGS]),
        ("user", 1, [BAGS]),
        ("next", 0, [BAGS]),
    ]
    assert [
        (t.name, t.vocabulary_size, t.dimension, t.optimization_parameters.WhichOneof("parameters"))
        for t in config.table_descriptor
    ] == [("items", ROWS, WIDTH, "adam"), ("users", 9, 4, "stochastic_gradient_descent")]


@pytest.mark.slow
def test_v1_gets_only_the_modes_that_its_kernel_takes(v1):
    layer, _ = small_layer(v1, on_engine=True)
    for call, mode in [
        ({"training": True, "mode_override": "inference"}, b"inference"),
        ({"mode_override": "training"}, b"train"),
        ({"mode_override": "backward_pass_only"}, b"train"),
    ]:
        function = trace_gradient(v1, layer, tf.constant(IDS), **call)
        assert mode_of(*ops_of(function, ENQUEUE)) == mode
        assert len(ops_of(function, SEND)) == (mode == b"train")


def test_the_mode_is_train_exactly_when_the_step_sends_gradients(v1):
    layer, _ = small_layer(v1, on_engine=True)
    with_gradient = trace_gradient(v1, layer, tf.constant(IDS))
    without = trace(v1, lambda ids: layer(ids, training=True), tf.constant(IDS))
    for function, mode in [(with_gradient, "train"), (without, "inference")]:
        # The default bridge keeps a constant mode as it was traced.
        assert mode_of(*ops_of(function, ENQUEUE)) == mode.encode()
        assert re.findall(r'dense<"(train|inference)">', bridged(function)[0]) == [mode]


@pytest.mark.slow
def test_a_batch_from_the_host_is_for_inference_if_the_step_takes_no_gradient(v1):
    layer, _ = small_layer(v1, on_engine=True)
    for _ in range(2):  # the second step would wait for the first one's gradients
        outputs = enqueue_on(v1, layer, [(0, [[7]]), (1, [[8]])], training=True)
    np.testing.assert_array_equal(np.concatenate(outputs), layer.get_tables()["t"][7:9])


def test_a_step_does_not_enqueue_for_another_replicas_core():
    with tpu_strategy("V1", assignment([[1], [0]])) as strategy:
        layer, _ = small_layer(strategy, on_engine=True)
        with pytest.raises(ValueError, match=r"Replica 0 runs on .*TPU:1.*layer\.enqueue"):
            trace(strategy, layer, tf.constant(IDS))


def test_sparse_core_turns_the_mlir_bridge_on_unless_the_user_has_turned_it_off(v2):
    assert not mlir_bridge_is_on()
    small_layer(v2, on_engine=True)
    assert mlir_bridge_is_on()
    tf.config.experimental.disable_mlir_bridge()
    with pytest.raises(ValueError, match="--tf_mlir_enable_mlir_bridge=true"):
        small_layer(v2, on_engine=True)


@pytest.mark.slow
def test_tensorflow_runs_the_mlir_bridge_once_a_layer_is_on_sparse_core():
    # In a process of its own, since the real flag cannot be unset.
    script = Path(__file__).with_name("real_bridge.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_dropped_layer_is_freed_after_its_gradient_was_traced():
    with tpu_strategy("V1") as strategy:
        layer, _ = small_layer(strategy, on_engine=True)
        trace_gradient(strategy, layer, tf.constant(IDS))
    alive = weakref.ref(layer)
    del layer, strategy, _
    gc.collect()
    assert alive() is None


def test_a_frozen_layer_sends_no_gradients(v1):
    layer, _ = small_layer(v1, on_engine=True, trainable=False)
    function = trace_gradient(v1, layer, tf.constant(IDS), training=True)
    assert mode_of(*ops_of(function, ENQUEUE)) == b"inference" and not ops_of(function, SEND)


def test_sparse_core_gets_the_tables_combiners_optimizers_and_limits(v2):
    layer = two_tables(v2, max_ids={"items": 40}, max_unique_ids={"users": 7})
    function = trace_gradient(v2, layer, {"seen": tf.constant(IDS)})
    splitters = ops_of(function, "ConvertToListOfSparseCoreCooTensors")
    assert [op.get_attr("combiner") for op in splitters] == [b"sum"] * 3
    attrs = "table_name", "max_ids_per_sparse_core", "max_unique_ids_per_sparse_core"
    for rule, expected in [("Adam", [b"items", 40, 40]), ("Sgd", [b"users", 256, 7])]:
        (update,) = ops_of(function, f"XlaSparseDenseMatmulGradWith{rule}AndStaticBufferSize")
        assert [update.get_attr(attr) for attr in attrs] == expected
    host, chip = bridged(function)
    assert "ConvertToSparseCoreCsrWrappedCooTensor" in host and not waits_for_host(chip)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "op"), [("V1", ENQUEUE), ("V2", "SortListOfSparseCoreCoo")])
def test_the_host_prepares_every_form_of_ids_before_the_step(engine, op):
    with tpu_strategy(engine) as strategy:
        layer, optimizer = collection(strategy, on_engine=True)
        _, batches = collection_batches(strategy, np.random.default_rng(0))
        run = stepper(strategy, layer, optimizer)
        function = run.get_concrete_function(per_replica(strategy, batches))
    host, chip = bridged(function)
    assert engine == "V2" or not left_in_the_step(function)
    assert host.index(op) < host.index("tf_device.cluster_func") and not waits_for_host(chip)
    # Ids among the chip's inputs would make it compile anew for each number of them.
    assert not re.search(r"\?[x\d]*xi64", chip.partition("\n")[0])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["UNSUPPORTED", "V1", "V2"])
@pytest.mark.parametrize(("form", "short"), [("ragged joined", False), ("joined", True)])
def test_features_and_short_batches_pass_both_bridges(engine, form, short):
    with tpu_strategy(engine) as strategy:
        with strategy.scope():
            layer, optimizer = featured(engine != "UNSUPPORTED", concatenate=False)
        ids = np.ones([BAGS, len(layer.features), LENGTH], "int32")
        batches = [featured_batch(layer, form, ids, ids.astype("float32"))] * 2
        given = of_any_size(strategy, batches) if short else per_replica(strategy, batches)
        function = featured_stepper(strategy, layer, optimizer).get_concrete_function(given)
    assert not waits_for_host(bridged(function)[1])
    assert engine == "V2" or not left_in_the_step(function)


@pytest.mark.slow
def test_features_in_a_joined_batch_may_be_enqueued_from_the_host(v1):
    check_features(v1, True, "ragged joined", concatenate=False, enqueue=True)


def test_ids_computed_from_the_inputs_are_computed_on_the_host(v1):
    layer, _ = small_layer(v1, on_engine=True)
    function = trace(v1, lambda x: layer(tf.cast(x[:, 1:], tf.int32) + 1), tf.constant(IDS))
    host, chip = bridged(function)
    assert ENQUEUE in host and not waits_for_host(chip) and not left_in_the_step(function)
    outputs, _ = v1.experimental_local_results(function(tf.constant(IDS)))
    np.testing.assert_array_equal(outputs, layer.get_tables()["t"][[3, 5]])


@pytest.mark.slow
def test_sparse_core_has_room_for_any_step_within_max_ids_and_refuses_more(v2):
    with v2.scope():
        layer = EmbeddingBag(4000, 1, engine=TPUEngine(optimizers.SGD(), 4, max_ids=50))
        layer.build()
    run = trace(v2, layer, tf.zeros([4, 400], tf.int32))
    run(tf.tile(tf.range(400)[None], [4, 1]))  # 50 ids from each SparseCore to each of the 8
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_ids"):
        run(tf.tile(tf.range(400)[None] * 2, [4, 1]))


def test_an_unknown_number_of_bags_must_be_the_batch_size(v1):
    layer, _ = small_layer(v1, on_engine=True)
    function = trace(v1, layer, tf.RaggedTensorSpec([None, None], tf.int32))
    for count in (BAGS - 1, BAGS, BAGS + 1):
        outputs, _ = v1.experimental_local_results(function(tf.ragged.constant([[1]] * count)))
        assert outputs.shape == (BAGS, WIDTH)
        assert np.all(np.isnan(outputs) == (count != BAGS))


@pytest.mark.parametrize(("cores", "ordinals"), [(None, [0, 1]), ([[1], [0]], [1, 0])])
def test_the_host_enqueues_each_batch_on_its_replicas_core(cores, ordinals):
    with tpu_strategy("V1", cores and assignment(cores)) as strategy:
        layer, optimizer = small_layer(strategy, on_engine=True)
        table, run = layer.get_tables()["t"], stepper(strategy, layer, optimizer, enqueue=True)
        batches = [(tf.ragged.constant([[i], []]), None, None, tf.ones([2, WIDTH])) for i in (7, 8)]
        outputs = train(strategy, run, batches)
        function = run.get_concrete_function(per_replica(strategy, batches))
    np.testing.assert_array_equal([output[0] for output in outputs], table[7:9])
    enqueues = ops_of(function, ENQUEUE)
    assert [op.get_attr("device_ordinal") for op in enqueues] == ordinals
    assert {(op.device, mode_of(op)) for op in enqueues} == {(f"{HOST}/device:CPU:0", b"train")}
    assert bridged(function)[0].count(f'"tf.{ENQUEUE}"(') == 2


@pytest.mark.slow
def test_every_form_trains_when_enqueued_from_the_host_under_a_reversed_assignment():
    with tpu_strategy("V1", assignment([[1], [0]])) as strategy:
        check_training(strategy, on_engine=True, steps=2, enqueue=True)


def enqueue_on(strategy, layer, ids_by_ordinal, training=False, **call):
    @tf.function(autograph=False)
    def run():
        for ordinal, ids in ids_by_ordinal:
            layer.enqueue(ids, training=training, device_ordinal=ordinal)
        return strategy.run(lambda ids: layer(ids, **call), (tf.constant([[0]]),))

    return strategy.experimental_local_results(run())


def test_an_explicit_ordinal_names_a_core_and_not_a_replica():
    with tpu_strategy("V1", assignment([[1], [0]])) as strategy:
        layer, _ = small_layer(strategy, on_engine=True)
        outputs = enqueue_on(strategy, layer, [(0, [[7]]), (1, [[8]])])
        np.testing.assert_array_equal(np.concatenate(outputs), layer.get_tables()["t"][[8, 7]])


@pytest.mark.slow
def test_enqueues_that_would_leave_the_chips_waiting_are_refused(v1):
    layer, _ = small_layer(v1, on_engine=True)
    both = [(0, [[7]]), (1, [[8]])]
    for batches, how, message in [
        ([(2, [[7]])], {}, "device_ordinal=2 names no device.*TPU:0, .*TPU:1"),
        ([(0, per_replica(v1, [tf.constant([[7]])] * 2))], {}, "takes one replica's batch"),
        (both[:1], {}, "needs one batch on each"),
        (both, {"training": True, "mode_override": "inference"}, "enqueued with training=True"),
        (both, {"mode_override": "training"}, "enqueued with training=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            enqueue_on(v1, layer, batches, **how)
    with pytest.raises(ValueError, match=r"in the tf\.function"):
        layer.enqueue([[7]], training=False)


@pytest.mark.slow
def test_after_an_enqueue_from_the_host_the_step_may_be_a_function(v1):
    layer, _ = small_layer(v1, on_engine=True)

    @tf.function(autograph=False)
    def step(ids):
        with tf.GradientTape() as tape:
            outputs = layer(ids, training=True)
        return tape.gradient(outputs, layer.trainable_weights)

    @tf.function(autograph=False)
    def run(ids):
        layer.enqueue(ids, training=True)
        return v1.run(step, (ids,))

    host, chip = bridged(run.get_concrete_function(tf.constant(IDS)))
    assert ENQUEUE in host and SEND in chip


def test_a_mask_and_skipped_ids_are_left_out(v2):
    layer, _ = small_layer(v2, on_engine=True, out_of_range="skip")
    ids = tf.constant([[1, 2], [ROWS, 4]])
    function = trace(v2, lambda ids: layer(ids, mask=ids != 2), ids)
    outputs, _ = v2.experimental_local_results(function(ids))
    np.testing.assert_array_equal(outputs, layer.get_tables()["t"][[1, 4]])


@pytest.mark.parametrize("by_ordinal", [False, True])
def test_a_bad_id_enqueued_from_the_host_raises_and_leaves_every_queue_empty(v1, by_ordinal):
    layer, _ = small_layer(v1, on_engine=True)

    @tf.function(autograph=False)
    def run(ids):
        parts = enumerate(v1.experimental_local_results(ids)) if by_ordinal else [(-1, ids)]
        for ordinal, part in parts:
            layer.enqueue(part, training=False, device_ordinal=ordinal)
        return v1.run(layer, (ids,))

    bad, good = (per_replica(v1, tf.constant([[[a]], [[b]]])) for a, b in [(7, ROWS), (3, 4)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="is outside table"):
        run(bad)
    outputs = v1.experimental_local_results(run(good))
    np.testing.assert_array_equal(np.concatenate(outputs), layer.get_tables()["t"][3:5])
    # The replay keeps to the order of making, but TensorFlow keeps only to the graph's edges.
    function = run.get_concrete_function(good)
    for enqueue in ops_of(function, ENQUEUE):
        assert set(ops_of(function, "Assert")) <= waited_for(enqueue)


def test_too_many_bags_in_a_batch_of_unknown_size_are_nan(v1):
    layer, _ = small_layer(v1, on_engine=True)
    function = trace(v1, layer, tf.TensorSpec([None, 2], tf.int32))
    outputs, _ = v1.experimental_local_results(function(tf.ones([BAGS + 1, 2], tf.int32)))
    assert outputs.shape == (BAGS + 1, WIDTH) and np.isnan(outputs).all()


def test_a_layers_own_ordinal_is_for_the_host():
    with tpu_strategy("V1", assignment([[1]])) as strategy:
        layer, optimizer = small_layer(strategy, on_engine=True, device_ordinal=1)
        batch = everywhere(strategy, IDS)[0]
        function = stepper(strategy, layer, optimizer, enqueue=True).get_concrete_function(batch)
        assert [op.get_attr("device_ordinal") for op in ops_of(function, ENQUEUE)] == [1]
        with pytest.raises(ValueError, match=r"device_ordinal=1, which is for layer.enqueue"):
            trace(strategy, layer, tf.constant(IDS))


@pytest.mark.slow
def test_steps_that_an_engine_cannot_run_are_refused_with_the_cure(v1):
    layer, _ = small_layer(v1, on_engine=True)
    with v1.scope():
        learned = tf.Variable(tf.ones([2, 2]))

    def two_gradients(ids):
        with tf.GradientTape(persistent=True) as tape:
            outputs = layer(ids)
        return [tape.gradient(outputs, layer.trainable_weights) for _ in range(2)]

    def from_the_chip(ids):
        with tf.device(f"{HOST}/device:TPU:0"):
            return v1.run(layer, (tf.identity(ids),))

    ids = tf.constant(IDS)
    for step, given, message in [
        (lambda x: layer(x) + layer(x), ids, "called twice"),
        (two_gradients, ids, "taken twice"),
        (tf.function(layer, autograph=False), ids, "jit_compile=False"),
        (lambda x: layer(x, learned * 2), ids, "come from a variable"),
        (layer, tf.ones([BAGS + 1, 2], tf.int32), f"has {BAGS + 1} bags .* batch_size is {BAGS}"),
        (layer, tf.ragged.constant([[[1], [2]], [[3]]]), "changing shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            trace(v1, step, given)
    with pytest.raises(ValueError, match="experimental_fetch_to_device=False"):
        tf.function(from_the_chip, autograph=False).get_concrete_function(ids)
    with pytest.raises(ValueError, match=r"within strategy\.run"):
        layer(ids)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["V1", "V2"])
def test_fit_builds_a_subclassed_model_in_bfloat16(engine):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            engine = TPUEngine(optimizers.SGD(1.0), 2)
            self.bag = EmbeddingBag(9, 1, engine=engine, dtype="mixed_bfloat16", name="t")

        def call(self, ids):
            outputs = self.bag(ids)
            assert outputs.dtype == tf.bfloat16
            return outputs

    with tpu_strategy(engine) as strategy:
        with strategy.scope():
            model = Model()
            model.compile(tf_embag.optimizers.Adam(), "mse")
        data = tf.data.Dataset.from_tensors(([[1], [2], [3], [4]], tf.ones([4, 1])))
        model.fit(data, shuffle=False, verbose=0)
        moved = model.bag.get_tables()["t"][:, 0] > 0.4
    assert list(np.flatnonzero(moved)) == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["V1", "V2"])
def test_the_steps_of_our_model_never_wait_for_the_host(engine):
    names = ["numbers", "ragged", "sparse"]
    with tpu_strategy(engine) as strategy:
        with strategy.scope():
            model = click_models.functional(names, engine=TPUEngine(optimizers.SGD(), 2))
            click_models.compiled(model)
        model.fit(click_models.batches(7, 4, names), verbose=0)
        whole_and_short = list(model.train_function._graphs[0].by_layout.values())
        assert len(whole_and_short) == 2
        for function in whole_and_short:
            assert not waits_for_host(bridged(function)[1])
            assert engine == "V2" or not left_in_the_step(function)


def test_our_model_refuses_to_scale_the_loss_of_an_engine(v1):
    names = ["numbers", "ragged"]
    with v1.scope():
        model = click_models.functional(names, engine=TPUEngine(optimizers.SGD(), 2))
        model.compile(optimizers.SGD(loss_scale_factor=8.0), "mse")
    with pytest.raises(ValueError, match="without loss scaling"):
        model.fit(click_models.batches(4, 4, names), verbose=0)
