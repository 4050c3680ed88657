"""A small ranking model with one input of each form, and data for it."""

import keras
import numpy as np
import tensorflow as tf

import tf_embag
from tf_embag import Table
from tf_embag.layers import EmbeddingBagCollection

ROWS = 20
CLOSE = {"rtol": 1e-4, "atol": 1e-6}
INPUTS = {
    "pair": {"shape": (2,), "dtype": "int64"},
    "numbers": {"shape": (3,)},
    "ragged": {"shape": (None,), "dtype": "int64", "ragged": True},
    "sparse": {"shape": (None,), "dtype": "int64", "sparse": True},
    "word": {"shape": (), "dtype": "string"},
}
NUMERIC = [name for name in INPUTS if name != "word"]


def examples(count, names=INPUTS, seed=0):
    """Unbatched features and labels."""
    random = np.random.default_rng(seed)

    def bags():
        lengths = random.integers(4, size=count)
        return tf.RaggedTensor.from_row_lengths(random.integers(ROWS, size=lengths.sum()), lengths)

    features = {
        "pair": tf.constant(random.integers(ROWS, size=(count, 2))),
        "numbers": tf.constant(random.random((count, 3), "float32")),
        "ragged": bags(),
        "sparse": bags().to_sparse(),
        "word": tf.constant([f"w{i}" for i in random.integers(9, size=count)]),
    }
    return {name: features[name] for name in names}, random.random((count, 1), "float32")


def batches(count, size, names=INPUTS, seed=0, **how):
    return tf.data.Dataset.from_tensor_slices(examples(count, names, seed)).batch(size, **how)


class Weighing(keras.Layer):
    """A last layer without a matrix product, which a TPU would round to bfloat16."""

    def build(self, shape):
        self.kernel = self.add_weight(shape[1:], keras.initializers.RandomUniform(-1, 1, seed=9))

    def call(self, x):
        return keras.ops.sum(x * self.kernel, 1, keepdims=True)


def layers(names, top=None, **options):
    def table(seed, name):
        start = keras.initializers.RandomUniform(seed=seed)
        if name == "word":  # a key's row depends on when it came, so all rows start alike
            return Table(name, ROWS, 4, keys=tf_embag.Keys(), embeddings_initializer="zeros")
        return Table(name, ROWS, 4, embeddings_initializer=start)

    tables = {name: table(seed, name) for seed, name in enumerate(names) if name != "numbers"}
    top = top or keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(9))
    return EmbeddingBagCollection(tables, concatenate=True, **options), top


def score(bags, top, features):
    vectors = bags({name: features[name] for name in bags.features})
    return top(keras.ops.concatenate([vectors, features["numbers"]], 1))


def functional(names=INPUTS, base=tf_embag.Model, **options):
    inputs = {name: keras.Input(**INPUTS[name], name=name) for name in names}
    return base(inputs, score(*layers(names, **options), inputs))


def subclassed(names=INPUTS, base=tf_embag.Model, **options):
    class Ranker(base):
        def __init__(self):
            super().__init__()
            self.bags, self.top = layers(names, **options)

        def call(self, features, training=False):
            assert isinstance(features["ragged"], tf.RaggedTensor)
            return score(self.bags, self.top, features)

    return Ranker()


def compiled(model, **how):
    model.compile(tf_embag.optimizers.Adagrad(0.1, 0.1), "mse", metrics=["mae"], **how)
    return model


def run(model, training, validation, **how):
    """The logs of two epochs, the results of `evaluate`, and the predictions."""
    history = model.fit(training, validation_data=validation, epochs=2, verbose=0, **how).history
    results = model.evaluate(validation, verbose=0)
    return history | {"results": results, "outputs": model.predict(training, verbose=0)}


def assert_same_run(ours, expected):
    assert ours.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(ours[name], values, **CLOSE, err_msg=name)


def counter(strategy, rows):
    """A model that lowers the row of an id by one for each time that it sees the id."""

    class Total(keras.losses.Loss):
        def call(self, labels, outputs):
            return outputs

    with strategy.scope():
        ids = keras.Input((), dtype="int64")
        bag = tf_embag.layers.EmbeddingBag(rows, 1, embeddings_initializer="zeros")
        model = tf_embag.Model(ids, bag(ids))
        model.compile(tf_embag.optimizers.SGD(1.0), Total(reduction="sum"))
    return model
