"""On one device, `tf_embag.Model` does what `keras.Model` does."""

import time
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import batches, compiled, examples, functional, subclassed

import tf_embag
from tf_embag.layers import EmbeddingBag
from tf_embag.training.batches import Batch

BASES = tf_embag.Model, keras.Model


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        self.calls = []
        for name in filter(lambda name: name.startswith("on_"), dir(keras.callbacks.Callback)):
            setattr(self, name, lambda *args, name=name, **kwargs: self.note(name, args, kwargs))

    def note(self, name, args, kwargs):
        values = keras.tree.map_structure(lambda x: np.asarray(x).tolist(), (args, kwargs))
        self.calls.append((name, values, dict(self.params)))


def record(model, *data, **how):
    """All that can be seen of training, evaluating and predicting."""
    recorder = Recorder()
    quietly = {"verbose": 0, "callbacks": [recorder]}
    history = model.fit(*data, epochs=2, shuffle=False, **how, **quietly).history
    results = model.evaluate(*data, **quietly), model.predict(data[0], **quietly).tolist()
    # Keras 3.15 also counts a step when it finds that the data has ended.
    state = [x for x in model.optimizer.variables if x is not model.optimizer._iterations]
    weights = [np.asarray(x).tobytes() for x in model.weights + state]
    return history, results, recorder.calls, weights


def small(base, dtype="int64", **form):
    ids = keras.Input((None if form else 2,), dtype=dtype, name="ids", **form)
    start = keras.initializers.RandomUniform(seed=0)
    return base(ids, EmbeddingBag(9, 1, embeddings_initializer=start)(ids))


@pytest.mark.parametrize(
    ("make", "how"),
    [
        (functional, {}),
        pytest.param(subclassed, {}, marks=pytest.mark.slow),
        pytest.param(functional, {"steps_per_execution": 2}, marks=pytest.mark.slow),
        pytest.param(functional, {"run_eagerly": True}, marks=pytest.mark.slow),
    ],
)
def test_the_bits_logs_and_callback_calls_are_those_of_keras(make, how):
    of_unknown_length = batches(11, 4).filter(lambda *_: True)
    models = [compiled(make(base=base), **how) for base in BASES]
    ours, theirs = (record(one, of_unknown_length, validation_data=batches(5, 4)) for one in models)
    assert ours == theirs and models[0].optimizer.iterations == 6


def test_arrays_are_split_and_weighted_as_by_keras():
    ids, labels = np.arange(20).reshape(10, 2) % 9, np.arange(10) % 2
    how = {"batch_size": 3, "validation_split": 0.3, "class_weight": {0: 1, 1: 3}}
    ours, theirs = (record(compiled(small(base)), ids, labels, **how) for base in BASES)
    assert ours == theirs


def test_batches_are_unpacked_only_inside_the_graph(monkeypatch):
    unpack, eagerly = Batch.unpack, []
    monkeypatch.setattr(
        Batch, "unpack", lambda self: eagerly.append(tf.executing_eagerly()) or unpack(self)
    )
    model = compiled(small(tf_embag.Model, ragged=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*shuffle")
        for _ in range(2):
            data = batches(9, 2, ["ragged"]).map(lambda x, y: (x["ragged"] % 9, y))
            model.fit(data, epochs=2, verbose=0)
    model.predict(data, verbose=0)
    assert set(eagerly) == {False} and len(eagerly) <= 3  # the first step is traced twice


@pytest.mark.skipif(keras.__version__.startswith("3.15."), reason="keras.Model allows it from 3.16")
@pytest.mark.parametrize("shape", [(None, 2), None])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_users_own_step_may_need_sizes_that_the_dataset_does_not_declare(shape, jit_compile):
    class Counting(tf_embag.Model):
        def train_step(self, data):
            return super().train_step(data) | {"examples": data[0].shape[0] + 0}

    def generate():
        yield from [(np.ones((4, 2)), np.ones((4, 1)))] * 2

    spec = tf.TensorSpec(shape, tf.int64), tf.TensorSpec((None, 1))
    data = tf.data.Dataset.from_generator(generate, output_signature=spec)
    model = compiled(small(Counting), jit_compile=jit_compile)
    assert model.fit(data, verbose=0).history["examples"] == [4]


def test_a_batch_that_cannot_be_read_changes_nothing():
    def slow_and_bad():
        time.sleep(0.1)  # ops that do not wait for the batch would have run by now
        raise OSError("no such batch")
        yield

    spec = tf.TensorSpec((None, 2), tf.int64), tf.TensorSpec((None, 1))
    model = compiled(small(tf_embag.Model))
    with pytest.raises(tf.errors.OpError, match="no such batch"):
        model.fit(tf.data.Dataset.from_generator(slow_and_bad, output_signature=spec), verbose=0)
    assert model.optimizer.iterations == 0


def test_single_batches_work():
    ids, labels = tf.ragged.constant([[1, 2], []], tf.int64), tf.ones([2, 1])

    def results(model):
        logs = model.train_on_batch(ids, labels), model.test_on_batch(ids, labels)
        return logs, model.predict_on_batch(ids).tolist()

    ours, theirs = (results(compiled(small(base, ragged=True))) for base in BASES)
    assert ours == theirs


def test_a_class_can_be_called_with_inputs_and_subclassed_in_any_order():
    class Base(tf_embag.Model):
        pass

    features, _ = examples(2)
    for base in (tf_embag.Model, Base):
        models = [make(base=base) for make in (subclassed, functional, subclassed)]
        assert all(isinstance(model, base) for model in models)
        assert len({model(features).numpy().tobytes() for model in models}) == 1


def test_sparse_ids_at_a_dense_input_are_an_error():
    model, ids = compiled(small(tf_embag.Model)), tf.SparseTensor([[0, 1]], np.array([3]), [1, 2])
    data = tf.data.Dataset.from_tensors((ids, tf.ones([1, 1])))
    for use in (lambda: model(ids), lambda: model.fit(data, verbose=0)):
        with pytest.raises(ValueError, match=r"Input 'ids' is dense.*sparse=True"):
            use()


@pytest.mark.parametrize(
    ("dtype", "value", "xla"),
    [("int32", 2**32 + 1, False), ("float32", 2**24 + 1, False), ("int32", 2**32 + 1, True)],
)
def test_an_integer_that_an_input_cannot_hold_is_an_error_and_trains_nothing(dtype, value, xla):
    model = compiled(small(tf_embag.Model, dtype), jit_compile=xla)
    model.fit(np.array([[1, 2]]), np.ones(1), verbose=0)
    (before,), ids = model.get_weights(), np.array([[2, value]])
    for use in (lambda: model(ids), lambda: model.fit(ids, np.ones(1), verbose=0)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"Input ids.*{value}"):
            use()
    np.testing.assert_array_equal(model.get_weights()[0], before)


def test_a_data_frame_is_not_taken_for_a_joined_batch():
    frame = pytest.importorskip("pandas").DataFrame({"b": [1], "a": [2]})
    ids, table = keras.Input((2,), dtype="int64"), tf_embag.Table("t", 9, 1)
    bags = tf_embag.layers.EmbeddingBagCollection({"a": table, "b": table}, concatenate=True)
    with pytest.raises(TypeError, match="column names would be lost"):
        tf_embag.Model(ids, bags(ids)).predict(frame, verbose=0)
