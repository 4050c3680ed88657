"""Gives a compiled step its ragged and sparse tensors in a few fixed sizes.

XLA compiles for each shape. So the host lengthens whatever varies, and the step tells XLA the true
sizes, after which no op sees the filler. `TPUStrategy` does the same for a short dense batch.

Our layers ignore the filler anyway, so they read the tensors at their fixed sizes. That needs none
of XLA's dynamic sizes, and lets TPU cores exchange only the rows that they used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import tf_tpu, tf_training
from tf_embag.ids.limits import NO_ID
from tf_embag.layers.compilation import offer_fixed

# Large batches vary by a few percent. Data that outgrows that guess gets more room each time.
_HEADROOM = (1.25, 2, 4)
_SPARE = 64  # small counts vary more
# With 2.17, XLA's dynamic sizes give wrong results and crashes on a CPU. 2.22 passes the tests.
_TRUSTS_DYNAMIC_SIZES = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)


class Capacities:
    """The sets of sizes that a step has been compiled for."""

    def __init__(self) -> None:
        self._known: list[tuple[int, ...]] = []  # each holds the ones before it

    def fitting(self, sizes: np.ndarray) -> tuple[int, ...]:
        """The smallest set with room for `sizes`. A new one has room to spare for every tensor."""
        for known in self._known:
            if (sizes <= known).all():
                return known
        headroom = _HEADROOM[min(len(self._known), len(_HEADROOM) - 1)]
        last = np.array(self._known[-1] if self._known else 0)
        wanted = sizes * np.where(sizes > last, headroom, _HEADROOM[0]) + _SPARE
        self._known.append(tuple(np.maximum(wanted, last).astype(int).tolist()))
        return self._known[-1]


def sizes(data: Any) -> list[tf.Tensor]:
    """The sizes that vary between batches with the same number of examples."""
    found = []
    for x in tf.nest.flatten(data):
        if isinstance(x, tf.RaggedTensor):
            found += [tf.shape(piece)[0] for piece, varies in _ragged_pieces(x) if varies]
        elif isinstance(x, tf.SparseTensor):
            found += [tf.size(x.values), tf.shape(x)[-1] if x.shape[-1] is None else tf.constant(0)]
    return found


def pad(data: Any, capacities: Sequence[int]) -> tuple[Any, Callable[[Any], Any]]:
    """Dense tensors that stand for the batch, and the function that restores it within XLA.

    `capacities` has a number for each of the batch's `sizes`.
    """
    room = iter(capacities)
    padded, restorers = zip(*(_pad(x, room) for x in tf.nest.flatten(data)), strict=True)

    def restore(given: Any) -> Any:
        return tf.nest.pack_sequence_as(data, [f(x) for f, x in zip(restorers, given, strict=True)])

    return padded, restore


def refuse_untrusted_sizes(graph: tf.Graph) -> None:
    """Raises if a traced step computes with dynamic sizes that this TensorFlow may get wrong."""
    cuts = [op for op in graph.get_operations() if op.type == "XlaSetDynamicDimensionSize"]
    users = {user.type for op in cuts for user in op.outputs[0].consumers()}
    if users - {"Shape", "Size"} and not _TRUSTS_DYNAMIC_SIZES:
        raise ValueError(
            "With jit_compile=True under a strategy, ragged and sparse inputs must go straight to "
            "tf_embag's layers. Transform them in the dataset, or use TensorFlow 2.22 or newer."
        )


def _pad(x: Any, room: Iterator[int]) -> tuple[Any, Callable[[Any], Any]]:
    if isinstance(x, tf.RaggedTensor):
        pieces = [_filled(one, next(room)) if varies else one for one, varies in _ragged_pieces(x)]
        return tuple(pieces), lambda given: _restore_ragged(given, x.shape)
    if isinstance(x, tf.SparseTensor):
        capacity, width = next(room), next(room)
        width = x.shape[-1] or width
        # XLA would compile for each value of `dense_shape`, so a tensor's shape carries it.
        bags = tf.ensure_shape(tf.zeros(x.dense_shape[:-1], tf.int32), x.shape[:-1])
        last_bag = tf.broadcast_to(x.dense_shape[:-1] - 1, [capacity, x.shape.rank - 1])
        spare = tf.concat([last_bag, tf.range(width, width + capacity, dtype=tf.int64)[:, None]], 1)
        indices = tf.concat([x.indices, spare], 0)[:capacity]
        indices = tf.ensure_shape(indices, [capacity, x.shape.rank]), tf.size(x.values)
        pieces = [indices, _filled(x.values, capacity), bags]
        return tuple(pieces), lambda given: _restore_sparse(given, width)
    return x, lambda given: given


def _ragged_pieces(x: tf.RaggedTensor) -> list[tuple[tf.Tensor, bool]]:
    """The row splits and then the values, each with whether its length varies."""
    pieces = [*x.nested_row_splits, x.flat_values]
    return [(one, not x.shape[1 : i + 1].is_fully_defined()) for i, one in enumerate(pieces)]


def _filled(piece: tf.Tensor, capacity: int) -> tuple[tf.Tensor, tf.Tensor]:
    size = tf.shape(piece)[0]
    value = tf.constant(NO_ID, piece.dtype) if _may_be_ids(piece) else tf.zeros([], piece.dtype)
    filler = tf.fill(tf.concat([[capacity - size], tf.shape(piece)[1:]], 0), value)
    return tf.ensure_shape(tf.concat([piece, filler], 0), [capacity, *piece.shape[1:]]), size


def _may_be_ids(values: tf.Tensor) -> bool:
    return values.dtype in (tf.int32, tf.int64)


def _cut(piece: Any) -> tf.Tensor:
    if not isinstance(piece, tuple):
        return piece
    filled, size = piece
    cut = tf_training.set_dynamic_dimension_size(filled, 0, size)
    cut.set_shape([None, *filled.shape[1:]])
    return cut


def _can_stay_fixed(values: tf.Tensor, bags: Any) -> bool:
    """The filler goes to the last bag, which a TPU core's part of a short batch may not have."""
    if isinstance(bags, tuple) or values.shape.rank != 1:
        return False
    has_a_bag = bags.shape.is_fully_defined() or tf_tpu.tpu_step()[0] is None
    return has_a_bag and (_may_be_ids(values) or values.dtype.is_floating)


