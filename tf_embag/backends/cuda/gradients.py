"""Registers the gradient of the lookup of `Bags` with TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)
from tf_embag.backends import library, ordering
from tf_embag.backends.cuda import arguments
from tf_embag.backends.native import outputs
from tf_embag.backends.native.table_gradient import TableReading

# Otherwise tf.function takes a lookup for a write, and runs lookups of one table in turn.
tf_functions.register_read_only_op("EmbagLookup")
tf_functions.register_read_only_op("EmbagWeightsGrad")


class _BagReading(TableReading):
    def attributes(self) -> dict[str, Any]:
        """For another op that reads the table."""
        return {
            "storage": self.storage,
            "rows": [self.rows],
            "widths": [self.width],
            "max_norms": [self.max_norm],
            "norm_types": [self.norm_type],
        }

    def row_count(self) -> Any:
        return self.rows if self.rows >= 0 else self.shape()[0]

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        given = arguments.slices_arguments("table", rows, tf.zeros([0], self.sums_type))
        for name in arguments.BACKWARD_INPUTS[len(arguments.FEATURE_INPUTS) :]:
            del given[name]
        lookup = library.ops().embag_lookup(
            tables=[self.values],
            **given,
            **self.attributes() | {"max_norms": ["inf"]},
            gradients=["sparse"],
            clip_gradients=[False],
        )
        return lookup.pooled[0]


@tf.RegisterGradient("EmbagLookup")
def _lookup_gradient(op: Any, *upstreams: Any) -> list[Any]:
    ordering.keep()
    with tf.device(op.outputs[0].device):  # no handle ties the table's gradient op to its device
        return _gradients(op, upstreams)


def _gradients(op: Any, upstreams: tuple[Any, ...]) -> list[Any]:
    tables, inputs = _BagReading.all_of(op), list(op.inputs)
    table_ids, weighted = op.get_attr("table_ids"), op.get_attr("weighted")
    count = len(table_ids)
    dense, reached = outputs.read_upstreams(op, upstreams[:count])
    call = arguments.BackwardCall(op, inputs[len(tables) :] + dense + list(op.outputs)[count:])
    unwanted = set(getattr(op, "skip_input_indices", None) or ())
    gradients: list[Any] = [None] * len(inputs)
    for number, table in enumerate(tables):
        features = [f for f in range(count) if table_ids[f] == number]
        for f in features:
            position = len(tables) + 2 * count + f
            if weighted[f] and reached[f] and position not in unwanted:
                gradients[position] = library.ops().embag_weights_grad(
                    tables=[table.values], **call.of_table(number, [f]), **table.attributes()
                )
        if table.trains and number not in unwanted and any(reached[f] for f in features):
            rows, sums = library.ops().embag_table_grad(
                **call.of_table(number, features),
                table_rows=table.row_count(),
                dtype=table.sums_type,
            )
            gradients[number] = table.gradient(rows, sums)
    return gradients
