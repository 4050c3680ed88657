"""Lookups and updates by the ops that take `Bags`. Stock ops make the bags, and do the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_embag.backends import library
from tf_embag.backends.cuda import arguments
from tf_embag.backends.executor import CallOptions, LocalExecutor
from tf_embag.backends.lookup import Lookup, Output, check_one_count
from tf_embag.backends.native import arguments as shared
from tf_embag.backends.native import fusion, outputs
from tf_embag.backends.step import Step, Target


@dataclass(frozen=True)
class Cuda(LocalExecutor):
    device: str
    storage: str

    def pool(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
        pooled = self._look_up(lookups, call).pooled
        with shared.on_device(self.device):
            pooled = outputs.marked(pooled)
        return [one.output(rows, call.dtype) for one, rows in zip(lookups, pooled, strict=True)]

    def pool_max(self, lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
        result = self._look_up([lookup], CallOptions())
        return result.pooled[0], result.winners[0]

    def update(self, targets: list[Target], step: Step) -> None:
        origins = [fusion.origin_of(one.gradient, ("EmbagTableGrad",)) for one in targets]
        library.ops().embag_update(
            **arguments.join(map(_backward_arguments, targets, origins)),
            **fusion.step_arguments(targets, step),
            round_sums=[origin is not None for origin in origins],
        )

    def sum_repeats(self, name: str, gradient: tf.IndexedSlices, rows: int) -> tf.IndexedSlices:
        def add_up(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            given = arguments.slices_arguments(name, gradient.indices, values)
            return library.ops().embag_table_grad(**given, table_rows=rows, dtype=values.dtype)

        with shared.on_device(self.device):
            return fusion.sum_repeats(gradient, add_up)

    def _look_up(self, lookups: Sequence[Lookup], call: CallOptions) -> Any:
        # This op has one combiner for each table, so a table with several goes in once for each.
        readings = list(dict.fromkeys((one.source, one.pooling) for one in lookups))
        sources = [source for source, _ in readings]
        check_one_count(sources)
        bags, dtype = [one.bags for one in lookups], sources[0].math_type
        with shared.on_device(self.device):
            empty = tf.zeros([0], dtype)
            return library.ops().embag_lookup(
                tables=[shared.table_input(source) for source in sources],
                ids=[one.ids for one in bags],
                splits=[one.splits for one in bags],
                weights=[empty if x.weights is None else tf.cast(x.weights, dtype) for x in bags],
                weighted=[one.weights is not None for one in bags],
                table_ids=[readings.index((one.source, one.pooling)) for one in lookups],
                feature_names=[one.name for one in bags],
                combiners=[combiner for _, combiner in readings],
                storage=self.storage,
                **shared.table_attributes(sources),
                **shared.norm_attributes(sources),
                **shared.gradient_attributes(sources),
                strict_divisors=call.strict_divisors,
                zeros=call.zeros,
            )


def _backward_arguments(target: Target, origin: fusion.Origin | None) -> shared.Arguments:
    if origin is None:
        values = fusion.as_matrix(target.gradient)
        return arguments.slices_arguments(target.name, target.gradient.indices, values)
    call = arguments.BackwardCall(origin.op, list(origin.op.inputs)[:-1])
    return call.of_table(0, range(origin.op.get_attr("N")))
