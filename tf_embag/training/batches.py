"""Takes batches from a dataset without unpacking them in Python.

Unpacking costs about 0.25 ms for each ragged input, and next to nothing inside a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_embag._internals import keras_trainer, tf_training
from tf_embag.training import inputs

HOST = "/device:CPU:0"


class Batch(NamedTuple):
    """An element of a dataset, still packed in the one tensor of a `tf.experimental.Optional`.

    Attributes:
        portion: `(first, ways)` if the batch is cut into `ways` parts, of which this process's
            replicas take those from `first` on. By default they share all of it.
    """

    packed: tf.Tensor
    spec: Any
    portion: tuple[int, int] | None = None

    @classmethod
    def of(cls, data: Any) -> Batch:
        """Packs a structure of tensors or arrays."""

        def convert(part: Any) -> Any:
            return part if part is None or tf.is_tensor(part) else tf.convert_to_tensor(part)

        with tf.device(HOST):
            data = tf.nest.map_structure(convert, keras.tree.lists_to_tuples(data))
            optional = tf.experimental.Optional.from_value(data)
        (packed,) = tf.nest.flatten(optional, expand_composites=True)
        return cls(packed, tf.nest.map_structure(inputs.of_any_size, optional.element_spec))

    def unpack(self) -> Any:
        optional = tf.nest.pack_sequence_as(
            tf.OptionalSpec(self.spec), [self.packed], expand_composites=True
        )
        with tf.device(HOST):
            data = optional.get_value()
        # Keras's adapters stand an empty Optional in for None.
        return tf.nest.map_structure(
            lambda part: None if isinstance(part, tf.experimental.Optional) else part, data
        )


class Batches(Iterator[Batch]):
    """One pass over a dataset."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.iterator, self.spec = iter(dataset), dataset.element_spec
        (self.handle,) = tf.nest.flatten(self.iterator, expand_composites=True)
        self._attributes = tf_training.element_attributes(self.spec)

    def __next__(self) -> Batch:
        with tf.device(self.handle.device):
            packed = tf.raw_ops.IteratorGetNextAsOptional(iterator=self.handle, **self._attributes)
            if not tf.raw_ops.OptionalHasValue(optional=packed):
                raise StopIteration
        return Batch(packed, self.spec)


def fetching(step: Callable[[tf.Tensor], Any], batches: Batches) -> Any:
    """A graph that runs `step` on the next batch of an iterator like that of `batches`.

    It takes the iterator's `handle`. At the end it raises `OutOfRangeError`, which Keras expects.
    """
    device, attributes = batches.handle.device, tf_training.element_attributes(batches.spec)

    def on_next_batch(handle: tf.Tensor) -> Any:
        with tf.device(device):
            parts = tf.raw_ops.IteratorGetNext(iterator=handle, **attributes)
            packed = tf.raw_ops.OptionalFromValue(components=parts)
        # Without a batch, not even a counter may move. TensorFlow would drop a control dependency
        # on `packed` itself, since it is an input, and then start the ops that do not read it.
        with tf.control_dependencies([tf.group(packed)]):
            return step(packed)

    function = tf.function(on_next_batch, autograph=False)
    return function.get_concrete_function(tf.TensorSpec([], tf.resource))


class BatchAdapter(keras_trainer.DataAdapter, tf.distribute.DistributedDataset):
    """Any data that Keras takes, as batches for the model's own steps.

    Keras's loop accepts an adapter as its data, and leaves a `DistributedDataset` as it is.
    """

    def __init__(self, adapter: Any) -> None:
        self._adapter, self.dataset = adapter, adapter.get_tf_dataset()

    def __iter__(self) -> Any:
        return Batches(self.dataset)

    def get_tf_dataset(self) -> BatchAdapter:
        return self

    @property
    def element_spec(self) -> Any:
        return self.dataset.element_spec

    @property
    def num_batches(self) -> int | None:
        return self._adapter.num_batches

    def on_epoch_begin(self) -> None:
        self._adapter.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._adapter.on_epoch_end()


class Spread(NamedTuple):
    """An element of a dataset that the user has distributed: a part for each replica."""

    parts: Any
    spec: Any


class SpreadAdapter(BatchAdapter):
    def __iter__(self) -> Any:
        return (Spread(parts, self.dataset.element_spec) for parts in self.dataset)

    @property
    def element_spec(self) -> Any:
        """That of one replica's part."""
        return tf.nest.map_structure(tf_training.replica_spec, self.dataset.element_spec)
