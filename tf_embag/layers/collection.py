"""The layer for many features and tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_embag._arguments import check_choice
from tf_embag.ids import joined
from tf_embag.ids.inputs import Form, Inputs, by_feature
from tf_embag.keys.key_map import KeyMap
from tf_embag.layers import changed_ids, symbolic
from tf_embag.layers.base import BagLayer
from tf_embag.lookup.features import check_one_row_each
from tf_embag.tables.feature import Feature
from tf_embag.tables.table import Table


@keras.saving.register_keras_serializable(package="tf_embag")
class EmbeddingBagCollection(BagLayer):
    """Pools many features over their tables, in one op call for each device and table type.

    ```python
    items = tf_embag.Table("items", 50_000, 32)
    layer = tf_embag.layers.EmbeddingBagCollection({"clicked": items, "target": items})
    layer({"clicked": tf.ragged.constant([[3, 7], []]), "target": tf.constant([5, 9])})
    ```

    Args:
        features: Each feature's `Table`, or a `Feature` that says how to read one. Features that
            name one table share its variable.
        concatenate: Whether to give one output, `[batch, sum of widths]`, in the order of
            `features`. Every feature must then be given, and give one row for each example.
        mode_override: `"unspecified"`, `"inference"`, `"training"` or `"backward_pass_only"`.
        device_ordinal: The local device for the outputs, or -1 for the calling replica's.
        engine: A `TPUEngine`, to keep the tables on a TPU's embedding engine.
        quantized: `"int8"` or `"int4"` for a layer whose packed tables are loaded later.
        **kwargs: Keras's `name`, `trainable` and `dtype`.

    Call arguments:
        ids: A dict of ids by feature, each in any form that `embedding_bag` takes. It may leave
            features out. Or a joined batch, whose axis 1 runs over the features: dense
            `[batch, features]`, dense `[batch, features, bag]` or ragged `[batch, features, None]`.
            Without `concatenate` the result is a dict, in the order of `features`.
        weights, offsets: Dicts for the features that have them. The weights of a joined batch
            have its form.
        training: Whether `Keys` admits new keys, and `max_norm` rewrites the rows that are used.
        mode_override: Overrides the layer's, unless it is `"unspecified"`.
    """

    def __init__(
        self,
        features: Mapping[str, Table | Feature],
        *,
        concatenate: bool = False,
        mode_override: str = "unspecified",
        device_ordinal: int = -1,
        engine: Any = None,
        quantized: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(features, Mapping) or not all(
            isinstance(name, str) and isinstance(one, Table | Feature)
            for name, one in features.items()
        ):
            raise TypeError(
                f"features must map names to tf_embag.Table or Feature objects; got {features!r}."
            )
        if not features:
            raise ValueError("features is empty: give at least one feature and its Table.")
        check_choice("concatenate", concatenate, (True, False))
        super().__init__(
            features,
            mode_override=mode_override,
            device_ordinal=device_ordinal,
            engine=engine,
            quantized=quantized,
            **kwargs,
        )
        self.concatenate = bool(concatenate)

    @property
    def features(self) -> dict[str, Table | Feature]:
        """Each feature's `Table` or `Feature`, as it was declared."""
        return dict(self._declared.as_given)

    @property
    def embeddings(self) -> dict[str, Any]:
        """Each table's variable by name; after `quantize`, its floats. It builds the layer."""
        return {name: store.embeddings for name, store in self.plan().stores.items()}

    @property
    def key_map(self) -> dict[str, KeyMap]:
        """The keys of each table with `Keys`, by the table's name. Reading it builds the layer."""
        return self._key_maps()

    @property
    def position_weights(self) -> dict[str, keras.Variable]:
        """The `[max_length]` weights of the features that learn them. It builds the layer."""
        return dict(self.plan().position_weights)

    @tf.autograph.experimental.do_not_convert
    def join(self, ids: Mapping[str, Any], weights: Mapping[str, Any] | None = None) -> Any:
        """Makes one ragged tensor of all features, which `fit` takes much faster than a dict.

        ```python
        batches = batches.map(lambda ids, label: (layer.join(ids), label))
        ```

        Args:
            ids: Every feature's ids, with one bag for each example: dense, ragged or sparse.
            weights: For the features that have them. The others get ones.

        Returns:
            The int64 joined batch, `[batch, features, None]`; with weights, `(ids, weights)`.
        """
        self._check_names(ids, weights, None, complete="To be joined")
        inputs = by_feature(self._declared.id_rules, ids, weights or {}, {}, {})
        return joined.join(inputs, weighted=weights is not None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras would make a tensor of it, which is a joined batch in the order of its columns.
        if any(hasattr(one, "iloc") for one in (*args, *kwargs.values())):
            raise TypeError(
                f"Layer '{self.name}' does not take pandas objects, whose names would be lost. "
                "Pass a dict of arrays by feature, or make batches with tf_embag.dataset."
            )
        return super().__call__(*args, **kwargs)

    # Keras fills `mask` when the ids are the only tensor argument, and `ids_mask` otherwise.
    def call(
        self,
        ids: Any,
        weights: Any = None,
        offsets: Mapping[str, Any] | None = None,
        training: bool | None = None,
        mode_override: str = "unspecified",
        mask: Any = None,
        ids_mask: Any = None,
    ) -> Any:
        mask = ids_mask if mask is None else mask
        inputs = self._inputs(self._as_meant(ids, mask), weights, offsets, mask)
        return self._look_up(inputs, training, mode_override)

    def compute_output_shape(self, input_shape: Any) -> Any:
        if isinstance(input_shape, Mapping):
            ids: Any = {name: keras.KerasTensor(shape) for name, shape in input_shape.items()}
        else:
            ids = keras.KerasTensor(input_shape)
        outputs = self.compute_output_spec(ids)
        return outputs.shape if self.concatenate else {n: x.shape for n, x in outputs.items()}

    def compute_output_spec(
        self, ids: Any, weights: Any = None, offsets: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        features, forms = self._declared.features, self._forms(ids, weights, offsets)
        if isinstance(ids, Mapping):
            for name in forms:
                symbolic.warn_if_too_short(features[name].table, ids[name])
        outputs = {
            n: symbolic.output_spec(features[n], forms[n], self.compute_dtype) for n in forms
        }
        if not self.concatenate:
            return outputs
        for name, form in forms.items():
            check_one_row_each(name, features[name], form)
        sizes, widths = zip(*(output.shape for output in outputs.values()), strict=True)
        examples = next((size for size in sizes if size is not None), None)
        return keras.KerasTensor((examples, sum(widths)), self.compute_dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> dict[str, Any] | None:
        if self.concatenate or not isinstance(inputs, Mapping):
            return None
        masks = previous_mask or {}
        return {
            name: symbolic.output_mask(feature, inputs[name], masks.get(name))
            for name, feature in self._declared.features.items()
            if name in inputs
        }

    def get_config(self) -> dict[str, Any]:
        # Lists, since the order of the tables is that of the saved weights.
        return super().get_config() | {
            "features": [_entry(name, one) for name, one in self._declared.as_given.items()],
            "tables": [table.get_config() for table in self._declared.tables.values()],
            "concatenate": self.concatenate,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> EmbeddingBagCollection:
        config = dict(config)
        tables = {one["name"]: Table.from_config(one) for one in config.pop("tables")}
        config["features"] = {
            name: Feature(tables[table], **options[0]) if options else tables[table]
            for name, table, *options in config["features"]
        }
        return super().from_config(config)

    def _as_meant(self, ids: Any, mask: Any) -> Any:
        if not isinstance(ids, Mapping):
            tables = list(self._declared.tables.values())
            return changed_ids.as_meant(ids, "the joined batch", tables, mask is not None)
        meant, masks = dict(ids), mask or {}
        for name, feature in self._declared.features.items():
            if name in ids:
                what, masked = f"feature '{name}'", masks.get(name) is not None
                meant[name] = changed_ids.as_meant(ids[name], what, [feature.table], masked)
        return meant

    def _inputs(self, ids: Any, weights: Any, offsets: Any, mask: Any = None) -> Inputs:
        rules = self._declared.id_rules
        if self._is_joined(ids, weights, offsets):
            return joined.columns(rules, ids, weights, mask)
        return by_feature(rules, ids, weights or {}, offsets or {}, mask or {})

    def _forms(self, ids: Any, weights: Any, offsets: Any) -> dict[str, Form]:
        rules = self._declared.id_rules
        if self._is_joined(ids, weights, offsets):
            return dict.fromkeys(rules, joined.column_form(ids, len(rules)))
        return {
            name: Form.of(ids[name], (offsets or {}).get(name), rule.include_last_offset)
            for name, rule in rules.items()
            if name in ids
        }

    def _is_joined(self, ids: Any, weights: Any, offsets: Any) -> bool:
        """Whether a call is of a joined batch. Arguments of neither kind are refused."""
        if not hasattr(ids, "shape"):
            complete = "With concatenate=True" if self.concatenate else None
            self._check_names(ids, weights, offsets, complete)
            return False
        if offsets is not None or isinstance(weights, Mapping):
            raise TypeError(
                "A joined batch takes no offsets, and its weights are one tensor of its own form. "
                "Make both with layer.join(ids, weights)."
            )
        return True

    def _check_names(self, ids: Any, weights: Any, offsets: Any, complete: str | None) -> None:
        """`complete` gives the reason, if there is one, why no feature may be left out."""
        features = self._declared.features
        for label, given, known in (
            ("ids", ids, features),
            ("weights", {} if weights is None else weights, ids),
            ("offsets", {} if offsets is None else offsets, ids),
        ):
            if not isinstance(given, Mapping):
                raise TypeError(f"{label} must be a dict by feature; got a {type(given).__name__}.")
            if unknown := [name for name in given if name not in known]:
                raise ValueError(
                    f"{label} has the unknown features {unknown}; it may have {list(known)}."
                )
        if complete and (missing := [name for name in features if name not in ids]):
            raise ValueError(
                f"{complete}, the ids need every feature, but {missing} are missing. For a "
                "feature without ids, pass empty bags."
            )


def _entry(name: str, declared: Table | Feature) -> list[Any]:
    if isinstance(declared, Table):
        return [name, declared.name]
    options = declared.get_config()
    return [name, options.pop("table")["name"], options]
