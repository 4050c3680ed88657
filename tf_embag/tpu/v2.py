"""The SparseCore engine, `TPUEmbeddingV2`: row r of a table is on SparseCore r mod n."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    tf_tpu,
)
from tf_embag.tpu import translation
from tf_embag.tpu.feed import Feed
from tf_embag.tpu.tables import EngineTables, Send

_ALIGNMENT = 8  # the host pads the ids between each pair of SparseCores to a multiple of this


class V2Tables(EngineTables):
    @property
    def _per_chip(self) -> int:
        # TensorFlow assumes 4 where the chip does not say.
        return self.strategy.extended.tpu_hardware_feature.num_embedding_devices_per_chip or 4

    @property
    def _shards(self) -> int:
        return self._per_chip * self.strategy.num_replicas_in_sync

    def capacity_for(self, batch_size: int) -> int:
        return _round_up(batch_size, self._per_chip)

    def create(self, features: list[Any]) -> Any:
        ordinal = self.layer.device_ordinal
        translation.refuse(
            f"Layer '{self.layer.name}' on SparseCore",
            {
                f"device_ordinal={ordinal}": ordinal != -1,
                "a number of replicas that is not a power of two": self._shards.bit_count() != 1,
            },
        )
        self._enable_mlir_bridge()
        theirs = tf.tpu.experimental.embedding
        default = theirs.TPUEmbeddingV2.DEFAULT_MAX_IDS_PER_TABLE
        max_ids = {name: limit or default for name, limit in self.settings.max_ids.items()}
        unique = {
            name: limit or max_ids[name] for name, limit in self.settings.max_unique_ids.items()
        }
        config = theirs.SparseCoreEmbeddingConfig(
            disable_table_stacking=True,  # the limits would be a stack's, under a made-up name
            max_ids_per_chip_per_sample=self._room_for(max_ids),
            max_ids_per_table=max_ids,
            max_unique_ids_per_table=unique,
        )
        embedding = tf_tpu.TPUEmbeddingV2(features, sparse_core_embedding_config=config)
        embedding.build()
        return embedding

    def run(self, feeds: list[Feed]) -> tuple[list[tf.Tensor], Send]:
        def sparse() -> tuple[list[Any], list[Any]]:  # TensorFlow 2.17 fails on ragged weights
            ids, weights = [], []
            for feed, capacity in zip(feeds, self.capacities.values(), strict=True):
                indices = tf.cast(tf.stack([feed.bag, tf.zeros_like(feed.bag)], 1), tf.int64)
                ids.append(tf.SparseTensor(indices, feed.ids, [capacity, 1]))
                weights.append(tf.SparseTensor(indices, feed.weights, [capacity, 1]))
            return ids, weights

        activations, kept = self.embedding(*tf.compat.v1.tpu.outside_compilation(sparse))
        return list(activations), lambda gradients: self.embedding.apply_gradients(gradients, kept)

    def read(self) -> dict[str, np.ndarray]:
        return {name: self._collect(name) for name in self.settings.tables}

    def write(self, tables: Iterable[tuple[str, np.ndarray]]) -> None:
        for name, values in tables:
            self._deal(name, values)

    def _enable_mlir_bridge(self) -> None:
        """Only that bridge lowers SparseCore's copies to the chip, and it is off by default."""
        if tf_tpu.mlir_bridge_is_refused():
            raise ValueError(
                f"Layer '{self.layer.name}' is on SparseCore, which needs TensorFlow's MLIR "
                "bridge, but that has been turned off. Set TF_XLA_FLAGS="
                "--tf_mlir_enable_mlir_bridge=true before importing TensorFlow, or call "
                "tf.config.experimental.enable_mlir_bridge() before building the layer."
            )
        tf.config.experimental.enable_mlir_bridge()

    def _collect(self, table: str) -> np.ndarray:
        chips = self.embedding.embedding_tables[table].values
        dealt = np.concatenate([chip.numpy() for chip in chips])
        width, wanted = dealt.shape[1], self.settings.tables[table]
        padded = dealt.reshape(self._shards, -1, width).swapaxes(0, 1).reshape(-1, width)
        return padded[: wanted.input_dim, : wanted.output_dim]

    def _deal(self, table: str, values: np.ndarray) -> None:
        """Row r is row `r // shards` of shard `r % shards`; a chip holds its shards end to end."""
        variable = self.embedding.embedding_tables[table]
        for number, chip in enumerate(variable.values):
            cores = np.zeros(chip.shape, np.float32).reshape(self._per_chip, -1, chip.shape[1])
            for shard, core in enumerate(cores, number * self._per_chip):
                rows = values[shard :: self._shards]
                core[: len(rows), : rows.shape[1]] = rows
            chip.assign(cores.reshape(chip.shape))

    def _room_for(self, max_ids: dict[str, int]) -> int:
        """The size of a chip's buffer, in ids for each bag, that any step within `max_ids` fits.

        TensorFlow 2.17 would drop the ids that overflow it, with only a line in its log.
        """
        bags = dict.fromkeys(max_ids, 0)
        for name, table in self.settings.features.items():
            bags[table.name] += self.capacities[name]
        pairs = self._per_chip * self._shards
        needed = (pairs * _round_up(max_ids[name], _ALIGNMENT) / bags[name] for name in bags)
        return _round_up(max(needed), _ALIGNMENT)


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
