"""The ops that read ids as they are give the bits and the errors of the ops that take `Bags`."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from batches import (
    BAD_DATA,
    FLOAT_TYPES,
    POOLING,
    E,
    assert_close,
    assert_equal,
    assert_names,
    assert_same_bits,
    covering,
    dense,
    eagerly,
    op_types,
    ragged,
    random_batch,
    random_table,
    values_of,
    with_unknown_shapes,
)
from batches import FORMS as ALL_FORMS
from training import in_graph, row_optimizer, slots_of

import tf_embag
from tf_embag.backends import dispatch
from tf_embag.backends.executor import CallOptions
from tf_embag.backends.lookup import Lookup
from tf_embag.backends.native.executor import Native
from tf_embag.backends.options import Options
from tf_embag.backends.source import Rewrite, Source
from tf_embag.ids.id_tensor import Given, IdTensor
from tf_embag.ids.places import Window

pytestmark = pytest.mark.native

FORMS = [form for form in ALL_FORMS if form != "ragged_3d"]


@pytest.fixture(autouse=True)
def native():
    with tf_embag.backend("native"):
        yield


def embedding_bag(*arguments, **options):
    """By the ops that take `Bags`, which a table on a GPU gets."""
    with mock.patch.object(dispatch, "device_kind", lambda device: "GPU"):
        return tf_embag.embedding_bag(*arguments, **options)


class AsGiven:
    def __init__(self, tensor, column):
        self.given = Given(tensor, column)

    def as_given(self):
        return self.given


class Direct:
    """A lookup of features a, b, ..., each given as its table's number and its combiner."""

    def __init__(self, tables, *features, concatenate=False, max_length=None, **options):
        self.tables = [tf.Variable(table) for table in tables]
        self.sources = [Source.of("table", table, Options(**options)) for table in self.tables]
        self.features, self.window = features or [(0, "sum")], max_length and Window(max_length)
        self.executor = Native(self.tables[0].device, self.sources[0].storage)
        self.concatenate = concatenate

    def __call__(self, *inputs):
        return self.pool(columns_of(*inputs))

    def lookups(self, columns):
        return [
            Lookup(chr(ord("a") + f), self.sources[table], AsGiven(*ids), combiner, self.window)
            for f, ((table, combiner), ids) in enumerate(zip(self.features, columns, strict=True))
        ]

    def pool(self, columns, mode="unspecified"):
        call = CallOptions(mode, dtype=self.sources[0].math_type, concatenate=self.concatenate)
        return [output.values for output in self.executor.pool(self.lookups(columns), call)]

    def check(self, columns):
        self.executor.check(self.lookups(columns), CallOptions())

    def rewrite(self, columns, table):
        source = self.sources[table]
        rewrite = Rewrite(source.options.max_norm, [source.values], False)
        self.sources[table] = dataclasses.replace(source, rewrite=rewrite)
        assert self.executor.rewrite_rows(self.lookups(columns), [self.sources[table]])


def columns_of(*inputs):
    tensors = [one if isinstance(one, IdTensor) else IdTensor(one) for one in inputs]
    return [
        (one, column)
        for one in tensors
        for column in (range(one.joined_features) if one.joined_features else [None])
    ]


def joined(ids, weights=None):
    return IdTensor(ids, weights, joined_features=3)


@covering(
    form=FORMS,
    combiner=POOLING,
    dtype=FLOAT_TYPES,
    ids=["int32", "int64"],
    weights=[None, "float32", "float64"],
    options=[
        {},
        {"max_norm": 1.0},
        {"scale_grad_by_freq": True, "sparse": False, "padding_idx": 3},
    ],
)
def test_each_form_gives_the_bits_of_embedding_bag(form, combiner, dtype, ids, weights, options):
    table, batch = random_table(dtype=dtype), random_batch(form, ids=ids, weights=weights)
    direct, given = Direct([table], (0, combiner), **options), batch.arguments()
    watched = [*direct.tables, *([values_of(given["weights"])] if weights else [])]
    upstream = tf.constant(batch.upstream(table, combiner))
    results = []
    for lookup in (
        lambda: tf.cast(direct(IdTensor(**given, **batch.options))[0], dtype),
        lambda: embedding_bag(
            *direct.tables, **given, **batch.options, combiner=combiner, **options
        ),
    ):
        with tf.GradientTape() as tape:
            tape.watch(watched)
            output = lookup()
        gradients = tape.gradient(output, watched, tf.reshape(upstream, output.shape))
        assert isinstance(gradients[0], tf.IndexedSlices) == options.get("sparse", True)
        results.append([output, *map(dense, gradients)])
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)


