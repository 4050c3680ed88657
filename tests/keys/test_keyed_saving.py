"""Files, quantized tables and exports of keyed tables."""

import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keyed_models import (
    FORMATS,
    WIDTH,
    assert_same_state,
    compiled,
    held,
    keyed_layer,
    rows_of,
    seeded_normal,
    train,
    training_meanwhile,
)

import tf_embag
from tf_embag import Keys, Table
from tf_embag.layers import EmbeddingBagCollection
from tf_embag.optimizers import SGD, Adagrad, Adam, Split

pytestmark = pytest.mark.native

KEYS = range(30)
BATCHES = [tf.RaggedTensor.from_tensor(x) for x in np.random.default_rng(0).choice(KEYS, (8, 3, 3))]


def busy_model(optimizer=None):
    """It counts, admits, shares and evicts within a few of `BATCHES`."""
    layer = keyed_layer(10, Keys(min_count=2, evict="lfu", oov_buckets=2), name="bag")
    return compiled(layer, optimizer or Adam(0.1))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: Adam(0.1),
        pytest.param(lambda: Split(Adagrad(0.1), "sgd"), marks=pytest.mark.slow),
        pytest.param(lambda: Adagrad(0.1, gradient_accumulation_steps=3), marks=pytest.mark.slow),
    ],
    ids=["adam", "split", "accumulated"],
)
def test_a_model_saved_in_mid_training_resumes_to_the_same_bits(kind, make_optimizer, tmp_path):
    model = busy_model(make_optimizer())
    for batch in BATCHES[:4]:
        train(model, model.optimizer, batch)
    resumed = FORMATS[kind](model, tmp_path)(lambda: busy_model(make_optimizer()))
    for one in (model, resumed):
        for batch in BATCHES[4:]:
            train(one, one.optimizer, batch)
    assert model.layers[-1].key_map.stats()["evicted"] > 0
    assert_same_state(resumed.layers[-1], model.layers[-1], KEYS)
    np.testing.assert_equal(*(list(map(np.array, x.optimizer.variables)) for x in (resumed, model)))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_written_beside_training_is_one_snapshot(kind, tmp_path):
    """A key's row, accumulator and step are all functions of the key, so a mixture shows."""

    def make():
        layer = keyed_layer(64, embeddings_initializer="zeros", name="bag")
        return compiled(layer, Adagrad(1.0, initial_accumulator_value=0.0, epsilon=1e6))

    model = make()
    model.optimizer.build(model.trainable_weights)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int64)])
    def step(number):
        keys = 1 + 32 * number + tf.range(32, dtype=tf.int64)
        with tf.GradientTape() as tape:
            rows = model.layers[-1](keys, training=True)
            loss = -tf.reduce_sum(rows * tf.cast(keys % 97 + 1, tf.float32)[:, None])
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights))

    with training_meanwhile(step):
        while model.layers[-1].key_map.stats()["steps"] < 5:
            pass
        load = FORMATS[kind](model, tmp_path)
    loaded = load(make)
    layer, sums = loaded.layers[-1], np.array(loaded.optimizer.variables[-1])[:, 0]
    stats = layer.key_map.stats()
    keys = np.array(sorted(held(layer, range(32 * stats["steps"] + 65))))
    assert len(keys) == stats["held"] == stats["admitted"] - stats["evicted"] >= 32
    gradients, values = keys % 97 + 1.0, rows_of(layer, keys)[:, 0]
    trained = values != 0  # the others were admitted, and not yet updated
    assert trained.sum() >= 32
    np.testing.assert_allclose(values, trained * gradients / np.sqrt(gradients**2 + 1e6), 1e-5)
    rows = layer.key_map.find(tf.constant(keys))[0].numpy()
    np.testing.assert_array_equal(sums[rows[trained]], gradients[trained] ** 2)


def test_weights_without_optimizer_state_leave_none_to_other_keys(tmp_path):
    def make():
        return compiled(keyed_layer(1, embeddings_initializer=seeded_normal(), name="bag"))

    saved, used, new = make(), make(), make()
    saved.layers[-1](tf.constant([2]), training=True)
    tf_embag.checkpoint(saved.layers[-1]).write(str(tmp_path / "step"))
    train(used.layers[-1], used.optimizer, [1])
    tf_embag.checkpoint(used.layers[-1]).read(str(tmp_path / "step")).assert_consumed()
    for model in (used, new):
        train(model.layers[-1], model.optimizer, [2])
    np.testing.assert_array_equal(rows_of(used.layers[-1], [2]), rows_of(new.layers[-1], [2]))


@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
@pytest.mark.parametrize(
    ("rows", "keys", "words"),
    [(10, Keys(), "oov_buckets=0.*saved with.*2"), (9, Keys(oov_buckets=2), "9")],
)
@pytest.mark.filterwarnings("ignore:Skipping nested container")  # Keras retries a failed layer
def test_a_file_of_another_table_is_refused_and_changes_nothing(kind, rows, keys, words, tmp_path):
    load = FORMATS[kind](busy_model(), tmp_path)
    other = compiled(layer := keyed_layer(rows, keys, name="bag"), Adam())
    train(layer, other.optimizer, [1])
    before = layer.get_weights()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=words):
        load(lambda: other)
    np.testing.assert_equal(layer.get_weights(), before)


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.bag, self.top = keyed_layer(), keras.layers.Dense(1)

    def call(self, keys, training=False):
        return self.top(self.bag(keys, training=training))


