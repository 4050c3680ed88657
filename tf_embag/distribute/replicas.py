"""What mirrored replicas exchange."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_functions, tf_tpu
from tf_embag.backends.choice import device_kind
from tf_embag.backends.portable.grouping import Groups


def are_several() -> bool:
    """Whether this code runs on one of several replicas that step together."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def copies_of(variable: Any) -> list[Any]:
    """This process's copies of a variable that may be mirrored."""
    mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return list(variable.values) if mirrored else [variable]


def gather(tensors: list[tf.Tensor], filler: int) -> list[tf.Tensor]:
    """Each tensor of all replicas, end to end. An empty one counts as a row of `filler`."""
    filled = [_not_empty(tensor, filler) for tensor in tensors]
    return tf.distribute.get_replica_context().all_gather(filled, 0) if filled else []


def rows_in_use(ids: tf.Tensor, rows: int) -> tf.Tensor:
    """The ids of all replicas, in any order and with any repeats. -1 stands for none."""
    if not _is_cheaper_dense(ids, rows):
        return gather([ids], -1)[0]
    uses = tf.math.unsorted_segment_sum(tf.ones_like(ids, tf.int32), tf.cast(ids, tf.int32), rows)
    used = tf.distribute.get_replica_context().all_reduce("SUM", uses) > 0
    return tf.where(used, tf.range(rows), -1)


def combine_gradients(
    gradients: list[Any], variables: list[Any], hosts: list[str | None]
) -> list[Any]:
    """Sums dense gradients over the replicas. Sparse ones stay sparse, and may repeat rows.

    A replica's own slices must have at most one that is not zero for each row. `hosts` has
    the device of each variable whose one copy serves all of a process's replicas.
    """
    strategy = tf.distribute.get_strategy()
    if not any(hosts) or len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync:
        return _exchanged(gradients, variables)
    mirrored = [i for i, host in enumerate(hosts) if host is None]
    exchanged = iter(_exchanged([gradients[i] for i in mirrored], [variables[i] for i in mirrored]))
    merge_call = tf.distribute.get_replica_context().merge_call
    return [
        next(exchanged) if host is None else merge_call(_joined_on_host, (gradient, host))
        for gradient, host in zip(gradients, hosts, strict=True)
    ]


def _joined_on_host(strategy: tf.distribute.Strategy, gradient: Any, host: str) -> Any:
    """The replicas' gradients were all made there, so nothing has to cross."""
    parts = strategy.experimental_local_results(gradient)
    with tf.device(host):
        if not isinstance(parts[0], tf.IndexedSlices):
            return tf.add_n(parts)
        values, rows = zip(*((part.values, part.indices) for part in parts), strict=True)
        return tf.IndexedSlices(tf.concat(values, 0), tf.concat(rows, 0), parts[0].dense_shape)


def _exchanged(gradients: list[Any], variables: list[Any]) -> list[Any]:
    crossing = [_densified_if_cheaper(*pair) for pair in zip(gradients, variables, strict=True)]
    slices = [g for g in crossing if isinstance(g, tf.IndexedSlices)]
    dense = [g for g in crossing if not isinstance(g, tf.IndexedSlices)]
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", dense) if dense else [])
    # Gathered, since a TPU's all_reduce would make slices dense. A slice of zeros touches no row.
    gathered = iter(gather([part for g in slices for part in (g.values, _common(g.indices))], 0))

    def combined(gradient: Any, crossed: Any) -> Any:
        if isinstance(crossed, tf.IndexedSlices):
            joined = tf.IndexedSlices(next(gathered), next(gathered), gradient.dense_shape)
            return _summed_in_order(joined, crossed) if _sums_could_differ() else joined
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(next(sums), tf.range(crossed.shape[0]), gradient.dense_shape)
        return next(sums)

    return [combined(*pair) for pair in zip(gradients, crossing, strict=True)]


def _common(rows: tf.Tensor) -> tf.Tensor:
    """The backends number rows in different types, and a GPU keeps int32 tensors on the host."""
    return rows if tf_functions.tracing_for_xla() else tf.cast(rows, tf.int64)


def _sums_could_differ() -> bool:
    """A GPU adds a row's slices in any order, which changes the rounding if there are three."""
    strategy = tf.distribute.get_strategy()
    kinds = map(device_kind, strategy.extended.worker_devices)
    return strategy.num_replicas_in_sync > 2 and "GPU" in kinds


def _summed_in_order(joined: tf.IndexedSlices, own: tf.IndexedSlices) -> tf.IndexedSlices:
    """Adds the slices of one replica after another, so that every replica gets the same bits."""
    (counts,) = gather([tf.maximum(tf.shape(own.indices, tf.int64), 1)], 0)
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    parts = replicas if tf_functions.tracing_for_xla() else counts  # XLA's are of one size
    groups = Groups.of(joined.indices, None)
    places = tf.cast(groups.group_of_id, tf.int64)[:, None]
    shape = tf.concat([tf.shape(groups.rows), tf.shape(joined.values)[1:]], 0)
    sums = tf.zeros(shape, joined.dtype)
    pieces = (tf.split(whole, parts, num=replicas) for whole in (places, joined.values))
    for own_places, values in zip(*pieces, strict=True):
        sums = tf.tensor_scatter_nd_add(sums, own_places, values)
    return tf.IndexedSlices(sums, groups.rows, joined.dense_shape)


def _densified_if_cheaper(gradient: Any, variable: Any) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows = variable.shape[0]
    if not _is_cheaper_dense(gradient.indices, rows):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)


def _is_cheaper_dense(ids: tf.Tensor, rows: int) -> bool:
    """Whether to reduce a whole table's worth in place of gathering a row for each id.

    A TPU implements all-gather as an all-reduce of replicas x ids rows, which also needs every
    replica to have the same number of ids. Other strategies trace each replica separately, so the
    replicas could make different choices; there the rows are always gathered.
    """
    if tf_tpu.tpu_step()[0] is None:
        return False
    replicas = tf.distribute.get_replica_context().num_replicas_in_sync
    return ids.shape[0] is None or replicas * ids.shape[0] >= rows


def _not_empty(tensor: tf.Tensor, filler: int) -> tf.Tensor:
    # TensorFlow's collective gather crashes the process when every replica's tensor is empty.
    if tensor.shape[0]:
        return tensor
    missing = tf.cast(tf.shape(tensor)[0] == 0, tf.int32)
    paddings = [[0, missing]] + [[0, 0]] * (tensor.shape.rank - 1)
    return tf.pad(tensor, paddings, constant_values=filler)
