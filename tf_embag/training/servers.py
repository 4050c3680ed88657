"""Runs steps under `ParameterServerStrategy`: the coordinator sends each batch to a free worker.

A worker holds no place in the data, so if it dies, another can take its batch.
"""

from __future__ import annotations

import collections
from typing import Any

import keras
import tensorflow as tf

from tf_embag.training.batches import Batch
from tf_embag.training.replicas import ReplicaSteps


class ServerSteps(ReplicaSteps):
    """Steps end later than they are asked for, so a step's logs are those of an earlier one."""

    def __init__(self, model: keras.Model, kind: str, keras_function: Any) -> None:
        super().__init__(model, kind, keras_function)
        if self.is_eager:
            raise ValueError(
                "Workers of a ParameterServerStrategy can only run graphs. Compile the model with "
                "run_eagerly=False."
            )
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)
        devices = [tf.DeviceSpec.from_string(one.name) for one in tf.config.list_logical_devices()]
        workers = len({device.task for device in devices if device.job == "worker"})
        self._most_pending = 2 * workers  # each has its next batch waiting
        self._pending: collections.deque[Any] = collections.deque()
        self._logs: dict[str, Any] | None = None

    def trace(self, function: Any, batch: Batch) -> Any:
        return function  # the coordinator traces it

    def run_packed(self, batch: Batch) -> Any:
        result = self._coordinator.schedule(self.graph_for(batch), self.arguments(batch))
        if self.kind == "predict":
            return self._value_of(result)
        self._pending.append(result)
        if self._logs is None or len(self._pending) > self._most_pending:
            self._logs = self._value_of(self._pending.popleft())
        self._logs = dict(self._logs)
        return self._logs

    def wait(self) -> None:
        """Also brings the logs that were returned last up to date."""
        logs, self._logs = self._logs, None
        while self._pending:
            (logs if logs is not None else {}).update(self._value_of(self._pending.popleft()))

    def _value_of(self, result: Any) -> Any:
        try:
            return result.get()
        except tf.errors.OpError:
            self._pending.clear()
            self._coordinator.join()  # raises the cause, which would else stop the next step
            raise
