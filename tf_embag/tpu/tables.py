"""What the two engines share: a layer's tables on the chips, looked up and trained in a step."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
    tf_gradients,
    tf_tpu,
)
from tf_embag.tables.initial_values import whole_table
from tf_embag.tables.table import Table
from tf_embag.tpu import host, translation
from tf_embag.tpu.feed import Feed, Request, first_examples

Requester = Callable[[Any], Mapping[str, Request]]  # takes one replica's part of a batch
Send = Callable[[list[tf.Tensor]], None]  # takes a gradient for each feature, and updates


@dataclass(frozen=True)
class Settings:
    """A `TPUEngine`'s settings for one layer."""

    features: dict[str, Table]
    tables: dict[str, Table]
    optimizers: dict[str, keras.optimizers.Optimizer]  # of the trainable tables
    batch_sizes: dict[str, int]  # by feature
    max_ids: dict[str, int | None]
    max_unique_ids: dict[str, int | None]


class EngineTables:
    """The tables of `layer`. A subclass drives one of TensorFlow's two classes."""

    def __init__(
        self, layer: keras.Layer, settings: Settings, strategy: tf.distribute.TPUStrategy
    ) -> None:
        translation.refuse(
            f"Layer '{layer.name}'",
            {
                "quantization": layer.quantized is not None,
                # Float16 comes with loss scaling, which the engine would not undo.
                f"dtype={layer.dtype_policy.name}": layer.variable_dtype != "float32"
                or layer.compute_dtype == "float16",
                "several cores for each replica": tf_tpu.cores_per_replica(strategy) > 1,
            },
        )
        self.layer, self.settings, self.strategy = layer, settings, strategy
        self.capacities = {
            name: self.capacity_for(size) for name, size in settings.batch_sizes.items()
        }
        self._last_step: Any = None
        # As attributes, for tf.train.Checkpoint to find.
        layer.tpu_embedding = self.embedding = self.create(self._feature_configs())
        # The tables are no Keras weights, so a tape would skip them without a weight to ask for.
        layer.engine_anchor = layer.add_weight(
            (), "zeros", trainable=bool(settings.optimizers), autocast=False, name="engine_anchor"
        )
        layer.engine_steps = layer.add_weight(
            (), "zeros", "int32", trainable=False, name="engine_steps"
        )
        self.write((name, whole_table(table)) for name, table in settings.tables.items())

    def capacity_for(self, batch_size: int) -> int:
        """The number of bags that the engine pools for a feature; the spare ones are empty."""
        return batch_size

    def create(self, features: list[Any]) -> Any:
        """TensorFlow's object for these `FeatureConfig`s, built."""
        raise NotImplementedError

    def run(self, feeds: list[Feed]) -> tuple[list[tf.Tensor], Send]:
        """Pools a feed for each feature, within a step."""
        raise NotImplementedError

    def read(self) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def write(self, tables: Iterable[tuple[str, np.ndarray]]) -> None:
        raise NotImplementedError

    def enqueue(self, batch: Any, requests_of: Requester, training: bool, ordinal: int) -> None:
        """Hands over a batch ahead of its step. Only V1 has a queue."""

    def take_enqueued(self, mode: str, training: bool) -> tuple[list[tf.Tensor], Any] | None:
        """As `run`, if the host has enqueued this step's batches. `Send` is None for inference."""
        return None

    def look_up(self, requests: Mapping[str, Request], mode: str, training: bool) -> dict[str, Any]:
        """Each requested feature's output. The engine trains when their gradient is taken."""
        shapes = {
            name: r.batch_shape(self.settings.batch_sizes[name]) for name, r in requests.items()
        }
        if keras_layers.in_symbolic_scope():
            return {
                name: tf.zeros([*shapes[name], request.output.shape[-1]], request.output.dtype)
                for name, request in requests.items()
            }
        self._begin_step()
        feeds: dict[str, Feed] = {}
        padded = [
            name for name, request in requests.items() if host.is_padded(request.bags.tensors())
        ]
        if (result := self.take_enqueued(mode, training)) is None:
            feeds = self._feeds_in_step(requests, padded)
            result = self.run(list(feeds.values()))
        activations, send = result
        if send is not None and self.trains(mode):
            activations = self._sending_gradients(activations, send)
        outputs = {}
        for name, rows in zip(self.settings.features, activations, strict=True):
            if name not in requests:
                continue
            rows = rows[: math.prod(shapes[name])]
            if mode == "backward_pass_only":
                rows = tf_gradients.with_gradient(tf.zeros(rows.shape), rows, lambda g: g)
            if feeds:
                rows = tf.where(feeds[name].invalid[:, None], float("nan"), rows)
            rows = tf.reshape(rows, [*shapes[name], rows.shape[1]])
            if name in padded and requests[name].output.shape[0] is None:
                rows = first_examples(rows, requests[name].bag_count())
            outputs[name] = tf.cast(rows, requests[name].output.dtype)
        return outputs

    def trains(self, mode: str) -> bool:
        return mode != "inference" and self.layer.trainable and bool(self.settings.optimizers)

    def feeds(
        self, requests: Mapping[str, Request], may_be_short: Collection[str]
    ) -> dict[str, Feed]:
        """A feed for every feature. Those that the call leaves out have empty bags."""
        feeds = {name: Feed.empty() for name in self.settings.features}
        for name, request in requests.items():
            count = math.prod(request.batch_shape(self.settings.batch_sizes[name]))
            feeds[name] = Feed.of(
                self.settings.features[name], request, count, name in may_be_short
            )
        return feeds

    def _feature_configs(self) -> list[Any]:
        def steps() -> tf.Tensor:
            return tf.convert_to_tensor(self.layer.engine_steps)

        # Tables that share an optimizer share its rate too, which V1 partitions best.
        given = {name: self.settings.optimizers.get(name) for name in self.settings.tables}
        theirs = {id(one): translation.engine_optimizer(one, steps) for one in given.values()}
        tables = {
            name: translation.table_config(table, theirs[id(given[name])])
            for name, table in self.settings.tables.items()
        }
        return [
            tf.tpu.experimental.embedding.FeatureConfig(
                tables[table.name], output_shape=[self.capacities[name]], name=name
            )
            for name, table in self.settings.features.items()
        ]

    def _begin_step(self) -> None:
        step, _ = tf_tpu.tpu_step()
        if step is None:
            raise ValueError(
                f"The tables of layer '{self.layer.name}' are on the TPU embedding engine: call it "
                "within strategy.run. To use them elsewhere, build the model there and copy them "
                "with get_tables() and set_tables()."
            )
        if step is self._last_step:
            raise ValueError(
                f"Layer '{self.layer.name}' is called twice in one step, but the TPU embedding "
                "engine takes one batch. Make the two uses features of an EmbeddingBagCollection."
            )
        self._last_step = step

    def _feeds_in_step(self, requests: Mapping[str, Request], padded: list[str]) -> dict[str, Feed]:
        if tf_tpu.tpu_step()[1] is not tf.compat.v1.get_default_graph():
            raise ValueError(
                f"Layer '{self.layer.name}' is called in a tf.function, a loop or a condition "
                "within strategy.run, from which the ids cannot reach the TPU embedding engine. "
                "Pass strategy.run a plain function, and compile with jit_compile=False."
            )
        tensors = host.unpadded({name: requests[name].bags.tensors() for name in padded})
        cut = {name: requests[name].with_tensors(*tensors[name]) for name in padded}
        feeds = self.feeds({**requests, **cut}, may_be_short=padded)
        for name, feed in feeds.items():
            host.move_to_host(name, feed)
        return feeds

    def _sending_gradients(self, activations: list[tf.Tensor], send: Send) -> list[tf.Tensor]:
        sent: list[bool] = []

        def gradient(*upstream: Any) -> tf.Tensor:
            if sent:
                raise ValueError(
                    f"The gradient of layer '{self.layer.name}' is taken twice in one step, and "
                    "the TPU embedding engine would update the tables each time. Add the losses "
                    "together, and take the gradient once."
                )
            sent.append(True)
            tables = self.settings.features.values()
            send(
                [
                    tf.ensure_shape(tf.convert_to_tensor(given), rows.shape)
                    if given is not None and table.trainable
                    else tf.zeros(rows.shape)
                    for given, rows, table in zip(upstream, activations, tables, strict=True)
                ]
            )
            self.layer.engine_steps.assign_add(1)
            return tf.zeros([])

        anchor = tf.convert_to_tensor(self.layer.engine_anchor)
        return tf_gradients.with_joint_gradient(activations, anchor, gradient)
