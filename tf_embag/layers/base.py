"""The base class of both bag layers, which hold named features that read named tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag._arguments import check_choice
from tf_embag._internals import (
    keras_layers,
)
from tf_embag.backends.executor import CallOptions
from tf_embag.distribute.devices import check_ordinal
from tf_embag.ids.inputs import IdRules, Inputs, by_feature
from tf_embag.keys.encoding import as_keys
from tf_embag.keys.key_map import KeyMap
from tf_embag.keys.settings import Keys
from tf_embag.layers import saving
from tf_embag.layers.compilation import XlaAwareLayer
from tf_embag.lookup.modes import check_mode
from tf_embag.lookup.plan import Plan
from tf_embag.quantization import PACKED_TYPES
from tf_embag.tables import position_weights
from tf_embag.tables.feature import Feature
from tf_embag.tables.outline import as_stored
from tf_embag.tables.store import Store
from tf_embag.tables.store_set import StoreSet
from tf_embag.tables.table import Table
from tf_embag.tables.variable_store import VariableStore
from tf_embag.tpu import EngineStoreSet, TPUEngine


class _Declared:
    """The layer's features and, once it is built, its plan. Keras does not wrap or search this."""

    def __init__(self, features: Mapping[str, Feature | Table]) -> None:
        self.as_given = dict(features)
        self.features = {
            name: Feature(one) if isinstance(one, Table) else one for name, one in features.items()
        }
        self.tables: dict[str, Table] = {}
        self.id_rules: dict[str, IdRules] = {}
        self.plan: Plan | None = None
        self.switched: dict[str, bool] = {}  # from a config, until the layer is built
        for name, feature in self.features.items():
            table = feature.table
            first = self.tables.setdefault(table.name, table)
            if first is not table and first.get_config() != table.get_config():
                raise ValueError(
                    f"Two different tables are named '{table.name}': rename one. To read one table "
                    "with several combiners, use tf_embag.Feature."
                )
            encode = None if table.keys is None else as_keys
            self.id_rules[name] = IdRules(
                table.input_dim, table.options.include_last_offset, encode
            )
        self.mapped = [name for name, one in self.tables.items() if isinstance(one.keys, Keys)]


