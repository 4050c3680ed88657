"""What a graph is traced for, and what it holds, which decides where it can be loaded."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag._internals import (
    tf_functions,
)

PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


def op_types(graph: tf.Graph) -> set[str]:
    """The types of the graph's ops, and of those in the functions that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return {node.op for body in bodies for node in body}


_serving: ContextVar[bool] = ContextVar("serving", default=False)


@contextlib.contextmanager
def for_serving() -> Iterator[None]:
    """What is traced within it admits no key, even in a layer that is told to train."""
    token = _serving.set(True)
    try:
        yield
    finally:
        _serving.reset(token)


def is_for_serving() -> bool:
    return _serving.get()


_export: ContextVar[str | None] = ContextVar("export", default=None)


@contextlib.contextmanager
def exporting(graph: str | None) -> Iterator[None]:
    """Has this thread trace portable lookups as the `"serving"` or the `"convertible"` graph."""
    token = _export.set(graph)
    try:
        yield
    finally:
        _export.reset(token)


def export_graph() -> str | None:
    """The graph that `exporting` asked for, unless XLA will compile this part of the model."""
    return None if tf_functions.tracing_for_xla() else _export.get()


class IdUse(NamedTuple):
    """Tensors that a lookup was given."""

    ids: Any
    weights: Any
    joined: Sequence[str]  # the features of a joined batch; otherwise empty


@dataclass
class Watched:
    """What the lookups of a trace took and gave, from which an export can tell its ids."""

    uses: list[IdUse] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


_watched: ContextVar[Watched | None] = ContextVar("watched", default=None)


@contextlib.contextmanager
def watching_lookups() -> Iterator[Watched]:
    watched = Watched()
    token = _watched.set(watched)
    try:
        yield watched
    finally:
        _watched.reset(token)


def note_ids(ids: Any, weights: Any, joined: Sequence[str] = ()) -> None:
    if (watched := _watched.get()) is not None:
        watched.uses.append(IdUse(ids, weights, joined))


def note_outputs(outputs: Any) -> None:
    if (watched := _watched.get()) is not None:
        watched.outputs.append(outputs)
