"""The health of a model's tables during `fit`."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag.distribute.rows import in_blocks
from tf_embag.keys import layout
from tf_embag.layers import inventory
from tf_embag.layers.base import BagLayer
from tf_embag.monitoring import tensorboard
from tf_embag.tables.store import Store
from tf_embag.training.workers import writes_files

_PROJECTED_ROWS = 10_000  # as many as the projector's t-SNE takes
_RATES = {"admission_rate": "admitted", "eviction_rate": "evicted", "miss_rate": "missed"}


class TableStats(keras.callbacks.Callback):
    """Adds each table's health to the logs of every epoch, under the table's name.

    For a table `items`, `items_rows_in_use` is the share of the rows that hold a key or, without
    `Keys`, that training has changed. With `keys="hash"` that is also about the share of the keys
    that collide with another. `items_mean_norm` is the mean L2 norm of those rows. A table with
    `Keys` adds `items_admission_rate`, `items_eviction_rate` and `items_miss_rate`, which are the
    epoch's counts for each step. List it before the callbacks that should see these.

    ```python
    history = model.fit(data, callbacks=[tf_embag.callbacks.TableStats("logs")])
    history.history["items_rows_in_use"]
    ```

    Args:
        log_dir: A folder for TensorBoard, which then shows these figures. When `fit` ends, its
            projector gets up to 10,000 of the rows in use of each table.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self._tables: dict[str, _Watch] = {}
        self._writer: tf.summary.SummaryWriter | None = None
        self._stepped = False

    def on_train_begin(self, logs: Any = None) -> None:
        # A subclassed model would build its tables in the first step, which also changes them.
        outside = not tf.distribute.has_strategy()
        with self.model.distribute_strategy.scope() if outside else contextlib.nullcontext():
            for layer in inventory.layers_of(self.model):
                if isinstance(layer, BagLayer):
                    layer.plan()
        self._watch_tables()
        self._stepped = False
        if self.log_dir is not None and writes_files(self.model):
            self._writer = tf.summary.create_file_writer(self.log_dir)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._stepped:  # the model may have made more layers
            self._watch_tables()
            self._stepped = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for table in self._tables.values():
            table.begin_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = [
            (n, *item) for n, table in self._tables.items() for item in table.figures().items()
        ]
        if logs is not None:
            logs.update({f"{name}_{kind}": value for name, kind, value in figures})
        if self._writer is not None:
            scalars = {f"{name}/{kind}": value for name, kind, value in figures}
            tensorboard.write_scalars(self._writer, scalars, epoch)

    def on_train_end(self, logs: Any = None) -> None:
        if self._writer is None or self.log_dir is None:
            return
        self._writer.close()
        samples = {name: table.sample() for name, table in self._tables.items()}
        drawable = {name: x for name, x in samples.items() if min(x[1].shape) > 1}
        tensorboard.write_projector(self.log_dir, drawable)

    def _watch_tables(self) -> None:
        """Tables that an earlier `fit` trained keep what it found."""
        known = {id(table.store): table for table in self._tables.values()}
        stores = inventory.stores_as_named(self.model)
        self._tables = {name: known.get(id(x)) or _Watch(x) for name, x in stores.items()}


class _Watch:
    """It compares rows with their first values, so it works whatever optimizer writes them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._first = self._scan()[0] if store.keys is None else None
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._before = {} if self.store.keys is None else self.store.keys.key_map.stats()

    def figures(self) -> dict[str, float]:
        checksums, norms = self._scan()
        rows, _ = self._in_use(checksums)
        figures = {"mean_norm": float(norms[rows].mean(dtype=np.float64)) if len(rows) else 0.0}
        if self.store.keys is None:  # nothing tells which rows of a frozen table are read
            return (
                {"rows_in_use": len(rows) / len(norms)} if self.store.trainable else {}
            ) | figures
        now = self.store.keys.key_map.stats()
        steps = max(now["steps"] - self._before["steps"], 1)
        rates = {rate: (now[count] - self._before[count]) / steps for rate, count in _RATES.items()}
        return {"rows_in_use": now["held"] / now["capacity"]} | figures | rates

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the vectors of rows from all over those in use."""
        rows, labels = self._in_use(self._scan()[0])
        chosen = np.linspace(0, len(rows) - 1, min(len(rows), _PROJECTED_ROWS)).astype(np.int64)
        return labels[chosen], self.store.read_floats(rows[chosen])

    def _in_use(self, checksums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and their keys or else their numbers."""
        if self.store.keys is not None:
            entries = self.store.keys.key_map.state().entries
            rows = np.flatnonzero(layout.have_keys(entries))
            return rows, entries[rows, 0]
        rows = np.flatnonzero((checksums != self._first) | (not self.store.trainable))
        return rows, rows

    def _scan(self) -> tuple[np.ndarray, np.ndarray]:
        """A checksum and the norm of every row."""
        table, checksums, norms = self.store.rows(), [], []
        for rows in in_blocks(None, [table]):
            values = self.store.as_floats(table.read(rows))
            bits = values.view(f"u{min(values.itemsize, 4)}")
            factors = np.random.default_rng(0).integers(2**31, size=bits.shape[1], dtype=np.uint32)
            checksums.append(np.einsum("ij,j->i", bits, 2 * factors + 1))
            values = values.astype(np.float32, copy=False)
            norms.append(np.sqrt(np.einsum("ij,ij->i", values, values)))
        return np.concatenate(checksums), np.concatenate(norms)
