"""The executor of stock ops, for XLA, GPUs, and machines without the op library."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_embag import _assertions, _gpu
from tf_embag.backends.executor import CallOptions, LocalExecutor
from tf_embag.backends.lookup import Lookup, Output
from tf_embag.backends.portable import lookup as portable_lookup
from tf_embag.backends.portable import update as portable_update
from tf_embag.backends.step import Step, Target


@dataclass(frozen=True)
class Portable(LocalExecutor):
    on_host: bool = False  # otherwise TensorFlow places the ops, on a GPU if there is one

    def pool(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
        with tf.device("CPU:0") if self.on_host else contextlib.nullcontext():
            return self._pool(lookups, call)

    def _pool(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
        pooled = portable_lookup.pool(lookups, self.check(lookups, call), call.zeros)
        return [one.output(rows, call.dtype) for one, rows in zip(lookups, pooled, strict=True)]

    def check(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Any]:
        if call.strict_divisors or not _gpu.is_target():
            return super().check(lookups, call)
        screened = [lookup.screened for lookup in lookups]
        ok = tf.reduce_all([one.ok() for one in screened])
        return _assertions.unless(ok, lambda: [op for one in screened for op in one.refuse()])

    def pool_max(self, lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
        return portable_lookup.pool_max(lookup)

    def update(self, targets: list[Target], step: Step) -> None:
        portable_update.update(targets, step)

    def sum_repeats(self, name: str, gradient: tf.IndexedSlices, rows: int) -> tf.IndexedSlices:
        return portable_update.sum_repeats(name, gradient, rows)
