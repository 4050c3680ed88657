"""Runs a model's train, test or predict step on one device."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_embag.training import inputs
from tf_embag.training.batches import Batch, Batches


class Steps:
    """What a model has as its `train_function` or `test_function`.

    Args:
        step: The model's step, from a batch to its logs or outputs.
        keras_function: What Keras made of the step. It serves wherever it is as fast.
    """

    def __init__(self, model: keras.Model, step: Callable[[Any], Any], keras_function: Any) -> None:
        self.model, self.step, self.keras_function = model, step, keras_function
        self._graphs: list[tuple[Any, Any]] = []

    def __call__(self, batches: Any) -> Any:
        if not isinstance(batches, Batches):
            return self.keras_function(batches)
        if self.model.steps_per_execution > 1:
            return self.keras_function(batches.iterator)
        return self.run(next(batches))

    def run(self, batch: Batch) -> Any:
        graph = None if self._is_eager() else self._graph_for(batch)
        return self.run_by_keras(batch.unpack()) if graph is None else graph(batch.packed)

    def run_by_keras(self, data: Any) -> Any:
        return self.keras_function(itertools.repeat(data, 1))

    def _is_eager(self) -> bool:
        return self.model.run_eagerly or tf.config.functions_run_eagerly()

    def _graph_for(self, batch: Batch) -> Any:
        for place, (spec, graph) in enumerate(self._graphs):
            if spec is batch.spec:
                return graph
            if spec == batch.spec:
                self._graphs[place] = batch.spec, graph  # comparing is slow, so do it once
                return graph
        self._graphs.append((batch.spec, self._trace(batch)))
        return self._graphs[-1][1]

    def _trace(self, batch: Batch) -> Any:
        """The step's graph, or None if it needs sizes that only the batch itself can tell."""
        if not all(map(_has_known_shape, tf.nest.flatten(batch.spec))):
            return None
        spec, device, step = batch.spec, batch.packed.device, self.step
        if self.model.jit_compile:
            step = tf.function(step, jit_compile=True, autograph=False)

        @tf.autograph.experimental.do_not_convert
        def on_packed(packed: tf.Tensor) -> Any:
            with tf.device(device):
                data = Batch(packed, spec).unpack()
            if self.model.jit_compile:
                data = inputs.checked_ahead(self.model, data)
            return step(data)

        try:
            return tf.function(on_packed).get_concrete_function(tf.TensorSpec([], tf.variant))
        except (TypeError, ValueError):
            return None  # Keras traces with the batch's own size, and raises any other error again


class Predictions(Steps):
    """What a model has as its `predict_function`."""

    def __call__(self, batches: list[Any]) -> Any:
        if not isinstance(batches[0], Batch):
            return self.keras_function(batches)
        return concatenate([self.run(batch) for batch in batches])

    def run_by_keras(self, data: Any) -> Any:
        return self.keras_function([data])


def concatenate(outputs: list[Any]) -> Any:
    """The outputs of several batches, as those of one."""

    def join(*parts: Any) -> Any:
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        return tf.stack(parts) if parts[0].shape.rank == 0 else tf.concat(parts, 0)

    return outputs[0] if len(outputs) == 1 else tf.nest.map_structure(join, *outputs)


def _has_known_shape(spec: Any) -> bool:
    """Whether layers could be built from it."""
    return not isinstance(spec, tf.TensorSpec) or spec.shape[1:].is_fully_defined()
