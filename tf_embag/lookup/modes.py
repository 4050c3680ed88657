"""`mode_override`: its values, and what each does to the way a table is read."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_embag._arguments import check_choice
from tf_embag._internals import tf_functions
from tf_embag.backends.executor import CallOptions
from tf_embag.backends.source import Rewrite, Source
from tf_embag.distribute import replicas

MODES = ("unspecified", "inference", "training", "backward_pass_only")


def check_mode(mode: Any) -> str:
    """A `mode_override`, given as text or as a constant string tensor, under its one name."""
    if tf.is_tensor(mode):
        mode = tf.get_static_value(mode)
        if mode is None:
            raise ValueError("mode_override must be known while tracing: pass a constant string.")
        mode = mode.item() if getattr(mode, "size", 0) == 1 else mode
    mode = mode.decode() if isinstance(mode, bytes) else mode
    check_choice("mode_override", mode, (*MODES, "train"))
    return "training" if mode == "train" else mode


def as_read(source: Source, call: CallOptions, trained: bool = False) -> Source:
    """The table as this call reads it. `trained` is for a table that the call's layer trains."""
    copies, on_replica = replicas.copies_of(source.values), replicas.are_several()
    if tf.distribute.in_cross_replica_context():  # where a mirrored table has no handle
        source = replace(source, values=copies[0])
    if call.mode_override == "inference":
        return replace(source, frozen=True)
    max_norm = source.options.max_norm
    if not trained or max_norm is None:
        return source
    if call.zeros:  # the gradient of a call that rewrites
        return replace(source, clip_gradient=False)
    # Outside `strategy.run` no other replica is there to rewrite its own copy.
    variables = [source.values] if on_replica or tf_functions.tracing_for_xla() else copies
    return replace(
        source,
        options=replace(source.options, max_norm=None),  # the rows are then pooled as they are
        rewrite=Rewrite(max_norm, variables, on_replica),
    )
