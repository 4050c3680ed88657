"""Registers the gradient of the direct lookup with TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)
from tf_embag.backends import library
from tf_embag.backends.native import op_call, outputs
from tf_embag.backends.native.table_gradient import TableReading
from tf_embag.backends.options import FLOAT_TYPES

_DETACHED = "embag_detached"

# Otherwise tf.function takes a lookup for a write, and runs lookups of one table in turn.
tf_functions.register_read_only_op("EmbagDirectLookup")
tf_functions.register_read_only_op("EmbagDirectWeightsGrad")


@tf.RegisterGradient("EmbagDirectLookup")
def _lookup_gradient(op: Any, *upstreams: Any) -> list[Any]:
    with tf.device(op.outputs[0].device):  # no handle ties the table's gradient op to its device
        return _gradients(op, upstreams)


def _gradients(op: Any, upstreams: tuple[Any, ...]) -> list[Any]:
    tables, inputs = TableReading.all_of(op), list(op.inputs)
    arguments = op_call.direct_arguments(op, inputs[len(tables) :])
    dense, reached = outputs.read_upstreams(op, upstreams[:-2])
    arguments |= {"upstreams": dense, "divisors": op.outputs[-2], "winners": op.outputs[-1]}
    table_ids = arguments["table_ids"]
    features = [f for f in range(len(table_ids)) if reached[0 if arguments["concatenate"] else f]]
    unwanted = set(getattr(op, "skip_input_indices", None) or ())

    first = len(inputs) - len(arguments["weights"])
    places = _places_of_weights(arguments, features)
    arguments["weights"] = [
        one if place in places.values() else _detached(one)
        for place, one in enumerate(arguments["weights"])
    ]
    places = {f: place for f, place in places.items() if first + place not in unwanted}
    of_weights = _weight_gradients(op, arguments, places) if places else {}
    wanted = sorted({table_ids[f] for f in features} - unwanted)
    of_tables = _table_gradients(tables, arguments, [t for t in wanted if tables[t].trains])
    return [of_tables.get(i, of_weights.get(i - first)) for i in range(len(inputs))]


def _places_of_weights(arguments: dict[str, Any], features: list[int]) -> dict[int, int]:
    """For those of the features that have weights, the place of these among the op's."""
    layouts = map(tf.compat.as_str, arguments["weight_layouts"])
    weighted = [number for number, layout in enumerate(layouts) if layout != "none"]
    places = {number: place for place, number in enumerate(weighted)}
    inputs = arguments["feature_inputs"]
    return {f: places[inputs[f]] for f in features if inputs[f] in places}


def _detached(weights: tf.Tensor) -> tf.Tensor:
    """Weights that no gradient reaches, in a form that keeps it so.

    Under a persistent tape, each input that a function's gradient reads gets zeros for a gradient.
    """
    if not tf.is_symbolic_tensor(weights) or weights.graph is tf.compat.v1.get_default_graph():
        return weights
    # TensorFlow builds the gradient again and again, until it asks for nothing new.
    for consumer in weights.consumers():
        if consumer.type == "StopGradient" and consumer.name.startswith(_DETACHED):
            return consumer.outputs[0]
    with weights.graph.as_default(), weights.graph.name_scope(None):
        return tf.stop_gradient(weights, _DETACHED)


def _weight_gradients(
    op: Any, arguments: dict[str, Any], places: dict[int, int]
) -> dict[int, tf.Tensor]:
    """Of the features in `places`, by the place of their weights."""
    tables, rows = list(op.inputs)[: len(arguments["rows"])], list(arguments["rows"])
    paddings, storage = list(arguments["paddings"]), tf.compat.as_str(op.get_attr("storage"))
    # One row stands in for each table that it does not read, for the reason that `_detached` gives.
    unread = set(range(len(tables))) - {arguments["table_ids"][f] for f in places}
    for t in unread if storage in FLOAT_TYPES else ():
        tables[t] = tf.zeros([1, arguments["widths"][t]], storage)
        rows[t], paddings[t] = 1, op_call.NO_PADDING
    gradients = library.ops().embag_direct_weights_grad(
        tables=tables,
        **arguments | {"rows": rows, "paddings": paddings},
        **{name: op.get_attr(name) for name in ("storage", "max_norms", "norm_types")},
        selected=list(places),
    )
    return {place: gradients[place] for place in places.values()}


def _table_gradients(
    tables: list[TableReading], arguments: dict[str, Any], wanted: list[int]
) -> dict[int, Any]:
    gradients = {}
    for dtype in dict.fromkeys(tables[t].sums_type for t in wanted):
        selected = [t for t in wanted if tables[t].sums_type == dtype]
        rows, sums = library.ops().embag_direct_table_grad(
            **arguments, M=len(selected), selected=selected, dtype=dtype
        )
        for t, own_rows, own_sums in zip(selected, rows, sums, strict=True):
            gradients[t] = tables[t].gradient(own_rows, own_sums)
    return gradients
