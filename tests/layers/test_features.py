"""`Feature`: a combiner of its own, `max_length`, sequences and position weights."""

import keras
import numpy as np
import pytest
import reference
import tensorflow as tf
from batches import (
    BAD_ARGUMENT,
    BAD_DATA,
    E,
    assert_close,
    assert_equal,
    assert_names,
    covering,
    dense,
    eagerly,
    keras_input,
    ragged,
    random_batch,
    random_table,
    rows_of,
    under_xla,
    with_unknown_shapes,
)

import tf_embag
from tf_embag import NO_ID, Feature, Table, optimizers
from tf_embag.layers import EmbeddingBagCollection

FORMS = ["ragged", "ragged_3d", "sparse_shuffled", "dense", "dense_3d", "offsets", "single"]


def layer_of(features, values=E, **options):
    layer = EmbeddingBagCollection(features, **options)
    layer.set_tables({"t": values})
    return layer


def call(layer, arguments):
    parts = (arguments[part] for part in ("ids", "weights", "offsets"))
    return layer(*({} if part is None else {"f": part} for part in parts))["f"]


def places_of(batch):
    return np.arange(len(batch.ids)) - np.repeat(batch.splits[:-1], np.diff(batch.splits))


@pytest.mark.slow_on_portable
@covering(
    form=FORMS,
    combiner=["sum", "mean", "sqrtn", "max"],
    weights=[None, "float32"],
    learned=[False, True],
)
def test_max_length_and_position_weights_agree_with_the_reference(
    backend, form, combiner, weights, learned
):
    values, batch = random_table(), random_batch(form, weights=weights)
    table = Table("t", 11, 5, padding_idx=3)
    feature = Feature(table, combiner=combiner, max_length=3, position_weights=learned)
    layer = layer_of({"f": feature}, values)
    by_place = np.float32([0.5, 2, 1.25] if learned else [1, 1, 1])
    if learned:
        layer.position_weights["f"].assign(by_place)
    upstream = batch.upstream(values, combiner)
    with tf.GradientTape() as tape:
        output = rows_of(call(layer, batch.arguments()))
    to_table, *to_places = tape.gradient(output, layer.trainable_weights, tf.constant(upstream))

    place = places_of(batch)
    own = np.ones(len(place)) if batch.weights is None else batch.weights
    bags = np.where(place < 3, batch.ids, NO_ID), batch.splits, own * by_place[place.clip(0, 2)]
    options = {"combiner": combiner, "padding_idx": 3}
    want_table, want_weights = reference.gradients(values, *bags, upstream, **options)
    assert_close(output, reference.pool(values, *bags, **options))
    assert_close(dense(to_table), want_table)
    if learned:
        assert isinstance(to_places[0], tf.Tensor)
        assert_close(to_places[0], np.bincount(place, want_weights * own, 3)[:3])


