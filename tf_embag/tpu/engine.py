"""The user's request for an embedding engine, and the choice of one."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_embag._arguments import check_count
from tf_embag.tables.feature import Feature
from tf_embag.tpu import translation
from tf_embag.tpu.executor import bags_for_each_example
from tf_embag.tpu.tables import EngineTables, Settings
from tf_embag.tpu.v1 import V1Tables
from tf_embag.tpu.v2 import V2Tables

_ENGINES = {"V1": V1Tables, "V2": V2Tables}


@keras.saving.register_keras_serializable(package="tf_embag")
class TPUEngine:
    """Keeps a layer's tables on the TPU's embedding engine, which shards and trains them.

    Depending on the chip, this uses TensorFlow's `TPUEmbedding` (V1) or `TPUEmbeddingV2`
    (SparseCore). On a machine without an engine, the layer has ordinary weights and the model's
    optimizer trains them.

    ```python
    engine = tf_embag.TPUEngine(tf_embag.optimizers.Adagrad(0.1), batch_size=128)
    layer = tf_embag.layers.EmbeddingBag(50_000, 64, engine=engine)  # in the strategy's scope
    ```

    Args:
        optimizer: An `SGD`, `Adagrad`, `Adam` or `Ftrl`, or a dict of them by table name.
        batch_size: The largest number of bags that one replica gets for a feature in a step, or a
            dict by feature. Ids of shape `[batch, length, bag]` make `batch * length` bags.
        max_ids: The largest number of a table's ids that one SparseCore may send to another in a
            step, or a dict by table name. A step with more raises an error. TensorFlow's default is
            256. V1 has no such limit.
        max_unique_ids: The same limit for distinct ids. The default is `max_ids`.
    """

    def __init__(
        self,
        optimizer: Any,
        batch_size: int | Mapping[str, int],
        *,
        max_ids: int | Mapping[str, int] | None = None,
        max_unique_ids: int | Mapping[str, int] | None = None,
    ) -> None:
        self.optimizer = _checked("optimizer", optimizer, _optimizer)
        self.batch_size = _checked("batch_size", batch_size, check_count)
        self.max_ids = _checked("max_ids", max_ids, _optional_count)
        self.max_unique_ids = _checked("max_unique_ids", max_unique_ids, _optional_count)

    def get_config(self) -> dict[str, Any]:
        return {
            "optimizer": keras.saving.serialize_keras_object(self.optimizer),
            "batch_size": self.batch_size,
            "max_ids": self.max_ids,
            "max_unique_ids": self.max_unique_ids,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> TPUEngine:
        optimizer = keras.saving.deserialize_keras_object(config["optimizer"])
        return cls(**config | {"optimizer": optimizer})

    def take(self, layer: keras.Layer, features: Mapping[str, Feature]) -> EngineTables | None:
        """Puts the tables of a layer that is being built on the engine, if there is one."""
        # Checked first, so that a model that no TPU could run fails on every machine.
        settings = self._settings(features)
        strategy = tf.distribute.get_strategy()
        hardware = getattr(strategy.extended, "tpu_hardware_feature", None)
        if hardware is not None and hardware.embedding_feature.name in _ENGINES:
            return _ENGINES[hardware.embedding_feature.name](layer, settings, strategy)
        warnings.warn(
            f"Layer '{layer.name}' was built where there is no TPU embedding engine, so its tables "
            "are ordinary weights: the model's optimizer trains them, not the TPUEngine's.",
            stacklevel=2,
        )
        return None

    def _settings(self, features: Mapping[str, Feature]) -> Settings:
        tables = {feature.table.name: feature.table for feature in features.values()}
        trained = [name for name, table in tables.items() if table.trainable]
        optimizers = _by_name("optimizer", self.optimizer, tables, required=trained)
        for name, table in tables.items():
            translation.check_table(table)
            if table.trainable:
                translation.check_optimizer(optimizers[name], name)
        for name, feature in features.items():
            pooled_there = feature.combiner == "max" and not feature.position_weights
            inherited = feature.table.options.combiner == "max"
            owner = f"Table '{feature.table.name}'" if inherited else f"Feature '{name}'"
            translation.refuse(owner, {'combiner="max"': pooled_there})
        sizes = _by_name("batch_size", self.batch_size, features, required=features)
        return Settings(
            {name: feature.table for name, feature in features.items()},
            tables,
            {name: optimizers[name] for name in trained},
            {name: sizes[name] * bags_for_each_example(one) for name, one in features.items()},
            _by_name("max_ids", self.max_ids, tables),
            _by_name("max_unique_ids", self.max_unique_ids, tables),
        )


def _by_name(
    label: str, value: Any, names: Collection[str], required: Collection[str] = ()
) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    if unknown := [name for name in value if name not in names]:
        raise ValueError(f"TPUEngine's {label} names {unknown}; the layer has only {list(names)}.")
    if missing := [name for name in required if name not in value]:
        raise ValueError(f"TPUEngine's {label} has no entry for {missing}. Add one for each.")
    return {name: value.get(name) for name in names}


def _checked(label: str, value: Any, check: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: check(f"{label}[{name!r}]", one) for name, one in value.items()}
    return check(label, value)


def _optimizer(label: str, value: Any) -> keras.optimizers.Optimizer:
    if not isinstance(value, keras.optimizers.Optimizer):
        raise TypeError(f"{label} must be one of tf_embag.optimizers; got {value!r}.")
    return value


def _optional_count(label: str, value: Any) -> int | None:
    return None if value is None else check_count(label, value)
