"""What both bag layers are: named features that read named tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_embag.backends import Feature
from tf_embag.devices import check_ordinal
from tf_embag.forms import to_bags
from tf_embag.layers.stored_table import StoredTable
from tf_embag.options import check_choice, check_mode
from tf_embag.pooling import pool
from tf_embag.quantization import PACKED_TYPES
from tf_embag.table import Table


class _Tables:
    """The layer's tables, in an object that Keras does not wrap, copy or search."""

    def __init__(self, of_feature: Mapping[str, Table]) -> None:
        self.of_feature = dict(of_feature)
        self.by_name: dict[str, Table] = {}
        self.stored: dict[str, StoredTable] = {}
        for table in self.of_feature.values():
            first = self.by_name.setdefault(table.name, table)
            if first is not table and first.get_config() != table.get_config():
                raise ValueError(f"Two different tables are named '{table.name}': rename one.")


class BagLayer(keras.Layer):
    """The base of `EmbeddingBag` and `EmbeddingBagCollection`."""

    def __init__(
        self,
        features: Mapping[str, Table],
        *,
        mode_override: str = "unspecified",
        device_ordinal: int = -1,
        engine: Any = None,
        quantized: str | None = None,
        **kwargs: Any,
    ) -> None:
        # Autocasting would round float ids, and weights that are summed in float32.
        super().__init__(**kwargs | {"autocast": False})
        check_choice("quantized", quantized, (*PACKED_TYPES, None))
        self._tables = _Tables(features)
        self.mode_override = check_mode(mode_override)
        self.device_ordinal = check_ordinal(device_ordinal)
        self.engine = (
            keras.saving.deserialize_keras_object(engine) if isinstance(engine, dict) else engine
        )
        self.quantized = quantized
        self.supports_masking = True

    def build(self, input_shape: Any = None) -> None:
        with tf.init_scope():
            for name, table in self._tables.by_name.items():
                if name not in self._tables.stored:
                    stored = StoredTable(self, table, self._weight_name(name), self.quantized)
                    self._tables.stored[name] = stored

    def quantize(
        self, mode: str | None = None, type_check: bool = True, config: Any = None
    ) -> None:
        """Packs the tables to `"int8"` or `"int4"`, freezes them, and frees the float ones.

        `model.quantize(mode)` calls it. A table with NaN or infinity is refused, and then no
        table of the layer changes. Functions that were traced before must be traced again.
        """
        mode = mode or getattr(config, "mode", None)
        if mode not in PACKED_TYPES:
            # Keras hands a config to the layers of a model, and skips those that lack the mode.
            error = ValueError if config is None else NotImplementedError
            raise error(f"Layer '{self.name}' quantizes to 'int8' or 'int4'; got {mode!r}.")
        if self.quantized is not None:
            error = ValueError if config is None else NotImplementedError
            raise error(f"Layer '{self.name}' is already quantized, to {self.quantized}.")
        stored = self._stored().values()
        for table, packed in [(table, table.pack(mode)) for table in stored]:
            table.become(self, mode, packed)
        self.quantized = mode

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "mode_override": self.mode_override,
            "device_ordinal": self.device_ordinal,
            "engine": keras.saving.serialize_keras_object(self.engine),
            "quantized": self.quantized,
        }

    def save_own_variables(self, store: Any) -> None:
        # By table, where Keras's order would depend on which tables are trainable.
        for position, table in enumerate(self._tables.stored.values()):
            table.save(store, str(position))

    def load_own_variables(self, store: Any) -> None:
        saved = len(store.keys())
        tables = self._stored() if saved else self._tables.stored
        if saved != len(tables):
            raise ValueError(f"Layer '{self.name}' has {len(tables)} tables; the file has {saved}.")
        for position, table in enumerate(tables.values()):
            table.load(store, str(position))

    def _weight_name(self, table_name: str) -> str:
        return table_name

    def _stored(self) -> dict[str, StoredTable]:
        if not self.built:
            self.build(None)
        return self._tables.stored

    def _look_up(
        self,
        ids: Mapping[str, Any],
        weights: Mapping[str, Any],
        offsets: Mapping[str, Any],
        masks: Mapping[str, Any],
        training: bool | None,
        mode_override: str,
    ) -> dict[str, Any]:
        mode = check_mode(mode_override)
        mode = self.mode_override if mode == "unspecified" else mode
        stored = self._stored()
        sources = {name: table.source() for name, table in stored.items()}
        features = []
        for name, values in ids.items():
            table = self._tables.of_feature[name]
            bags = to_bags(
                name,
                values,
                weights.get(name),
                offsets.get(name),
                include_last_offset=table.options.include_last_offset,
                rows=table.input_dim,
                mask=masks.get(name),
            )
            features.append(Feature(sources[table.name], bags))
        trains = self.trainable and (mode in ("training", "backward_pass_only") or bool(training))
        trained = [
            source
            for name, source in sources.items()
            # In Keras's stateless scope the values are a tensor, which cannot be rewritten.
            if trains and stored[name].trainable and not isinstance(source.values, tf.Tensor)
        ]
        outputs = pool(
            features,
            mode=mode,
            training=trained,
            dtype=self.compute_dtype,
            device_ordinal=self.device_ordinal,
        )
        return dict(zip(ids, outputs, strict=True))
