"""Building a layer with a TPUEngine, on a TPU and off one, and moving its tables."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from stand_ins import assignment, tpu_strategy
from tensorflow.python.tpu.tpu_embedding_v3_utils import unshuffle_from_sc_to_cpu

from tf_embag import Table, TPUEngine, checkpoint, embedding_bag, optimizers
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection

pytestmark = pytest.mark.filterwarnings("ignore:.*no TPU embedding engine")
VALUES = np.arange(300, dtype="float32").reshape(50, 6)


def built(optimizer=None, **options):
    engine = TPUEngine(optimizer or optimizers.SGD(), 4)
    layer = EmbeddingBag(**{"input_dim": 50, "output_dim": 6} | options, engine=engine, name="t")
    layer.build()
    return layer


def pair(engine=None, **options):
    tables = {"b": Table("b", 50, 6, **options), "a": Table("a", 3, 2, **options)}
    layer = EmbeddingBagCollection(tables, engine=engine)
    layer.build()
    return layer


@pytest.fixture(params=["V1", "V2"])
def scope(request):
    with tpu_strategy(request.param) as strategy:
        yield strategy.scope


@pytest.mark.parametrize(
    "option",
    [
        {"combiner": "max"},
        {"max_norm": 1.0},
        {"scale_grad_by_freq": True},
        {"sparse": False},
        {"embeddings_regularizer": "l2"},
        {"embeddings_constraint": "non_neg"},
        {"input_dim": 2**31},
    ],
)
def test_a_table_option_that_the_engines_lack_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"Table 't' uses .*{next(iter(option))}.* not support"):
        built(**option)


@pytest.mark.parametrize(
    ("rule", "option"),
    [
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"clipnorm": 1.0}),
        ("SGD", {"clipvalue": 1.0}),
        ("SGD", {"global_clipnorm": 1.0}),
        ("Adagrad", {"use_ema": True}),
        ("Adagrad", {"loss_scale_factor": 8.0}),
        ("Adagrad", {"gradient_accumulation_steps": 2}),
        ("Adam", {"amsgrad": True}),
        ("Ftrl", {"l2_shrinkage_regularization_strength": 0.1}),
        ("Ftrl", {"initial_accumulator_value": 0.0}),
        ("RowwiseAdagrad", {}),
        ("AdamW", {}),
    ],
)
def test_an_optimizer_that_the_engines_lack_is_refused_by_name(rule, option):
    with pytest.raises(ValueError, match=next(iter(option), rule)):
        built(getattr(optimizers, rule)(**option))


@pytest.mark.parametrize(
    ("engine", "cores", "options", "message"),
    [
        ("V1", None, {"dtype": "bfloat16"}, "dtype=bfloat16"),
        ("V1", None, {"dtype": "mixed_float16"}, "dtype=mixed_float16"),
        ("V1", None, {"quantized": "int8"}, "quantization"),
        ("V1", [[0, 1]], {}, "several cores"),
        ("V2", None, {"device_ordinal": 0}, "device_ordinal=0"),
    ],
)
def test_a_layer_option_that_the_engine_lacks_is_refused_by_name(engine, cores, options, message):
    with (
        tpu_strategy(engine, cores and assignment(cores)) as strategy,
        strategy.scope(),
        pytest.raises(ValueError, match=message),
    ):
        built(**options)


def test_bad_arguments_are_named():
    sgd = optimizers.SGD()
    for make, error, message in [
        (lambda: TPUEngine("sgd", 4), TypeError, "optimizer must be"),
        (lambda: TPUEngine(sgd, 0), ValueError, "batch_size must be"),
        (lambda: TPUEngine(sgd, 4, max_ids={"a": 1.5}), TypeError, r"max_ids\['a'\]"),
        (lambda: EmbeddingBag(3, 2, engine="tpu"), TypeError, "TPUEngine or None"),
        (lambda: pair(TPUEngine({"a": sgd}, 4)), ValueError, r"optimizer has no entry for \['b'\]"),
        (lambda: pair(TPUEngine(sgd, {"c": 4})), ValueError, r"batch_size names \['c'\]"),
        (lambda: pair(TPUEngine(sgd, 4), dtype="float16"), ValueError, "dtype=float16"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_off_a_tpu_the_table_is_an_ordinary_weight_and_the_layer_says_so_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer = built(optimizers.SGD(100.0), embeddings_initializer="zeros")
        for _ in range(2):
            layer.enqueue([[1]], training=True)
            with tf.GradientTape() as tape:
                outputs = layer(tf.constant([[1]]), training=True)
            weights = layer.trainable_weights
            optimizers.SGD(1.0).apply(tape.gradient(outputs, weights), weights)
    assert sum("the model's optimizer trains them" in str(one.message) for one in caught) == 1
    np.testing.assert_array_equal(layer.embeddings.numpy()[:3, 0], [0, -2, 0])


def test_a_tpu_without_an_engine_replicates_the_table():
    with tpu_strategy() as strategy, strategy.scope(), pytest.warns(match="ordinary weights"):
        assert len(built().embeddings.value.values) == 2


def test_the_engine_survives_a_keras_file(tmp_path):
    rules = {"a": optimizers.Adam(0.25), "b": optimizers.SGD()}
    layer = pair(TPUEngine(rules, {"a": 4, "b": 8}, max_ids=9))
    inputs = {name: keras.Input((2,), dtype="int32", name=name) for name in "ab"}
    keras.Model(inputs, layer(inputs)).save(tmp_path / "model.keras")
    engine = keras.saving.load_model(tmp_path / "model.keras").layers[-1].engine
    assert (engine.batch_size, engine.max_ids) == ({"a": 4, "b": 8}, 9)
    assert type(engine.optimizer["a"]) is optimizers.Adam
    assert engine.optimizer["a"].learning_rate.numpy() == 0.25


def test_tables_start_from_their_initializer_as_they_do_off_the_engine(scope):
    options = {"embeddings_initializer": keras.initializers.HeNormal(seed=1), "padding_idx": 1}
    with scope():
        on_engine = pair(TPUEngine(optimizers.Adagrad(), 4), **options)
    np.testing.assert_equal(on_engine.get_tables(), pair(**options).get_tables())
    assert sum(np.prod(weight.shape) for weight in on_engine.weights) == 2


def test_tables_move_between_the_engine_and_the_cpu(scope, tmp_path):
    with scope():
        layer = pair(TPUEngine(optimizers.Adagrad(), 4))
    other = layer.get_tables()["a"]
    layer.set_tables({"b": VALUES})
    np.testing.assert_equal(layer.get_tables(), {"b": VALUES, "a": other})

    def model_of(layer):
        inputs = {"a": keras.Input((2,), dtype="int32", name="a")}
        return keras.Model(inputs, layer(inputs))

    path, on_cpu = tmp_path / "model.weights.h5", pair()
    model_of(layer).save_weights(path)
    model_of(on_cpu).load_weights(path)
    np.testing.assert_equal(on_cpu.get_tables(), {"b": VALUES, "a": other})
    on_cpu.set_tables({"b": -VALUES})
    model_of(on_cpu).save_weights(path)
    model_of(layer).load_weights(path)
    np.testing.assert_equal(layer.get_tables(), {"b": -VALUES, "a": other})


def test_a_compiled_model_on_an_engine_loads_from_its_keras_file_on_and_off_one(tmp_path):
    path = tmp_path / "model.keras"
    with tpu_strategy("V1") as strategy, strategy.scope():
        model = keras.Sequential([keras.Input((2,), dtype="int32"), built()])
        model.compile(optimizers.Adagrad(), "mse")
        model.optimizer.build(model.trainable_weights)
        model.layers[0].set_tables({"t": VALUES})
        model.save(path)
    with tpu_strategy("V2") as strategy, strategy.scope():
        (layer,) = keras.saving.load_model(path, compile=False).layers
        np.testing.assert_array_equal(layer.get_tables()["t"], VALUES)
    (layer,) = keras.saving.load_model(path, compile=False).layers
    np.testing.assert_array_equal(layer.embeddings, VALUES)


def test_sparse_cores_hold_the_rows_where_tensorflows_checkpoints_expect_them():
    with tpu_strategy("V2") as strategy, strategy.scope():
        layer = EmbeddingBag.from_pretrained(
            VALUES, engine=TPUEngine(optimizers.SGD(), 4), name="t"
        )
    chips = tf.concat([x.numpy() for x in layer.tpu_embedding.embedding_tables["t"].values], 0)
    assert chips.shape == (64, 8)
    np.testing.assert_array_equal(unshuffle_from_sc_to_cpu(chips, 8, 0, 8)[:50, :6], VALUES)


@pytest.mark.parametrize("names", [("a", "b"), ("t", "t")], ids="-".join)
def test_a_checkpoint_of_two_sparse_core_layers_restores(tmp_path, names):
    with tpu_strategy("V2") as strategy, strategy.scope():
        holder = keras.Layer()
        holder.bags = [
            EmbeddingBag(rows, 6, engine=TPUEngine(optimizers.Adagrad(), 4), name=name)
            for rows, name in zip((50, 200), names, strict=True)
        ]
        for layer in [*holder.bags, holder]:
            layer.build(None)
        saved = [bag.get_tables() for bag in holder.bags]
        path = checkpoint(holder).save(str(tmp_path / "step"))
        for bag, tables in zip(holder.bags, saved, strict=True):
            bag.set_tables({name: values + 1 for name, values in tables.items()})
        checkpoint(holder).restore(path).assert_consumed()
        np.testing.assert_equal([bag.get_tables() for bag in holder.bags], saved)


def test_what_an_engines_table_cannot_do_names_the_cure():
    with tpu_strategy("V1") as strategy, strategy.scope():
        layer = built()
        with pytest.raises(RuntimeError, match="already initialized") as second:
            built()
    assert "one EmbeddingBagCollection" in second.value.__notes__[0]
    for action in (lambda: layer.embeddings, lambda: layer.quantize("int8")):
        with pytest.raises(ValueError, match=r"set_tables\(\)"):
            action()


def test_set_tables_changes_nothing_if_one_entry_is_refused():
    layer = pair()
    before = layer.get_tables()
    for bad, message in [
        ({"c": VALUES}, r"no table 'c'; it has \['b', 'a'\]"),
        ({"a": VALUES}, r"shape \(3, 2\); got float32 of shape \(50, 6\)"),
        ({"a": np.ones((3, 2), "uint8")}, "takes floats"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.set_tables({"b": VALUES} | bad)
    np.testing.assert_equal(layer.get_tables(), before)


@pytest.mark.parametrize("storage", ["bfloat16", "float64", "int4"])
def test_get_tables_gives_a_copy_that_set_tables_takes(storage):
    source, target = (pair(dtype=None if storage == "int4" else storage) for _ in range(2))
    if storage == "int4":
        source.quantize(storage)
        target.quantize(storage)
    tables = source.get_tables()
    target.set_tables(tables)
    tables["b"][:] = 0
    ids = {"b": tf.constant([1, 2])}
    np.testing.assert_array_equal(source(ids)["b"], target(ids)["b"])
    assert np.any(target(ids)["b"])


@pytest.mark.filterwarnings("ignore:Skipping nested container")  # Keras, on the other model's file
def test_files_and_outputs_go_by_name_whatever_the_order(tmp_path):
    def model_of(names):
        layer = EmbeddingBagCollection({name: Table(name, 3, 2) for name in names})
        inputs = {name: keras.Input((2,), dtype="int32", name=name) for name in names}
        return keras.Model(inputs, layer(inputs)), layer

    (saved, first), (loaded, second) = model_of("ab"), model_of("ba")
    saved.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_equal(second.get_tables(), first.get_tables())
    assert list(second(dict.fromkeys("ab", tf.constant([1])))) == ["b", "a"]
    with pytest.raises(ValueError, match="table_c"):
        model_of("ac")[0].load_weights(tmp_path / "model.weights.h5")


def test_a_stateless_scope_replaces_a_table_that_autocasts():
    table = keras.Variable(np.zeros((3, 2), "float32"))
    with keras.StatelessScope([(table, tf.ones([3, 2]))]):
        np.testing.assert_array_equal(embedding_bag(table, [[1]]), [[1, 1]])
