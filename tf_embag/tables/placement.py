"""Where a table lies. Every variable that holds rows is made here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_embag.distribute import replicas, shards


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...] = ()  # one for each shard; of a mirrored table, the first copy's
    served: bool = False  # sharded, or whole on a parameter server
    mirrored: bool = False  # every replica has a copy
    on_engine: bool = False  # on a TPU's embedding engine, in no variable of ours

    @classmethod
    def of(cls, variables: Sequence[Any]) -> Placement:
        return cls(
            tuple(replicas.copies_of(one)[0].device for one in variables),
            served=shards.server_of(variables[0]) is not None,
            mirrored=isinstance(variables[0], tf.distribute.DistributedValues),
        )


def create_variable(
    name: str, shape: tuple[int, int], dtype: str, draw: Callable[[int, int], tf.Tensor]
) -> Any:
    """The variable that the current strategy makes of a table: plain, mirrored or sharded.

    `draw(first_row, rows)` gives first values. A strategy calls it on each shard's server.
    """

    def initial_value(shard_info: Any = None) -> tf.Tensor:
        if shard_info is None:
            return draw(0, shape[0])
        return draw(shard_info.offset[0], shard_info.shape[0])

    # TensorFlow's flag is fixed, so only the Keras weight says whether a table is frozen.
    trainable = tf.as_dtype(dtype).is_floating
    return tf.Variable(initial_value, trainable, name=name, dtype=dtype, shape=shape)
