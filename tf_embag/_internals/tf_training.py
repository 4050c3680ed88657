"""What `tf.data`, `tf.distribute` and XLA keep private of batches."""

from __future__ import annotations

import zlib
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import set_dynamic_dimension_size
from tensorflow.python.data.ops.random_op import _RandomDataset
from tensorflow.python.data.ops.shard_op import _ShardDataset
from tensorflow.python.data.ops.skip_op import _SkipDataset
from tensorflow.python.data.util.structure import get_flat_tensor_shapes, get_flat_tensor_types
from tensorflow.python.distribute.distribute_utils import regroup
from tensorflow.python.distribute.values import PerReplicaSpec

from tf_embag._weak import ByIdentity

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


_contents: ByIdentity[int] = ByIdentity()
_SAMPLED = 2**16  # of a tensor's values


def note_contents(dataset: tf.data.Dataset, checksum: int) -> None:
    """For a dataset whose tensors do not show what it reads."""
    _contents[dataset] = checksum


def contents(dataset: tf.data.Dataset) -> list[Any]:
    """Checksums of the file names and values that a pipeline starts from, and of where it skips."""
    if (noted := _contents.get(dataset)) is not None:
        return [noted]
    sources = dataset._inputs()
    found = [one for source in sources for one in contents(source)]
    if isinstance(dataset, _RandomDataset) or (sources and not isinstance(dataset, _SkipDataset)):
        return found
    for held in vars(dataset).values():
        if not sources and isinstance(held, tf.data.Dataset):  # a reader's file names
            found += contents(held)
        for tensor in held if isinstance(held, list | tuple) else [held]:
            if isinstance(tensor, tf.Tensor) and tensor.dtype.is_numpy_compatible:
                sample = tf.io.serialize_tensor(tf.reshape(tensor, [-1])[:_SAMPLED])
                found.append((tensor.shape.as_list(), zlib.crc32(sample.numpy())))
    return found


def replica_spec(spec: tf.TypeSpec) -> tf.TypeSpec:
    """What one replica gets of a distributed value."""
    return spec._value_specs[0] if isinstance(spec, PerReplicaSpec) else spec
