"""Turns a model's train, test or predict step into graphs that take a packed batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_embag._internals import keras_trainer
from tf_embag.layers.compilation import is_uneven
from tf_embag.training import examples, inputs, memory, padding
from tf_embag.training.batches import HOST, Batch, Batches, fetching


class Layout(NamedTuple):
    """The fixed sizes that a graph is traced for."""

    examples: int | None = None  # of each replica
    capacities: tuple[int, ...] | None = None


@dataclass
class _Graphs:
    """What has been traced for batches of one type."""

    spec: Any
    measure: Any
    by_layout: dict[Layout, Any] = field(default_factory=dict)
    by_source: dict[str, Any] = field(default_factory=dict)  # by the device of an iterator
    capacities: padding.Capacities = field(default_factory=padding.Capacities)
    usual_examples: int | None = None


class Steps:
    """What a model has as its `train_function`, `test_function` or `predict_function`.

    This class serves one device. Its subclasses divide a batch, or send it elsewhere.

    Args:
        kind: `"train"`, `"test"` or `"predict"`.
        keras_function: What Keras made of the step. It serves wherever it is as fast.
    """

    def __init__(self, model: keras.Model, kind: str, keras_function: Any) -> None:
        self.model, self.kind, self.keras_function = model, kind, keras_function
        self.step = getattr(model, f"{kind}_step")
        self._graphs: list[_Graphs] = []

    def __call__(self, batches: Any) -> Any:
        """Takes what Keras gives: a list of batches to predict, or else an iterator."""
        memory.renew()
        if self.kind == "predict":
            return examples.concatenate([self.run(batch) for batch in batches])
        count = self.model.steps_per_execution
        if isinstance(batches, Batches) and self.fetches_in_graph(batches.spec):
            graph = self._fetching_graph(batches) if count == 1 else None
            return self.keras_function(batches.iterator) if graph is None else graph(batches.handle)
        logs = self.run(next(batches))
        for batch in itertools.islice(batches, count - 1):
            logs = self.run(batch)
        return logs

    def run(self, batch: Any) -> Any:
        """One step on a `Batch`, or on the tensors of a call such as `train_on_batch`."""
        if not isinstance(batch, Batch):
            if self.is_eager or not self.pads(batch):
                return self._run_by_keras(batch)
            batch = Batch.of(batch)
        graph = None if self.is_eager else self.graph_for(batch)
        return self._run_by_keras(batch.unpack()) if graph is None else graph(batch.packed)

    def wait(self) -> None:
        """Returns once every step has ended."""

    @property
    def is_eager(self) -> bool:
        return self.model.run_eagerly or tf.config.functions_run_eagerly()

    @property
    def uses_xla(self) -> bool:
        return self.model.jit_compile

    def pads(self, spec: Any) -> bool:
        return self.uses_xla and any(map(is_uneven, tf.nest.flatten(spec)))

    def fetches_in_graph(self, spec: Any) -> bool:
        """If so, Keras's own function serves for several steps at once."""
        is_looped = self.model.steps_per_execution > 1
        return not (self.is_eager or (self.uses_xla and (is_looped or self.pads(spec))))

    def arguments(self, batch: Batch) -> tuple[tf.Tensor, ...]:
        """What a graph is called with."""
        return (batch.packed,)

    def parts(self, data: Any, size: int | None, *arguments: tf.Tensor) -> list[tuple[Any, Any]]:
        """For each replica in this process, its data and its number of examples."""
        return [(data, 0)]

    def on_parts(self, parts: list[tuple[Any, Any]], restore: Callable[[Any], Any]) -> Any:
        return self.step(restore(parts[0][0]))

    def trace(self, function: Any, batch: Batch) -> Any:
        """The function's graph, or None if it needs sizes that only the batch itself can tell."""
        shapes = [x.shape for x in tf.nest.flatten(batch.spec) if isinstance(x, tf.TensorSpec)]
        is_open = not all(shape[1:].is_fully_defined() for shape in shapes if shape.rank != 0)
        if is_open and keras_trainer.is_unbuilt(self.model):
            return None
        try:
            with tf.variable_creator_scope(_with_its_value):
                return function.get_concrete_function(batch.packed)
        except (TypeError, ValueError):
            return None  # Keras traces with the batch's own sizes, and raises any other error again

    def graph_for(self, batch: Batch) -> Any:
        graphs, layout = self._graphs_of(batch.spec), Layout()
        if graphs.measure is not None:
            fewest, most, *sizes = measured = graphs.measure(*self.arguments(batch)).numpy()
            graphs.usual_examples = graphs.usual_examples or int(most)
            is_usual = 0 < fewest == most == graphs.usual_examples
            capacities = graphs.capacities.fitting(measured[2:]) if sizes else None
            layout = Layout(graphs.usual_examples if is_usual else None, capacities)
        if layout not in graphs.by_layout:
            function = tf.function(self.on_packed(batch.spec, layout), autograph=False)
            graphs.by_layout[layout] = self.trace(function, batch)
        return graphs.by_layout[layout]

    def on_packed(self, spec: Any, layout: Layout) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        def step_on_batch(packed: tf.Tensor, *arguments: tf.Tensor) -> Any:
            restore: Callable[[Any], Any] = lambda data: data  # noqa: E731
            with tf.device(HOST):
                data = Batch(packed, spec).unpack()
                if self.uses_xla:
                    data = inputs.checked_ahead(self.model, data)
                parts = self.parts(data, layout.examples, *arguments)
                if layout.capacities is not None:
                    for i, (part, count) in enumerate(parts):
                        padded, restore = padding.pad(part, layout.capacities)
                        parts[i] = padded, count
            return self.compiled(lambda given: self.on_parts(given, restore))(parts)

        return step_on_batch

    def compiled(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if not self.model.jit_compile:
            return function

        def checked(parts: Any) -> Any:
            results = function(parts)
            padding.refuse_untrusted_sizes(tf.compat.v1.get_default_graph())
            return results

        return tf.function(checked, jit_compile=True, autograph=False)

    def measures(self, spec: Any) -> bool:
        """Whether the graph to run depends on the batch's sizes."""
        return self.pads(spec)

    def _graphs_of(self, spec: Any) -> _Graphs:
        for graphs in self._graphs:
            if graphs.spec is spec or graphs.spec == spec:
                graphs.spec = spec  # comparing is slow, so do it once
                return graphs

        def measure(packed: tf.Tensor, *arguments: tf.Tensor) -> tf.Tensor:
            with tf.device(HOST):
                parts = self.parts(Batch(packed, spec).unpack(), None, *arguments)
                most = tf.reduce_max([[count, *padding.sizes(data)] for data, count in parts], 0)
                return tf.concat([[tf.reduce_min([count for _, count in parts])], most], 0)

        graph = tf.function(measure, autograph=False) if self.measures(spec) else None
        self._graphs.append(_Graphs(spec, graph))
        return self._graphs[-1]

    def _fetching_graph(self, batches: Batches) -> Any:
        known, device = self._graphs_of(batches.spec).by_source, batches.handle.device
        if device not in known:
            step = self.graph_for(Batch(tf.TensorSpec([], tf.variant), batches.spec))
            known[device] = None if step is None else fetching(step, batches)
        return known[device]

    def _run_by_keras(self, data: Any) -> Any:
        return self.keras_function([data] if self.kind == "predict" else iter([data]))


def _with_its_value(create: Callable[..., Any], **arguments: Any) -> Any:
    """TensorFlow initializes new variables when a trace ends, and so not if it fails."""
    if tf.distribute.has_strategy() or tf.is_symbolic_tensor(arguments.get("initial_value")):
        return create(**arguments)
    with tf.init_scope():
        return create(**arguments)