class BagLayer(XlaAwareLayer, keras_layers.CapturingLayer):
    """The base of `EmbeddingBag` and `EmbeddingBagCollection`."""

    concatenate = False

    def __init__(
        self,
        features: Mapping[str, Feature | Table],
        *,
        mode_override: str,
        device_ordinal: int,
        engine: Any,
        quantized: str | None,
        **kwargs: Any,
    ) -> None:
        # Autocasting would round float ids, and weights that are summed in float32.
        super().__init__(**kwargs | {"autocast": False})
        keras_layers.drop_quantize_wrapper(self)
        check_choice("quantized", quantized, (*PACKED_TYPES, None))
        self._declared = _Declared(features)
        self.mode_override = check_mode(mode_override)
        self.device_ordinal = check_ordinal(device_ordinal)
        self.engine = (
            keras.saving.deserialize_keras_object(engine) if isinstance(engine, dict) else engine
        )
        if not isinstance(self.engine, TPUEngine | None):
            raise TypeError(f"engine must be a tf_embag.TPUEngine or None; got {engine!r}.")
        if self._declared.mapped:
            self.suits_xla = False
            if self.engine is not None:
                raise ValueError(
                    f"Table '{self._declared.mapped[0]}' has keys=Keys(...), whose map a TPUEngine "
                    'cannot run. Use keys="hash" with integer keys, or leave the engine out.'
                )
        if on_host := [x.name for x in self._declared.tables.values() if x.placement == "host"]:
            self.suits_xla = False
            if self.engine is not None:
                raise ValueError(
                    f"Table '{on_host[0]}' has placement=\"host\", and a TPUEngine would keep it "
                    "on the TPU. Leave one of the two out."
                )
        self.quantized = quantized
        self.supports_masking = True

    @keras.Layer.trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Layer.trainable.fset(self, value)
        if not value:  # Keras passes over the tables that were declared frozen and thawed since
            self._declared.switched = {}
            for store in self._built_stores():
                store.trainable = False

    def build(self, input_shape: Any = None) -> None:
        if self._declared.plan is None:
            with tf.init_scope():
                self._declared.plan = self._make_plan()

    def shows_each_id(self, name: str | None) -> bool:
        features = [one for own, one in self._declared.features.items() if name in (own, None)]
        return any(one.combiner is None and one.max_length is None for one in features)

    def plan(self) -> Plan:
        # For the package's own use, so it has no docstring. It builds the layer.
        if self._declared.plan is None:
            self.build(None)
        assert self._declared.plan is not None
        return self._declared.plan

    def get_tables(self) -> dict[str, np.ndarray]:
        """A copy of each table by name, wherever it is kept: `[rows, width]`, or packed bytes.

        ```python
        on_cpu.set_tables(on_tpu.get_tables())
        ```
        """
        return self.plan().stores.read()

    def set_tables(self, tables: Mapping[str, Any]) -> None:
        """Overwrites some or all of the tables, from a dict like that of `get_tables`.

        Optimizer state is unchanged, and so is which key has each row. If any
        entry is invalid, no table changes.
        """
        if not isinstance(tables, Mapping):
            raise TypeError(f"tables must be a dict by table name; got a {type(tables).__name__}.")
        stores = self.plan().stores
        if unknown := [name for name in tables if name not in stores]:
            raise ValueError(
                f"Layer '{self.name}' has no table {unknown[0]!r}; it has {list(stores)}."
            )
        stores.write({name: stores[name].check_values(one) for name, one in tables.items()})

    @tf.autograph.experimental.do_not_convert
    def enqueue(
        self,
        ids: Any,
        weights: Any = None,
        offsets: Any = None,
        *,
        training: bool,
        mode_override: str = "unspecified",
        device_ordinal: int | None = None,
    ) -> None:
        """Sends the next step's ids from the host to a TPU's V1 embedding engine, if there is one.

        This is optional, since the step can enqueue its own ids. With it, invalid ids raise an
        error instead of giving NaN.

        ```py
        layer.enqueue(ids, training=True)  # in a tf.function; the step must take the gradient
        strategy.run(step, (ids, labels))
        ```

        Args:
            ids, weights, offsets, training, mode_override: As for the step's call of the layer.
            device_ordinal: -1 for per-replica values, which go to each replica's core; or the
                core for one replica's batch. By default it is the layer's.
        """
        options = self._call_options(training, mode_override, device_ordinal)
        self.plan().enqueue([ids, weights, offsets], lambda part: self._inputs(*part), options)

    def quantize(
        self, mode: str | None = None, type_check: bool = True, config: Any = None
    ) -> None:
        """Packs the tables to `"int8"` or `"int4"`, freezes them, and frees the float ones.

        `model.quantize(mode)` calls it. A table with NaN or infinity is refused, and then no
        table of the layer changes. Functions that were traced before must be traced again.
        """
        quantized = mode or getattr(config, "mode", None)
        # Keras hands a config to the layers of a model, and skips those that lack the mode.
        error = ValueError if config is None else NotImplementedError
        if quantized not in PACKED_TYPES:
            raise error(f"Layer '{self.name}' quantizes to 'int8' or 'int4'; got {quantized!r}.")
        if self.quantized is not None:
            raise error(f"Layer '{self.name}' is already quantized, to {self.quantized}.")
        self.plan().stores.quantize(self, quantized)
        self.quantized = quantized

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {
            "mode_override": self.mode_override,
            "device_ordinal": self.device_ordinal,
            "engine": keras.saving.serialize_keras_object(self.engine),
            "quantized": self.quantized,
        }
        switched = self._switched_tables()
        return config | ({"trainable_tables": switched} if switched else {})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        switched = dict(config.pop("trainable_tables", {}))
        layer = super().from_config(config)
        layer._declared.switched = switched
        return layer

    def save_own_variables(self, store: Any) -> None:
        if self._declared.plan is not None:
            saving.save(self._declared.plan, store)

    def load_own_variables(self, store: Any) -> None:
        if self._declared.plan is not None or list(store.keys()):
            saving.load(self.name, self.plan(), store)

    def _weight_name(self, table_name: str) -> str:
        return table_name

    def _captured_variables(self) -> list[tf.Variable]:
        stores = self._built_stores()
        flags = [one for store in stores for one in store.changes.flags()]
        return flags + [one for store in stores if store.keys for one in store.keys.variables()]

    def _built_stores(self) -> list[Store]:
        return [] if self._declared.plan is None else list(self._declared.plan.stores.values())

    def _switched_tables(self) -> dict[str, bool]:
        """`trainable` of the tables that have been frozen or thawed through their variable."""
        if self._declared.plan is None:
            return self._declared.switched
        return {
            store.weight_name: store.trainable
            for store in self._built_stores()
            if not store.quantized and store.trainable != (self.trainable and store.table.trainable)
        }

    def _key_maps(self) -> dict[str, KeyMap]:
        stores = self.plan().stores.items() if self._declared.mapped else ()
        return {name: store.keys.key_map for name, store in stores if store.keys is not None}

    def _look_up(self, inputs: Inputs, training: bool | None, mode_override: str) -> Any:
        plan, options = self.plan(), self._call_options(training, mode_override)
        tables = (plan.features[name].table.name for name in inputs)
        plan.stores.note_call(tables, options.training, options.mode_override != "inference")
        return plan.look_up(inputs, options)

    def _make_plan(self) -> Plan:
        features, tables = self._declared.features, self._declared.tables
        names = {name: self._weight_name(name) for name in tables}
        if self.engine is not None and (engine := self.engine.take(self, features)) is not None:
            on_engine = EngineStoreSet(engine, names)
            return Plan(features, on_engine, self._add_position_weights(), self.concatenate)
        stores = {
            name: VariableStore(self, as_stored(table), names[name], self.quantized)
            for name, table in tables.items()
        }
        for store in stores.values():
            store.trainable = self._declared.switched.get(store.weight_name, store.trainable)
        return Plan(features, StoreSet(stores), self._add_position_weights(), self.concatenate)

    def _add_position_weights(self) -> dict[str, keras.Variable]:
        return {
            name: position_weights.add(self, name, feature.max_length)
            for name, feature in self._declared.features.items()
            if feature.position_weights and feature.max_length
        }

    def _call_options(
        self, training: bool | None, mode_override: str, device_ordinal: int | None = None
    ) -> CallOptions:
        asked = check_mode(mode_override)
        asked = self.mode_override if asked == "unspecified" else asked
        trains = asked in ("training", "backward_pass_only") or bool(training)
        trains = trains and (self.trainable or any(x.trainable for x in self._built_stores()))
        ordinal = self.device_ordinal if device_ordinal is None else check_ordinal(device_ordinal)
        return CallOptions(asked, trains, self.compute_dtype, ordinal)

    def _inputs(self, ids: Any, weights: Any, offsets: Any, mask: Any = None) -> Inputs:
        """The arguments of a call, by feature. A layer of one feature also takes bare tensors."""
        rules = self._declared.id_rules
        parts = (ids, weights, offsets, mask)
        dicts = (x if isinstance(x, Mapping) else dict.fromkeys(rules, x) for x in parts)
        return by_feature(rules, *dicts)
