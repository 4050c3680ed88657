"""A quantized layer looks up its dequantized table, is frozen, and can be saved."""

import gc
import tracemalloc
import weakref

import keras
import numpy as np
import pytest
import reference
import tensorflow as tf
from batches import (
    BAD_DATA,
    COMBINERS,
    FORMS,
    E,
    assert_close,
    assert_names,
    assert_same_bits,
    bag_layer,
    covering,
    dense,
    keras_input,
    output_and_gradients,
    packed_rows,
    ragged,
    random_batch,
    random_table,
    rows_of,
    under_xla,
    with_unknown_shapes,
)

from tf_embag import NO_ID, Table, optimizers
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection
from tf_embag.quantization import pack, unpack

MODES = ["int8", "int4"]
each_mode = pytest.mark.parametrize("mode", MODES)


def quantized(table, mode, **options):
    """A quantized layer, and the values that its bytes stand for."""
    layer = bag_layer(table, **options)
    layer.quantize(mode)
    return layer, reference.dequantize(packed_rows(layer), mode, table.shape[1])


@pytest.mark.slow_on_portable
@covering(
    form=FORMS,
    combiner=COMBINERS,
    mode=MODES,
    weights=[None, "float32", "float64"],
    ids=["int32", "int64"],
    padding_idx=[None, -2],
    max_norm=[None, 1.5],
)
def test_every_form_and_option_works(
    backend, form, combiner, mode, weights, ids, padding_idx, max_norm
):
    batch = random_batch(form, ids=ids, weights=weights)
    batch.ids[[2, -1]] = NO_ID, 11
    options = {"combiner": combiner, "padding_idx": padding_idx, "max_norm": max_norm}
    layer, values = quantized(random_table(), mode, **options, **batch.options, out_of_range="skip")
    assert_close(rows_of(layer(**batch.arguments())), batch.pool(values, **options))


@pytest.mark.slow_on_portable
@each_mode
@pytest.mark.parametrize("combiner", ["mean", "max"])
def test_odd_widths_lose_no_column(backend, mode, combiner):
    for width in (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257, 600):
        layer, values = quantized(random_table(11, width), mode, combiner=combiner)
        batch = random_batch(weights=[None, "float32"][width % 3 == 0], seed=width)
        assert_close(layer(**batch.arguments()), batch.pool(values, combiner=combiner))


@each_mode
def test_a_giant_bag_loses_no_precision(backend, mode):
    layer, values = quantized(random_table(11, 35), mode)
    batch = random_batch(lengths=[3, 70_000, 0])
    np.testing.assert_allclose(layer(**batch.arguments()), batch.pool(values), atol=1e-4)


@each_mode
@pytest.mark.parametrize("run", [with_unknown_shapes, under_xla])
def test_a_quantized_lookup_runs_in_a_graph_and_under_xla(mode, run):
    layer, values = quantized(random_table(), mode)
    batch = random_batch(weights="float32")
    assert_close(run(lambda given: layer(**given))(batch.arguments()), batch.pool(values))


@each_mode
@pytest.mark.parametrize("combiner", ["sqrtn", "max"])
def test_weights_still_learn(backend, mode, combiner):
    layer, values = quantized(random_table(), mode, combiner=combiner)
    batch, unused = random_batch(weights="float32"), tf.Variable(0.0)
    upstream = batch.upstream(random_table(), combiner)
    *_, gradient = output_and_gradients(layer, unused, batch.arguments(), tf.constant(upstream))
    assert_close(dense(gradient), batch.gradients(values, upstream, combiner=combiner)[1])


@each_mode
def test_a_bad_id_is_still_an_error(backend, mode):
    with pytest.raises(BAD_DATA) as raised:
        quantized(E, mode, name="films")[0](np.array([[1, 4321]]))
    assert_names(raised, 4321, "films")


@each_mode
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "mixed_float16"])
def test_the_output_keeps_its_type(backend, mode, dtype):
    layer = EmbeddingBag(6, 4, dtype=dtype)
    before = layer(np.array([[1, 2]]))
    layer.quantize(mode)
    after = layer(np.array([[1, 2]]))
    assert after.dtype == before.dtype
    np.testing.assert_allclose(np.float32(after), np.float32(before), atol=0.004)


@each_mode
def test_the_float_table_is_freed_and_no_second_copy_is_made(mode):
    layer = EmbeddingBag(2**17, 64)
    layer(np.array([[1]]))
    floats = weakref.ref(layer.embeddings.value)
    tracemalloc.start()
    layer.quantize(mode)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gc.collect()
    assert floats() is None
    assert peak < 2**17 * 64 * 4
    assert [(w.dtype, w.shape[1]) for w in layer.weights] == [
        ("uint8", 72 if mode == "int8" else 36)
    ]


