"""What graphs of stock ops do differently on a GPU, where a copy to the host stalls the step.

TensorFlow runs most int32 ops on the host, and all the inputs of an `Assert` must be there.
"""

import tensorflow as tf

from tf_embag._graphs import is_for_serving
from tf_embag._internals import tf_functions


def is_target() -> bool:
    """Whether ops that are made now are likely to run on a GPU, one by one."""
    if tf_functions.tracing_for_xla() or is_for_serving():
        return False
    return bool(tf.config.get_visible_devices("GPU"))


def position_type() -> tf.DType:
    """The type in which to count ids and bags."""
    return tf.int64 if is_target() else tf.int32


def widened(numbers: tf.Tensor) -> tf.Tensor:
    """int32 results of a segment op, which has no int64 kernel there, in `position_type`."""
    return tf.cast(numbers, position_type())


def ones_for(numbers: tf.Tensor) -> tf.Tensor:
    """int32 ones, for numbers that are not negative. A constant would be kept on the host."""
    return tf.cast(numbers >= 0, tf.int32) if is_target() else tf.ones_like(numbers, tf.int32)


def positions_in(numbers: tf.Tensor) -> tf.Tensor:
    """0, 1, 2 and so on in int32, for a vector or a column of such numbers."""
    if is_target():
        return tf.cumsum(ones_for(numbers), exclusive=True)
    positions = tf.range(tf.size(numbers))
    return positions[:, None] if numbers.shape.rank == 2 else positions
