"""The lookup of many features, with the arguments of TensorFlow's TPU enqueue op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_embag import _assertions
from tf_embag._arguments import check_integer
from tf_embag.backends.executor import CallOptions
from tf_embag.backends.lookup import Lookup
from tf_embag.backends.options import Options
from tf_embag.backends.source import Source
from tf_embag.distribute.devices import check_ordinal
from tf_embag.ids.bags import Bags, one_each, size
from tf_embag.ids.conversion import as_integers, as_tensor, check_weights_type
from tf_embag.ids.forms import from_coordinates
from tf_embag.ids.limits import MAX_BAGS
from tf_embag.lookup.execution import execute
from tf_embag.lookup.modes import as_read, check_mode
from tf_embag.lookup.one_table import table_name


@tf.autograph.experimental.do_not_convert
def lookup_batch(
    tables: Sequence[Any],
    sample_indices_or_row_splits: Sequence[Any],
    embedding_indices: Sequence[Any],
    aggregation_weights: Sequence[Any] | None = None,
    *,
    table_ids: Sequence[int] | None = None,
    batch_shapes: Sequence[Any] | None = None,
    combiners: Sequence[str] | None = None,
    mode_override: Any = "unspecified",
    device_ordinal: int = -1,
) -> list[tf.Tensor]:
    """Pools many features at once, from the lists of `EnqueueTPUEmbeddingArbitraryTensorBatch`.

    ```python
    clicks, user = tf_embag.lookup_batch(
        [items, users], [[0, 2, 3], []], [[5, 1, 9], [4, 2]], combiners=["mean", "sum"]
    )
    ```

    Args:
        tables: The `[rows, width]` tables, as for `embedding_bag`.
        sample_indices_or_row_splits: For each feature, a sparse tensor's `[n, rank]` indices
            (the last column is the position in the bag), or row splits, or an empty vector if
            each id is a bag of its own.
        embedding_indices: For each feature, its `[n]` ids.
        aggregation_weights: For each feature, its `[n]` weights, or an empty vector for ones.
        table_ids: Each feature's table. By default feature i uses table i.
        batch_shapes: Each feature's output shape without the width, or None. Sample indices need
            it. With no splits and no ids, it gives the number of empty bags.
        combiners: For each table, `"sum"` (the default), `"mean"`, `"sqrtn"` or `"max"`. Outside
            XLA, weights that give a bag a zero divisor are an error.
        mode_override: `"unspecified"`, `"inference"` (the tables get no gradient), `"training"`
            or `"backward_pass_only"` (zeros that carry the gradient); also as a constant tensor.
        device_ordinal: The local device for the outputs, or -1 for the calling replica's.

    Returns:
        For each feature, `batch shape + [width]` in its table's type.
    """
    call = CallOptions(
        check_mode(mode_override),
        device_ordinal=check_ordinal(device_ordinal),
        strict_divisors=True,
    )
    tables = _entries("tables", tables, None)
    ids = _entries("embedding_indices", embedding_indices, None)
    count = len(ids)
    layouts = _entries("sample_indices_or_row_splits", sample_indices_or_row_splits, count)
    weights = _entries("aggregation_weights", aggregation_weights, count, [None] * count)
    shapes = _entries("batch_shapes", batch_shapes, count, [None] * count)
    if table_ids is None and len(tables) != count:
        raise ValueError(f"There are {count} features for {len(tables)} tables: pass table_ids.")
    table_ids = _entries("table_ids", table_ids, count, range(count))
    combiners = _entries("combiners", combiners, len(tables), ["sum"] * len(tables))
    if None in combiners:
        raise ValueError("lookup_batch needs a combiner. For combiner=None, use embedding_bag.")
    sources = [
        as_read(Source.of(table_name(table, str(i)), table, Options(combiner)), call)
        for i, (table, combiner) in enumerate(zip(tables, combiners, strict=True))
    ]
    lookups = []
    for i, table in enumerate(table_ids):
        if not 0 <= check_integer("Each of table_ids", table) < len(tables):
            raise ValueError(f"table_ids[{i}] is {table}, but there are {len(tables)} tables.")
        bags = _to_bags(str(i), layouts[i], ids[i], weights[i], shapes[i], sources[table].rows)
        lookups.append(Lookup.of_bags(sources[table], bags, combiners[table]))
    return [output.values for output in execute(lookups, call)]


def _entries(name: str, values: Any, count: int | None, default: Any = None) -> list[Any]:
    if default is not None and (values is None or (isinstance(values, Sequence) and not values)):
        return list(default)
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a list; got a {type(values).__name__}.")
    if count is not None and len(values) != count:
        raise ValueError(f"{name} must have {count} entries; got {len(values)}.")
    return list(values)


def _to_bags(name: str, layout: Any, ids: Any, weights: Any, shape: Any, rows: int | None) -> Bags:
    ids = _dense(f"embedding_indices[{name}]", ids, tf.int64, (1,))
    ids = as_integers(ids, f"ids of feature '{name}'", rows and rows - 1)
    layout = _dense(f"sample_indices_or_row_splits[{name}]", layout, tf.int64, (1, 2))
    if not layout.dtype.is_integer:
        if layout.shape.num_elements() != 0:  # tf.constant([]) is float32
            raise TypeError(f"sample_indices_or_row_splits[{name}] must be integers.")
        layout = tf.zeros(layout.shape, tf.int64)
    layout, weights = tf.cast(layout, tf.int64), _weights(name, weights, ids)
    shape = _batch_shape(name, shape)
    if layout.shape[0] == 0:  # empty at any rank
        layout = tf.zeros([0], tf.int64)
    if layout.shape.rank == 1:
        return _from_splits(name, layout, ids, weights, shape)
    if shape is None or layout.shape[1] not in (None, len(shape) + 1):
        raise ValueError(
            f"Feature {name} has sample indices of shape {layout.shape}, so batch_shapes[{name}] "
            f"must give a size for each of their columns but the last; got {shape}."
        )
    if layout.shape[0] is None:  # may turn out to be empty
        layout = _or_one_each(name, layout, ids, shape)
    layout = tf.ensure_shape(layout, [None, len(shape) + 1])
    return from_coordinates(name, layout, ids, shape, weights)


def _or_one_each(name: str, indices: tf.Tensor, ids: tf.Tensor, shape: list[Any]) -> tf.Tensor:
    """The sample indices, or if there are none, those that give each id a bag of its own."""
    count = tf.cast(size(indices) == 0, tf.int64) * size(ids)
    wanted = tf.reduce_prod(tf.cast(shape, tf.int64))
    assertions = _require_bag_count(name, tf.where(count == 0, wanted, count), wanted)
    bag = _assertions.after(assertions, tf.range(count))
    columns = [tf.zeros_like(bag)]
    for dim in reversed(shape[1:]):
        dim = tf.maximum(tf.cast(dim, tf.int64), 1)
        bag, columns = bag // dim, [bag % dim, *columns]
    return tf.concat([indices, tf.stack([bag, *columns] if shape else [bag], 1)], 0)


def _from_splits(name: str, splits: tf.Tensor, ids: tf.Tensor, weights: Any, shape: Any) -> Bags:
    wanted = None if shape is None else tf.reduce_prod(tf.cast(shape, tf.float64))
    assertions = []
    if wanted is not None:
        assertions = _assertions.require(
            (wanted <= MAX_BAGS) & tf.reduce_all(tf.cast(shape, tf.int64) >= 0),
            f"batch_shapes[{name}] must describe 0 to {MAX_BAGS} bags.",
        )
        wanted = _assertions.after(assertions, tf.reduce_prod(tf.cast(shape, tf.int64)))
    if not splits.shape[0]:  # empty, or not known until the graph runs
        implied = one_each(ids)
        if wanted is not None:
            implied = tf.pad(implied, [[0, tf.cast(size(ids) == 0, tf.int64) * wanted]])
        splits = tf.concat(
            [splits, implied[: tf.cast(size(splits) == 0, tf.int64) * size(implied)]], 0
        )
    bags = Bags(name, ids, splits, weights)
    if wanted is None:
        return bags
    assertions += _require_bag_count(name, size(splits) - 1, wanted)
    return replace(
        bags,
        splits=_assertions.after(assertions, splits),
        shape_bags=lambda rows: tf.reshape(rows, [*shape, rows.shape[1] or tf.shape(rows)[1]]),
    )


def _require_bag_count(name: str, bags: tf.Tensor, wanted: tf.Tensor) -> list[Any]:
    return _assertions.require(
        bags == wanted,
        f"Feature '{name}' has {{bags}} bags, but batch_shapes[{name}] describes {{wanted}}.",
        lambda: {"bags": bags, "wanted": wanted},
    )


def _weights(name: str, weights: Any, ids: tf.Tensor) -> tf.Tensor | None:
    if weights is None:
        return None
    weights = _dense(f"aggregation_weights[{name}]", weights, tf.float32, (1,))
    if weights.shape[0] == 0:
        return None
    check_weights_type(weights, name)
    if weights.shape[0] is None:  # may turn out to be empty
        missing = tf.cast(tf.size(weights) == 0, tf.int32) * tf.size(ids)
        weights = tf.concat([weights, tf.ones([missing], weights.dtype)], 0)
    assertions = _assertions.require(
        tf.size(weights) == tf.size(ids),
        f"Feature '{name}' has {{weights}} weights for {{ids}} ids: give one for each, or none.",
        lambda: {"weights": tf.size(weights), "ids": tf.size(ids)},
    )
    return _assertions.after(assertions, weights)


def _batch_shape(name: str, shape: Any) -> list[Any] | None:
    if shape is None:
        return None
    if tf.is_tensor(shape):
        return tf.unstack(
            tf.cast(tf.reshape(shape, [-1]), tf.int32 if shape.dtype.size < 8 else tf.int64)
        )
    dims = shape if hasattr(shape, "__iter__") else [shape]
    label = f"Each size in batch_shapes[{name}]"
    return [dim if tf.is_tensor(dim) else check_integer(label, dim) for dim in dims]


def _dense(name: str, value: Any, empty_type: tf.DType, ranks: tuple[int, ...]) -> tf.Tensor:
    tensor = as_tensor(value, empty_type)
    if not isinstance(tensor, tf.Tensor) or tensor.shape.rank not in ranks:
        raise ValueError(
            f"{name} must be a dense tensor of rank {' or '.join(map(str, ranks))}; got a "
            f"{type(tensor).__name__} of shape {tensor.shape}."
        )
    return tensor
