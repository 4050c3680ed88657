"""Seeded tables and batches, each batch in every id form, and their check against `reference`."""

import dataclasses
import itertools
import re

import keras
import numpy as np
import pytest
import reference
import tensorflow as tf

import tf_embag

POOLING = ["sum", "mean", "sqrtn", "max"]
COMBINERS = [*POOLING, None]
FORMS = [
    "ragged",
    "ragged_3d",
    "sparse",
    "sparse_shuffled",
    "sparse_3d",
    "dense",
    "dense_3d",
    "offsets",
    "row_splits",
    "single",
]
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
FLOAT_TYPES = list(TOLERANCE)

BAD_DATA = tf.errors.InvalidArgumentError
BAD_ARGUMENT = (ValueError, TypeError)
# A wrong shape is a ValueError where it is known while tracing.
BAD_SHAPE = (ValueError, BAD_DATA)

# Row i is [2i + 1, 2i + 2], so sums are exact and can be worked out by eye.
E = np.arange(1, 13, dtype=np.float32).reshape(6, 2)
E.flags.writeable = False
ZERO = np.zeros(2, np.float32)

# Empty bags come first, in the middle and last.
LENGTHS = (0, 3, 1, 0, 0, 7, 2, 0)


def ragged(bags, dtype="int64"):
    return tf.ragged.constant(bags, dtype)


def rounded(values, dtype):
    return np.asarray(values).astype(tf.as_dtype(dtype).as_numpy_dtype)


