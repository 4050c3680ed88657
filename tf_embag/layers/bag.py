"""The layer for one feature and one table."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag import quantization
from tf_embag._arguments import check_integer
from tf_embag._internals import (
    keras_layers,
    keras_weights,
)
from tf_embag.ids.inputs import Form
from tf_embag.keys.key_map import KeyMap
from tf_embag.keys.settings import Keys
from tf_embag.layers import changed_ids, symbolic
from tf_embag.layers.base import BagLayer
from tf_embag.lookup import features
from tf_embag.tables.feature import Feature
from tf_embag.tables.store import Store
from tf_embag.tables.table import MEAN, Table


@keras.saving.register_keras_serializable(package="tf_embag")
class EmbeddingBag(BagLayer):
    """Pools the rows of a trainable table over bags of ids.

    ```python
    layer = tf_embag.layers.EmbeddingBag(10_000, 32, combiner="mean")
    layer(tf.ragged.constant([[3, 7], [], [9]]))  # [3, 32]
    ```

    Args:
        input_dim: The number of rows.
        output_dim: The width.
        combiner: `"sum"`, `"mean"`, `"sqrtn"`, `"max"`, or `None` for no pooling.
        keys: `"hash"` or a `Keys`, for raw strings and integers in place of row numbers.
        placement: `"host"` keeps the table in the host's memory, while the rest runs on GPUs.
        mode, include_last_offset, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse,
            out_of_range, mask_zero, embeddings_initializer, embeddings_regularizer,
            embeddings_constraint: As for `Table`.
        mode_override: `"unspecified"`, `"inference"`, `"training"` or `"backward_pass_only"`.
        device_ordinal: The local device for the output, or -1 for the calling replica's.
        engine: A `TPUEngine`, to keep the table on a TPU's embedding engine.
        quantized: `"int8"` or `"int4"` for a layer whose packed table is loaded later.
        name: The name of the layer, and of its table.
        **kwargs: Keras's `trainable`, `dtype` and `activity_regularizer`.

    Call arguments:
        ids, weights, offsets: As for `embedding_bag`. Ids that a Keras mask hides are ignored.
        training: Whether `Keys` admits new keys, and `max_norm` rewrites the rows that are used.
        mode_override: Overrides the layer's, unless it is `"unspecified"`.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        *,
        combiner: str | None = MEAN,
        mode: str | None = MEAN,
        keys: Keys | str | None = None,
        placement: str = "device",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        out_of_range: str = "error",
        mask_zero: bool = False,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mode_override: str = "unspecified",
        device_ordinal: int = -1,
        engine: Any = None,
        quantized: str | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if "weights" in kwargs:
            raise TypeError("To start from given values, use EmbeddingBag.from_pretrained.")
        if unknown := kwargs.keys() - {"trainable", "dtype", "activity_regularizer", "autocast"}:
            raise TypeError(f"Unknown options of EmbeddingBag: {', '.join(sorted(unknown))}.")
        name = keras_layers.auto_name(type(self).__name__) if name is None else name
        table = Table(
            name,
            input_dim,
            output_dim,
            combiner=combiner,
            mode=mode,
            keys=keys,
            placement=placement,
            include_last_offset=include_last_offset,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            out_of_range=out_of_range,
            mask_zero=mask_zero,
            embeddings_initializer=embeddings_initializer,
            embeddings_regularizer=embeddings_regularizer,
            embeddings_constraint=embeddings_constraint,
        )
        super().__init__(
            {"ids": table},
            mode_override=mode_override,
            device_ordinal=device_ordinal,
            engine=engine,
            quantized=quantized,
            name=name,
            **kwargs,
        )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        *,
        freeze: bool = True,
        input_dim: int | None = None,
        same_hash: bool = False,
        **kwargs: Any,
    ) -> EmbeddingBag:
        """A layer that holds `[rows, width]` values, padding row included, in the layer's dtype.

        Args:
            embeddings: The values. They are stored as a weight, never in the config.
            freeze: Whether to exclude the table from training.
            input_dim: The number of rows, if the table needs more, as for a tokenizer's buckets.
                The added rows come last, from `embeddings_initializer`, and are zeros by default.
            same_hash: States that the values come from a tf_embag table with `keys="hash"`. That
                option needs it, since no other library hashes keys to the same rows.
            **kwargs: The constructor's other arguments.
        """
        _check_keys_of_given_rows(kwargs.get("keys"), same_hash)
        embeddings = keras_weights.unwrap(embeddings)
        values = embeddings if tf.is_tensor(embeddings) else np.asarray(embeddings)
        if len(values.shape) != 2:
            raise ValueError(f"embeddings must be [rows, width]; got the shape {values.shape}.")
        rows, width = values.shape
        if input_dim is not None and check_integer("input_dim", input_dim) < rows:
            raise ValueError(
                f"input_dim={input_dim} would drop some of the {rows} rows that were given. Raise "
                "it, or slice the embeddings first."
            )
        if kwargs.get("keys") == "hash" and input_dim not in (None, rows):
            raise ValueError(
                f"input_dim={input_dim} would send the keys to other rows than among the {rows} "
                'that were given. A table with keys="hash" must keep its size.'
            )
        defaults: dict[str, Any] = {"trainable": not freeze, "embeddings_initializer": "zeros"}
        layer = cls(input_dim or rows, width, **defaults | kwargs)
        store = layer._store()
        if layer.input_dim > rows:
            values, given = np.array(store.read()), values
            values[:rows] = given
        store.write(values)
        return layer

    @classmethod
    def from_packed(
        cls,
        packed: Any,
        mode: str,
        /,
        output_dim: int | None = None,
        *,
        same_hash: bool = False,
        **kwargs: Any,
    ) -> EmbeddingBag:
        """A quantized layer from uint8 rows that PyTorch or `quantization.pack` made.

        `mode` is `"int8"` or `"int4"`. Only an odd int4 width needs `output_dim`. `same_hash` is
        as for `from_pretrained`.
        """
        _check_keys_of_given_rows(kwargs.get("keys"), same_hash)
        packed = np.asarray(packed)
        width = quantization.packed_width(packed, mode, output_dim)
        layer = cls(len(packed), width, quantized=mode, **kwargs)
        layer._store().write(packed)
        return layer

    @property
    def table(self) -> Table:
        """The table's description, with its `options`."""
        return self._feature().table

    @property
    def input_dim(self) -> int:
        return self.table.input_dim

    @property
    def output_dim(self) -> int:
        return self.table.output_dim

    @property
    def combiner(self) -> str | None:
        return self.table.options.combiner

    @property
    def padding_idx(self) -> int | None:
        return self.table.padding_idx

    @property
    def embeddings(self) -> Any:
        """The table's variable; after `quantize`, its float values. Reading it builds the layer."""
        return self._store().embeddings

    @property
    def key_map(self) -> KeyMap | None:
        """The keys of a table with `Keys`, or else None. Reading it builds the layer."""
        return self._key_maps().get(self.table.name)

    # Keras fills `mask` when the ids are the only tensor argument, and `ids_mask` otherwise.
    def call(
        self,
        ids: Any,
        weights: Any = None,
        offsets: Any = None,
        training: bool | None = None,
        mode_override: str = "unspecified",
        mask: Any = None,
        ids_mask: Any = None,
    ) -> Any:
        _check_one_tensor(ids)
        mask = ids_mask if mask is None else mask
        ids = changed_ids.as_meant(ids, f"layer '{self.name}'", [self.table], mask is not None)
        inputs = self._inputs(ids, weights, offsets, mask)
        return self._look_up(inputs, training, mode_override)["ids"]

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return features.output_spec(
            self._feature(), Form(tuple(input_shape)), self.compute_dtype
        ).shape

    def compute_output_spec(
        self, ids: Any, weights: Any = None, offsets: Any = None, *args: Any, **kwargs: Any
    ) -> keras.KerasTensor:
        _check_one_tensor(ids)
        symbolic.warn_if_too_short(self.table, ids)
        form = Form.of(ids, offsets, self.table.options.include_last_offset)
        return symbolic.output_spec(self._feature(), form, self.compute_dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return symbolic.output_mask(self._feature(), inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        # The layer's name, dtype and trainable stand in for the table's.
        return self.table.get_config() | super().get_config()

    def _feature(self) -> Feature:
        return self._declared.features["ids"]

    def _store(self) -> Store:
        return self.plan().stores[self.table.name]

    def _weight_name(self, table_name: str) -> str:
        return "embeddings"


def _check_one_tensor(ids: Any) -> None:
    if isinstance(ids, list | tuple | dict) and any(
        hasattr(x, "shape") for x in tf.nest.flatten(ids)
    ):
        raise TypeError(
            f"EmbeddingBag takes one tensor of ids; got a {type(ids).__name__}. Write "
            "layer(ids, weights=..., offsets=...), or use EmbeddingBagCollection for many features."
        )


def _check_keys_of_given_rows(keys: Any, same_hash: bool) -> None:
    if keys == "hash" and not same_hash:
        raise ValueError(
            'keys="hash" sends keys to other rows than tf.feature_column or Keras\'s Hashing does, '
            "so rows that were trained there would go to the wrong keys. Leave keys out, and keep "
            "the hashing that they were trained with. If they come from a tf_embag table with "
            'keys="hash", pass same_hash=True.'
        )
    if isinstance(keys, Keys | dict):
        raise ValueError(
            "A table with keys=Keys(...) draws each row when a key takes it, so given rows would "
            "be lost. Make the layer, and give each key its vector with layer.key_map.assign."
        )
