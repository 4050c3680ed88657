"""Registers the gradient of the lookup with TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)
from tf_embag.backends import library, ordering
from tf_embag.backends.native import arguments as op_arguments
from tf_embag.backends.native import outputs
from tf_embag.backends.native.table_gradient import TableReading
from tf_embag.backends.options import FLOAT_TYPES

_DETACHED = "embag_detached"

# Otherwise tf.function takes a lookup for a write, and runs lookups of one table in turn.
tf_functions.register_read_only_op("EmbagDirectLookup")
tf_functions.register_read_only_op("EmbagDirectWeightsGrad")


@tf.RegisterGradient("EmbagDirectLookup")
def _lookup_gradient(op: Any, *upstreams: Any) -> list[Any]:
    ordering.keep()
    with tf.device(op.outputs[0].device):  # no handle ties the table's gradient op to its device
        return _gradients(op, upstreams)


def _gradients(op: Any, upstreams: tuple[Any, ...]) -> list[Any]:
    tables, inputs = TableReading.all_of(op), list(op.inputs)
    arguments = op_arguments.of_op(op, inputs[len(tables) :])
    count = op.get_attr("N")
    dense, reached = outputs.read_upstreams(op, upstreams[:count])
    divisors, winners = op.outputs[count : count + 2]
    arguments |= {"upstreams": dense, "divisors": divisors, "winners": winners}
    table_ids = arguments["table_ids"]
    features = [f for f in range(len(table_ids)) if reached[0 if arguments["concatenate"] else f]]
    unwanted = set(getattr(op, "skip_input_indices", None) or ())

    weights = _weights_by_feature(arguments, len(tables), features)
    read = {position for own in weights.values() for position in own}
    for name, first in _first_weights(arguments, len(tables)).items():
        arguments[name] = [
            one if position in read else _detached(one)
            for position, one in enumerate(arguments[name], first)
        ]
    weighted = [f for f, own in weights.items() if own - unwanted]
    gradients = _weight_gradients(op, arguments, weighted) if weighted else {}
    gradients = {position: gradients[position] for position in read - unwanted}
    wanted = sorted({table_ids[f] for f in features} - unwanted)
    gradients |= _table_gradients(tables, arguments, [t for t in wanted if tables[t].trains])
    return [gradients.get(position) for position in range(len(inputs))]


def _first_weights(arguments: dict[str, Any], tables: int) -> dict[str, int]:
    """Where each list of weights begins among the lookup's inputs."""
    weights = tables + len(arguments["id_tensors"])
    positions = weights + len(arguments["weights"]) + len(arguments["sizes"])
    return {"weights": weights, "position_weights": positions}


def _weights_by_feature(
    arguments: dict[str, Any], tables: int, features: list[int]
) -> dict[int, set[int]]:
    """For each feature, where its weights and position weights are among the lookup's inputs."""
    firsts = _first_weights(arguments, tables)

    def numbered(flags: Iterable[bool], first: int) -> dict[int, int]:
        marked = [i for i, flag in enumerate(flags) if flag]
        return {i: position for position, i in enumerate(marked, first)}

    weighted = (tf.compat.as_str(layout) != "none" for layout in arguments["weight_layouts"])
    by_input = numbered(weighted, firsts["weights"])
    by_feature = numbered(arguments["by_position"], firsts["position_weights"])
    inputs = arguments["feature_inputs"]
    return {
        f: {one for one in (by_input.get(inputs[f]), by_feature.get(f)) if one is not None}
        for f in features
    }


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


def _weight_gradients(op: Any, arguments: dict[str, Any], features: list[int]) -> dict[int, Any]:
    """By position among the lookup's inputs. Only those of the `features` are worked out."""
    tables, rows = list(op.inputs)[: len(arguments["rows"])], list(arguments["rows"])
    paddings, storage = list(arguments["paddings"]), tf.compat.as_str(op.get_attr("storage"))
    # One row stands in for each table that it does not read, for the reason that `_detached` gives.
    unread = set(range(len(tables))) - {arguments["table_ids"][f] for f in features}
    for t in unread if storage in FLOAT_TYPES and not arguments["sizes"] else ():
        tables[t] = tf.zeros([1, arguments["widths"][t]], storage)
        rows[t], paddings[t] = 1, op_arguments.NO_PADDING
    lists = library.ops().embag_direct_weights_grad(
        tables=tables,
        **arguments | {"rows": rows, "paddings": paddings},
        **{name: op.get_attr(name) for name in ("storage", "max_norms", "norm_types")},
        selected=features,
    )
    firsts = _first_weights(arguments, len(tables)).values()
    return {i: one for own, at in zip(lists, firsts, strict=True) for i, one in enumerate(own, at)}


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
