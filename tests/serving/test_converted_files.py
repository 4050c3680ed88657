"""LiteRT and ONNX files, run in their makers' runtimes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import NO_ID, Feature, Table
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection, Tokenizer

each_format = pytest.mark.parametrize("format", ["litert", "onnx"])


def convert(model, path, format):
    """The file, as a function from named arrays to named arrays."""
    runtime = pytest.importorskip(
        "onnxruntime" if format == "onnx" else "ai_edge_litert.interpreter"
    )
    tf_embag.export(model, path, format=format)
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]
    if format == "litert":
        runner = runtime.Interpreter(str(path)).get_signature_runner("serving_default")
        return lambda request: runner(**request)
    session = runtime.InferenceSession(str(path))
    names = [output.name for output in session.get_outputs()]
    return lambda request: dict(zip(names, session.run(names, request), strict=True))


def plain(batch):
    request = {}
    for name, value in batch.items():
        if isinstance(value, tf.RaggedTensor):
            request[f"{name}_values"] = value.flat_values.numpy()
            request[f"{name}_row_splits"] = value.nested_row_splits[-1].numpy()
        else:
            request[name] = np.asarray(value)
    return request


def wide_model():
    """Every combiner, storage and option, over dense, ragged and joined ids."""
    inputs = {
        "User.history": keras.Input([None], dtype="int64", ragged=True, name="User.history"),
        "counts": keras.Input([None], ragged=True, name="counts"),
        "recent": keras.Input([None], dtype="int32", name="recent"),
        "joined": keras.Input([3, None], dtype="int64", ragged=True, name="joined"),
    }
    history = EmbeddingBag(20, 3, combiner="sqrtn", padding_idx=0)
    recent = EmbeddingBag(20, 3, combiner=None, out_of_range="skip")
    table = Table("items", 20, 2)
    half = Table("half", 20, 4, dtype="float16", combiner="sum", max_norm=0.05)
    features = {"a": Feature(table, max_length=2), "b": Feature(table, combiner="max"), "c": half}
    outputs = {
        "by_history": history(inputs["User.history"], inputs["counts"]),
        "by_place": recent(inputs["recent"]),
        "by_feature": EmbeddingBagCollection(features, concatenate=True)(inputs["joined"]),
    }
    history.quantize("int8")
    recent.quantize("int4")
    return keras.Model(inputs, outputs)


def wide_batch(size, longest):
    random = np.random.default_rng(size)

    def bags(count):
        lengths = random.integers(0, longest + 1, count)
        ids = random.choice([NO_ID, *range(20)], lengths.sum())
        return tf.RaggedTensor.from_row_lengths(ids, lengths)

    history = bags(size)
    return {
        "User.history": history,
        "counts": history.with_values(random.normal(size=len(history.values)).astype("float32")),
        "recent": tf.constant(random.integers(-2, 22, (size, longest + 1)), tf.int32),
        "joined": tf.RaggedTensor.from_uniform_row_length(bags(3 * size), 3),
    }


@pytest.mark.slow
@each_format
def test_a_file_gives_the_models_answers_and_nan_for_bad_data(tmp_path, format):
    model = wide_model()
    run = convert(model, tmp_path / "model", format)
    for batch in (wide_batch(1, 0), wide_batch(300, 6), wide_batch(2, 9)):
        answer, expected = run(plain(batch)), model(batch)
        assert answer.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(answer[name], values, atol=1e-6, err_msg=name)

    request = plain(wide_batch(2, 1)) | {"joined_row_splits": np.arange(7)}
    for bad in (20, -1, 2**32 + 1):
        answer = run(request | {"joined_values": np.array([1, 1, 1, 1, bad, 1])})["by_feature"]
        assert np.argwhere(np.isnan(answer)).tolist() == [[1, 2], [1, 3]]
    falling = {"joined_values": np.arange(6), "joined_row_splits": np.array([0, 2, 1, 3, 4, 5, 6])}
    assert np.isnan(run(request | falling)["by_feature"]).all()
    short = {"joined_values": np.arange(5), "joined_row_splits": np.arange(6)}
    assert np.isnan(run(request | short)["by_feature"]).all()


@pytest.mark.slow
@each_format
def test_position_weights_sequences_masks_and_dense_joined_batches_convert(tmp_path, format):
    inputs = {
        "seen": keras.Input([None], dtype="int64", ragged=True, name="seen"),
        "pairs": keras.Input([2, 3], dtype="int64", name="pairs"),
        "shares": keras.Input([2, 3], name="shares"),
        "single": keras.Input([2], dtype="int32", name="single"),
    }
    table = Table("items", 20, 2, padding_idx=0)
    placed = Feature(table, max_length=2, position_weights=True)
    by_name = EmbeddingBagCollection(
        {"placed": placed, "steps": Feature(table, combiner=None, max_length=3)}
    )
    joined = EmbeddingBagCollection({"a": placed, "b": table}, concatenate=True)
    for weights in (by_name.position_weights["placed"], joined.position_weights["a"]):
        weights.assign([0.5, 3])
    outputs = by_name(dict.fromkeys(by_name.features, inputs["seen"]))
    outputs |= {
        "masked": keras.layers.GlobalAveragePooling1D()(outputs["steps"]),
        "by_pair": joined(inputs["pairs"], inputs["shares"]),
        "by_single": joined(inputs["single"]),
    }
    model = keras.Model(inputs, outputs)
    run, random = convert(model, tmp_path / "model", format), np.random.default_rng(0)
    for bags in ([[1, 0, 2, 3, 4], [5], [0, 6]], [[7, 8]]):
        batch = {
            "seen": tf.ragged.constant(bags, tf.int64),
            "pairs": tf.constant(random.integers(0, 20, (len(bags), 2, 3))),
            "shares": tf.constant(random.uniform(1, 2, (len(bags), 2, 3)), tf.float32),
            "single": tf.constant(random.integers(0, 20, (len(bags), 2)), tf.int32),
        }
        answer = run(plain(batch))
        for name, values in model(batch).items():
            np.testing.assert_allclose(answer[name], values, atol=1e-6, err_msg=name)


@pytest.mark.slow
@each_format
def test_a_ragged_joined_batch_converts_where_it_is_taken_apart(tmp_path, format):
    ids = keras.Input([2, None], dtype="int64", ragged=True, name="ids")
    table = Table("items", 20, 2)
    layer = EmbeddingBagCollection(
        {
            "placed": Feature(table, max_length=2, position_weights=True),
            "steps": Feature(table, combiner=None, max_length=3),
        }
    )
    layer.position_weights["placed"].assign([0.5, 3])
    model = keras.Model(ids, layer(ids) | {"by_bag": EmbeddingBag(20, 2)(ids)})
    run = convert(model, tmp_path / "model", format)
    for bags in ([[1, 2, 3], [4], [5], [6, 7, 8, 9]], [[1], []], [[], [2]], [[], []]):
        batch = tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant(bags, tf.int64), 2)
        answer = run(plain({"ids": batch}))
        for name, values in model(batch).items():
            np.testing.assert_allclose(answer[name], values, atol=1e-6, err_msg=name)


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("by_layer", [False, True])
def test_features_with_different_numbers_of_bags_get_no_answer(tmp_path, format, by_layer):
    inputs = {name: keras.Input((None,), dtype="int64", ragged=True, name=name) for name in "ab"}
    pooled = EmbeddingBagCollection(dict.fromkeys("ab", Table("t", 6, 4)), concatenate=by_layer)(
        inputs
    )
    pooled = pooled if by_layer else keras.layers.Concatenate()(list(pooled.values()))
    model = keras.Model(inputs, {"vector": pooled})
    answer = convert(model, tmp_path / "model", format)
    batch = dict.fromkeys("ab", tf.ragged.constant([[1], [2, 3]], tf.int64))
    np.testing.assert_allclose(answer(plain(batch))["vector"], model(batch)["vector"], 1e-6)
    no_bags = {"b_values": np.int64([]), "b_row_splits": np.int64([0])}
    with pytest.raises(Exception, match=r"[Rr]eshape|CONCATENATION"):
        answer(plain(batch) | no_bags)


@pytest.mark.slow
@each_format
def test_bad_outer_row_splits_make_every_bag_nan(tmp_path, format):
    ids = keras.Input([None, None], dtype="int64", ragged=True, name="ids")
    run = convert(keras.Model(ids, EmbeddingBag(4, 2, name="out")(ids)), tmp_path / "model", format)
    bags = {"ids_values": np.array([1, 2, 3]), "ids_row_splits_1": np.array([0, 2, 3])}
    assert np.isfinite(run(bags | {"ids_row_splits_0": np.array([0, 1, 2])})["out_values"]).all()
    assert np.isnan(run(bags | {"ids_row_splits_0": np.array([0, 1, 5])})["out_values"]).all()


@pytest.mark.slow
@each_format
def test_a_shared_int8_table_stays_packed_and_is_stored_once(tmp_path, format):
    ids = {name: keras.Input([], dtype="int64", name=name) for name in ("query", "item")}
    bag, head = EmbeddingBag(5000, 32), keras.layers.Dense(4, name="score")
    model = keras.Model(ids, head(bag(ids["query"]) * bag(ids["item"])))
    bag.quantize("int8")
    request = {"query": np.array([1, 4999]), "item": np.array([7, 0])}
    answer = convert(model, tmp_path / "model", format)(request)
    np.testing.assert_allclose(answer["score"], model(request), atol=1e-6)
    dense = sum(weight.nbytes for weight in head.get_weights())
    assert (tmp_path / "model").stat().st_size <= 1.2 * 5000 * (32 + 8) + dense


@pytest.mark.slow
@each_format
def test_an_op_that_the_format_lacks_is_named_with_its_layer(tmp_path, format):
    ids = keras.Input([], dtype="int64", name="ids")
    odd = keras.layers.Lambda(tf.math.digamma, output_shape=(2,), name="odd")
    with pytest.raises(ValueError, match=r"Digamma \(at \S*odd.*saved_model"):
        convert(keras.Model(ids, odd(EmbeddingBag(4, 2)(ids))), tmp_path / "model", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_onnx_refuses_an_output_with_the_name_of_an_input(tmp_path):
    ids = keras.Input([], dtype="int64", name="item")
    with pytest.raises(ValueError, match=r"share a name, as \['item'\]"):
        convert(keras.Model(ids, {"item": EmbeddingBag(4, 2)(ids)}), tmp_path / "model", "onnx")


@pytest.mark.slow
@pytest.mark.native
def test_tensorflows_own_converter_needs_the_portable_backend(tmp_path):
    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    ids, batch = keras.Input([2], dtype="int64", name="ids"), np.array([[1, 2], [3, 0]])
    model = keras.Model(ids, EmbeddingBag(4, 2)(ids))
    expected = model(batch)
    with pytest.raises(ValueError, match="incompatible with expected resource"):
        tf.lite.TFLiteConverter.from_keras_model(model).convert()
    with pytest.raises(Exception, match=r"'tf.Embag\w+' op is neither a custom op nor a flex op"):
        model.export(str(tmp_path / "model.tflite"), format="litert", verbose=False)
    with tf_embag.backend("portable"):
        content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    runner = runtime.Interpreter(model_content=content).get_signature_runner()
    (answer,) = runner(**dict.fromkeys(runner.get_input_details(), batch)).values()
    np.testing.assert_allclose(answer, expected, atol=1e-6)


def test_litert_names_float64_and_quantized_dense_layers(tmp_path):
    ids = keras.Input([], dtype="int64", name="ids")
    wide = keras.Model(ids, EmbeddingBag(4, 2, dtype="float64", name="items")(ids))
    with pytest.raises(ValueError, match=r"float64.*items.*Use float32"):
        convert(wide, tmp_path / "model", "litert")
    whole = keras.Model(ids, keras.layers.Dense(1, name="head")(EmbeddingBag(4, 2)(ids)))
    whole.quantize("int8")
    with pytest.raises(ValueError, match=r"\(at \S*head.*quantize on the bag layers"):
        convert(whole, tmp_path / "model", "litert")


@each_format
def test_what_is_known_not_to_convert_is_refused_by_name(tmp_path, format):
    def model(dtype, step):
        return keras.Sequential([keras.Input([], dtype=dtype, name="x"), step, EmbeddingBag(4, 2)])

    sparse = keras.Input([None], dtype="int64", sparse=True, name="tags")
    keys = keras.Input([], dtype="int64", name="keys")
    numbers = model("int64", keras.layers.IntegerLookup(vocabulary=[5], name="numbers"))
    for one, path, options, message in [
        (model("string", Tokenizer(["a"])), "model", {}, r"\['x'\] are strings.*in the client"),
        (keras.Model(sparse, EmbeddingBag(4, 2)(sparse)), "model", {}, r"\['tags'\].*ragged=True"),
        (numbers, "model", {}, r"LookupTableFind\w* \(at \S*numbers"),
        (keras.Model(keys, EmbeddingBag(4, 2, keys="hash")(keys)), "model", {}, "has keys="),
        (numbers, "model", {"examples": True}, "cannot parse tf.Examples"),
        (numbers, "", {}, "is a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            tf_embag.export(one, tmp_path / path, format=format, **options)
    assert not list(tmp_path.iterdir())
