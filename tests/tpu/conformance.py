"""What must hold under a TPUStrategy, with any number of replicas.

The file that imports these tests gives two fixtures: `strategy`, and `on_engine`, which says
whether the tables go to the embedding engine or are replicated.
"""

import click_models
import keras
import numpy as np
import pytest
import reference
import tensorflow as tf

import tf_embag
from tf_embag import NO_ID, Feature, Table, optimizers
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection

ROWS, WIDTH, BAGS, LENGTH = 50, 6, 6, 3  # none is a multiple of SparseCore's sizes
ON_HOST = tf.distribute.InputOptions(experimental_fetch_to_device=False)
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def per_replica(strategy, batches):
    return strategy.experimental_distribute_values_from_function(
        lambda context: batches[context.replica_id_in_sync_group]
    )


def of_any_size(strategy, batches):
    """The type of such dense batches, with the number of examples left open."""
    empty = tf.nest.map_structure(lambda x: x if x is None else x[:0], batches)
    specs = (map(tf.type_spec_from_value, per_replica(strategy, x)) for x in (batches, empty))
    return tuple(a.most_specific_common_supertype([b]) for a, b in zip(*specs, strict=True))


def stepper(strategy, layer, optimizer, *, enqueue=False, **call):
    """A function of (ids, weights, offsets, upstream) that trains, and gives the outputs."""

    def step(ids, weights, offsets, upstream):
        with tf.GradientTape() as tape:
            outputs = layer(ids, weights, offsets, training=True, **call)
        gradients = tape.gradient(outputs, layer.trainable_weights, upstream)
        if any(gradient is not None for gradient in gradients):
            optimizer.apply(gradients, layer.trainable_weights)
        return outputs

    @tf.function(autograph=False)
    def run(batch):
        if enqueue:
            layer.enqueue(*batch[:3], training=True, **call)
        return strategy.run(step, batch)

    return run


def train(strategy, run, batches):
    return strategy.experimental_local_results(run(per_replica(strategy, batches)))


def small_layer(strategy, on_engine, **options):
    """A sum over a table that SGD trains at rate 1, and the optimizer for its Keras weights."""
    with strategy.scope():
        optimizer = optimizers.SGD(1.0)
        engine = tf_embag.TPUEngine(optimizer, BAGS) if on_engine else None
        layer = EmbeddingBag(ROWS, WIDTH, combiner="sum", engine=engine, name="t", **options)
        layer.build()
        optimizer.build(layer.trainable_weights)
    return layer, optimizer


def everywhere(strategy, ids):
    batch = tf.constant(ids), None, None, tf.ones([len(ids), WIDTH])
    return [batch] * strategy.num_replicas_in_sync


# By table: the table's options, the rule, and the rule's settings.
TABLES = {
    "sum": ({"combiner": "sum", "padding_idx": -1}, "SGD", {}),
    "mean": ({"combiner": "mean"}, "Adagrad", {"initial_accumulator_value": 0.0, "epsilon": 0.01}),
    "sqrtn": ({"combiner": "sqrtn"}, "Adam", {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01}),
    "unpooled": (
        {"combiner": None},
        "Ftrl",
        {
            "initial_accumulator_value": 0.1,
            "l1_regularization_strength": 0.1,
            "l2_regularization_strength": 0.2,
            "beta": 0.3,
        },
    ),
    "frozen": ({"combiner": "mean", "trainable": False}, None, {}),
}
FEATURES = {  # each form of ids, and its table
    "dense": "sum",
    "ragged": "mean",
    "offsets": "mean",
    "sparse": "sqrtn",
    "sequence": "unpooled",
    "single": "frozen",
}


