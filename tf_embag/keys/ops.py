"""The ops of keyed tables. Tables with a map come first in each list of tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)
from tf_embag.backends import library
from tf_embag.backends.native.arguments import of_ids
from tf_embag.ids.conversion import values_of
from tf_embag.ids.id_tensor import Given, IdTensor
from tf_embag.keys.layout import KeyedTable, KeyFeature, MapVariables

Rows = dict[IdTensor, tf.Tensor]  # for each tensor of keys, in the shape of its values

for _op in ("EmbagFindKeys", "EmbagKeyVersions", "EmbagSnapshot", "EmbagDrawRowLists"):
    tf_functions.register_read_only_op(_op)
for _op in ("EmbagBeginUpdate", "EmbagBeginUpdates"):
    tf_functions.register_read_only_op(_op)
for _op in (
    "EmbagFindKeys",
    "EmbagAdmitKeys",
    "EmbagDrawRows",
    "EmbagDrawRowLists",
    "EmbagSnapshot",
):
    tf.no_gradient(_op)


def handles(*maps: MapVariables) -> list[tf.Tensor]:
    return [variable.handle for one in maps for variable in one]


def find(
    tables: Sequence[KeyedTable], features: Sequence[KeyFeature], as_of: Any = None
) -> tuple[Rows, tf.Tensor]:
    """The rows, and each map's version. Rows that changed hands after `as_of` are not found."""
    as_of = tf.zeros([0], tf.int64) if as_of is None else as_of
    rows, versions = library.ops().embag_find_keys(**_arguments(tables, features), as_of=as_of)
    return _by_input(features, rows), versions


def versions(maps: Sequence[MapVariables]) -> tf.Tensor:
    return library.ops().embag_key_versions(handles(*maps))


def admit(
    tables: Sequence[KeyedTable], features: Sequence[KeyFeature], trainer: Any, with_gradient: bool
) -> tuple[Rows, list[tuple[tf.Tensor, tf.Tensor]]]:
    """The rows, and for each map the rows that it has set aside, with their entries."""
    mapped = [table for table in tables if table.map is not None]
    counting = [table.map._replace(waiting=table.waiting) for table in tables if table.map]
    rows, new_rows, new_entries = library.ops().embag_admit_keys(
        **_arguments(tables, features) | {"maps": handles(*counting)},
        trainer=trainer,
        M=len(mapped),
        evictions=[table.evict or "none" for table in mapped],
        min_counts=[table.min_count for table in mapped],
        table_blocks=[table.waiting_blocks for table in mapped],
        with_gradient=with_gradient,
    )
    return _by_input(features, rows), list(zip(new_rows, new_entries, strict=True))


def _arguments(tables: Sequence[KeyedTable], features: Sequence[KeyFeature]) -> dict[str, Any]:
    ids = of_ids(
        [feature.name for feature in features],
        [Given(feature.keys, feature.column) for feature in features],
        [feature.window for feature in features],
        tf.float32,
    )
    return ids | {
        "maps": handles(*(table.map for table in tables if table.map is not None)),
        "I": len(ids["forms"]),
        "table_ids": [feature.table for feature in features],
        "hashed_rows": [table.hashed_rows for table in tables],
        "paddings": [table.padding for table in tables],
    }


def _by_input(features: Sequence[KeyFeature], rows: Sequence[tf.Tensor]) -> Rows:
    by_input = dict(zip(dict.fromkeys(feature.keys for feature in features), rows, strict=True))
    for tensor, own in by_input.items():
        own.set_shape(values_of(tensor.ids).shape)
    return by_input
