"""The description of a table, which the layers build."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import keras

from tf_embag._arguments import check_choice, check_count, check_integer, default
from tf_embag.backends.options import FLOAT_TYPES, Options
from tf_embag.ids.limits import NO_ID
from tf_embag.initializers import TensorBuilder
from tf_embag.keys.hashing import integer_key
from tf_embag.keys.settings import Keys, checked_keys

MEAN = default('"mean"')


@keras.saving.register_keras_serializable(package="tf_embag")
class Table:
    """Describes a table. Features of one collection that name it share one variable.

    ```python
    items = tf_embag.Table("items", 1_000_000, 64, combiner="sqrtn", padding_idx=0)
    ```

    Args:
        name: Names the table in `layer.embeddings`, in `optimizers.Split` and in errors.
        input_dim: The number of rows.
        output_dim: The width.
        combiner: `"sum"`, `"mean"`, `"sqrtn"`, `"max"`, or `None` for no pooling.
        mode: PyTorch's name for `combiner`.
        keys: Lets the table take strings and integers of any value in place of row numbers.
            `"hash"` spreads them over the rows, and a `Keys` gives each a row of its own.
            `padding_idx` is then a key.
        placement: `"device"` puts the table where the model's other weights are. `"host"` keeps
            it and its optimizer state in the host's memory, while the rest runs on GPUs.
        include_last_offset, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse,
            out_of_range: As for `embedding_bag`.
        mask_zero: Keras's way to say `padding_idx=0`.
        trainable: Whether optimizers train the table.
        dtype: The table's float type, if not the layer's.
        embeddings_initializer: A Keras initializer. The padding row starts at zero.
        embeddings_regularizer: A Keras regularizer. It makes every step update the whole table,
            which an optimizer's `row_l2` does not.
        embeddings_constraint: A Keras constraint. It rewrites the whole table at every step.
    """

    def __init__(
        self,
        name: str,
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
        trainable: bool = True,
        dtype: Any = None,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
    ) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"A table's name must be text without '/'; got {name!r}.")
        if hasattr(embeddings_initializer, "__array__"):
            raise TypeError("To start from given values, use EmbeddingBag.from_pretrained.")
        given = [value for value in (combiner, mode) if value is not MEAN]
        if len(given) == 2 and combiner != mode:
            raise ValueError(f"combiner={combiner!r} and mode={mode!r} disagree: pass only one.")
        if mask_zero:
            if padding_idx not in (None, 0):
                raise ValueError("mask_zero=True means padding_idx=0: pass only one of them.")
            padding_idx = 0
        self.name = name
        self.input_dim = check_integer("input_dim", input_dim)
        self.output_dim = check_integer("output_dim", output_dim)
        self.keys = checked_keys(name, keys, self.input_dim)
        check_choice("placement", placement, ("device", "host"))
        self.placement = placement
        if padding_idx is not None and keys is not None:
            padding_idx = check_count("padding_idx", padding_idx, -(2**63), 2**64 - 1)
        # The options are those of the lookup of rows, which sees no padding key.
        self._padding_key = None if keys is None else padding_idx
        self.options = Options(
            combiner=given[0] if given else "mean",
            include_last_offset=include_last_offset,
            padding_idx=padding_idx if keys is None else None,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
            out_of_range=out_of_range,
        )
        self.options.check_table(name, self.input_dim, self.output_dim)
        self.trainable = bool(trainable)
        self.dtype = dtype and keras.backend.standardize_dtype(dtype)
        check_choice("dtype", self.dtype, (*FLOAT_TYPES, None))
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer or "uniform")
        builder, shape = self.embeddings_initializer, (self.input_dim, self.output_dim)
        if isinstance(builder, TensorBuilder) and tuple(builder.shape) != shape:
            raise ValueError(
                f"Table '{name}' has the shape {shape}, but its TensorBuilder has "
                f"{tuple(builder.shape)}. Give them one shape; fan_in and fan_out set the scale."
            )
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)

    @property
    def padding_idx(self) -> int | None:
        return self.options.padding_idx if self.keys is None else self._padding_key

    @property
    def left_out_key(self) -> int:
        return NO_ID if self._padding_key is None else integer_key(self._padding_key)

    @property
    def hashed_rows(self) -> int:
        # The first rows, to which keys without a row of their own are hashed.
        return self.keys.oov_buckets if isinstance(self.keys, Keys) else self.input_dim

    @property
    def padding_row(self) -> int | None:
        padding = self.options.padding_idx
        return None if padding is None else padding % self.input_dim

    def fresh_initializer(self) -> Any:
        """The initializer. An unseeded one is copied, or tables that share it would be equal."""
        initializer = self.embeddings_initializer
        config = initializer.get_config() if hasattr(initializer, "get_config") else {}
        return initializer.from_config(config) if config.get("seed", 0) is None else initializer

    def get_config(self) -> dict[str, Any]:
        options = dataclasses.asdict(self.options) | {"padding_idx": self.padding_idx}
        if self.keys is not None:
            keys = self.keys
            options["keys"] = dataclasses.asdict(keys) if isinstance(keys, Keys) else keys
        if self.placement != "device":
            options["placement"] = self.placement
        return {
            "name": self.name,
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            **{key: "inf" if value == math.inf else value for key, value in options.items()},
            "trainable": self.trainable,
            "dtype": self.dtype,
            **{
                key: keras.saving.serialize_keras_object(getattr(self, key))
                for key in _KERAS_OBJECTS
            },
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Table:
        return cls(**config)

    def __repr__(self) -> str:
        keys = "" if self.keys is None else f", keys={self.keys!r}"
        return (
            f"Table({self.name!r}, {self.input_dim}, {self.output_dim}, "
            f"combiner={self.options.combiner!r}{keys})"
        )


_KERAS_OBJECTS = ("embeddings_initializer", "embeddings_regularizer", "embeddings_constraint")
