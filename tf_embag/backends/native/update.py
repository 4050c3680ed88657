"""Optimizer steps in the C++ op, fused with the backward pass where the graph allows."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_embag.backends import library
from tf_embag.backends.native import arguments, fusion
from tf_embag.backends.step import Step, Target


def update(targets: list[Target], step: Step) -> None:
    """Takes one op call for the tables of each lookup, and one for all other gradients."""
    fused: dict[tf.Operation, dict[int, Target]] = {}
    others = []
    for target in targets:
        origin = fusion.origin_of(target.gradient, ("EmbagDirectTableGrad",))
        # It may also be the gradient of another variable.
        if origin is not None and _fits(target) and origin.place not in fused.get(origin.op, ()):
            fused.setdefault(origin.op, {})[origin.place] = target
        else:
            others.append(target)
    for op, own in fused.items():
        _update_fused(op, own, step)
    if others:
        slices = [(one.name, one.gradient, one.variable.shape[0]) for one in others]
        library.ops().embag_direct_update(
            **_slices_arguments(slices, [fusion.as_matrix(one.gradient) for one in others]),
            **fusion.step_arguments(others, step),
            window=[],
            every_row=step.every_row,
            round_sums=[False] * len(others),
        )


def sum_repeats(name: str, gradient: tf.IndexedSlices, rows: int) -> tf.IndexedSlices:
    def add_up(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        given = _slices_arguments([(name, gradient, rows)], [values])
        (ids,), (sums,) = library.ops().embag_direct_table_grad(**given, M=1, dtype=values.dtype)
        return ids, sums

    return fusion.sum_repeats(gradient, add_up)


def _slices_arguments(
    slices: list[tuple[str, tf.IndexedSlices, int]], matrices: list[tf.Tensor]
) -> dict[str, Any]:
    """Slices as a backward pass: a bag for each id, with its values as the upstream."""
    dtype, lookups = matrices[0].dtype, []
    for (name, gradient, rows), values in zip(slices, matrices, strict=True):
        shape = rows, values.shape[1]
        lookups.append(arguments.rows_of(name, None, dtype.name, shape, gradient.indices))

    def sizes() -> list[Any]:
        pairs = zip(lookups, matrices, strict=True)
        return [[one.source.rows, tf.shape(values, tf.int64)[1]] for one, values in pairs]

    return arguments.of_lookups(lookups, sizes=sizes) | {
        "upstreams": matrices,
        "divisors": tf.zeros([0], dtype),
        "winners": tf.zeros([0], tf.int32),
        "selected": list(range(len(slices))),
    }


def _fits(target: Target) -> bool:
    shape = target.gradient.dense_shape
    static = None if shape is None else tf.get_static_value(shape)
    return static is not None and target.variable.shape == static.tolist()


def _update_fused(op: tf.Operation, targets: dict[int, Target], step: Step) -> None:
    inputs, selected = list(op.inputs), op.get_attr("selected")
    end = len(inputs) - op.get_attr("N") - 2
    library.ops().embag_direct_update(
        **arguments.of_op(op, inputs[:end]),
        **_upstream_arguments(inputs[end:-2], _output_width(op)),
        divisors=inputs[-2],
        winners=inputs[-1],
        **fusion.step_arguments(list(targets.values()), step),
        selected=[selected[place] for place in targets],
        round_sums=[True] * len(targets),
    )


def _output_width(op: tf.Operation) -> int:
    widths = op.get_attr("widths")
    return sum(widths[table] for table in op.get_attr("table_ids"))


def _upstream_arguments(upstreams: list[tf.Tensor], width: int) -> dict[str, Any]:
    """The gradient of a concatenation copies out our columns. The update can read them in place.

    A matrix that is mostly other columns is still sliced, since it may come from another device.
    So is one of other rows, such as those of the other shards, whose number has no bound.
    """
    part = fusion.original(upstreams[0]).op
    if len(upstreams) == 1 and part.type == "Slice" and not part.control_inputs:
        matrix, begin, size = part.inputs
        columns = matrix.shape[1] if matrix.shape.rank == 2 else None
        from_concat = begin.op.type == "ConcatOffset" and begin.dtype == tf.int32
        if from_concat and columns is not None and width < columns <= 2 * width:
            return {"upstreams": [matrix], "window": [begin, size]}
    return {"upstreams": upstreams, "window": []}
