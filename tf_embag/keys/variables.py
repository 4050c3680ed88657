"""Makes the variables of an empty key map, each on the CPU beside its shard of the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import tf_placement, tf_saved_models, tf_variables
from tf_embag.distribute import replicas, shards
from tf_embag.keys import layout, map_state
from tf_embag.keys.layout import LINE_WORDS
from tf_embag.keys.settings import Keys

Named = dict[str, tf.Variable]


def create(name: str, keys: Keys, table: Sequence[Any], samples: Any) -> tuple[Named, Named]:
    """For a table's shards: the variables that lookups read, and those that only training needs.

    Every op takes a map's five variables, so an empty `waiting` stands in among the first.
    """
    all_rows = sum(shard.shape[0] for shard in table)
    blocks = map_state.waiting_blocks(keys, all_rows)
    reading: Named = {}
    training: Named = {}
    capacities = []

    def add(group: Named, part: str, value: Any) -> None:
        group[part] = tf_variables.unmirrored_variable(value, f"{name}.keys_{part}")
        tf_placement.access_in_place(group[part])
        tf_saved_models.load_on_host(group[part])

    for i, shard in enumerate(table):
        rows = shard.shape[0]
        shared = min(max(keys.oov_buckets - shards.place(shard).first_row, 0), rows)
        capacities.append(rows - shared)
        # A shard's range of blocks may begin and end within one.
        own_blocks = min(blocks * (rows - shared) // (all_rows - keys.oov_buckets) + 2, blocks)
        with tf.device(_host_of(shard)):
            add(reading, f"entries_{i}", tf.zeros([rows, 2], tf.int64))
            add(reading, f"versions_{i}", tf.zeros([rows], tf.int32))
            add(reading, f"control_{i}", layout.build_control(np.zeros(rows, np.int8), shared))
            add(reading, f"buckets_{i}", _lines(layout.bucket_count(rows)))
            add(reading, f"waiting_{i}", _lines(0))
            add(training, f"waiting_{i}", _lines(own_blocks))
            add(training, f"samples_{i}", samples)
    if len(table) > 1:
        with tf.device(_host_of(table[0])):
            add(reading, "bounds", map_state.even_bounds(capacities))
    return reading, training


def _lines(count: int) -> tf.Tensor:
    return tf.zeros([count, LINE_WORDS], tf.int32)


def _host_of(shard: Any) -> str:
    """One map there serves all the replicas of a process."""
    device = tf.DeviceSpec.from_string(replicas.copies_of(shard)[0].device)
    on_cpu = device.device_type == "CPU"
    return (device if on_cpu else device.replace(device_type="CPU", device_index=0)).to_string()
