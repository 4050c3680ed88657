"""The values of rows that change hands: drawing, writing and moving them."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_embag.distribute import replicas
from tf_embag.initializers import TensorBuilder
from tf_embag.initializers.sampling import INDEPENDENT
from tf_embag.tables.table import Table

_SAMPLED_VALUES = 2**15  # they stay in the second-level cache
_FEWEST_SAMPLED_ROWS = 128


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
        samples = replicas.copies_of(tf.Variable(samples, trainable=False))[0].read_value()
    return samples
