"""The step from keys to rows, which goes ahead of an unchanged lookup."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_embag._graphs import export_graph, is_for_serving
from tf_embag._internals import (
    keras_layers,
    tf_functions,
)
from tf_embag.ids.inputs import Inputs
from tf_embag.keys.feature_keys import KeyedFeature
from tf_embag.keys.routes import ByTable, Rows, route_for

# Looks up rows. With `True` it gives the tables no gradient.
Pool = Callable[[Inputs, bool], Any]


def look_up(inputs: Inputs, features: Mapping[str, KeyedFeature], trains: bool, pool: Pool) -> Any:
    """`pool` of the inputs with rows for their keys. A call that `trains` admits new keys."""
    if not features:
        return pool(inputs, False)
    mapped = {name: one for name, one in features.items() if one.table.keys is not None}
    if export_graph() == "convertible":
        raise ValueError(
            f"Table '{next(iter(features.values())).table.name}' has keys=, and LiteRT and ONNX "
            'lack the 64-bit operations that hash a key. Export with format="saved_model".'
        )
    if mapped and tf_functions.tracing_for_xla():
        raise ValueError(
            f"Table '{next(iter(mapped.values())).table.name}' has keys=Keys(...), whose map "
            "cannot run under XLA or on a TPU. Use jit_compile=False, or compile the dense "
            'layers alone. With keys="hash", integer keys compile.'
        )
    # Keras's stateless scope must change no variable.
    trains = trains and not (keras_layers.in_stateless_scope() or is_for_serving())
    admitting = {name: one for name, one in mapped.items() if trains and one.table.trainable}
    if admitting:
        route = route_for(inputs, admitting, admits=True)
        inputs = route.keys.with_rows(route.admit())
    if reading := {name: one for name, one in features.items() if name not in admitting}:
        route = route_for(inputs, reading)
        if mapped and not trains:
            return _read_steadily(
                route, lambda rows, again: pool(route.keys.with_rows(rows), again)
            )
        inputs = route.keys.with_rows(route.find()[0])
    return pool(inputs, False)


def hashed(inputs: Inputs, features: Mapping[str, KeyedFeature]) -> Inputs:
    """The inputs with rows for their keys, in stock ops, where no table has a map."""
    if not features:
        return inputs
    route = ByTable(inputs, features)
    return route.keys.with_rows(route.find()[0])


def _read_steadily(route: ByTable, pool: Callable[[Rows, bool], Any]) -> Any:
    """Pools again if a row has changed hands meanwhile, so that no key reads another's row.

    Nothing is locked, and training is never held up. Keys can only drop out, so the turns end.
    """
    rows, versions = route.find()
    # Stock ops read the whole variable, which needs no rows and could come before the search.
    with tf.control_dependencies([versions]):
        outputs = pool(rows, False)
    first = _values(outputs)
    with tf.control_dependencies(first):
        changed = tf.reduce_any(tf.not_equal(route.versions(), versions))

    def turn(_: Any, rows: Rows, values: list[tf.Tensor]) -> tuple[Any, ...]:
        values = [tf.stop_gradient(one) for one in _values(pool(rows, True))]
        with tf.control_dependencies(values):
            left = route.find(versions)[0]
        fewer = [tf.reduce_any(tf.not_equal(a, b)) for a, b in zip(rows, left, strict=True)]
        return tf.reduce_any(fewer), left, values

    if tf.executing_eagerly() and not changed:
        return outputs
    start = changed, rows, [tf.stop_gradient(one) for one in first]
    any_shape = tf.nest.map_structure(lambda one: tf.TensorShape(None), start[1:])
    last = tf.while_loop(lambda again, *_: again, turn, start, (changed.shape, *any_shape))[2]
    chosen = (
        tf.ensure_shape(tf.where(changed, tf.stop_gradient(new), old), old.shape)
        for new, old in zip(last, first, strict=True)
    )
    return tf.nest.map_structure(lambda output: _with_values(output, next(chosen)), outputs)


def _values(outputs: Any) -> list[tf.Tensor]:
    return [getattr(one, "flat_values", one) for one in tf.nest.flatten(outputs)]


def _with_values(output: Any, values: tf.Tensor) -> Any:
    if isinstance(output, tf.RaggedTensor):
        return output.with_flat_values(values)
    if (mask := keras_layers.get_keras_mask(output)) is not None:
        keras_layers.set_keras_mask(values, mask)
    return values