def random_table(rows=11, width=5, dtype="float32", seed=0):
    """Rows of many lengths, each with one largest entry even in a half type."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(rows, width)) * rng.uniform(0.2, 1.5, (rows, 1))
    table[np.arange(rows), np.abs(table).argmax(axis=1)] *= 1.25
    return rounded(table, dtype)


@dataclasses.dataclass
class Batch:
    """Bags as `reference` takes them, and the id form in which tf_embag gets them."""

    ids: np.ndarray
    splits: np.ndarray
    weights: np.ndarray | None = None
    form: str = "ragged"

    def __post_init__(self):
        if self.form == "single":
            self.splits = np.arange(len(self.ids) + 1)
        elif self.form.startswith("dense"):
            self._fill_bags_to_one_length()
        self.order = np.arange(len(self.ids))
        if self.form == "sparse_shuffled":
            np.random.default_rng(0).shuffle(self.order)

    def _fill_bags_to_one_length(self):
        lengths = np.diff(self.splits)
        held = (np.arange(lengths.max(initial=0)) < lengths[:, None]).ravel()
        ids = np.full(held.shape, reference.NO_ID, self.ids.dtype)
        ids[held] = self.ids
        if self.weights is not None:
            weights = np.full(held.shape, 7, self.weights.dtype)
            weights[held] = self.weights
            self.weights = weights
        self.ids, self.splits = ids, np.arange(len(self.splits)) * lengths.max(initial=0)

    @property
    def bags(self):
        return len(self.splits) - 1

    @property
    def options(self):
        """What `embedding_bag` or a layer must be told about this form."""
        return {"include_last_offset": True} if self.form == "row_splits" else {}

    def arguments(self):
        """Gives `ids`, `weights` and `offsets` as tensors."""
        ids = self._arrange(tf.constant(self.ids[self.order]))
        weights = None if self.weights is None else with_values(ids, self.weights[self.order])
        offsets = {"offsets": self.splits[:-1], "row_splits": self.splits}.get(self.form)
        if offsets is not None:
            offsets = tf.constant(offsets, self.ids.dtype)
        return {"ids": ids, "weights": weights, "offsets": offsets}

    def _arrange(self, values):
        lengths = np.diff(self.splits)
        outer = [self.bags]
        if self.form.endswith("3d"):
            outer = [1, self.bags] if self.bags % 2 else [2, self.bags // 2]
        if self.form.startswith("ragged"):
            splits = [self.splits]
            if self.form == "ragged_3d":
                splits.insert(0, np.array([0, self.bags // 3, self.bags // 3, self.bags]))
            splits = [tf.constant(level, self.ids.dtype) for level in splits]
            return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
        if self.form.startswith("sparse"):
            bag = np.repeat(np.arange(self.bags), lengths)
            # Gaps between a bag's entries must not matter.
            place = 2 * (np.arange(len(bag)) - self.splits[bag])
            indices = np.stack([*np.unravel_index(bag, outer), place], axis=1)
            shape = [*outer, 2 * lengths.max(initial=1)]
            return tf.SparseTensor(indices[self.order], values, shape)
        if self.form.startswith("dense"):
            return tf.reshape(values, [*outer, lengths.max(initial=0)])
        return values

    def upstream(self, table, combiner, seed=1):
        count = len(self.ids) if combiner is None else self.bags
        return rounded(
            np.random.default_rng(seed).normal(size=(count, table.shape[1])), table.dtype
        )

    def pool(self, table, **options):
        return reference.pool(table, self.ids, self.splits, self.weights, **options)

    def gradients(self, table, upstream, **options):
        return reference.gradients(table, self.ids, self.splits, self.weights, upstream, **options)


def random_batch(form="ragged", *, rows=11, lengths=LENGTHS, ids="int64", weights=None, seed=0):
    """`ids` and `weights` are type names; `weights=None` gives an unweighted batch."""
    rng = np.random.default_rng(seed)
    splits = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    values = rng.integers(rows, size=splits[-1]).astype(ids)
    if weights is not None:
        weights = rounded(rng.uniform(0.5, 2, splits[-1]), weights)
    return Batch(values, splits, weights, form)


def values_of(tensor):
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor) else tensor


def with_values(like, values):
    if isinstance(like, tf.RaggedTensor):
        return like.with_flat_values(values)
    if isinstance(like, tf.SparseTensor):
        return like.with_values(values)
    return tf.reshape(values, tf.shape(like))


def rows_of(output):
    """Any output as a matrix with a row for each bag, or for each id."""
    values = values_of(output)
    return tf.reshape(values, [-1, values.shape[-1]])


def dense(gradient):
    return tf.convert_to_tensor(gradient).numpy()


def output_and_gradients(lookup, table, arguments, upstream):
    """Gives `lookup(**arguments)` as a matrix, the table's gradient, and the weights' if any."""
    with tf.GradientTape() as tape:
        sources = [table]
        if arguments["weights"] is not None:
            sources.append(values_of(arguments["weights"]))
            tape.watch(sources[1])
        output = rows_of(lookup(**arguments))
    return output, *tape.gradient(output, sources, upstream)


def eagerly(function):
    return function


def with_unknown_shapes(function):
    """Like `tf.function`, but the trace knows only the rank of each input."""

    def loosen(value):
        shape = [None] * value.shape.rank
        if isinstance(value, tf.RaggedTensor):
            return tf.RaggedTensorSpec(
                shape, value.dtype, value.ragged_rank, value.row_splits.dtype
            )
        spec = tf.SparseTensorSpec if isinstance(value, tf.SparseTensor) else tf.TensorSpec
        return spec(shape, value.dtype)

    def call(*arguments):
        specs = tf.nest.map_structure(lambda x: None if x is None else loosen(x), arguments)
        return tf.function(function, autograph=False).get_concrete_function(*specs)(*arguments)

    return call


def under_xla(function):
    return tf.function(function, jit_compile=True, autograph=False)


def check_against_reference(table, batch, run=eagerly, upstream=None, sparse=True, **options):
    """Checks the output of `embedding_bag` and both of its gradients."""
    variable = tf.Variable(table)
    if upstream is None:
        upstream = batch.upstream(table, options.get("combiner", "mean"))

    def lookup(**arguments):
        return tf_embag.embedding_bag(
            variable, **arguments, **batch.options, **options, sparse=sparse
        )

    def step(arguments, upstream):
        return output_and_gradients(lookup, variable, arguments, upstream)

    output, to_table, *to_weights = run(step)(batch.arguments(), tf.constant(upstream))

    meaning = {name: value for name, value in options.items() if name != "out_of_range"}
    want_table, want_weights = batch.gradients(table, upstream, **meaning)
    meaning.pop("scale_grad_by_freq", None)
    assert output.dtype == to_table.dtype == variable.dtype
    assert isinstance(to_table, tf.IndexedSlices) == sparse
    assert_close(output, batch.pool(table, **meaning))
    assert_close(dense(to_table), want_table)
    if sparse:
        moved = to_table.indices.numpy()[np.any(to_table.values.numpy() != 0, axis=1)]
        assert len(moved) == len(set(moved)), "a row has two non-zero slices"
    if to_weights:
        assert to_weights[0].dtype == batch.weights.dtype
        coarser = max(table.dtype.name, batch.weights.dtype.name, key=TOLERANCE.get)
        assert_close(dense(to_weights[0]).ravel(), want_weights[batch.order], coarser)
    assert_same_bits(variable, table)


def assert_close(actual, expected, dtype=None):
    """Allows a few roundings of `dtype` (by default, of `actual`) at the size of the data."""
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    tolerance = TOLERANCE[dtype or actual.dtype.name] * size
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance)


def assert_equal(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def assert_names(raised, *facts):
    """Each fact stands whole in the error's own message, before Keras's list of arguments."""
    message = re.sub(r"\x1b\[\d+m", "", str(raised.value)).split("Arguments received by")[0]
    for fact in facts:
        assert re.search(rf"(?<![\w-]){re.escape(str(fact))}(?!\w)", message), (fact, message)


def covering(**choices):
    """Parametrizes a test with a few cases in which every two choices meet at least once."""
    rng = np.random.default_rng(0)
    sizes = [len(values) for values in choices.values()]

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    unmet = {
        ((a, i), (b, j))
        for a, b in itertools.combinations(range(len(sizes)), 2)
        for i in range(sizes[a])
        for j in range(sizes[b])
    }
    cases = []
    while unmet:
        candidates = rng.integers(sizes, size=(30, len(sizes)))
        for axis, choice in min(unmet):
            candidates[:, axis] = choice
        best = max(candidates.tolist(), key=lambda case: len(pairs(case) & unmet))
        unmet -= pairs(best)
        cases.append([values[i] for values, i in zip(choices.values(), best, strict=True)])
    # A function's text holds its address, and parallel workers must agree on the tests' names.
    return pytest.mark.parametrize(
        list(choices), cases, ids=lambda x: getattr(x, "__name__", str(x))
    )


def bag_layer(table=E, **options):
    """A trainable layer that holds `table`, in the table's own type."""
    options.setdefault("dtype", table.dtype.name)
    return tf_embag.layers.EmbeddingBag.from_pretrained(table, freeze=False, **options)


