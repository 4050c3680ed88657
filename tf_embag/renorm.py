"""Rewrites the rows that a training step uses so that they are within `max_norm`."""

from __future__ import annotations

import tensorflow as tf

from tf_embag.backends import Feature, Source
from tf_embag.backends.clipping import clip_rows
from tf_embag.backends.grouping import Groups
from tf_embag.backends.screening import screen


def rewrite_rows(source: Source, features: list[Feature]) -> None:
    assert source.options.max_norm is not None
    ids = tf.concat(
        [tf.where(screen(f).kept, tf.cast(f.bags.ids, tf.int64), -1) for f in features], 0
    )
    context = tf.distribute.get_replica_context()
    if context is not None and context.num_replicas_in_sync > 1:
        ids = context.all_gather(ids, 0)  # or the replicas' copies would diverge
    groups = Groups.of(tf.maximum(ids, 0), source.rows)
    used = groups.sum(tf.cast(ids >= 0, tf.int32)) > 0
    old = tf.stop_gradient(groups.read(source.values))
    new = clip_rows(
        tf.cast(old, source.math_type), source.options.max_norm, source.options.norm_type
    )
    groups.write(source.values, tf.where(used[:, None], tf.cast(new, old.dtype), old))
