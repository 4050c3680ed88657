"""The first embedding engine, `TPUEmbedding`: ids go to a queue on each core."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    tf_tpu,
)
from tf_embag.distribute import devices
from tf_embag.tpu import host
from tf_embag.tpu.feed import Feed
from tf_embag.tpu.tables import EngineTables, Requester, Send

# The kernel refuses "training" and "backward_pass_only", despite the op's docs.
_MODES = {True: "train", False: "inference"}
_UNEVEN = tf.RaggedTensor | tf.SparseTensor


@dataclass
class _Enqueued:
    """The batches that the host has enqueued for the next step of `graph`."""

    graph: tf.Graph
    training: bool
    cores: list[str] = field(default_factory=list)
    waiting: dict[str, list[Feed]] = field(default_factory=dict)  # by core, until each has one
    ops: list[tf.Operation] = field(default_factory=list)


class V1Tables(EngineTables):
    _enqueued: _Enqueued | None = None

    def create(self, features: list[Any]) -> Any:
        embedding = tf.tpu.experimental.embedding.TPUEmbedding(features, None)
        try:
            embedding.build()
        except RuntimeError as error:
            error.add_note("Keep all the engine's tables in one EmbeddingBagCollection.")
            raise
        return embedding

    def run(self, feeds: list[Feed]) -> tuple[list[tf.Tensor], Send]:
        if self.layer.device_ordinal != -1:
            raise ValueError(
                f"Layer '{self.layer.name}' has device_ordinal={self.layer.device_ordinal}, which "
                "is for layer.enqueue() on the host. Call layer.enqueue() before strategy.run, or "
                "use device_ordinal=-1."
            )
        self._check_own_cores()
        enqueue = self._enqueue_op(feeds, False, -1)
        host.move_to_host(self.layer.name, enqueue.inputs)
        tf_tpu.run_on_host(enqueue)
        return self._dequeue([enqueue])

    def enqueue(self, batch: Any, requests_of: Requester, training: bool, ordinal: int) -> None:
        if tf.executing_eagerly() or tf_tpu.tpu_step()[0] is not None:
            raise ValueError(
                "Call enqueue() in the tf.function that calls strategy.run, before that call."
            )
        if ordinal == -1:
            cores = self.strategy.extended.worker_devices  # by replica, as they were assigned
            parts = self.strategy.experimental_local_results(batch)
        elif any(isinstance(x, tf.distribute.DistributedValues) for x in tf.nest.flatten(batch)):
            raise ValueError(
                f"device_ordinal={ordinal} takes one replica's batch, but got per-replica values. "
                "Use device_ordinal=-1 for those."
            )
        else:
            cores, parts = [devices.core_of(self.strategy, ordinal)], [batch]
        graph = tf.compat.v1.get_default_graph()
        if self._enqueued is None or self._enqueued.graph is not graph:
            self._enqueued = _Enqueued(graph, training)
        if self._enqueued.training != training:
            raise ValueError(
                "All of a step's enqueue() calls must pass the same value of training."
            )
        for part, core in zip(parts, cores, strict=True):
            with _on_host_of(core):
                requests = requests_of(part)
                # TPUStrategy.run tells the chip the size of a dense batch, but not of another.
                dense = not any(isinstance(x, _UNEVEN) for x in tf.nest.flatten(part))
                feeds = self.feeds(requests, may_be_short=requests if dense else ())
            self._enqueued.waiting[core] = list(feeds.values())
            self._enqueued.cores.append(core)
        if len(self._enqueued.waiting) == self.strategy.num_replicas_in_sync:
            self._enqueue_together(self._enqueued)

    def take_enqueued(self, mode: str, training: bool) -> tuple[list[tf.Tensor], Any] | None:
        enqueued, self._enqueued = self._enqueued, None
        if enqueued is None or enqueued.graph is not tf_tpu.tpu_step()[1]:
            return None
        # Either mistake would leave the chips waiting for ever.
        cores = self.strategy.extended.worker_devices
        if sorted(enqueued.cores) != sorted(cores):
            raise ValueError(
                f"A step needs one batch on each of {list(cores)}, but enqueue() gave batches to "
                f"{enqueued.cores}."
            )
        contradicted = not self.trains(mode) if enqueued.training else training
        if contradicted:
            raise ValueError(
                f"The batch of layer '{self.layer.name}' was enqueued with training="
                f"{enqueued.training}. Call the layer with the same training and mode_override."
            )
        activations, send = self._dequeue(enqueued.ops)
        return activations, send if enqueued.training else None

    def read(self) -> dict[str, np.ndarray]:
        shards = tf_tpu.retrieve_shards(self.embedding)
        return {
            name: np.concatenate([s.numpy() for s in shards[name]]) for name in self.settings.tables
        }

    def write(self, tables: Iterable[tuple[str, np.ndarray]]) -> None:
        # Loading writes every table and slot, so the hosts' copies must be fresh.
        shards = tf_tpu.retrieve_shards(self.embedding)
        for name, values in tables:
            ends = np.cumsum([shard.shape[0] for shard in shards[name]])
            for shard, rows in zip(shards[name], np.split(values, ends[:-1]), strict=True):
                shard.assign(rows.astype(np.float32, copy=False))
        tf_tpu.load_shards(self.embedding)

    def _check_own_cores(self) -> None:
        """A step enqueues for the core `replica % cores of a host`, whichever the replica runs on.

        Both bridges leave that to update_tpu_embedding_ops_passes.cc.
        """
        extended = self.strategy.extended
        for replica, core in enumerate(extended.worker_devices):
            if (assumed := replica % extended.num_replicas_per_host) != _ordinal(core):
                raise ValueError(
                    f"Replica {replica} runs on {core}, but TensorFlow would enqueue its ids for "
                    f"layer '{self.layer.name}' on core {assumed}. Call layer.enqueue() before "
                    "strategy.run, or use a DeviceAssignment that takes each host's cores in order."
                )

    def _enqueue_together(self, enqueued: _Enqueued) -> None:
        """Checks every batch first: after an error, one core's queue must not be a batch ahead."""
        checked = [feed.ids for feeds in enqueued.waiting.values() for feed in feeds]
        for core, feeds in enqueued.waiting.items():
            with _on_host_of(core), tf.control_dependencies(checked):
                enqueued.ops.append(self._enqueue_op(feeds, enqueued.training, _ordinal(core)))
        enqueued.waiting.clear()

    def _enqueue_op(self, feeds: list[Feed], training: bool, ordinal: int) -> tf.Operation:
        # Not TPUEmbedding.enqueue: it refuses computed ids, and ragged ones under an assignment.
        return tf.raw_ops.EnqueueTPUEmbeddingArbitraryTensorBatch(
            sample_indices_or_row_splits=[
                tf.searchsorted(feed.bag, tf.range(capacity + 1))
                for feed, capacity in zip(feeds, self.capacities.values(), strict=True)
            ],
            embedding_indices=[feed.ids for feed in feeds],
            aggregation_weights=[feed.weights for feed in feeds],
            mode_override=tf.constant(_MODES[training]),
            device_ordinal=ordinal,
            combiners=["sum"] * len(self.settings.tables),
        )

    def _dequeue(self, enqueues: list[tf.Operation]) -> tuple[list[tf.Tensor], Send]:
        """The chips wait for ever unless a batch is for training exactly when gradients are sent.

        That is known only once the step has taken its gradient, so the mode is corrected then.
        """

        def set_mode(training: bool) -> None:
            for enqueue in enqueues:
                tf_tpu.set_string(enqueue.inputs[-1], _MODES[training])

        def send(gradients: list[tf.Tensor]) -> None:
            set_mode(True)
            self.embedding.apply_gradients(gradients)

        set_mode(False)
        return list(self.embedding.dequeue()), send


def _ordinal(core: str) -> int:
    return tf.DeviceSpec.from_string(core).device_index


def _on_host_of(core: str) -> Any:
    spec = tf.DeviceSpec.from_string(core)
    return tf.device(spec.replace(device_type="CPU", device_index=0).to_string())
