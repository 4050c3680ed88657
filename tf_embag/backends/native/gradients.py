"""Registers the gradient of the lookup of `Bags` with TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)
from tf_embag.backends import library
from tf_embag.backends.native import op_call, outputs
from tf_embag.backends.native.table_gradient import TableReading

# Otherwise tf.function takes a lookup for a write, and runs lookups of one table in turn.
tf_functions.register_read_only_op("EmbagLookup")
tf_functions.register_read_only_op("EmbagWeightsGrad")


@tf.RegisterGradient("EmbagLookup")
def _lookup_gradient(op: Any, *upstreams: Any) -> list[Any]:
    with tf.device(op.outputs[0].device):  # no handle ties the table's gradient op to its device
        return _gradients(op, upstreams)


def _gradients(op: Any, upstreams: tuple[Any, ...]) -> list[Any]:
    tables, inputs = TableReading.all_of(op), list(op.inputs)
    table_ids, weighted = op.get_attr("table_ids"), op.get_attr("weighted")
    count = len(table_ids)
    dense, reached = outputs.read_upstreams(op, upstreams[:count])
    call = op_call.BackwardCall(op, inputs[len(tables) :] + dense + list(op.outputs)[count:])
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
