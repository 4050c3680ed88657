"""`keep="last"`, against the same layer on bags that were cut beforehand."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from batches import (
    assert_close,
    assert_equal,
    covering,
    dense,
    eagerly,
    ragged,
    random_table,
    under_xla,
    with_unknown_shapes,
)

import tf_embag
from tf_embag import NO_ID, Feature, Table
from tf_embag.layers import EmbeddingBagCollection

PADDING = 0
BAGS = [[1, 2, 3, 4, 5], [], [6], [7, NO_ID, 8, 9], [3, 4, PADDING, 5, PADDING, NO_ID], [PADDING]]
LAST_THREE = [[3, 4, 5], [], [6], [NO_ID, 8, 9], [4, PADDING, 5], []]
FORMS = {
    "ragged": lambda ids: {"f": ids},
    "sparse": lambda ids: {"f": ids.to_sparse()},
    "dense": lambda ids: {"f": ids.to_tensor(NO_ID)},
    "padded": lambda ids: {"f": ids.to_tensor(PADDING)},
    "joined": lambda ids: tf.RaggedTensor.from_uniform_row_length(ids, 1),
}


def layer_of(keep, **options):
    table = Table("t", 11, 5, padding_idx=PADDING)
    layer = EmbeddingBagCollection({"f": Feature(table, max_length=3, keep=keep, **options)})
    layer.set_tables({"t": random_table()})
    for weights in layer.position_weights.values():
        weights.assign([0.5, 2, 1.25])
    return layer


def results(layer, ids):
    with tf.GradientTape() as tape:
        output = layer(ids)["f"]
        loss = tf.reduce_sum(tf.square(output))
    gradients = map(tf.convert_to_tensor, tape.gradient(loss, layer.trainable_weights))
    return [output, *gradients, getattr(output, "_keras_mask", tf.constant(True))]


@pytest.mark.slow_on_portable
@covering(
    form=list(FORMS),
    combiner=["mean", "max", None],
    position_weights=[False, True],
    run=[eagerly, with_unknown_shapes],
)
def test_the_last_positions_are_kept_in_their_order(backend, form, combiner, position_weights, run):
    options = {"combiner": combiner, "position_weights": position_weights}
    last = layer_of("last", **options)
    actual = run(lambda ids: results(last, ids))(FORMS[form](ragged(BAGS)))
    expected = results(layer_of("first", **options), {"f": ragged(LAST_THREE)})
    for own, wanted in zip(actual[:-1], expected, strict=False):
        assert_close(dense(own), dense(wanted))
    assert_equal(actual[-1], expected[-1])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["ragged", "dense", "joined"])
def test_xla_keeps_the_same_positions(form):
    last = layer_of("last", combiner=None)
    actual = under_xla(lambda ids: last(ids)["f"])(FORMS[form](ragged(BAGS)))
    assert_close(actual, layer_of("first", combiner=None)({"f": ragged(LAST_THREE)})["f"])


@pytest.mark.native
def test_an_unknown_key_keeps_its_position_and_a_dropped_one_gets_no_row(backend):
    table = Table("t", 8, 2, keys=tf_embag.Keys())
    layer = EmbeddingBagCollection({"f": Feature(table, combiner=None, max_length=2, keep="last")})
    rows = layer({"f": tf.constant([["a", "b", "c", ""]])}, training=True)["f"]
    assert len(layer.key_map["t"]) == 2
    output = layer({"f": tf.constant([["b", "c", "new"]])})["f"]
    assert_equal(output, [[rows[0, 1], [0, 0]]])
    assert_equal(output._keras_mask, [[True, False]])


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_a_saved_model_and_its_export_keep_the_last(tmp_path, portable):
    ids = keras.Input((None,), dtype="int64", ragged=True, name="ids")
    keras.Model(ids, {"v": layer_of("last")({"f": ids})["f"]}).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    tf_embag.export(model, tmp_path / "export", portable=portable)
    serve, bags = (
        tf.saved_model.load(tmp_path / "export").signatures["serving_default"],
        ragged(BAGS),
    )
    answer = serve(ids_values=bags.values, ids_row_splits=bags.row_splits)["v"]
    np.testing.assert_allclose(answer, layer_of("first")({"f": ragged(LAST_THREE)})["f"], 1e-6)


def test_keeping_the_last_needs_a_length():
    with pytest.raises(ValueError, match="needs max_length"):
        Feature(Table("t", 3, 2), keep="last")