def table_gradient(lookup, table, upstream=None):
    """The dense gradient of `lookup()`, for an upstream of ones unless one is given."""
    with tf.GradientTape() as tape:
        output = rows_of(lookup())
    upstream = None if upstream is None else tf.constant(upstream, output.dtype)
    return dense(tape.gradient(output, table, upstream))


class MaskFives(keras.layers.Layer):
    """Passes ids on with a Keras mask that hides each 5."""

    def call(self, ids):
        return tf.identity(ids)

    def compute_mask(self, ids, mask=None):
        return keras.ops.not_equal(ids, 5)


def keras_input(ids, **options):
    """The `keras.Input` for batches of the form of `ids`."""
    return keras.Input(
        [None] * (ids.shape.rank - 1),
        dtype=ids.dtype.name,
        ragged=isinstance(ids, tf.RaggedTensor),
        sparse=isinstance(ids, tf.SparseTensor),
        **options,
    )


def op_types(graph_def):
    """Every op in a graph and in the functions that it calls."""
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    return [node.op for body in bodies for node in body]


def native_ops(function, *arguments):
    """The ops of our library in a new trace of `function`, but for the marks on outputs."""
    graph = tf.function(function, autograph=False).get_concrete_function(*arguments).graph
    ours = (op for op in op_types(graph.as_graph_def()) if op.startswith("Embag"))
    return [op for op in ours if op != "EmbagOutput"]


def packed_rows(layer):
    (rows,) = layer.get_tables().values()
    return rows
