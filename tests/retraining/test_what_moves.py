"""In a warm start, rows follow their features and their tokens."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import BatchNormalization, Concatenate, Dense, Dropout, Embedding

from tf_embag import Table, optimizers, warm_start
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection, Tokenizer

pytestmark = pytest.mark.filterwarnings("error:The source has no")
IDS = {name: np.arange(i, i + 6).reshape(3, 2) % 5 for i, name in enumerate("abcd")}


@pytest.fixture(params=["model", "file"])
def source(request, tmp_path):
    def saved(model):
        model.save(tmp_path / "old.keras")
        return tmp_path / "old.keras"

    return saved if request.param == "file" else lambda model: model


def randomized(model):
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 1, x.shape) for x in model.get_weights()])
    return model


def collection(names, concatenate=True):
    return EmbeddingBagCollection({x: Table(x, 5, 2) for x in names}, concatenate=concatenate)


def by_collection(inputs):
    return collection(inputs)(inputs)


def by_concatenate(inputs):
    vectors = collection(inputs, concatenate=False)(inputs)
    return Concatenate()([vectors[name] for name in inputs])


def by_layers(inputs):
    return keras.ops.concatenate([EmbeddingBag(5, 2, name=f"{x}s")(inputs[x]) for x in inputs], 1)


def by_keras(inputs):
    rows = [Embedding(5, 2, name=f"{x}s")(inputs[x]) for x in inputs]
    return Concatenate()([keras.layers.GlobalAveragePooling1D()(x) for x in rows])


def network(names, join=by_collection, head=lambda x: Dense(3, name="first")(x)):
    inputs = {name: keras.Input([2], dtype="int64", name=name) for name in names}
    return keras.Model(inputs, Dense(1)(head(join(inputs))))


def predict(model, names):
    return model({name: IDS[name] for name in names})


@pytest.mark.parametrize("names", ["bcd", "bcda", "cb"])
def test_a_kernels_rows_and_their_state_move_with_their_features(names, source):
    old, new = network("abc"), network(names)
    for model in (old, new):
        model.compile(optimizers.Adagrad(0.1), "mse", run_eagerly=True)
    old.train_on_batch({name: IDS[name] for name in "abc"}, np.ones(3))
    first = new.get_layer("first").kernel.numpy()
    assert "first/kernel" in warm_start(new, source(old)).optimizer_state

    def moved(rows, fresh):
        by_name = dict(zip("abc", np.split(np.asarray(rows), 3), strict=True))
        own = zip(names, np.split(fresh, len(names)), strict=True)
        return np.concatenate([by_name.get(name, part) for name, part in own])

    kernels = [model.get_layer("first").kernel for model in (new, old)]
    np.testing.assert_array_equal(kernels[0], moved(kernels[1], first))
    ours, theirs = (
        next(x for x in model.optimizer.variables if "first_kernel" in x.path)
        for model in (new, old)
    )
    np.testing.assert_array_equal(ours, moved(theirs, np.zeros_like(first)))


def nested(x):
    return keras.Sequential([Dropout(0.5), BatchNormalization(), Dense(4, "relu"), Dense(3)])(x)


def crossed(x):
    cross = pytest.importorskip("keras_rs").layers.FeatureCross
    return Concatenate()([Dense(3)(x), cross(projection_dim=2)(x, cross()(x))])


@pytest.mark.parametrize(
    ("join", "head"),
    [(by_collection, nested), (by_concatenate, crossed), (by_layers, nested), (by_keras, nested)],
)
def test_reordered_features_predict_as_before(join, head):
    old, new = randomized(network("abc", join, head)), network("cab", join, head)
    assert warm_start(new, old).fresh == []
    np.testing.assert_allclose(predict(new, "abc"), predict(old, "abc"), rtol=1e-5)


def test_a_renamed_feature_and_other_inputs_keep_their_rows():
    def model(feature, price):
        ids, prices = keras.Input([2], dtype="int64"), keras.Input([3], name=price)
        vectors = EmbeddingBagCollection({feature: Table("t", 5, 2)})({feature: ids})[feature]
        parts = [vectors, prices] if feature == "a" else [prices, vectors]
        return keras.Model([ids, prices], Dense(1)(Concatenate()(parts)))

    old, new, inputs = model("a", "price"), model("b", "cost"), [IDS["a"], np.eye(3)]
    warm_start(new, old)
    np.testing.assert_allclose(new(inputs), old(inputs), rtol=1e-5)


@pytest.mark.parametrize(
    ("head", "fresh"),
    [
        (lambda x: Dense(3, name="next")(keras.ops.flip(x, 1)), ["next/kernel"]),
        (lambda x: x * Dense(6, name="gate")(x), ["gate/kernel", "gate/bias"]),
    ],
    ids=["unknown operation", "gate"],
)
def test_weights_that_cannot_follow_their_columns_start_afresh(head, fresh):
    assert warm_start(network("abc", head=head), network("abc", head=head)).fresh == []
    with pytest.warns(UserWarning, match="none that read the same features"):
        assert warm_start(network("cab", head=head), network("abc", head=head)).fresh == fresh


class Subclassed(keras.Model):
    def __init__(self, names, hidden):
        super().__init__()
        self.bags, self.first, self.last = collection(names), Dense(hidden), Dense(1)
        self({name: IDS[name] for name in names})

    def call(self, ids):
        return self.last(self.first(self.bags(ids)))


def test_in_a_subclassed_model_the_kernel_is_found_by_its_width():
    old, new = Subclassed("abc", hidden=8), Subclassed("cab", hidden=8)
    warm_start(new, old)
    np.testing.assert_allclose(predict(new, "abc"), predict(old, "abc"), rtol=1e-5, atol=1e-7)
    old, new = Subclassed("abc", hidden=6), Subclassed("cab", hidden=6)
    with pytest.warns(UserWarning, match="none that read the same features"):
        assert new.first.kernel.path in warm_start(new, old).fresh
    assert warm_start(Subclassed("abc", hidden=6), old).fresh == []


@pytest.mark.parametrize("joins", [(by_keras, by_layers), (by_layers, by_keras)])
def test_a_table_and_a_keras_embedding_of_one_name_are_matched(joins, source):
    old, new = randomized(network("ab", joins[0])), network("ba", joins[1])
    report = warm_start(new, source(old))
    assert (report.fresh, report.dropped) == ([], [])
    np.testing.assert_allclose(predict(new, "ab"), predict(old, "ab"), rtol=1e-5)


def test_keras_embeddings_without_a_common_name_are_matched_by_place():
    def model(width, name=None):
        layers = [keras.Input([2], dtype="int64"), Embedding(5, width, name=name), Dense(1)]
        return keras.Sequential(layers, name="model")

    old, new = model(2), model(2, "words")
    warm_start(new, old)
    np.testing.assert_array_equal(new(IDS["a"]), old(IDS["a"]))
    with pytest.warns(UserWarning, match="words/embeddings"):
        warm_start(model(3, "words"), old)


@pytest.mark.parametrize("names", ["bcd", "dbc"])
def test_a_new_keras_embedding_takes_nothing_of_a_dropped_one(names):
    old, new = randomized(network("abc", by_keras)), network(names, by_keras)
    table, kernel = new.get_layer("ds").embeddings, new.get_layer("first").kernel
    rows = slice(2 * names.index("d"), 2 * names.index("d") + 2)
    initial_table, initial_rows = table.numpy().copy(), kernel.numpy()[rows].copy()
    with pytest.warns(UserWarning, match="ds/embeddings"):
        assert warm_start(new, old).dropped == ["as/embeddings"]
    np.testing.assert_array_equal(table, initial_table)
    np.testing.assert_array_equal(kernel.numpy()[rows], initial_rows)
    np.testing.assert_array_equal(
        np.delete(kernel.numpy(), rows, 0), old.get_layer("first").kernel.numpy()[2:]
    )


TEXTS = {"title": tf.constant(["red", "green red"]), "body": tf.constant(["cat", "dog"])}
OLD = {"title": ["red", "green"], "body": ["cat", "dog"]}


class Reader(keras.Layer):
    """It hides which of its tokenizers feeds which table."""

    def __init__(self, tokenizers, bags):
        super().__init__()
        self.tokenizers, self.bags = tokenizers, bags

    def call(self, texts):
        pairs = zip(sorted(texts), self.tokenizers, self.bags, strict=True)
        return keras.ops.concatenate([bag(own(texts[name])) for name, own, bag in pairs], 1)


def reader(tokens, hidden=False):
    names = sorted(tokens)
    inputs = {name: keras.Input([], dtype="string", name=name) for name in names}
    tokenizers = [Tokenizer(tokens[name], oov_buckets=1) for name in names]
    bags = [EmbeddingBag(len(tokens[name]) + 1, 2, name=f"{name}_words") for name in names]
    layer = Reader(tokenizers, bags)
    return keras.Model(inputs, layer(inputs) if hidden else layer.call(inputs))


@pytest.mark.parametrize("remap", [None, {"title_words": [1, 0, 2]}])
def test_each_table_follows_its_own_tokenizer(remap, source):
    old, new = reader(OLD), reader({"title": ["green", "red"], "body": ["dog", "cat"]})
    warm_start(new, source(old), remap=remap)
    np.testing.assert_array_equal(new(TEXTS), old(TEXTS))


def test_where_code_hides_the_tokenizers_their_sizes_or_a_remap_must_tell_them_apart():
    old = reader(OLD, hidden=True)
    grown = reader({"title": ["blue", "green", "red"], "body": ["dog", "cat"]}, hidden=True)
    warm_start(grown, old)
    alike = reader({"title": ["green", "red"], "body": ["dog", "eel"]}, hidden=True)
    with pytest.raises(ValueError, match=r"does not show.*table 'body_words'.*remap="):
        warm_start(alike, old)
    warm_start(alike, old, remap={"title_words": [1, 0, 2]})
    texts = TEXTS | {"body": tf.constant(["dog", "owl"])}
    for new in (grown, alike):
        np.testing.assert_array_equal(new(texts), old(texts))


@pytest.mark.parametrize(
    ("numberer", "table"),
    [(keras.layers.StringLookup, EmbeddingBag), (keras.layers.TextVectorization, Embedding)],
)
def test_rows_follow_the_tokens_of_kerass_layers(numberer, table, source):
    def model(texts):
        (ids := numberer()).adapt(texts)
        rows = table(ids.vocabulary_size(), 2)
        return keras.Sequential([keras.Input([1], dtype="string"), ids, rows])

    old, new = model(["red", "red", "green"]), model(["blue", "blue", "green", "green", "red"])
    warm_start(new, source(old))
    texts = tf.constant([["red"], ["green"], ["unknown"]])
    np.testing.assert_array_equal(new(texts), old(texts))


def test_renumbered_ids_that_are_changed_or_hashed_on_their_way_are_refused():
    def model(tokens, shift, **options):
        texts = keras.Input([1], dtype="string")
        ids = keras.layers.StringLookup(vocabulary=tokens)(texts)
        return keras.Model(texts, EmbeddingBag(4, 2, **options)(ids + 1 if shift else ids))

    for options, message in [
        ({"shift": 1}, "does not show"),
        ({"shift": 0, "keys": "hash"}, "keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            warm_start(model(["b", "a"], **options), model(["a", "b"], **options))
