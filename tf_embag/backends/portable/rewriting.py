"""Brings rows of a variable within `max_norm`, in stock ops."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from tf_embag.backends.marks import mark_written
from tf_embag.backends.portable import combiners
from tf_embag.backends.portable.clipping import clip_rows
from tf_embag.backends.portable.grouping import Groups
from tf_embag.backends.source import Source


def rewrite_ids(source: Source, variable: tf.Variable, ids: tf.Tensor) -> None:
    """Negative ids are left out."""
    assert source.rewrite is not None
    groups = Groups.of(tf.maximum(ids, 0), variable.shape[0])
    used = combiners.any_in_bag(ids >= 0, groups.group_of_id, tf.size(groups.rows))
    old = tf.stop_gradient(groups.read(variable))
    new = tf.cast(old, source.math_type)
    new = clip_rows(new, source.rewrite.max_norm, source.options.norm_type)
    new = tf.where(used[:, None], tf.cast(new, old.dtype), old)
    if source.rewrite.on_server:  # writing back an old row could undo another worker's step
        changed = tf.where(tf.reduce_any(tf.not_equal(new, old), 1))[:, 0]
        groups = replace(groups, rows=tf.gather(groups.rows, changed), mirrored=None)
        new = tf.gather(new, changed)
    mark_written(variable, groups.rows, [groups.write(variable, new)])