@pytest.mark.slow_on_portable
@each_mode
def test_a_quantized_table_is_frozen_while_the_rest_trains(backend, mode):
    layer = bag_layer(E / 12, max_norm=0.5, embeddings_regularizer="l2")
    model = keras.Sequential([keras.Input([2], dtype="int32"), layer, keras.layers.Dense(1)])
    layer.quantize(mode)
    model.trainable = True
    packed = packed_rows(layer)
    model.compile(optimizers.SGD(0.1), "mse")
    losses = model.fit(np.array([[0, 5]]), np.ones(1), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    assert not layer.trainable_weights
    assert_same_bits(packed_rows(layer), packed)


@each_mode
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_table_leaves_the_whole_collection_unchanged(mode, bad):
    layer = EmbeddingBagCollection({name: Table(name, 6, 2) for name in ("ads", "films", "users")})
    layer.embeddings["films"].value[4, 1].assign(bad)
    before = layer.get_weights()
    with pytest.raises(ValueError) as raised:
        layer.quantize(mode)
    assert_names(raised, "films", 4)
    assert len(layer.trainable_weights) == 3
    for after, value in zip(layer.get_weights(), before, strict=True):
        assert_same_bits(after, value)
    layer.embeddings["films"].assign(E)
    layer.quantize(mode)
    assert {weight.dtype for weight in layer.weights} == {"uint8"}


def test_an_unknown_mode_and_a_second_quantization_are_refused():
    layer = bag_layer()
    with pytest.raises((ValueError, NotImplementedError), match="int3"):
        layer.quantize("int3")
    layer.quantize("int8")
    with pytest.raises(ValueError, match="quantized"):
        layer.quantize("int4")
    assert_same_bits(packed_rows(layer), pack(E, "int8"))


@pytest.mark.slow_on_portable
@each_mode
@pytest.mark.filterwarnings("ignore:.*(were skipped|a `quantize` method)")  # of Concatenate
def test_keras_model_quantize_reaches_both_layers_and_the_result_can_be_saved(
    backend, mode, tmp_path
):
    given, films = ragged([[0, 2], [], [5]]), Table("films", 6, 3, combiner="max")
    collection = EmbeddingBagCollection({"z": Table("users", 6, 4), "a": films, "b": films})
    ids = keras_input(given)
    rows = [
        *collection(dict.fromkeys("zab", ids)).values(),
        EmbeddingBag(6, 5, mask_zero=True)(ids),
    ]
    model = keras.Model(ids, keras.layers.Concatenate()(rows))
    before = model.predict_on_batch(given)
    model.quantize(mode)
    after = model.predict_on_batch(given)
    assert [weight.dtype for weight in model.weights] == ["uint8"] * 3
    assert 0 < np.abs(after - before).max() < (0.0003 if mode == "int8" else 0.004)

    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert [weight.dtype for weight in loaded.weights] == ["uint8"] * 3
    assert not loaded.trainable_weights
    assert_same_bits(loaded.predict_on_batch(given), after)


@each_mode
def test_a_packed_table_of_odd_width_goes_in_and_survives_saving(mode, tmp_path):
    packed = pack(random_table(6, 5), mode)
    layer = EmbeddingBag.from_packed(packed, mode, 5, padding_idx=1)
    keras.Sequential([keras.Input([2], dtype="int32"), layer]).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_same_bits(packed_rows(loaded.layers[0]), packed)
    assert_close(loaded(np.array([[1, 2]])), reference.dequantize(packed, mode, 5)[[2]])


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_tied_product_reads_the_floats_of_a_quantized_table(mode):
    layer = EmbeddingBag(20, 8, name="items")  # as int4, [20, 8] bytes too
    queries = tf.eye(8)
    expected = np.array(kept := layer.embeddings).T
    layer.quantize(mode)
    floats = unpack(packed := layer.get_tables()["items"], mode)
    assert packed.dtype == np.uint8
    np.testing.assert_allclose(floats.T, expected, atol=0.005)
    np.testing.assert_array_equal(layer.embeddings.numpy(), floats)
    np.testing.assert_array_equal(tf.gather(layer.embeddings, [3]), floats[[3]])
    for product in (
        lambda: tf.matmul(queries, layer.embeddings, transpose_b=True),
        lambda: keras.ops.matmul(queries, keras.ops.transpose(layer.embeddings)),
        lambda: tf.matmul(queries, kept, transpose_b=True),
        lambda: keras.ops.matmul(queries, keras.ops.transpose(kept)),
    ):
        np.testing.assert_allclose([product(), tf.function(product)()], [floats.T] * 2, atol=1e-7)
    with pytest.raises(ValueError, match="'items' is quantized"):
        layer.embeddings.assign(floats)
    with pytest.raises(ValueError, match="cannot be trained"):
        layer.embeddings.trainable = True
