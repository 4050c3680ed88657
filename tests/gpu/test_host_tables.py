"""`placement="host"`. The tests that are not marked also run without a GPU."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from batches import assert_close, random_table
from simulated_gpu import COUNT, crossings, needs_gpus, tensors_up_to
from training import row_optimizer

import tf_embag
from tf_embag import Keys, Table
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection

pytestmark = pytest.mark.native

ROWS, WIDTH, BATCH, LENGTH = 4000, 32, 4, 20
# The ids, as int64, are as large as the pooled rows can be here. Rows for all ids are ten times
# that, even for one replica's half of the batch.
LARGEST_CROSSING = 2 * BATCH * WIDTH * 4

IDS = np.random.default_rng(0).integers(200, size=(3 * BATCH, LENGTH))
LABELS = np.random.default_rng(1).normal(size=3 * BATCH).astype(np.float32)


def ranker(placement="host", optimizer=None, uses=1, kind=keras.Model, **options):
    start = keras.initializers.RandomNormal(seed=1)
    bag = EmbeddingBag(
        ROWS, WIDTH, placement=placement, embeddings_initializer=start, name="items", **options
    )
    ids = keras.Input([LENGTH], dtype="int64", name="ids")
    pooled = keras.ops.mean(keras.ops.stack([bag(ids + use) for use in range(uses)]), 0)
    kernel = keras.initializers.Constant(random_table(WIDTH, 1))
    model = kind(ids, keras.layers.Dense(1, kernel_initializer=kernel, name="score")(pooled))
    jit_compile = "auto" if placement == "host" else False
    model.compile(optimizer or row_optimizer("adagrad"), "mse", jit_compile=jit_compile)
    return model


def losses(model):
    with tf.device("CPU"):
        batches = tf.data.Dataset.from_tensor_slices((IDS, LABELS)).batch(BATCH)
    return model.fit(batches, epochs=2, shuffle=False, verbose=0).history["loss"]


def table_of(model):
    return model.get_layer("items").embeddings


@contextlib.contextmanager
def staying_on_the_host(largest_crossing=LARGEST_CROSSING):
    if not COUNT:
        yield
        return
    with crossings() as sizes, tensors_up_to(ROWS * WIDTH // 4):
        yield
    assert max(sizes, default=0) <= largest_crossing


@pytest.fixture
def scope(mirrored):
    """Where there are two GPUs, the model is trained on both."""
    return mirrored.scope if COUNT > 1 else contextlib.nullcontext


def check(scope, rule="adagrad", settings=None, **options):
    def optimizer():
        return row_optimizer(rule, learning_rate=0.02, **settings or {})

    with staying_on_the_host():
        with scope():
            model = ranker("host", optimizer(), **options)
        found = losses(model)
    expected = ranker("device", optimizer(), **options)
    np.testing.assert_allclose(found, losses(expected), rtol=1e-4)
    assert_close(model(IDS[:BATCH]), expected(IDS[:BATCH]))
    assert found[1] < found[0]


@needs_gpus(1)
@pytest.mark.parametrize("keys", [None, Keys()], ids=["rows", "keys"])
@pytest.mark.parametrize("rule", ["momentum", "adagrad", "rowwise", "adam", "adamw", "ftrl"])
def test_it_trains_as_a_table_on_the_device_does_and_only_pooled_rows_cross(scope, rule, keys):
    check(scope, rule, keys=keys)


@needs_gpus(1)
@pytest.mark.parametrize(
    "arguments",
    [
        {"settings": {"global_clipnorm": 1e3, "loss_scale_factor": 8.0}},
        {"settings": {"gradient_accumulation_steps": 2, "use_ema": True}},
        {"uses": 2, "max_norm": 0.25, "kind": tf_embag.Model},
    ],
    ids=["clipped", "accumulated", "two lookups"],
)
def test_no_option_takes_rows_to_the_gpu(scope, arguments):
    check(scope, **arguments)


def test_replicas_share_one_copy_which_gets_one_update(mirrored):
    with mirrored.scope():
        model = ranker()
    expected = ranker("device")
    np.testing.assert_allclose(losses(model), losses(expected), rtol=1e-4)
    assert_close(table_of(model).numpy(), table_of(expected).numpy())
    for weight in (table_of(model), *model.optimizer.slots_for(table_of(model)).values()):
        assert [copy.device[-5:] for copy in weight.value.values] == ["CPU:0"]


def test_the_update_is_fused_and_auto_leaves_xla_off():
    model = ranker()
    assert not model.jit_compile
    graph = tf.function(model.train_step).get_concrete_function((IDS, LABELS)).graph
    (update,) = [op for op in graph.get_operations() if op.type == "EmbagDirectUpdate"]
    assert "EmbagDirectTableGrad" not in {one.op.type for one in update.inputs}
    assert update.get_attr("round_sums") == [True]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [None, Keys()], ids=["rows", "keys"])
def test_it_stays_on_the_host_through_files_and_quantization(scope, keys, tmp_path):
    with staying_on_the_host(largest_crossing=ROWS):
        with scope():
            model, resumed = ranker(keys=keys), ranker(keys=keys)
        log = tf_embag.ChangeLog(model, tmp_path / "changes", optimizer=True)
        losses(model)
        log.save()
        model.save(tmp_path / "model.keras")
        loaded, follower, warm, copy = (
            keras.models.load_model(tmp_path / "model.keras"),
            *(ranker(keys=keys) for _ in range(3)),
        )
        tf_embag.checkpoint(resumed).restore(tf_embag.checkpoint(model).save(tmp_path / "step"))
        tf_embag.apply_changes(follower, tmp_path / "changes")
        tf_embag.warm_start(warm, tmp_path / "model.keras")
        copy.set_weights(model.get_weights())
        tf_embag.export(model, tmp_path / "export")
        served = tf.saved_model.load(tmp_path / "export")
        tf_embag.apply_changes(served, tmp_path / "changes")
        expected = model(IDS[:BATCH])
        assert_close(served.signatures["serving_default"](ids=IDS[:BATCH])["score"], expected)
        for other in (loaded, resumed, follower, warm, copy):
            assert other.get_layer("items").table.placement == "host"
            assert_close(other(IDS[:BATCH]), expected)
        copy.get_layer("items").quantize("int8")
        np.testing.assert_allclose(copy(IDS[:BATCH]), expected, atol=0.01)


@needs_gpus(1)
def test_one_collection_has_tables_in_both_places():
    tables = {where: Table(where, 10, 2, placement=where) for where in ("host", "device")}
    layer = EmbeddingBagCollection(tables, concatenate=True)
    layer.set_tables(dict.fromkeys(tables, random_table(10, 2)))
    ids = dict.fromkeys(tables, tf.constant([[3], [7]]))
    assert_close(tf.function(layer)(ids), np.tile(random_table(10, 2)[[3, 7]], 2))
    assert [layer.embeddings[name].value.device[-5:] for name in tables] == ["CPU:0", "GPU:0"]


@needs_gpus(1)
def test_a_table_or_state_that_does_not_fit_on_the_gpu_names_the_option():
    model = ranker("device")
    full = tf.errors.ResourceExhaustedError
    with tensors_up_to(ROWS), pytest.raises(full, match=r"Table 'items'.*placement=\"host\""):
        ranker("device")
    with tensors_up_to(ROWS), pytest.raises(full, match=r"state of table 'items'.*placement="):
        losses(model)


def test_xla_and_an_engine_refuse_it_by_name():
    layer = EmbeddingBag(10, 2, placement="host", name="items")
    layer.build()
    with pytest.raises(ValueError, match=r"'items' has placement=\"host\".*jit_compile=False"):
        tf.function(layer, jit_compile=True)(tf.constant([[1]]))
    with pytest.raises(ValueError, match='placement="host", and a TPUEngine'):
        EmbeddingBag(10, 2, placement="host", engine=tf_embag.TPUEngine(row_optimizer("sgd"), 4))
    with pytest.raises(ValueError, match=r"placement.*'host'.*'cpu'"):
        Table("items", 10, 2, placement="cpu")
