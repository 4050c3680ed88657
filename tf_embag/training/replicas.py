"""Runs a step under a strategy: divides each batch among the replicas, and joins their results."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import keras_layers, keras_trainer, tf_gradients, tf_training
from tf_embag.training import examples, workers
from tf_embag.training.batches import Batch, Spread
from tf_embag.training.steps import Layout, Steps

# By replica context, while its step is traced: the part of the batch's examples that it has.
_shares: weakref.WeakKeyDictionary[Any, tf.Tensor] = weakref.WeakKeyDictionary()


class ReplicaSteps(Steps):
    def __init__(self, model: keras.Model, kind: str, keras_function: Any) -> None:
        super().__init__(model, kind, keras_function)
        self.strategy = model.distribute_strategy
        self.local_replicas = len(self.strategy.extended.worker_devices)
        self._on_tpu = isinstance(
            self.strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy
        )
        self._spread_graphs: list[tuple[Any, Any]] = []
        layers = keras_layers.all_layers(model)
        # The moments of an empty batch are NaN, and its gradients would carry that to every copy.
        normalizes = any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)
        # Keras leaves a loss unreduced if it knows that it is empty, as it does when eager.
        self._avoids_empty = kind != "predict" and (normalizes or self.is_eager)

    def run(self, batch: Any) -> Any:
        if isinstance(batch, Spread):
            result = self._spread_graph(batch.spec)(batch.parts)
        else:
            result = self.run_packed(batch if isinstance(batch, Batch) else Batch.of(batch))
        if self.kind == "predict" and (team := workers.of(self.strategy)):
            return examples.concatenate(team.gather_tensors(result))
        return result

    def run_packed(self, batch: Batch) -> Any:
        graph = self.on_packed(batch.spec, Layout()) if self.is_eager else self.graph_for(batch)
        return graph(*self.arguments(batch))

    @property
    def uses_xla(self) -> bool:
        return self._on_tpu or self.model.jit_compile

    def fetches_in_graph(self, spec: Any) -> bool:
        return False

    def measures(self, spec: Any) -> bool:
        return self._on_tpu or self.pads(spec)

    def compiled(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return function if self._on_tpu else super().compiled(function)

    def trace(self, function: Any, batch: Batch) -> Any:
        return function.get_concrete_function(*self.arguments(batch))

    def arguments(self, batch: Batch) -> tuple[tf.Tensor, ...]:
        team = workers.of(self.strategy)
        first = team.index * self.local_replicas if team else 0
        portion = batch.portion or (first, self.strategy.num_replicas_in_sync)
        return batch.packed, tf.constant(portion)

    def parts(self, data: Any, size: int | None, *arguments: tf.Tensor) -> list[tuple[Any, Any]]:
        if self.strategy.num_replicas_in_sync == 1 and not self._on_tpu:
            return [(data, 0)]
        (first, ways), total = tf.unstack(arguments[0], 2), examples.checked_count(data)

        def start_of(part: Any) -> tf.Tensor:
            return tf.minimum(part * (total // ways) + tf.minimum(part, total % ways), total)

        parts = []
        for replica in range(self.local_replicas):
            start, stop = start_of(first + replica), start_of(first + replica + 1)
            count = stop - start
            if self._avoids_empty:  # it repeats the first part, to no effect
                start, stop = tf.where(count > 0, start, 0), tf.where(count > 0, stop, start_of(1))
            parts.append((examples.take(data, start, stop, size), count))
        return parts

    def on_parts(self, parts: list[tuple[Any, Any]], restore: Callable[[Any], Any]) -> Any:
        return self._on_replicas(
            lambda data, count: self._on_replica(restore(data), count), tf_training.regroup(parts)
        )

    def _on_replicas(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        results = self.strategy.experimental_local_results(self.strategy.run(function, arguments))
        return examples.concatenate(list(results)) if self.kind == "predict" else results[0]

    def _on_replica(self, data: Any, count: tf.Tensor) -> Any:
        context = tf.distribute.get_replica_context()
        if self.kind == "predict" or context.num_replicas_in_sync == 1:
            return self.step(data)
        mine = tf.cast(count, tf.float32)
        share = _shares[context] = tf.math.divide_no_nan(mine, context.all_reduce("SUM", mine))
        restored = self.model.metrics_variables if self._avoids_empty else []
        before = [tf.identity(variable.value) for variable in restored]
        logs = self.step(data)
        del _shares[context]
        for variable, value in zip(restored, before, strict=True):
            variable.assign(tf.where(count > 0, variable.value, value))
        weighted = tf.nest.map_structure(
            lambda log: tf.where(count > 0, tf.cast(log, tf.float32) * share, 0.0), logs
        )
        return context.all_reduce("SUM", weighted) if weighted else weighted

    def _spread_graph(self, spec: Any) -> Callable[[Any], Any]:
        @tf.autograph.experimental.do_not_convert
        def step_on_parts(parts: Any) -> Any:
            return self._on_replicas(lambda x: self._on_replica(x, examples.count(x)), (parts,))

        if self.is_eager:
            return step_on_parts
        for known, graph in self._spread_graphs:
            if known is spec or known == spec:
                return graph
        graph = tf.function(self.compiled(step_on_parts), input_signature=[spec], autograph=False)
        self._spread_graphs.append((spec, graph))
        return graph


def weighed_by_share(model: keras.Model, loss: Any) -> Any:
    """A replica's loss, with a gradient that gives every example of the batch the same weight.

    Keras weighs all replicas alike, however many examples each has.
    """
    context = tf.distribute.get_replica_context()
    share = None if context is None else _shares.get(context)
    if share is None or not _is_in_reach(share):
        return loss
    loss = tf.where(share > 0, loss, tf.zeros_like(loss))
    if not keras_trainer.loss_is_a_mean(model):
        return loss
    factor = tf.cast(share * context.num_replicas_in_sync, loss.dtype)
    return tf_gradients.with_gradient(loss, loss, lambda gradient: gradient * factor)


def _is_in_reach(tensor: tf.Tensor) -> bool:
    """False within a user's own `tf.function`, whose trace may outlive the step's."""
    return tf.executing_eagerly() or tensor.graph is tf.compat.v1.get_default_graph()


def build(model: keras.Model, spec: Any) -> None:
    """Makes every variable of a model for batches of that type, ahead of the replicas' step."""

    def first_batch() -> None:
        data = Batch(tf.compat.v1.placeholder(tf.variant, []), spec).unpack()
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        outputs = model(x, training=False)
        if y is not None and keras_trainer.metrics_are_unbuilt(model):
            model.compute_metrics(x, y, outputs, weights)
        if y is not None and keras_trainer.loss_is_unbuilt(model):
            keras_trainer.compute_loss(model, x, y, outputs, weights)

    checks = (
        keras_trainer.is_unbuilt,
        keras_trainer.metrics_are_unbuilt,
        keras_trainer.loss_is_unbuilt,
    )
    with model.distribute_strategy.scope():
        if any(check(model) for check in checks):
            keras_trainer.compute_output_spec(first_batch)
        if model.compiled and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)


def refuse_scaled_loss(model: keras.Model) -> None:
    """A TPU's engine takes its gradients before the model's optimizer can undo the scaling."""
    optimizer = model.optimizer if model.compiled else None
    is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if not (is_dynamic or getattr(optimizer, "loss_scale_factor", None)):
        return
    for layer in keras_layers.all_layers(model):
        if hasattr(layer, "tpu_embedding"):
            raise ValueError(
                f"The model's optimizer scales the loss, so the TPU embedding engine would train "
                f"layer '{layer.name}' with scaled gradients. Compile without loss scaling."
            )