def draw(random, form):
    """A feature's (ids, splits, weights, upstream) in NumPy, and its (ids, weights, offsets)."""
    size = BAGS if form == "single" else BAGS * LENGTH
    ids = np.where(random.random(size) < 0.2, NO_ID, random.integers(ROWS - 12, ROWS, size))
    weights = random.uniform(0.5, 2, size).astype("float32")
    splits = np.arange(BAGS + 1) * (size // BAGS)
    if form in ("ragged", "offsets", "sparse"):
        splits[2:-1] = np.sort(random.integers(2, size, BAGS - 2))
        splits[1] = 0  # an empty bag
    if form == "ragged":  # a zero divisor
        splits[2], ids[:2], weights[:2] = 2, [1, 2], [1, -1]
    upstream = random.normal(size=(BAGS, *[LENGTH] * (form == "sequence"), WIDTH)).astype("float32")
    shaped = {
        "ragged": lambda x: tf.RaggedTensor.from_row_splits(x, splits),
        "sparse": lambda x: tf.RaggedTensor.from_row_splits(x, splits).to_sparse(),
        "offsets": tf.constant,
        "single": tf.constant,
    }.get(form, lambda x: tf.reshape(x, [BAGS, LENGTH]))
    offsets = tf.constant(splits[:-1]) if form == "offsets" else None
    given = [shaped(ids), shaped(weights), offsets]
    if form == "sparse":  # one shape for every batch, as tf_embag.pad gives it
        given[:2] = [tf.SparseTensor(x.indices, x.values, [BAGS, size]) for x in given[:2]]
    return (ids, splits, weights, upstream), (*given, tf.constant(upstream))


def collection(strategy, on_engine):
    with strategy.scope():
        rules = {
            name: getattr(optimizers, rule)(0.1, **settings)
            for name, (_, rule, settings) in TABLES.items()
            if rule
        }
        tables = {name: Table(name, ROWS, WIDTH, **TABLES[name][0]) for name in TABLES}
        sizes = dict.fromkeys(FEATURES, BAGS) | {"sequence": BAGS * LENGTH}
        layer = EmbeddingBagCollection(
            {feature: tables[table] for feature, table in FEATURES.items()},
            engine=tf_embag.TPUEngine(rules, sizes) if on_engine else None,
        )
        layer.build()
        optimizer = optimizers.SGD() if on_engine else optimizers.Split(rules, "sgd")
        optimizer.build(layer.trainable_weights)
    return layer, optimizer


def collection_batches(strategy, random):
    """Each replica's features in NumPy, and its arguments for a `stepper`."""
    drawn = [
        {form: draw(random, form) for form in FEATURES}
        for _ in range(strategy.num_replicas_in_sync)
    ]
    return (
        [{form: one[form][0] for form in one} for one in drawn],
        [tuple({form: one[form][1][i] for form in one} for i in range(4)) for one in drawn],
    )


def check_training(strategy, on_engine, steps, **how):
    layer, optimizer = collection(strategy, on_engine)
    run, random = stepper(strategy, layer, optimizer, **how), np.random.default_rng(0)
    expected = {
        name: reference.RowOptimizer(TABLES[name][1] or "SGD", values, 0.1, **TABLES[name][2])
        for name, values in layer.get_tables().items()
    }
    for _ in range(steps):
        plain, batches = collection_batches(strategy, random)
        sums = {name: np.zeros((ROWS, WIDTH)) for name in TABLES}
        for features, outputs in zip(plain, train(strategy, run, batches), strict=True):
            for form, (*bags, upstream) in features.items():
                name = FEATURES[form]
                table, options = expected[name].table, dict(TABLES[name][0])
                trainable = options.pop("trainable", True)
                pooled = reference.pool(table, *bags, **options).reshape(upstream.shape)
                np.testing.assert_allclose(outputs[form], pooled, **CLOSE, err_msg=form)
                flat = upstream.reshape(-1, WIDTH)
                sums[name] += reference.gradients(table, *bags, flat, **options)[0] * trainable
        for name, gradient in sums.items():
            expected[name].apply(gradient)
    for name, values in layer.get_tables().items():
        np.testing.assert_allclose(values, expected[name].table, **CLOSE, err_msg=name)


@pytest.mark.slow
def test_each_form_combiner_and_optimizer_trains_as_the_reference_does(strategy, on_engine):
    check_training(strategy, on_engine, steps=3)


def compiled_model(engine):
    rate = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    engine = tf_embag.TPUEngine(optimizers.Adagrad(rate), BAGS) if engine else None
    bag = EmbeddingBag(ROWS, WIDTH, padding_idx=0, engine=engine, name="t")
    # No matrix product, which a TPU would round to bfloat16.
    model = keras.Sequential(
        [keras.Input((LENGTH,), dtype="int32"), bag, keras.layers.ReLU(2, 0.5)]
    )
    model.compile(optimizers.Adagrad(rate), "mse", jit_compile=False)
    return model, bag


def examples(strategy):
    random, size = np.random.default_rng(0), BAGS * strategy.num_replicas_in_sync
    ids, targets = random.integers(0, 9, (3 * size, LENGTH)), random.random((3 * size, WIDTH))
    dataset = tf.data.Dataset.from_tensor_slices((ids, targets.astype("float32")))
    dataset = dataset.batch(size, drop_remainder=True)
    return dataset, strategy.experimental_distribute_dataset(dataset, ON_HOST)


@pytest.mark.slow
def test_fit_evaluate_and_predict_agree_with_the_cpu(strategy, on_engine):
    with strategy.scope():
        model, bag = compiled_model(on_engine)
    twin, twin_bag = compiled_model(engine=False)
    bag.set_tables(twin_bag.get_tables())
    dataset, distributed = examples(strategy)
    model.fit(distributed, shuffle=False, verbose=0)
    twin.fit(dataset, shuffle=False, verbose=0)
    model.evaluate(distributed, verbose=0)
    predicted = model.predict(distributed, verbose=0)
    np.testing.assert_allclose(bag.get_tables()["t"], twin_bag.get_tables()["t"], **CLOSE)
    np.testing.assert_allclose(predicted, twin.predict(dataset, verbose=0), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["functional", "subclassed"])
def test_our_model_takes_a_global_dataset_of_ragged_and_sparse_ids(strategy, on_engine, kind):
    """The last batch has one example."""
    names, size = click_models.NUMERIC, 3 * strategy.num_replicas_in_sync

    def compiled(engine):
        engine = tf_embag.TPUEngine(optimizers.Adagrad(0.1, 0.1), 3) if engine else None
        make = getattr(click_models, kind)
        return click_models.compiled(make(names, top=click_models.Weighing(), engine=engine))

    with strategy.scope():
        model = compiled(on_engine)
    data = click_models.batches(size + 1, size, names), click_models.batches(size, size, names, 1)
    ours, expected = (click_models.run(one, *data) for one in (model, compiled(engine=False)))
    click_models.assert_same_run(ours, expected)


class Subclassed(keras.Model):
    """Its `call` has no `training`, so the layer is never told that it trains."""

    def __init__(self, bag):
        super().__init__()
        self.bag = bag

    def call(self, ids):
        return self.bag(ids)


def sequential(bag):
    ids = keras.Input((LENGTH,), dtype="int32")
    return keras.Sequential([ids, bag, keras.layers.GlobalAveragePooling1D()])


def functional(bag):
    ids = keras.Input((2, LENGTH), dtype="int32")
    return keras.Model(ids, keras.ops.sum(bag(ids), 1))


MODELS = {  # how each is made from its layer, the layer's combiner, and the shape of an example
    "sequential": (sequential, None, (LENGTH,)),
    "functional": (functional, "sqrtn", (2, LENGTH)),
    "subclassed": (Subclassed, "mean", (LENGTH,)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    # At one step for each execution, TPUStrategy.run fails on any model if one replica's part is
    # full and another's is not.
    ("kind", "last", "steps_per_execution"),
    [("sequential", 2, 1), ("functional", 4, 2), ("subclassed", 2, 1)],
)
def test_fit_with_a_short_last_batch_agrees_with_the_cpu(
    strategy, on_engine, kind, last, steps_per_execution
):
    make, combiner, shape = MODELS[kind]
    size, random = 3 * strategy.num_replicas_in_sync, np.random.default_rng(0)
    count = size + last
    ids = random.integers(ROWS, size=(count, *shape), dtype="int32")
    dataset = tf.data.Dataset.from_tensor_slices((ids, random.random((count, WIDTH), "float32")))
    dataset = dataset.batch(size)

    def compiled(engine):
        engine = tf_embag.TPUEngine(optimizers.SGD(0.5), 3 * LENGTH) if engine else None
        bag = EmbeddingBag(ROWS, WIDTH, combiner=combiner, engine=engine, name="t")
        model = make(bag)
        # A sum, since Keras gives each replica's mean the same weight, whatever its size.
        loss = keras.losses.Huber(reduction="sum")
        model.compile(
            optimizers.SGD(0.5), loss, jit_compile=False, steps_per_execution=steps_per_execution
        )
        return model, bag

    with strategy.scope():
        model, bag = compiled(on_engine)
        start = bag.get_tables()
    twin, twin_bag = compiled(engine=False)
    twin_bag.set_tables(start)
    distributed = strategy.experimental_distribute_dataset(dataset, ON_HOST)
    model.fit(distributed, shuffle=False, verbose=0)
    twin.fit(dataset, shuffle=False, verbose=0)
    np.testing.assert_allclose(bag.get_tables()["t"], twin_bag.get_tables()["t"], **CLOSE)


def unequal(strategy, first, others):
    """Ids with `first` bags for the first replica and `others` for each other, and the batches."""
    counts = [others if i else first for i in range(strategy.num_replicas_in_sync)]
    ids = [(np.arange(2 * n).reshape(n, 2) + 7 * i) % ROWS for i, n in enumerate(counts)]
    return ids, [everywhere(strategy, one)[0] for one in ids]


@pytest.mark.parametrize("enqueue", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_replicas_may_get_unequal_parts_of_a_batch_or_none(strategy, on_engine, enqueue):
    layer, optimizer = small_layer(strategy, on_engine)
    run = stepper(strategy, layer, optimizer, enqueue=enqueue)
    run = run.get_concrete_function(of_any_size(strategy, unequal(strategy, 2, 2)[1]))
    for sizes in [(3, 1), (1, 0), (BAGS, BAGS)]:
        table, (ids, batches) = layer.get_tables()["t"], unequal(strategy, *sizes)
        for one, outputs in zip(ids, train(strategy, run, batches), strict=True):
            np.testing.assert_allclose(outputs, table[one].sum(1), **CLOSE)
        np.subtract.at(table, np.concatenate(ids).ravel(), 1)
        np.testing.assert_allclose(layer.get_tables()["t"], table, **CLOSE)


@pytest.mark.slow
def test_a_checkpoint_restores_tables_slots_and_the_schedule(strategy, on_engine, tmp_path):
    with strategy.scope():
        model, bag = compiled_model(on_engine)
        checkpoint = tf_embag.checkpoint(model)
    _, distributed = examples(strategy)
    model.fit(distributed, steps_per_epoch=1, shuffle=False, verbose=0)
    path = checkpoint.save(str(tmp_path / "step"))
    results = []
    for _ in range(2):
        model.fit(distributed, steps_per_epoch=1, shuffle=False, verbose=0)
        results.append(bag.get_tables()["t"])
        checkpoint.restore(path).assert_consumed()
    np.testing.assert_array_equal(*results)
    assert np.any(results[0] != bag.get_tables()["t"])


def test_a_bad_id_makes_its_bag_nan_and_trains_nothing(strategy, on_engine):
    layer, optimizer = small_layer(strategy, on_engine)
    table = layer.get_tables()["t"]
    ids = np.array([[1, 2], [3, ROWS], [-1, 4], [5, 2**32 + 6]])
    for outputs in train(strategy, stepper(strategy, layer, optimizer), everywhere(strategy, ids)):
        np.testing.assert_allclose(outputs[0], table[1] + table[2], **CLOSE)
        assert np.isnan(outputs[1:]).all()
    table[1:3] -= strategy.num_replicas_in_sync
    np.testing.assert_allclose(layer.get_tables()["t"], table, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("enqueue", [False, True])
def test_modes_decide_what_is_computed_and_trained(strategy, on_engine, enqueue):
    layer, optimizer = small_layer(strategy, on_engine)
    for mode, computes, trains in [
        ("inference", True, False),
        ("backward_pass_only", False, True),
        ("training", True, True),
    ]:
        table = layer.get_tables()["t"]
        run = stepper(strategy, layer, optimizer, enqueue=enqueue, mode_override=mode)
        for outputs in train(strategy, run, everywhere(strategy, [[7], [8]])):
            np.testing.assert_allclose(outputs, table[7:9] * computes, **CLOSE, err_msg=mode)
        table[7:9] -= strategy.num_replicas_in_sync * trains
        np.testing.assert_allclose(layer.get_tables()["t"], table, **CLOSE, err_msg=mode)


def test_max_norm_rewrites_every_replicas_rows_in_a_batch_of_unequal_parts(strategy, on_engine):
    if on_engine:
        pytest.skip("The engines lack max_norm.")
    layer, optimizer = small_layer(strategy, on_engine, max_norm=0.01)
    table, (ids, batches) = layer.get_tables()["t"], unequal(strategy, 1, 3)
    run = stepper(strategy, layer, optimizer)
    run = run.get_concrete_function(of_any_size(strategy, batches))
    train(strategy, run, [(*batch[:3], batch[3] * 0) for batch in batches])
    used = np.concatenate(ids).ravel()
    table[used] *= 0.01 / np.linalg.norm(table[used], axis=1, keepdims=True)
    for copy in strategy.experimental_local_results(layer.embeddings.value):
        np.testing.assert_allclose(copy.numpy(), table, **CLOSE)


def featured(on_engine, concatenate):
    """Features that read one table in every way, and SGD for all that they train."""
    table = Table("t", ROWS, WIDTH, padding_idx=0)
    features = {
        "mean": table,
        "cut": Feature(table, combiner="sqrtn", max_length=2),
        "placed": Feature(table, combiner="mean", max_length=2, position_weights=True),
    }
    if not concatenate:
        features["sequence"] = Feature(table, combiner=None, max_length=2)
    engine = tf_embag.TPUEngine(optimizers.SGD(0.5), BAGS) if on_engine else None
    layer = EmbeddingBagCollection(features, concatenate=concatenate, engine=engine)
    layer.position_weights["placed"].assign([0.5, 2])
    optimizer = optimizers.SGD(0.5)
    optimizer.build(layer.trainable_weights)
    return layer, optimizer


def featured_batch(layer, form, ids, weights):
    """`(ids, weights)` in that form, from arrays of `[batch, features, bag]`."""
    parts = tf.constant(ids), tf.constant(weights)
    if "ragged" in form:
        lengths = np.arange(ids[..., 0].size) % (LENGTH + 1)
        parts = [tf.RaggedTensor.from_tensor(tf.reshape(x, [-1, LENGTH]), lengths) for x in parts]
        parts = [tf.RaggedTensor.from_uniform_row_length(x, ids.shape[1]) for x in parts]
    if "joined" in form:
        return tuple(parts)
    return tuple({name: x[:, i] for i, name in enumerate(layer.features)} for x in parts)


def featured_gradients(layer, ids, weights):
    """The outputs and any mask, and the gradients of their squares."""
    with tf.GradientTape() as tape:
        outputs = tf.nest.flatten(layer(ids, weights, training=True))
        loss = sum(tf.reduce_sum(output**2) for output in outputs)
    masks = [x._keras_mask for x in outputs if getattr(x, "_keras_mask", None) is not None]
    return outputs + masks, tape.gradient(loss, layer.trainable_weights)


def featured_stepper(strategy, layer, optimizer, enqueue=False):
    def step(ids, weights):
        outputs, gradients = featured_gradients(layer, ids, weights)
        optimizer.apply(gradients)
        return outputs

    @tf.function(autograph=False)
    def run(batch):
        if enqueue:
            layer.enqueue(*batch, training=True)
        return strategy.run(step, batch)

    return run


def check_features(strategy, on_engine, form, concatenate, sizes=None, enqueue=False):
    with strategy.scope():
        layer, optimizer = featured(on_engine, concatenate)
    twin, twin_optimizer = featured(False, concatenate)
    twin.set_tables(layer.get_tables())
    random, batches = np.random.default_rng(0), []
    for replica in range(strategy.num_replicas_in_sync):
        shape = sizes[min(replica, 1)] if sizes else BAGS, len(layer.features), LENGTH
        ids, weights = random.integers(9, size=shape), random.random(shape, "float32") + 0.5
        batches.append(featured_batch(layer, form, ids, weights))
    run = featured_stepper(strategy, layer, optimizer, enqueue)
    if sizes:
        run = run.get_concrete_function(of_any_size(strategy, batches))
    expected, gradients = zip(*(featured_gradients(twin, *x) for x in batches), strict=True)
    for outputs, wanted in zip(train(strategy, run, batches), expected, strict=True):
        for one, other in zip(outputs, wanted, strict=True):
            np.testing.assert_allclose(one, other, **CLOSE)
    for one in gradients:
        twin_optimizer.apply(one)
    np.testing.assert_allclose(layer.get_tables()["t"], twin.get_tables()["t"], **CLOSE)
    placed, wanted = (x.position_weights["placed"].numpy() for x in (layer, twin))
    np.testing.assert_allclose(placed, wanted, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "concatenate", "sizes"),
    [("ragged", False, None), ("ragged joined", True, None), ("joined", False, (3, 1))],
    ids=["ragged", "ragged_joined_concatenated", "short_joined"],
)
def test_features_train_as_they_do_on_the_cpu(strategy, on_engine, form, concatenate, sizes):
    check_features(strategy, on_engine, form, concatenate, sizes)


@pytest.mark.slow
def test_a_bad_id_under_position_weights_trains_nothing(strategy, on_engine):
    with strategy.scope():
        layer, optimizer = featured(on_engine, concatenate=False)
    table = layer.get_tables()["t"]
    batch = {"placed": tf.constant([[1, ROWS], [2, 3]])}, None
    run = featured_stepper(strategy, layer, optimizer)
    for (outputs,) in train(strategy, run, [batch] * strategy.num_replicas_in_sync):
        assert np.isnan(outputs[0]).all() and np.isfinite(outputs[1]).all()
    assert list(np.flatnonzero((layer.get_tables()["t"] != table).any(1))) == [2, 3]
    assert np.isfinite(layer.position_weights["placed"].numpy()).all()
