"""What `jit_compile="auto"` chooses beside a GPU, which here is only a name in the device list."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import Table
from tf_embag._internals import keras_layers
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection

IDS = {"shape": (None,), "dtype": "int64"}


@pytest.fixture
def gpu(monkeypatch):
    devices = [tf.config.PhysicalDevice(f"/physical_device:{x}:0", x) for x in ("CPU", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: devices)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: devices)
    return devices


def compiles_with_xla(model, **how):
    model.compile(tf_embag.optimizers.SGD(), "mse", **how)
    return model.jit_compile


def sequential(**form):
    return keras.Sequential([keras.Input(**IDS, **form), EmbeddingBag(9, 1)])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.bag = EmbeddingBag(9, 1, combiner="sum")

    def call(self, ids):
        return self.bag(ids)


@pytest.mark.parametrize(
    ("form", "chosen"), [({}, True), ({"ragged": True}, False), ({"sparse": True}, False)]
)
def test_auto_chooses_xla_only_for_dense_ids(gpu, form, chosen):
    assert compiles_with_xla(sequential(**form)) == chosen
    inputs = {"a": keras.Input(**IDS, name="a"), "b": keras.Input(**IDS, **form, name="b")}
    layer = EmbeddingBagCollection(dict.fromkeys("ab", Table("t", 9, 1)))
    assert compiles_with_xla(keras.Model(inputs, layer(inputs))) == chosen


@pytest.mark.parametrize(("form", "chosen"), [({}, True), ({"ragged": True}, False)])
def test_auto_knows_the_ids_of_a_layer_inside_another(gpu, form, chosen):
    for tower in (Subclassed(), keras.Sequential([EmbeddingBag(9, 1)])):
        ids = keras.Input(**IDS, **form)
        assert compiles_with_xla(keras.Model(ids, tower(ids))) == chosen


def test_auto_leaves_xla_off_for_strings_which_it_cannot_take(gpu):
    keys = keras.Input((2,), dtype="string")
    assert not compiles_with_xla(keras.Model(keys, EmbeddingBag(9, 1, keys="hash")(keys)))


def test_auto_leaves_xla_off_when_the_gpu_is_hidden(gpu, monkeypatch):
    numbers = keras.Input((2,))
    without_tables = tf_embag.Model(numbers, keras.layers.Dense(1)(numbers))
    assert compiles_with_xla(without_tables)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: gpu[:1])
    assert not compiles_with_xla(sequential())
    assert not compiles_with_xla(without_tables)


def test_if_auto_cannot_be_told_from_true_xla_gives_the_same_result_or_an_error(gpu, monkeypatch):
    monkeypatch.setattr(keras_layers, "resolving_auto_jit", lambda: None)
    model, ids = sequential(ragged=True), tf.ragged.constant([[1, 2], [3]], tf.int64)
    assert compiles_with_xla(model)
    np.testing.assert_allclose(model.predict_on_batch(ids), model(ids), rtol=1e-6)
    keys = keras.Input((1,), dtype="string")
    model = keras.Model(keys, EmbeddingBag(9, 1, keys="hash")(keys))
    assert compiles_with_xla(model)
    with pytest.raises(TypeError, match="XLA"):
        model.predict_on_batch(tf.constant([["a"]]))


def test_auto_leaves_xla_off_for_ids_with_offsets(gpu):
    ids, offsets = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
    model = keras.Model([ids, offsets], EmbeddingBag(9, 1)(ids, offsets=offsets))
    assert not compiles_with_xla(model)


def test_auto_knows_the_ids_of_a_model_that_has_been_called_or_loaded(gpu, tmp_path):
    model = Subclassed()
    model(tf.ragged.constant([[1], []]))
    assert not compiles_with_xla(model)
    sequential(ragged=True).save(tmp_path / "model.keras")
    assert not compiles_with_xla(keras.saving.load_model(tmp_path / "model.keras"))


@pytest.mark.parametrize("beside_a_gpu", [False, True])
def test_an_explicit_choice_holds(request, beside_a_gpu):
    if beside_a_gpu:
        request.getfixturevalue("gpu")
    model = sequential(ragged=True)
    assert compiles_with_xla(model, jit_compile=True)
    model = sequential()
    model.layers[0].supports_jit = False
    assert not compiles_with_xla(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "size", "count"), [([1, 2, 2, 1], None, 1), ([1, 2, 3], 4, 0)], ids=["raw", "pad"]
)
def test_a_model_of_unknown_ids_warns_once_if_their_number_changes(gpu, lengths, size, count):
    model = Subclassed()
    assert compiles_with_xla(model)
    bags = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1] * n for n in lengths]))
    batches = bags.ragged_batch(1, drop_remainder=True).map(
        lambda ids: (tf_embag.pad(ids, size=size) if size else ids, tf.ones([1, 1]))
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(batches, epochs=2, shuffle=False, verbose=0)
        model.predict(batches, verbose=0)
    fixes = [x for x in caught if "jit_compile=False" in str(x.message)]
    assert len(fixes) == count and all("tf_embag.pad" in str(x.message) for x in fixes)
