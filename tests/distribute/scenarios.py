"""One small training job, run on one device or under any strategy, for the tests to compare."""

import contextlib
import dataclasses
import functools

import keras
import numpy as np
import tensorflow as tf
from batches import LENGTHS, assert_close, random_batch, random_table, rows_of
from training import row_optimizer

import tf_embag
from tf_embag._internals.tf_variables import ShardedVariable
from tf_embag.distribute.shards import group_by_table
from tf_embag.tables.optimizer_state import by_position

ROWS, WIDTH = 11, 5


@dataclasses.dataclass
class Case:
    rule: str = "adagrad"
    form: str = "ragged"
    dtype: str = "float32"
    collection: bool = False
    options: dict = dataclasses.field(default_factory=dict)  # of the table
    settings: dict = dataclasses.field(default_factory=dict)  # of the optimizer

    def __str__(self):
        return "-".join([self.rule, self.form, self.dtype, *self.options, *self.settings])

    @functools.cached_property
    def steps(self):
        """Each step's two shares of the batch. One share is empty, then the other, then both."""
        shapes = [(LENGTHS, LENGTHS[::-1]), ((2, 1), ()), ((), (4, 0)), ((), ()), ((3, 2), (1, 5))]
        return [
            [self._share(lengths, 2 * step + i) for i, lengths in enumerate(pair)]
            for step, pair in enumerate(shapes)
        ]

    def _share(self, lengths, seed):
        lengths = np.array(lengths, np.int64)
        batch = random_batch(self.form, lengths=lengths, weights="float32", seed=seed)
        return {name: value for name, value in batch.arguments().items() if value is not None}


# Between them: both layers, every rule, every kind of ids, every combiner.
CASES = [
    Case("sgd", "ragged_3d", "bfloat16", options={"combiner": "sum"}),
    Case("momentum", "sparse_shuffled", options={"combiner": "max", "padding_idx": 7}),
    Case("adagrad", "ragged", collection=True, options={"max_norm": 1.0}),
    Case("rowwise", "offsets", "float16", options={"combiner": "sqrtn", "max_norm": 1.5}),
    Case("adam", "dense", settings={"gradient_accumulation_steps": 2}),
    Case("adamw", "single", options={"combiner": None}, settings={"loss_scale_factor": 8.0}),
    Case("ftrl", "sparse", options={"sparse": False}),
    Case("amsgrad", "dense_3d", settings={"use_ema": True, "ema_overwrite_frequency": 3}),
]


def split_tables(shards):
    """A partitioner that splits tables of ROWS x WIDTH or more, and no dense layer."""
    return lambda shape, dtype: [shards if shape.num_elements() >= ROWS * WIDTH else 1]


class Model(keras.Model):
    def __init__(self, case):
        super().__init__()
        start = keras.initializers.Constant(random_table(ROWS, WIDTH))
        options = {"embeddings_initializer": start, "dtype": case.dtype, **case.options}
        self.collection = case.collection
        if case.collection:
            items = tf_embag.Table("items", ROWS, WIDTH, **options)
            users = tf_embag.Table("users", ROWS, WIDTH, embeddings_initializer=start)
            self.bag = tf_embag.layers.EmbeddingBagCollection({"a": items, "b": items, "c": users})
        else:
            self.bag = tf_embag.layers.EmbeddingBag(ROWS, WIDTH, **options)
        kernel = keras.initializers.Constant(random_table(WIDTH, 1, seed=1))
        self.head = keras.layers.Dense(1, kernel_initializer=kernel)

    def build(self, shape=None):
        self.bag.build(None)
        self.head.build((None, WIDTH))

    def call(self, share, training=False):
        if self.collection:
            ids = dict.fromkeys("abc", share["ids"])
            rows = sum(self.bag(ids, {"a": share["weights"]}, training=training).values())
        else:
            rows = rows_of(self.bag(**share, training=training))
        return self.head(tf.cast(rows, tf.float32))


class Job:
    """A model and its optimizer. `scope` is where their variables are made."""

    def __init__(self, case, scope=None, optimizer=None):
        self.case = case
        with scope or contextlib.nullcontext():
            self.model = Model(case)
            self.model.build()
            self.optimizer = optimizer() if optimizer else row_optimizer(case.rule, **case.settings)
            self.optimizer.build(self.model.trainable_variables)

    def step(self, *shares):
        with tf.GradientTape() as tape:
            errors = [self.model(share, training=True) - 1 for share in shares]
            loss = sum(tf.reduce_sum(error**2) for error in errors) / 16
            scaled = self.optimizer.scale_loss(loss)
        variables = self.model.trainable_variables
        self.optimizer.apply(tape.gradient(scaled, variables), variables)
        return loss

    def train_alone(self):
        for shares in self.case.steps:
            self.step(*shares)
        return self

    def train_on_replicas(self, strategy, traced=True):
        def run(shares):
            values = strategy.experimental_distribute_values_from_function(
                lambda context: shares[context.replica_id_in_sync_group]
            )
            strategy.run(self.step, (values,))

        run = self.traced(run) if traced else run
        for shares in self.case.steps:
            run(shares)
        return self

    def train_on_servers(self, coordinator, steps):
        for shares in steps:
            coordinator.schedule(self.step_on_servers, (shares,))
        coordinator.join()

    @functools.cached_property
    def step_on_servers(self):
        strategy = self.model.distribute_strategy
        return self.traced(lambda shares: strategy.run(self.step, shares))

    def traced(self, function):
        """`function` of a step's shares, traced once for all their shapes."""
        specs = tf.nest.map_structure(_loose_spec, self.case.steps[0])
        return tf.function(function, input_signature=[specs], autograph=False)

    def state(self):
        """Every weight and slot, with a table's shards as one."""
        groups = group_by_table(self.model.variables) + by_position(self.optimizer)
        values = [[one.value for one in group] for group in groups]
        return [own[0] if len(own) == 1 else ShardedVariable(own) for own in values]

    def assert_matches(self, other):
        for mine, theirs in zip(self.state(), other.state(), strict=True):
            assert_close(mine.numpy(), theirs.numpy(), self.case.dtype)


def _loose_spec(value):
    shape = [None] * value.shape.rank
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, value.dtype, value.ragged_rank)
    spec = tf.SparseTensorSpec if isinstance(value, tf.SparseTensor) else tf.TensorSpec
    return spec(shape, value.dtype)
