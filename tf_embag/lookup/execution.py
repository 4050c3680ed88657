"""The one route: lookups are grouped by where their tables are, and each group has one executor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_embag import _assertions
from tf_embag.backends import dispatch, ordering
from tf_embag.backends.executor import CallOptions, Executor
from tf_embag.backends.lookup import Lookup, Output, sources_of
from tf_embag.backends.native.executor import Native
from tf_embag.backends.source import Source
from tf_embag.distribute import devices, replicas, shards
from tf_embag.distribute.sharded_lookup import Sharded
from tf_embag.ids.joined import require_one_batch_size


def executor_for(source: Source) -> Executor:
    if source.executor is not None:
        return source.executor
    return Sharded() if shards.is_served(source.values) else dispatch.executor_for(source)


def execute(lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
    """An output for each lookup, or with `call.concatenate` one for all."""
    ordering.keep()
    executors = {source: executor_for(source) for source in sources_of(lookups)}
    groups = dispatch.group(lookups, lambda lookup: executors[lookup.source])
    ordinal = -1 if any(executor.has_queue for executor in groups) else call.device_ordinal
    if ordinal != -1:
        devices.local_device(ordinal)  # refused before anything is written
    if len(groups) == 1:
        outputs = _pool(*groups.popitem(), call)
    else:
        pooled = _pool_groups(groups, replace(call, concatenate=False))
        outputs = [pooled[lookup] for lookup in lookups]
    if call.concatenate and len(outputs) > 1:
        outputs = [Output(_concatenate(lookups, [output.values for output in outputs]))]
    placed = devices.place([output.values for output in outputs], ordinal)
    return [Output(values, old.mask) for values, old in zip(placed, outputs, strict=True)]


def _pool_groups(groups: dict[Executor, list[Lookup]], call: CallOptions) -> dict[Lookup, Output]:
    """No table may be written, now or by the step's update, before all the data is known good.

    So the first group waits for the checks of the others, which wait for its outputs. A native
    group goes first, since its op checks its data at no cost.
    """
    order = sorted(groups, key=lambda executor: not isinstance(executor, Native))
    earlier = [op for executor in order[1:] for op in executor.check(groups[executor], call)]
    pooled: dict[Lookup, Output] = {}
    for executor in order:
        with tf.control_dependencies(earlier):
            outputs = _pool(executor, groups[executor], call)
        if not pooled:
            earlier = tf.nest.flatten(outputs[0].values, expand_composites=True)[:1]
        pooled.update(zip(groups[executor], outputs, strict=True))
    return pooled


def _pool(executor: Executor, lookups: list[Lookup], call: CallOptions) -> list[Output]:
    rewritten = [source for source in sources_of(lookups) if source.rewrite is not None]
    if rewritten and not executor.rewrite_rows(lookups, rewritten):
        checks = executor.check(lookups, call)
        for source in rewritten:
            _rewrite(executor, source, [one for one in lookups if one.source is source], checks)
    return executor.pool(lookups, call)


def _rewrite(executor: Executor, source: Source, users: list[Lookup], checks: list[Any]) -> None:
    assert source.rewrite is not None and source.rows is not None
    ids = _assertions.after(checks, tf.concat([user.kept_ids() for user in users], 0))
    if source.rewrite.across_replicas:
        ids = replicas.rows_in_use(ids, source.rows)
    for variable in source.rewrite.variables:
        executor.rewrite_ids(source, variable, ids)


def _concatenate(lookups: Sequence[Lookup], outputs: list[tf.Tensor]) -> tf.Tensor:
    sizes = tf.stack(tf.shape_n(outputs))[:, 0]
    with tf.control_dependencies(require_one_batch_size([one.name for one in lookups], sizes)):
        return tf.concat(outputs, 1)
