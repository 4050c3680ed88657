"""Takes batches from a dataset without unpacking them in Python.

Unpacking costs about 0.25 ms for each ragged input, and next to nothing inside a graph.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag._internals import keras_trainer


class Batch(NamedTuple):
    """An element of a dataset, still packed in the one tensor of a `tf.experimental.Optional`."""

    packed: tf.Tensor
    spec: Any

    def unpack(self) -> Any:
        optional = tf.nest.pack_sequence_as(
            tf.OptionalSpec(self.spec), [self.packed], expand_composites=True
        )
        # Keras's adapters stand an empty Optional in for None.
        return tf.nest.map_structure(
            lambda part: None if isinstance(part, tf.experimental.Optional) else part,
            optional.get_value(),
        )


class Batches(Iterator[Batch]):
    """One pass over a dataset."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.iterator, self.spec = iter(dataset), dataset.element_spec
        (self._handle,) = tf.nest.flatten(self.iterator, expand_composites=True)
        self._attributes = keras_trainer.element_attributes(self.spec)

    def __next__(self) -> Batch:
        with tf.device(self._handle.device):
            packed = tf.raw_ops.IteratorGetNextAsOptional(iterator=self._handle, **self._attributes)
            if not tf.raw_ops.OptionalHasValue(optional=packed):
                raise StopIteration
        return Batch(packed, self.spec)


class BatchAdapter(keras_trainer.DataAdapter, tf.distribute.DistributedDataset):
    """Any data that Keras takes, as `Batches`.

    Keras's loop accepts an adapter as its data, and leaves a `DistributedDataset` as it is.
    """

    def __init__(self, adapter: Any) -> None:
        self._adapter, self._dataset = adapter, adapter.get_tf_dataset()

    def __iter__(self) -> Any:
        return Batches(self._dataset)

    def get_tf_dataset(self) -> BatchAdapter:
        return self

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    @property
    def num_batches(self) -> int | None:
        return self._adapter.num_batches

    def on_epoch_begin(self) -> None:
        self._adapter.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._adapter.on_epoch_end()


def adapter_for(x: Any, y: Any = None, sample_weight: Any = None, **how: Any) -> Any:
    """The `BatchAdapter` for the arguments of `fit`, `evaluate` or `predict`."""
    if isinstance(x, BatchAdapter | tf.distribute.DistributedDataset):
        return x
    if isinstance(x, tf.data.Dataset):
        how["shuffle"] = False  # Keras would warn about its own default
    return BatchAdapter(keras_trainer.get_data_adapter(x, y, sample_weight, **how))
