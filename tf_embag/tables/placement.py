"""Where a table lies. Every variable that holds rows is made here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_placement, tf_saved_models, tf_variables
from tf_embag.distribute import replicas, shards
from tf_embag.tables.table import Table


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...] = ()  # one for each shard; of a mirrored table, the first copy's
    served: bool = False  # sharded, or whole on a parameter server
    mirrored: bool = False  # every replica has a copy
    on_engine: bool = False  # on a TPU's embedding engine, in no variable of ours
    on_host: bool = False  # kept off the GPUs, in one copy for all of a process's replicas

    @classmethod
    def of(cls, variables: Sequence[Any], table: Table) -> Placement:
        served = shards.server_of(variables[0]) is not None
        return cls(
            tuple(replicas.copies_of(one)[0].device for one in variables),
            served=served,
            mirrored=isinstance(variables[0], tf.distribute.DistributedValues),
            on_host=table.placement == "host" and not served,
        )


def create_variable(
    table: Table,
    name: str,
    shape: tuple[int, int],
    dtype: str,
    draw: Callable[[int, int], tf.Tensor],
) -> Any:
    """The variable that the current strategy makes of a table: plain, mirrored or sharded.

    `draw(first_row, rows)` gives first values. A strategy calls it on each shard's server.
    """

    def initial_value(shard_info: Any = None) -> tf.Tensor:
        if shard_info is None:
            return draw(0, shape[0])
        return draw(shard_info.offset[0], shard_info.shape[0])

    def create() -> Any:
        # TensorFlow's flag is fixed, so only the Keras weight says whether a table is frozen.
        trainable = tf.as_dtype(dtype).is_floating
        return tf.Variable(initial_value, trainable, name=name, dtype=dtype, shape=shape)

    strategy = tf.distribute.get_strategy()
    # A parameter server is a host already.
    if table.placement == "device" or isinstance(strategy, tf.distribute.ParameterServerStrategy):
        with explaining_a_full_gpu(f"Table '{table.name}'"):
            return create()
    if isinstance(strategy, tf.distribute.TPUStrategy):
        raise ValueError(
            f"Table '{table.name}' has placement=\"host\", which a TPU cannot read. Leave "
            "placement out, and use a TPUEngine for a table that does not fit on one core."
        )
    worker = strategy.extended.worker_devices[0] if tf.distribute.has_strategy() else ""
    host = tf.DeviceSpec.from_string(worker).replace(device_type="CPU", device_index=0)
    variable = tf_placement.variable_on(host.to_string(), create)
    tf_placement.access_in_place(variable)
    tf_saved_models.load_on_host(variable)
    return variable


def create_bytes_beside(variables: Sequence[Any], name: str, width: int) -> Any:
    """A table of zero bytes with the rows and the servers of these shards, under any strategy."""
    parts = []
    for i, shard in enumerate(variables):
        with tf.device(shard.device):
            zeros = tf.zeros([shard.shape[0], width], tf.uint8)
            parts.append(tf_variables.unmirrored_variable(zeros, f"{name}/part_{i}"))
    return parts[0] if len(parts) == 1 else tf_variables.ShardedVariable(parts, name)


@contextlib.contextmanager
def explaining_a_full_gpu(what: str) -> Iterator[None]:
    """Goes around the making of a table, or of its optimizer state."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        if "device:GPU" not in error.message:
            raise
        raise tf.errors.ResourceExhaustedError(
            None,
            None,
            f'{what} does not fit on the GPU. Give the table placement="host" to keep it and its '
            f"optimizer state in the host's memory. TensorFlow reported: {error.message}",
        ) from None