def random_joined(form, examples=5, seed=0):
    """Ids and weights of three features, with a function that takes a feature from either."""
    rng = np.random.default_rng(seed)
    if form.startswith("dense"):
        shape = (examples, 3, 4) if form == "dense_bags" else (examples, 3)
        ids, weights = rng.integers(11, size=shape), rng.uniform(0.5, 2, shape)
        return tf.constant(ids, tf.int32), tf.constant(weights, tf.float32), lambda x, f: x[:, f]
    dtype = "int32" if form == "ragged_int32" else "int64"
    batch = random_batch(lengths=rng.poisson(2, 3 * examples), ids=dtype, weights="float32")
    outer = tf.range(examples + 1, dtype=dtype) * 3
    ids, weights = (
        tf.RaggedTensor.from_row_splits(batch.arguments()[name], outer)
        for name in ("ids", "weights")
    )
    return ids, weights, lambda x, f: tf.gather(x.values, tf.range(examples) * 3 + f)


@covering(
    form=["ragged", "ragged_int32", "dense", "dense_bags"],
    concatenate=[False, True],
    examples=[0, 5, 6_000],
    run=[eagerly, with_unknown_shapes],
)
def test_a_joined_batch_gives_what_its_features_give(form, concatenate, examples, run):
    tables = [random_table(width=5), random_table(width=16, seed=1)]
    features = [(0, "max"), (1, "sum"), (0, "sqrtn")]
    direct = Direct(tables, *features, concatenate=concatenate)
    ids, weights, column = random_joined(form, examples)
    upstream = tf.constant(random_table(examples + 1, 26)[1:])

    def separately(ids, weights):
        return [
            embedding_bag(direct.tables[t], column(ids, f), column(weights, f), combiner=combiner)
            for f, (t, combiner) in enumerate(features)
        ]

    def results(lookup, ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(values_of(weights))
            output = tf.concat(lookup(ids, weights), 1)
        return output, *tape.gradient(output, [*direct.tables, values_of(weights)], upstream)

    actual = run(lambda *x: results(lambda *x: direct(joined(*x)), *x))(ids, weights)
    expected = results(separately, ids, weights)
    assert_same_bits(actual[0], expected[0])
    assert_same_bits(dense(actual[2]), dense(expected[2]))
    assert len(set(actual[1].indices.numpy())) == len(actual[1].indices)
    assert_close(dense(actual[1]), dense(expected[1]))
    assert_equal(actual[3], dense(expected[3]))


def test_some_columns_of_a_joined_batch_mix_with_other_inputs():
    batch = joined(ragged([[[0], [99], [1, 2]], [[], [99], [3]]]))
    direct = Direct([E], *[(0, "sum")] * 3, concatenate=True)
    inputs = [(batch, 2), (IdTensor(tf.constant([4, 5])), None), (batch, 0)]
    (output,) = direct.pool(inputs)
    assert_equal(output, [[8, 10, 9, 10, 1, 2], [7, 8, 11, 12, 0, 0]])


def test_sparse_weights_may_come_in_another_order_than_the_ids():
    ids = tf.SparseTensor([[1, 0], [0, 2], [0, 0]], [3, 1, 0], [2, 3])
    weights = tf.SparseTensor([[0, 2], [0, 0], [1, 0]], [10.0, 1.0, 2.0], [2, 3])
    with tf.GradientTape() as tape:
        tape.watch(weights.values)
        (output,) = Direct([E])(IdTensor(ids, weights))
    assert_equal(output, [[31, 42], [14, 16]])
    assert_equal(tape.gradient(output, weights.values), [7, 3, 15])


@pytest.mark.parametrize(
    "ids",
    [
        ragged([[0, 1, 99], [2]]),
        tf.constant([[0, 1, 99], [tf_embag.NO_ID, 2, 3]]),
        tf.SparseTensor([[0, 5], [0, 0], [0, 3], [1, 4]], [99, 0, 1, 2], [2, 6]),
        IdTensor(ragged([[[0, 1, 99]], [[2]]]), joined_features=1),
    ],
    ids=["ragged", "dense", "sparse", "joined"],
)
def test_max_length_keeps_the_first_places_and_checks_no_others(ids):
    assert_equal(Direct([E], (0, "mean"), max_length=2)(ids)[0], [[2, 3], [5, 6]])


def test_outputs_have_the_static_shapes_of_their_features():
    specs = [
        tf.TensorSpec([4, None, 3], tf.int32),
        tf.SparseTensorSpec([None, 7, None], tf.int64),
        tf.RaggedTensorSpec([4, None], tf.int64),
    ]
    function = in_graph(Direct([E], *[(0, "sum")] * 3).__call__).get_concrete_function(*specs)
    assert function.output_shapes == [[4, None, 2], [None, 7, 2], [4, 2]]


def sparse(indices, values, shape):
    return tf.SparseTensor(tf.constant(indices, tf.int64), values, shape)


def unchecked(values, splits):
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


BAD = {
    "an id": {"ids": ragged([[1], [], [2, 6]])},
    "a sparse id": {"ids": sparse([[1, 0], [0, 0]], [6, 1], [2, 1])},
    "splits": {"ids": unchecked([1, 2], [0, 3, 2])},
    "offsets": {"ids": tf.constant([1, 2]), "offsets": tf.constant([1])},
    "an index": {"ids": sparse([[0, 0], [0, 3]], [1, 1], [2, 3])},
    "too many bags": {"ids": sparse([[0, 0, 0]], [1], [2**40, 2**40, 1])},
    "ragged weights": {"ids": ragged([[1], [2]]), "weights": ragged([[], [1, 2]], "float32")},
    "sparse weights": {
        "ids": sparse([[0, 0]], [1], [2, 3]),
        "weights": sparse([[0, 1]], [1.0], [2, 3]),
    },
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_data_gets_the_words_of_embedding_bag(fault):
    with pytest.raises(BAD_DATA) as expected:
        embedding_bag(E, **BAD[fault])
    words = expected.value.message.split("}} ")[-1].split(" [Op:")[0].replace("'ids'", "'a'")
    direct, inputs = Direct([E], max_norm=1.0), columns_of(IdTensor(**BAD[fault]))
    for call in (
        lambda: direct.pool(inputs),
        lambda: direct.check(inputs),
        in_graph(lambda: direct.check(inputs)),
        lambda: direct.rewrite(inputs, 0),
    ):
        with pytest.raises(BAD_DATA) as raised:
            call()
        assert words in raised.value.message
    assert_same_bits(direct.tables[0], E)


@pytest.mark.parametrize(
    ("given", "facts"),
    [
        ([joined(ragged([[[1], [2, 3], []], [[], [4, 6], []]]))], ["'b'", "position 3 (bag 1)"]),
        ([joined(ragged([[[1], [2]], [[], [4], [], []]]))], ["Example 0", "2 bags", "3 features"]),
        ([joined(unchecked(unchecked([1, 2], [0, 1, 0, 2]), [0, 3]))], ["'b'", "offset 0"]),
        ([joined(tf.zeros([2, 4], tf.int32))], ["[batch, 3]", "[2 4]"]),
        ([joined(tf.zeros([2, 3], tf.int32), tf.ones([3, 2]))], ["weights", "'a'"]),
        ([tf.constant([1]), tf.constant([1]), tf.constant([1, 2])], ["'c'", "2 bags"]),
        ([sparse([[0, 0]], [1], [2**30, 1])] * 3, ["smaller batches"]),
    ],
)
def test_a_batch_that_does_not_fit_its_features_is_refused(given, facts):
    with pytest.raises(BAD_DATA) as raised:
        Direct([E], *[(0, "sum")] * 3, concatenate=True)(*given)
    assert_names(raised, *facts)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("run", [eagerly, in_graph])
def test_clip_rows_rewrites_the_used_rows_of_the_chosen_tables(run, dtype):
    table = np.array([[3, 4], [0.5, 0], [6, 8], [-9, 12]], tf.as_dtype(dtype).as_numpy_dtype)
    direct = Direct([table, table], (0, "sum"), (1, "sum"), max_norm=2.5, padding_idx=2)
    earlier = direct.tables[1].read_value()
    ids = tf.constant([[3, 1], [3, 2]])

    def clip_and_read():
        direct.rewrite(columns_of(ids, ids), 1)
        return direct.tables[1].read_value()

    assert_close(run(clip_and_read)(), [[3, 4], [0.5, 0], [6, 8], [-1.5, 2]])
    assert_same_bits(direct.tables[0], table)
    assert_same_bits(earlier, table)


def test_clip_rows_of_a_shard_leaves_negative_ids_out():
    shard, source = tf.Variable(E[1:3]), Source.of("table", E, Options(max_norm=1, padding_idx=0))
    source = dataclasses.replace(source, rewrite=Rewrite(1.0, [], False))
    Native(shard.device, "float32").rewrite_ids(source, shard, tf.constant([-1, 0]))
    assert_close(shard, [[0.6, 0.8], E[2]])


def test_zeros_carry_the_gradient():
    direct = Direct([E], (0, "max"), (0, "mean"), concatenate=True)
    with tf.GradientTape() as tape:
        ids = tf.constant([[0, 1]])
        (output,) = direct.pool(columns_of(ids, ids), "backward_pass_only")
    assert_equal(output, [[0, 0, 0, 0]])
    assert_equal(dense(tape.gradient(output, direct.tables[0]))[:, 0], [0.5, 1.5, 0, 0, 0, 0])


def test_a_frozen_table_gets_no_gradient():
    direct = Direct([E, E], (0, "sum"), (1, "sum"))
    direct.sources[0] = dataclasses.replace(direct.sources[0], frozen=True)
    with tf.GradientTape() as tape:
        tape.watch(direct.tables)
        outputs = direct(tf.constant([1]), tf.constant([1]))
    assert [one is None for one in tape.gradient(outputs, direct.tables)] == [True, False]


def training_step(direct, optimizer, change=lambda gradient: gradient):
    optimizer.build(direct.tables)

    def step(make_inputs, upstreams):
        with tf.GradientTape() as tape:
            outputs = direct(*make_inputs())
        gradients = tape.gradient(outputs, direct.tables, upstreams)
        optimizer.apply(list(map(change, gradients)), direct.tables)

    return step


@covering(rule=["adagrad", "rowwise", "adam"], dtype=FLOAT_TYPES, concatenate=[False, True])
def test_the_fused_update_gives_the_bits_of_the_eager_one(rule, dtype, concatenate):
    tables = [random_table(width=5, dtype=dtype), random_table(width=16, dtype=dtype, seed=1)]
    batch = joined(*random_joined("ragged", 40)[:2])
    upstream = tf.cast(random_table(40, 26), "float64" if dtype == "float64" else "float32")
    upstreams = [upstream] if concatenate else tf.split(upstream, [5, 16, 5], 1)
    results = []
    for run in (eagerly, in_graph):
        direct = Direct(tables, (0, "max"), (1, "sum"), (0, "mean"), concatenate=concatenate)
        optimizer = row_optimizer(rule)
        step = training_step(direct, optimizer)
        run(lambda step=step: step(lambda: [batch], upstreams))()
        results.append([*direct.tables, *slots_of(optimizer)])
    assert not np.array_equal(results[0][0], tables[0])
    for eager, fused in zip(*results, strict=True):
        assert_same_bits(eager.numpy(), fused.numpy())


def test_each_gradient_goes_to_the_variable_that_it_is_paired_with():
    direct = Direct([E, E, np.vstack([E, E])], (0, "sum"), (1, "sum"), (2, "sum"))
    optimizer = tf_embag.optimizers.SGD(1.0)
    optimizer.build(direct.tables)

    @in_graph
    def step():
        with tf.GradientTape() as tape:
            outputs = direct(*map(tf.constant, [[1], [2], [3]]))
        a, b, c = tape.gradient(outputs, direct.tables)
        optimizer.apply([b, tf.IndexedSlices(a.values, c.indices), a], direct.tables)

    step()
    assert_equal([(E - table[:6])[:, 0] for table in direct.tables], np.eye(6)[[2, 3, 1]])


def step_ops(count, form, concatenate):
    direct = Direct([E] * count, *((t, "mean") for t in range(count)), concatenate=concatenate)
    step = training_step(direct, tf_embag.optimizers.Adagrad())
    specs = {
        "dense": [tf.TensorSpec([None, 3], tf.int64)] * count,
        "ragged": [tf.RaggedTensorSpec([None, None], tf.int64)] * count,
        "sparse": [tf.SparseTensorSpec([None, None], tf.int64)] * count,
        "joined": [tf.RaggedTensorSpec([None, count, None], tf.int64, 2)],
    }[form]
    upstreams = [tf.TensorSpec([None, None])] * (1 if concatenate else count)
    features = count if form == "joined" else None
    traced = in_graph(
        lambda ids, upstreams: step(
            lambda: [IdTensor(one, joined_features=features) for one in ids], upstreams
        )
    )
    graph = traced.get_concrete_function(specs, upstreams).graph
    return [op for op in op_types(graph.as_graph_def()) if op not in ("Placeholder", "Const")]


@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize("form", ["dense", "ragged", "sparse", "joined"])
def test_a_step_grows_by_at_most_one_op_for_a_feature(form, concatenate):
    few, many = (step_ops(count, form, concatenate) for count in (2, 6))
    assert len(many) - len(few) <= (0 if concatenate else 4)
    assert many.count("EmbagDirectUpdate") == 1
    assert "EmbagUpdate" not in many