@pytest.mark.parametrize("keys", [[[2**62], [5]], [["ann"], ["bo"]]], ids=["integers", "strings"])
def test_a_subclassed_model_loads_although_keras_builds_it_on_floats(keys, tmp_path):
    model, started, keys = Subclassed(), Subclassed(), tf.constant(keys)
    expected, _ = model(keys, training=True), started(keys)
    model.save(path := tmp_path / "model.keras")
    loaded = keras.models.load_model(path, {"Subclassed": Subclassed})
    assert tf_embag.warm_start(started, path).fresh == []
    np.testing.assert_array_equal([loaded(keys), started(keys)], [expected] * 2)


def test_a_pickle_a_clone_of_weights_and_a_stock_checkpoint_hold_the_keys(tmp_path):
    model, cloned, restored = busy_model(), busy_model(), busy_model()
    train(model, model.optimizer, BATCHES[0])
    cloned.set_weights(model.get_weights())
    path = tf.train.Checkpoint(model.layers[-1]).write(str(tmp_path / "step"))
    tf.train.Checkpoint(restored.layers[-1]).read(path).assert_consumed()
    np.testing.assert_equal(cloned.layers[-1].key_map.items(), model.layers[-1].key_map.items())
    for other in (restored, pickle.loads(pickle.dumps(model))):
        assert_same_state(other.layers[-1], model.layers[-1], KEYS)


@pytest.mark.filterwarnings("ignore:.*a `quantize` method")  # Keras 3.15, of the input layer
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantized_table_reads_raw_keys_and_admits_none(backend, mode, tmp_path):
    model = compiled(layer := keyed_layer(keys=Keys(oov_buckets=1)), dtype="string")
    words = tf.ragged.constant([["a"], ["b"], ["new"]])
    train(model, model.optimizer, words[:2])
    expected = model(words)
    model.quantize(mode)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", compile=False)
    np.testing.assert_allclose(model(words, training=True), expected, atol=0.02)
    np.testing.assert_array_equal(loaded(words), model(words))
    assert len(layer.key_map) == 2
    assert layer.key_map.remove(["a"]) == 1
    np.testing.assert_array_equal(model(words)[0], model(words)[2])


def ranker():
    inputs = {
        "user": keras.Input((), dtype="string", name="user"),
        "seen": keras.Input((None,), dtype="int64", ragged=True, name="seen"),
        "tag": keras.Input((), dtype="string", name="tag"),
    }
    tables = {
        "user": Table("users", 4, WIDTH, keys=Keys(oov_buckets=1)),
        "seen": Table("films", 4, WIDTH, keys=Keys()),
        "tag": Table("tags", 4, WIDTH, keys="hash"),
    }
    model = keras.Model(inputs, {"rows": EmbeddingBagCollection(tables, concatenate=True)(inputs)})
    train(model, SGD(0.1), {name: values[:1] for name, values in RANKED.items()})
    return model


RANKED = {
    "user": tf.constant(["ann", "new"]),
    "seen": tf.ragged.constant([[2**62, -7], [-7, 5]], tf.int64),
    "tag": tf.constant(["x", "y"]),
}
REQUEST = {
    "user": RANKED["user"],
    "tag": RANKED["tag"],
    "seen_values": RANKED["seen"].values,
    "seen_row_splits": RANKED["seen"].row_splits,
}


@pytest.mark.parametrize("portable", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("quantized", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_an_export_takes_raw_keys_and_only_reads(portable, quantized, tmp_path):
    model = ranker()
    if quantized:
        model.quantize(quantized)
    tf_embag.export(model, tmp_path, portable=portable)
    serve = (loaded := tf.saved_model.load(tmp_path)).signatures["serving_default"]
    before = [variable.numpy() for variable in loaded.state]
    np.testing.assert_allclose(serve(**REQUEST)["rows"], model(RANKED)["rows"], atol=1e-7)
    np.testing.assert_equal([variable.numpy() for variable in loaded.state], before)


def test_an_export_of_a_call_that_trains_still_only_reads(tmp_path):
    keys = keras.Input((), dtype="int64", name="keys")
    model = keras.Model(keys, keyed_layer(mode_override="training")(keys))
    tf_embag.export(model, tmp_path)
    (rows,) = (
        tf.saved_model.load(tmp_path)
        .signatures["serving_default"](keys=tf.constant([5], tf.int64))
        .values()
    )
    assert not rows.numpy().any()


@pytest.mark.parametrize(("format", "kind"), [("litert", "hash"), ("onnx", Keys())])
def test_converted_files_refuse_keys_by_name(format, kind, tmp_path):
    model = compiled(keyed_layer(keys=kind, name="films"))
    with pytest.raises(ValueError, match=r"'films' has keys=.*saved_model"):
        tf_embag.export(model, tmp_path / "model", format=format)


@pytest.mark.slow
def test_a_portable_export_serves_keys_without_the_package(tmp_path):
    tf_embag.export(model := ranker(), tmp_path / "1", portable=True)
    request = {name: values.numpy() for name, values in REQUEST.items()}
    (tmp_path / "request").write_bytes(pickle.dumps(request))
    script = """
import pickle, sys, numpy, tensorflow as tf
request = {name: tf.constant(x) for name, x in pickle.load(open("request", "rb")).items()}
numpy.save("rows", tf.saved_model.load("1").signatures["serving_default"](**request)["rows"])
assert "tf_embag" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), model(RANKED)["rows"], atol=1e-7)