@pytest.mark.slow_on_portable
@covering(form=FORMS, length=[1, 4, 9], run=[eagerly, with_unknown_shapes])
def test_a_sequence_is_dense_and_masked_in_every_id_form(backend, form, length, run):
    values, batch = random_table(), random_batch(form, weights="float32")
    feature = Feature(Table("t", 11, 5, padding_idx=3), combiner=None, max_length=length)
    layer = layer_of({"f": feature}, values)

    def output_and_mask(arguments):
        output = call(layer, arguments)
        return output, getattr(output, "_keras_mask", None)

    output, mask = run(output_and_mask)(batch.arguments())
    want, kept = np.zeros([batch.bags, length, 5]), np.zeros([batch.bags, length], bool)
    bag, place = np.repeat(np.arange(batch.bags), np.diff(batch.splits)), places_of(batch)
    counts = (place < length) & (batch.ids != 3) & (batch.ids != NO_ID)
    want[bag[counts], place[counts]] = values[batch.ids[counts]] * batch.weights[counts, None]
    kept[bag[counts], place[counts]] = True
    if form == "ragged_3d":  # its outer axis stays ragged, and Keras has no ragged masks
        assert_close(output.flat_values, want)
        return
    outer = [2, batch.bags // 2] if form == "dense_3d" else [batch.bags]
    assert_close(output, want.reshape(*outer, length, 5))
    assert_equal(mask, kept.reshape(*outer, length))


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("run", [eagerly, with_unknown_shapes])
def test_features_with_different_combiners_give_their_table_one_gradient(backend, run):
    table = Table("t", 6, 2, combiner="sum", scale_grad_by_freq=True)
    combiners = {"sum": "sum", "mean": "mean", "max": "max", "rows": None}
    layer = layer_of({name: Feature(table, combiner=one) for name, one in combiners.items()})

    def gradient(ids):
        with tf.GradientTape() as tape:
            outputs = [rows_of(one) for one in layer(dict.fromkeys(combiners, ids)).values()]
        return tape.gradient(outputs, layer.embeddings["t"])

    slices = run(gradient)(ragged([[1, 4]]))
    assert len(layer.weights) == 1
    assert np.count_nonzero(slices.values.numpy().any(axis=1)) == 2
    assert_equal(dense(slices)[:, 0], [0, 2.5 / 4, 0, 0, 3.5 / 4, 0])


def test_ids_past_max_length_are_not_checked_and_the_others_are(backend):
    layer = layer_of({"f": Feature(Table("t", 6, 2), max_length=2)})
    assert_equal(layer({"f": ragged([[0, 2, 99]])})["f"], [E[1]])
    with pytest.raises(BAD_DATA) as raised:
        layer({"f": ragged([[0, 99, 2]])})
    assert_names(raised, 99, "'f'")


@pytest.mark.slow
def test_bad_splits_of_a_sequence_are_an_error_and_nan_under_xla():
    layer = layer_of({"f": Feature(Table("t", 6, 2), combiner=None, max_length=2)})

    def lookup(offsets):
        return layer({"f": tf.constant([1, 2, 3])}, offsets={"f": offsets})["f"]

    with pytest.raises(BAD_DATA, match="offset"):
        lookup(tf.constant([0, 7]))
    assert_equal(under_xla(lookup)(tf.constant([0, 1]))[:, 0], E[1:3])
    assert np.isnan(under_xla(lookup)(tf.constant([0, 7]))).all()


@pytest.mark.parametrize("form", ["ragged", "sparse", "offsets"])
def test_a_sequences_mask_reaches_the_next_layer_also_after_loading(tmp_path, form):
    layer = layer_of({"f": Feature(Table("t", 6, 2), combiner=None, max_length=3)})
    ids = ragged([[0, 2], [5, 5, 5, 0]])
    given = {"ids": ids.to_sparse() if form == "sparse" else ids}
    if form == "offsets":
        given = {"ids": ids.values, "offsets": ids.row_starts()}
    inputs = {name: keras_input(value, name=name) for name, value in given.items()}
    rows = call(layer, {"weights": None, "offsets": None} | inputs)
    assert (rows.shape, rows._keras_mask.shape) == ((None, 3, 2), (None, 3))
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(rows))
    model.save(tmp_path / "model.keras")
    for one in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert_equal(one(given), [E[1], E[5]])


def weighted_model():
    feature = Feature(Table("t", 6, 2), combiner="sum", max_length=2, position_weights=True)
    ids = keras.Input([None], dtype="int64", ragged=True)
    return keras.Model(ids, layer_of({"a/b": feature}, concatenate=True)({"a/b": ids}))


@pytest.mark.filterwarnings("ignore:.*includes a `lambda`")  # the loss
def test_position_weights_start_at_one_train_and_are_saved(tmp_path):
    model, ids = weighted_model(), ragged([[0, 1, 5]])
    assert_equal(model.layers[1].position_weights["a/b"], [1, 1])
    model.compile(optimizers.SGD(1.0), lambda _, output: output[:, 0])
    model.train_on_batch(ids, np.zeros([1]))
    assert_equal(model.layers[1].position_weights["a/b"], [0, -2])
    model.save(tmp_path / "model.keras")
    path, restored = tf_embag.checkpoint(model.layers[1]).save(tmp_path / "step"), weighted_model()
    tf_embag.checkpoint(restored.layers[1]).restore(path).assert_consumed()
    for other in (keras.saving.load_model(tmp_path / "model.keras", compile=False), restored):
        assert_equal(other(ids), [[-4, -8]])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"position_weights": True}, "max_length"),
        ({"max_length": 0}, "max_length"),
        ({"max_length": 2.5}, "max_length"),
        ({"combiner": "median"}, "median"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(BAD_ARGUMENT, match=named):
        Feature(Table("t", 6, 2), **options)


def test_a_feature_takes_its_tables_combiner_by_default():
    assert Feature(Table("t", 6, 2, combiner="max")).combiner == "max"
    assert Feature(Table("t", 6, 2, combiner="max"), combiner=None).combiner is None


@pytest.mark.native
@pytest.mark.parametrize("rule", ["Adam", "RowwiseAdagrad", "Ftrl"])
def test_the_op_moves_every_position_weight_as_keras_does(rule):
    def trained():
        table = Table("t", 6, 2, combiner="sum")
        layer = layer_of({"f": Feature(table, max_length=3, position_weights=True)})
        optimizer = getattr(optimizers, rule)(0.1, weight_decay=0.5)
        for bags in ([[1, 2, 3]], [[4], [5]]):  # the second leaves two positions unused
            with tf.GradientTape() as tape:
                output = layer({"f": ragged(bags)})["f"]
            optimizer.apply(tape.gradient(output, layer.trainable_weights), layer.trainable_weights)
        return layer.position_weights["f"].numpy()

    with tf_embag.backend("portable"):
        expected = trained()
    assert_close(trained(), expected)
