"""The kinds of TensorFlow variables that have no public name."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable
from tensorflow.python.ops import resource_variable_ops

__all__ = ["ShardedVariable"]


class ReportingShardedVariable(ShardedVariable):
    def on_restore(self) -> None:
        """A `tf.train.Checkpoint` has written a shard."""

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        ((key, make),) = super()._gather_saveables_for_checkpoint().items()
        return {key: lambda name=self.name: list(map(self._reporting, make(name)))}

    def _reporting(self, saveable: Any) -> Any:
        restore = saveable.restore

        def restore_and_report(*args: Any, **kwargs: Any) -> Any:
            restored = restore(*args, **kwargs)
            self.on_restore()
            return restored

        saveable.restore = restore_and_report
        return saveable


def scratch_variable(value: Any) -> tf.Variable:
    """An int64 variable that, unlike a `tf.Variable`, any trace of a function may make."""
    with tf.init_scope():
        return resource_variable_ops.ResourceVariable(value, trainable=False, dtype=tf.int64)


def unmirrored_variable(value: Any, name: str) -> tf.Variable:
    """A variable on the current device, which no strategy mirrors, splits or moves."""
    return resource_variable_ops.ResourceVariable(value, trainable=False, name=name)


def resizable_variable(value: tf.Tensor) -> tf.Variable:
    """A vector on the current device, whose length may change after a graph has captured it."""
    return resource_variable_ops.ResourceVariable(value, trainable=False, shape=[None])


def drop_rows(variable: tf.Variable) -> None:
    """Frees a variable's memory. Its shape follows, or a checkpoint of it could not be restored."""
    empty = tf.zeros([0, *variable.shape[1:]], variable.dtype)
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=empty)
    variable._shape = empty.shape