def _restore_ragged(pieces: Sequence[Any], shape: tf.TensorShape) -> tf.RaggedTensor:
    exact = _ragged(list(map(_cut, pieces)), shape)
    *outer, splits, values = pieces
    if isinstance(values, tuple) and _can_stay_fixed(values[0], splits):
        splits = tf.concat([splits[:-1], [values[0].shape[0]]], 0)
        offer_fixed(exact, _ragged([*outer, splits, values[0]], shape))
    return exact


def _ragged(pieces: Sequence[tf.Tensor], shape: tf.TensorShape) -> tf.RaggedTensor:
    *nested, values = pieces
    for splits, length in reversed(list(zip(nested, shape[1:], strict=False))):
        if length is None:
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        else:
            rows = (splits.shape[0] or tf.size(splits, splits.dtype)) - 1
            values = tf.RaggedTensor.from_uniform_row_length(
                values, tf.constant(length, splits.dtype), rows, validate=False
            )
    return values


def _restore_sparse(pieces: Sequence[Any], width: int) -> tf.SparseTensor:
    exact = _sparse(*map(_cut, pieces), width=width)
    (indices, _), (values, _), bags = pieces
    if _can_stay_fixed(values, bags):
        offer_fixed(exact, _sparse(indices, values, bags, width=width + values.shape[0]))
    return exact


def _sparse(*pieces: tf.Tensor, width: int) -> tf.SparseTensor:
    indices, values, bags = pieces
    shape = tf.concat([tf.cast(tf.shape(bags), tf.int64), [width]], 0)  # XLA's sizes are int32
    sparse = tf.SparseTensor(indices, values, shape)
    sparse.set_shape([*bags.shape, width])
    return sparse
