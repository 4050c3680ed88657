"""A table's first values, which are drawn one shard at a time."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag.distribute import replicas, shards
from tf_embag.initializers import TensorBuilder
from tf_embag.initializers.sampling import CONSTANT, INDEPENDENT
from tf_embag.tables.table import Table

MAX_WHOLE_BYTES = 2**28  # of a sharded table whose initializer cannot draw a part of it
_SAMPLED_VALUES = 2**15  # they stay in the second-level cache
_FEWEST_SAMPLED_ROWS = 128


def row_initializer(
    name: str, initializer: Any, shape: tuple[int, int], dtype: str
) -> Callable[[int, int], tf.Tensor]:
    """A function of `(first_row, rows)` that draws those rows, on the current device."""

    @functools.cache
    def whole() -> np.ndarray:
        if math.prod(shape) * tf.as_dtype(dtype).size > MAX_WHOLE_BYTES:
            raise ValueError(
                f"The initializer of table '{name}' can only draw the whole table, which is "
                f"sharded and over {MAX_WHOLE_BYTES >> 20} MiB. Use a uniform, normal or constant "
                "initializer, or one that takes partition_shape= and partition_offset=."
            )
        return np.asarray(initializer(shape, dtype=dtype))

    def draw(first_row: int, rows: int) -> Any:
        part = (rows, shape[1])
        inner, seed = _inner_and_seed(initializer)
        if isinstance(inner, CONSTANT):
            value: Any = getattr(inner, "value", 0)
            if np.ndim(value) == 2 and len(value) == shape[0]:
                inner = keras.initializers.Constant(value[first_row : first_row + rows])
            return inner(part, dtype=dtype)
        if isinstance(inner, INDEPENDENT):
            # The builder draws a shard with the whole table's fans.
            builder = TensorBuilder(inner, shape) if inner is initializer else initializer
            if isinstance(seed, int):  # or all shards would be equal
                builder = builder.seed(_shard_seed(seed, first_row))
            return builder(part, dtype)
        if "partition_offset" in inspect.signature(initializer).parameters:
            offset = (first_row, 0)
            return initializer(shape, dtype=dtype, partition_shape=part, partition_offset=offset)
        return whole()[first_row : first_row + rows]

    def rows_of(first_row: int, rows: int) -> Any:
        if rows == shape[0]:
            return initializer(shape, dtype=dtype)
        return tf.convert_to_tensor(draw(first_row, rows), dtype)

    return rows_of


def zero_padding_row(table: Table, variable: Any) -> None:
    """In place, where an initializer that did it would hold the table twice."""
    if (row := table.padding_row) is None:
        return
    shard = [one for one in shards.shards_of(variable) if shards.place(one).first_row <= row][-1]
    begin = tf.constant([row - shards.place(shard).first_row], tf.int64)
    zeros = tf.zeros([1, table.output_dim], variable.dtype)
    for copy in replicas.copies_of(shard):
        # Not a scatter, after which every dense read of the variable would copy it.
        tf.raw_ops.ResourceStridedSliceAssign(
            ref=copy.handle, begin=begin, end=begin + 1, strides=tf.ones_like(begin), value=zeros
        )


def whole_table(table: Table) -> np.ndarray:
    """The float32 first values of a table that is kept in no variable of ours."""
    values = np.array(
        table.fresh_initializer()((table.input_dim, table.output_dim), dtype="float32")
    )
    if table.padding_row is not None:
        values[table.padding_row] = 0
    return values


def draw_samples(table: Table, first_shard: Any, dtype: str) -> tf.Tensor:
    """Rows drawn from the table's initializer, from which each new key picks its values.

    A Keras initializer cannot draw for a key. With a seed it would repeat itself at every step.
    """
    count = max(_SAMPLED_VALUES // table.output_dim, _FEWEST_SAMPLED_ROWS)
    initializer = table.fresh_initializer()
    is_builder = isinstance(initializer, TensorBuilder)
    config = initializer.get_config() if is_builder else {}
    inner = keras.initializers.deserialize(config["initializer"]) if is_builder else initializer
    if not isinstance(inner, INDEPENDENT):  # it may suit no other shape than the table's
        rows = tf.range(min(count, table.input_dim)) % first_shard.shape[0]
        values = tf.gather(replicas.copies_of(first_shard)[0].read_value_no_copy(), rows)
        is_packed = values.dtype == tf.uint8
        return tf.zeros([len(rows), table.output_dim], dtype) if is_packed else values
    shape, options = (count, table.output_dim), config.get("options", {})
    builder = TensorBuilder(inner, shape).gain(options.get("gain", 1)).seed(options.get("seed"))
    builder = builder.fan_in(options.get("fan_in") or table.input_dim)
    samples = builder.fan_out(options.get("fan_out"))(shape, dtype)
    if isinstance(first_shard, tf.distribute.DistributedValues):  # the first worker's go to all
        with first_shard.distribute_strategy.extended.colocate_vars_with(first_shard):
            samples = replicas.copies_of(tf.Variable(samples, trainable=False))[0].read_value()
    return samples


def _inner_and_seed(initializer: Any) -> tuple[Any, Any]:
    """The Keras initializer that does the drawing, if there is one, and the seed it is given."""
    seed = None
    if isinstance(initializer, TensorBuilder):
        config = initializer.get_config()
        if config["initializer"].get("module") != "keras.initializers":
            return None, None
        initializer = keras.initializers.deserialize(config["initializer"])
        seed = config["options"]["seed"]
    if isinstance(initializer, INDEPENDENT) and seed is None:
        seed = initializer.get_config().get("seed")
    return initializer, seed


def _shard_seed(seed: int, first_row: int) -> int:
    return int(np.random.default_rng([seed % 2**64, first_row]).integers(2**31))
