"""What `tf.data`, `tf.distribute` and XLA keep private of batches."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import set_dynamic_dimension_size
from tensorflow.python.data.ops.shard_op import _ShardDataset
from tensorflow.python.data.util.structure import get_flat_tensor_shapes, get_flat_tensor_types
from tensorflow.python.distribute.distribute_utils import regroup
from tensorflow.python.distribute.values import PerReplicaSpec

__all__ = ["regroup", "set_dynamic_dimension_size"]


def element_attributes(spec: Any) -> dict[str, list[Any]]:
    """How the ops of `tf.data` describe an element."""
    return {
        "output_types": get_flat_tensor_types(spec),
        "output_shapes": [tf.TensorShape(shape) for shape in get_flat_tensor_shapes(spec)],
    }


def shard_indices(dataset: tf.data.Dataset) -> list[int]:
    """The `index` of each `Dataset.shard` in the pipeline."""
    own = [int(dataset._index)] if isinstance(dataset, _ShardDataset) else []
    return own + [index for source in dataset._inputs() for index in shard_indices(source)]


def replica_spec(spec: tf.TypeSpec) -> tf.TypeSpec:
    """What one replica gets of a distributed value."""
    return spec._value_specs[0] if isinstance(spec, PerReplicaSpec) else spec
