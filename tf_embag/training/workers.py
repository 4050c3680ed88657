"""What the processes of a `MultiWorkerMirroredStrategy` agree on: batches, results and files."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import keras_trainer, tf_training
from tf_embag.training.batches import HOST, Batch, BatchAdapter, Batches

_WORD = 8  # collectives take no strings, so bytes travel as int64
_teams: weakref.WeakKeyDictionary[Any, Workers] = weakref.WeakKeyDictionary()
_WRITERS = keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger, keras.callbacks.TensorBoard


def of(strategy: tf.distribute.Strategy) -> Workers | None:
    """The strategy's processes, if it has several that each run the same program."""
    replicas = strategy.num_replicas_in_sync
    if replicas == 1 or replicas == len(strategy.extended.worker_devices):
        return None
    if strategy not in _teams:
        _teams[strategy] = Workers(strategy)
    return _teams[strategy]


def writes_files(model: keras.Layer) -> bool:
    """Whether this process is the model's only one, or its chief."""
    team = of(model.distribute_strategy) if isinstance(model, keras.Model) else None
    return team is None or team.index == 0


class Workers:
    """Every worker must call the same methods in the same order. The chief's `index` is 0."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.local_replicas = len(strategy.extended.worker_devices)
        self.count = strategy.num_replicas_in_sync // self.local_replicas
        replicas = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.index = strategy.experimental_local_results(replicas)[0] // self.local_replicas

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)], autograph=False)
        def add_up(mine: tf.Tensor) -> tf.Tensor:
            copies = [mine] + [tf.zeros_like(mine)] * (self.local_replicas - 1)
            return strategy.reduce("SUM", tf_training.regroup(copies, always_wrap=True), None)

        self._add_up = add_up

    def gather_numbers(self, mine: int) -> np.ndarray:
        return self._add_up(np.where(np.arange(self.count) == self.index, mine, 0)).numpy()

    def gather_bytes(self, mine: bytes) -> list[bytes]:
        lengths = self.gather_numbers(len(mine))
        if not lengths.any():
            return [b""] * self.count
        starts = np.cumsum([0, *lengths])
        whole = np.zeros(-(-starts[-1] // _WORD) * _WORD, np.uint8)
        whole[starts[self.index] : starts[self.index + 1]] = np.frombuffer(mine, np.uint8)
        whole = self._add_up(whole.view(np.int64)).numpy().view(np.uint8)
        return [whole[starts[i] : starts[i + 1]].tobytes() for i in range(self.count)]

    def gather_tensors(self, mine: Any) -> list[Any]:
        """Every worker's tensors, which have the types of `mine`."""
        batch = Batch.of(mine)
        parts = [_received(one, batch.spec) for one in self.gather_bytes(_sent(batch))]
        return [tf.nest.pack_sequence_as(mine, tf.nest.flatten(one.unpack())) for one in parts]


class WorkerAdapter(BatchAdapter):
    """Gives all workers the same number of steps, and each example to one of them.

    The chief reads the dataset for all, since each worker would shuffle it in another order. If the
    user has sharded it, each worker reads its own.
    """

    def __init__(self, adapter: Any, team: Workers) -> None:
        super().__init__(adapter)
        self._team = team
        policy = self.dataset.options().experimental_distribute.auto_shard_policy
        is_off = policy == tf.data.experimental.AutoShardPolicy.OFF
        # The same shard on all workers is a subset of the data, such as a validation set.
        shards = team.gather_bytes(str(tf_training.shard_indices(self.dataset)).encode())
        self._is_sharded = is_off or len(set(shards)) > 1
        contents = team.gather_bytes(str(tf_training.contents(self.dataset)).encode())
        if not self._is_sharded and len(set(contents)) > 1:
            raise ValueError(
                "The workers' data starts from different files or values, so the chief cannot read "
                "it for all. Give every worker the same data, and divide it with "
                "tf_embag.dataset(..., shard=) or Dataset.shard if you like. If each dataset is a "
                "share already, set its auto_shard_policy to OFF."
            )

    def __iter__(self) -> Any:
        return self._own_batches() if self._is_sharded else self._chiefs_batches()

    @property
    def num_batches(self) -> int | None:
        return None if self._is_sharded else super().num_batches

    def _chiefs_batches(self) -> Iterator[Batch]:
        batches = Batches(self.dataset) if self._team.index == 0 else iter(())
        while (batch := self._lent(next(batches, None))) is not None:
            yield batch

    def _own_batches(self) -> Iterator[Batch]:
        batches, team, ways = Batches(self.dataset), self._team, self._team.local_replicas
        while True:
            mine = next(batches, None)
            has_one = team.gather_numbers(mine is not None)
            if not has_one.any():
                return
            # A worker that has run out takes no example of another's batch, but has its shapes.
            is_lender = team.index == has_one.argmax()
            lent = None if has_one.all() else self._lent(mine if is_lender else None)
            if mine is not None:
                yield mine._replace(portion=(0, ways))
            elif lent is not None:
                yield lent._replace(portion=(ways, ways))

    def _lent(self, mine: Batch | None) -> Batch | None:
        """The batch of the one worker that passes one."""
        content = b"".join(self._team.gather_bytes(b"" if mine is None else _sent(mine)))
        return _received(content, self.element_spec) if content and mine is None else mine


def callbacks_for(team: Workers, callbacks: Any) -> Any:
    """The same callbacks, of which only the chief's write files."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = callbacks.callbacks
    given = keras.tree.flatten(callbacks or [])
    if team.index > 0:
        given = [
            _Restoring(one) if isinstance(one, keras.callbacks.BackupAndRestore) else one
            for one in given
            if not isinstance(one, _WRITERS)
        ]
    return [*given, _SameStart(team)]


class _Restoring(keras.callbacks.Callback):
    """The half of a `BackupAndRestore` that only reads."""

    def __init__(self, backup: keras.callbacks.BackupAndRestore) -> None:
        super().__init__()
        self._backup = backup

    def on_train_begin(self, logs: Any = None) -> None:
        self._backup.set_model(self.model)
        self._backup.on_train_begin(logs)


class _SameStart(keras.callbacks.Callback):
    def __init__(self, team: Workers) -> None:
        super().__init__()
        self._team = team

    def on_train_begin(self, logs: Any = None) -> None:
        epochs = self._team.gather_numbers(keras_trainer.restored_epoch(self.model)).tolist()
        if len(set(epochs)) > 1:
            raise ValueError(
                f"The workers have restored different epochs: {epochs}. Only the chief writes "
                "backups, so give BackupAndRestore a folder that every worker can read."
            )


def _sent(batch: Batch) -> bytes:
    with tf.device(HOST):
        return tf.io.serialize_tensor(batch.packed).numpy()


def _received(content: bytes, spec: Any) -> Batch:
    with tf.device(HOST):
        return Batch(tf.io.parse_tensor(content, tf.variant), spec)
