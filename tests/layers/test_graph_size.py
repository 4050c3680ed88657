"""How a native training step's graph grows with the number of features."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from batches import keras_input, op_types, ragged, with_values

from tf_embag import Feature, Keys, Table, optimizers
from tf_embag.layers import EmbeddingBagCollection

pytestmark = pytest.mark.native

BAGS = ragged([[1, 2], [], [3]])
FORMS = {
    "single": tf.constant([1, 2, 3]),
    "dense": BAGS.to_tensor(),
    "dense_3d": BAGS.to_tensor()[None],
    "ragged": BAGS,
    "ragged_int32": tf.cast(BAGS, tf.int32).with_row_splits_dtype(tf.int32),
    "sparse": BAGS.to_sparse(),
    "offsets": BAGS.values,
}


def collection(count, concatenate, **options):
    # Every other feature has a table of its own, and the rest share one.
    tables = [Table(f"t{i * (i % 2)}", 6, 2, **options) for i in range(count)]
    features = {f"f{i}": Feature(table, max_length=5) for i, table in enumerate(tables)}
    return EmbeddingBagCollection(features, concatenate=concatenate)


def nodes(function, *arguments):
    graph = tf.function(function, autograph=False).get_concrete_function(*arguments).graph
    return sum(op not in ("Placeholder", "Const") for op in op_types(graph.as_graph_def()))


def step_nodes(layer, *arguments):
    upstream = tf.nest.map_structure(tf.ones_like, layer(*arguments))
    optimizer = optimizers.Adagrad(0.1)
    optimizer.build(layer.trainable_weights)

    def step(*arguments):
        with tf.GradientTape() as tape:
            outputs = layer(*arguments, training=True)
        optimizer.apply(tape.gradient(outputs, layer.trainable_weights, upstream))

    return nodes(step, *arguments)


def growth(nodes_for):
    return (nodes_for(8) - nodes_for(4)) / 4


def ones_like(ids):
    return with_values(ids, tf.ones([tf.size(getattr(ids, "values", ids))]))


@pytest.mark.parametrize(
    ("form", "concatenate"),
    [(form, False) for form in FORMS] + [(form, True) for form in ("dense", "ragged", "sparse")],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_feature_of_a_dict_adds_at_most_four_nodes(form, concatenate, weighted):
    def nodes_for(count):
        layer, ids = collection(count, concatenate), FORMS[form]
        weights = ones_like(ids) if weighted else None
        offsets = BAGS.row_starts() if form == "offsets" else None
        parts = [
            x if x is None else dict.fromkeys(layer.features, x) for x in (ids, weights, offsets)
        ]
        return step_nodes(layer, *parts)

    assert growth(nodes_for) <= 4


KINDS = {
    "sequence": ({}, {"combiner": None, "max_length": 3}),
    "last of a sequence": ({}, {"combiner": None, "max_length": 3, "keep": "last"}),
    "position weights": ({}, {"max_length": 3, "position_weights": True}),
    "hashed strings": ({"keys": "hash"}, {}),
    "strings with Keys": ({"keys": Keys(min_count=2)}, {}),
}


@pytest.mark.parametrize("form", ["dense", "ragged", "sparse"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_feature_of_any_kind_with_a_table_of_its_own_adds_at_most_four_nodes(kind, form):
    of_table, of_feature = KINDS[kind]
    ids = FORMS[form]
    if of_table:
        ids = with_values(ids, tf.strings.as_string(tf.reshape(getattr(ids, "values", ids), [-1])))

    def nodes_for(count):
        names = [f"f{i}" for i in range(count)]
        features = {name: Feature(Table(name, 6, 2, **of_table), **of_feature) for name in names}
        return step_nodes(EmbeddingBagCollection(features), dict.fromkeys(names, ids))

    assert growth(nodes_for) <= 4


def test_max_norm_adds_no_nodes_for_each_table():
    def growth_with(**options):
        def nodes_for(count):
            layer = collection(count, True, **options)
            return step_nodes(layer, dict.fromkeys(layer.features, BAGS))

        return growth(nodes_for)

    assert growth_with(max_norm=1.0) == growth_with()


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize("form", ["single", "dense", "ragged"])
def test_a_joined_feature_adds_at_most_one_node(form, concatenate):
    def nodes_for(count):
        layer, ids = collection(count, concatenate), FORMS[form]
        if form == "ragged":
            return step_nodes(layer, layer.join(dict.fromkeys(layer.features, ids)))
        return step_nodes(layer, tf.stack([ids] * count, 1))

    assert growth(nodes_for) <= 1


@pytest.mark.parametrize(("form", "most"), [("ragged", 4), ("sparse", 4), ("joined", 1)])
def test_the_step_of_fit_grows_no_faster(form, most):
    def nodes_for(count):
        layer = collection(count, concatenate=True)
        ids = dict.fromkeys(layer.features, FORMS.get(form, BAGS))
        if form == "joined":
            ids, inputs = layer.join(ids), keras.Input((count, None), dtype="int64", ragged=True)
        else:
            inputs = {name: keras_input(one, name=name) for name, one in ids.items()}
        model = keras.Model(inputs, keras.layers.Dense(1)(layer(inputs)))
        model.compile(optimizers.Adagrad(0.1), "mse")
        model.optimizer.build(model.trainable_weights)
        return nodes(model.train_step, (ids, tf.constant(np.zeros([3, 1], np.float32))))

    assert growth(nodes_for) <= most
