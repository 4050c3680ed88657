"""Keeps a gradient that reads its table from seeing an update that the program makes later.

A `tf.function` orders the ops that take the same handle. That misses the gradient of a nested
function or branch in two ways: it gets its handle from the forward call's outputs, and waiting for
a gradient function waits for none of its ops. So each later write is made to wait for those of
the gradient's results that the program uses. Other functions and their writes are left as they are.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)

_MARK = "_embag_read"  # an attribute of the stock ops with which the portable backend reads a table

_NATIVE_READS = {"EmbagLookup", "EmbagWeightsGrad", "EmbagDirectLookup", "EmbagDirectWeightsGrad"}
_STOCK_READS = {"ResourceGather", "ReadVariableOp"}
_CALLS = {"StatefulPartitionedCall", "If", "Case", "While"}

# For each call that writes must wait for, the name of the op that follows its results. They are
# names, since an op would keep its graph alive.
_gates: weakref.WeakKeyDictionary[tf.Graph, dict[str, str]] = weakref.WeakKeyDictionary()


class _Reads(NamedTuple):
    """Whether an op reads a table, and whether waiting for the op can leave such a read undone."""

    any: bool = False
    unordered: bool = False


@functools.cache
def keep() -> None:
    """Begins to keep that order. Importing the package does not, since it sees every function."""
    tf_functions.on_ordering(_order)


def reading_table() -> AbstractContextManager[None]:
    """Goes around the stock ops that read a table."""
    return tf_functions.marking_ops(_MARK)


def _order(op: tf.Operation, reads: Any, writes: Any) -> None:
    """Sees each op of a function in the program's order, and may see one more than once."""
    gates = _gates.get(op.graph, {})
    if op.name in gates:
        return
    # A function's results wait too, since a loop's next turn may start with a write.
    if gates and (writes or (op.type == "Identity" and not op.outputs[0].consumers())):
        tf_functions.run_after(
            op, [op.graph.get_operation_by_name(gate) for gate in gates.values()]
        )
    if op.type not in _CALLS or not (reads or writes):
        return
    found = _reads_of(op.node_def, op.graph, {})
    if found.unordered or (found.any and any(map(_comes_from_a_call, op.inputs))):
        _gates[op.graph] = gates | {op.name: _gate(op).name}


def _gate(call: tf.Operation) -> tf.Operation:
    used = [one for one in call.outputs if one.dtype != tf.resource and one.consumers()]
    with call.graph.as_default(), tf.device(call.device):
        return tf.group(call, *(tf.raw_ops.Identity(input=one) for one in used))


def _comes_from_a_call(handle: tf.Tensor) -> bool:
    while handle.dtype == tf.resource and handle.op.type == "Identity":
        handle = handle.op.inputs[0]
    return handle.dtype == tf.resource and handle.op.type in {*_CALLS, "IdentityN"}


def _reads_of(node: Any, graph: tf.Graph, known: dict[str, _Reads]) -> _Reads:
    if node.op not in _CALLS:
        portable = node.op in _STOCK_READS and _MARK in node.attr
        return _Reads(portable or node.op in _NATIVE_READS)
    return _combined([_reads_in(name, graph, known) for name in _functions_of(node)])


def _reads_in(name: str, graph: tf.Graph, known: dict[str, _Reads]) -> _Reads:
    if name not in known:
        definition, found = tf_functions.function_definition(graph, name), []
        awaited = set(definition.control_ret.values()) if definition else set()
        for node in definition.node_def if definition else ():
            if (reads := _reads_of(node, graph, known)).any:
                found.append(_Reads(True, reads.unordered or node.name not in awaited))
        known[name] = _combined(found)
    return known[name]


def _functions_of(node: Any) -> Iterator[str]:
    for value in node.attr.values():
        yield from (function.name for function in [value.func, *value.list.func] if function.name)


def _combined(found: list[_Reads]) -> _Reads:
    return _Reads(any(one.any for one in found), any(one.unordered for one in found))
