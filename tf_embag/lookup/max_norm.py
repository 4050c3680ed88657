"""Rewrites the rows that a training step uses so that they are within `max_norm`."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)
from tf_embag.backends.choice import device_kind, is_native
from tf_embag.backends.marks import mark_written
from tf_embag.backends.native.direct import clip_rows_of
from tf_embag.backends.portable.clipping import clip_rows
from tf_embag.backends.portable.grouping import Groups
from tf_embag.backends.portable.screening import screen
from tf_embag.backends.source import Lookup, Source
from tf_embag.distribute import replicas, sharded_lookup, shards


def rewrite_rows(source: Source, features: list[Lookup]) -> None:
    ids = tf.concat(
        [tf.where(screen(f).kept, tf.cast(f.bags.ids, tf.int64), -1) for f in features], 0
    )
    if shards.is_served(source.values):
        for shard, rows in sharded_lookup.split_ids(source.values, ids):
            with shards.on_server(shard):
                _rewrite(source, shard, rows)
        return
    if replicas.are_several():  # or the replicas' copies would diverge
        ids = replicas.rows_in_use(ids, source.values.shape[0])
    # Outside `strategy.run` no other replica is there to rewrite its own copy.
    on_replica = replicas.are_several() or tf_functions.tracing_for_xla()
    for copy in [source.values] if on_replica else replicas.copies_of(source.values):
        _rewrite(source, copy, ids)


def _rewrite(source: Source, variable: tf.Variable, ids: tf.Tensor) -> None:
    """Negative ids are left out."""
    if is_native(variable.device, source.storage) and device_kind(variable.device) == "CPU":
        clip_rows_of(source, variable, ids)
        return
    max_norm = source.options.max_norm
    assert max_norm is not None
    groups = Groups.of(tf.maximum(ids, 0), variable.shape[0])
    used = groups.sum(tf.cast(ids >= 0, tf.int32)) > 0
    old = tf.stop_gradient(groups.read(variable))
    new = clip_rows(tf.cast(old, source.math_type), max_norm, source.options.norm_type)
    new = tf.where(used[:, None], tf.cast(new, old.dtype), old)
    if shards.is_served(variable):  # writing back an old row could undo another worker's step
        changed = tf.where(tf.reduce_any(tf.not_equal(new, old), 1))[:, 0]
        groups = replace(groups, rows=tf.gather(groups.rows, changed), mirrored=None)
        new = tf.gather(new, changed)
    mark_written(variable, groups.rows, [groups.write(variable, new)])
