"""Groups ids by row in stock ops."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from tf_embag import _gpu
from tf_embag._internals import tf_functions
from tf_embag._weak import ByIdentity

_below: ByIdentity[int] = ByIdentity()  # by op, the rows of the table that its output addresses


def index_type(rows: int | None, width: int | None) -> tf.DType:
    """The type for row numbers of a table: int32, which TPUs prefer, where that is safe.

    A GPU's gathers and scatters compute row x width in the type of their indices.
    """
    return tf.int32 if rows is not None and width is not None and rows * width < 2**31 else tf.int64


def safe_indices(rows: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
    """`rows` in a type with which any device can address all of `variable`."""
    fits = index_type(variable.shape[0], variable.shape[1:].num_elements()) == tf.int32
    return rows if fits else tf.cast(rows, tf.int64)


def note_in_range(ids: tf.Tensor, rows: int | None) -> None:
    """Lets the update skip checking the ids of a gradient that this graph's lookup gives."""
    if rows and tf.is_symbolic_tensor(ids):
        _below[ids.op] = rows


def are_in_range(ids: tf.Tensor, rows: int) -> bool:
    """Whether these are row numbers that `note_in_range` was given."""
    while tf.is_symbolic_tensor(ids):
        if _below.get(ids.op) == rows:
            return True
        if ids.op.type not in ("Identity", "Reshape"):
            break
        ids = ids.op.inputs[0]
    return False


@dataclass(frozen=True)
class Groups:
    """A group for each distinct id. Static shapes leave spare groups, which mirror group 0."""

    rows: tf.Tensor  # [groups]
    group_of_id: tf.Tensor  # [n]
    mirrored: tf.Tensor | None  # [groups]: the group itself, or 0 for a spare one

    @classmethod
    def of(cls, ids: tf.Tensor, table_rows: int | None) -> Groups:
        dynamic = tf.executing_eagerly() or ids.shape[0] is None
        if _gpu.is_target() or (dynamic and not tf_functions.tracing_for_xla()):
            if not dynamic:  # or shape inference would group constant ids, again and again
                ids = tf.raw_ops.PlaceholderWithDefault(input=ids, shape=ids.shape)
            # Several times faster than a sort, and XLA can still compile it if it must.
            rows, group_of_id = tf.unique(ids, _gpu.position_type())
            return cls(rows, group_of_id, None)
        count = tf.size(ids)
        groups = (
            count if table_rows is None or table_rows >= 2**31 else tf.minimum(count, table_rows)
        )
        order = tf.argsort(ids, stable=True)
        ordered = tf.gather(ids, order)
        starts = tf.cast(ordered != tf.concat([ordered[:1], ordered[:-1]], 0), tf.int32)
        group = tf.minimum(tf.cumsum(starts), groups - 1)
        mirrored = tf.where(tf.range(groups) <= tf.reduce_sum(starts), tf.range(groups), 0)
        rows = tf.gather(tf.math.unsorted_segment_min(ordered, group, groups), mirrored)
        return cls(rows, tf.math.unsorted_segment_sum(group, order, count), mirrored)

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        """From one value for each id to one for each group; spare groups get zeros."""
        return tf.math.unsorted_segment_sum(values, self.group_of_id, tf.size(self.rows))

    def first_of_each_id(self) -> tf.Tensor:
        """For each id, the position at which it first appears."""
        positions = _gpu.positions_in(self.group_of_id)
        first = tf.math.unsorted_segment_min(positions, self.group_of_id, tf.size(self.rows))
        return tf.gather(_gpu.widened(first), self.group_of_id)

    def read(self, variable: tf.Variable) -> tf.Tensor:
        """The groups' rows of this replica's copy of the variable."""
        return tf.raw_ops.ResourceGather(
            resource=variable.handle,
            indices=safe_indices(self.rows, variable),
            dtype=variable.dtype,
        )

    def write(self, variable: tf.Variable, values: tf.Tensor) -> tf.Operation | None:
        if self.mirrored is not None:  # so that writes to one row agree, in whatever order
            values = tf.gather(values, self.mirrored)
        return tf.raw_ops.ResourceScatterUpdate(
            resource=variable.handle, indices=safe_indices(self.rows, variable), updates=values
        )
