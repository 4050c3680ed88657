"""Decides, before any batch is made, which tensors a batch holds and of what types."""

from __future__ import annotations

import difflib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf

from tf_embag.data.contents import Contents
from tf_embag.data.values import Column

Shape = tuple[int | None, ...]
Stored = dict[Contents, str]  # each way in which a column is stored, with one place that has it


class Described(Protocol):
    """What data tells about its columns before its rows are read."""

    def names(self) -> list[str]: ...

    def has(self, name: str) -> bool: ...

    def stored(self, name: str, infer: bool) -> Stored:
        """With `infer`, text has the type that its first cells suggest."""

    def absence(self) -> str:
        """Any likely reasons why a column is not found, as sentences."""


@dataclass(frozen=True)
class Output:
    """One tensor of a batch: a column, or the joined batch of several."""

    name: str
    columns: tuple[Column, ...]
    dtype: tf.DType
    shape: Shape  # without the batch
    form: str  # "dense", "ragged" or "sparse"
    sparse_shape: Shape = ()

    @property
    def fixed(self) -> list[int]:
        """The lengths before the first that varies."""
        return [n or 0 for n in itertools.takewhile(lambda n: n is not None, self.shape)]

    @property
    def depth(self) -> int:
        return len(self.shape) - len(self.fixed)

    @property
    def repeats(self) -> int:
        return math.prod(self.fixed)


@dataclass(frozen=True)
class Request:
    """The arguments of `dataset` that say what a batch holds."""

    inputs: Mapping[str, Any] | None
    labels: list[str]
    sample_weight: str | None
    joins: dict[str, list[str]]
    columns: list[str] | None
    dtypes: dict[str, tf.DType]
    list_sep: str | None


def plan_outputs(data: Described, request: Request) -> list[Output]:
    """The features, then the labels, then the sample weight."""
    features = _features(data, request)
    weights = [] if request.sample_weight is None else [request.sample_weight]
    _check_columns(data, "label", [name for name in request.labels if name not in request.joins])
    _check_columns(data, "sample_weight", weights)
    _check_dtypes(request, features, weights)
    outputs = [
        _declared(data, request, name, request.inputs[name])
        if request.inputs
        else _as_stored(data, request, name)
        for name in features
    ]
    outputs += [_as_stored(data, request, name, "label") for name in request.labels]
    return outputs + [_as_stored(data, request, name, "sample weight") for name in weights]


def _features(data: Described, request: Request) -> list[str]:
    for name, members in request.joins.items():
        if not members:
            raise ValueError(f"join['{name}'] is empty: list the columns to join.")
        _check_columns(data, f"join['{name}']", members)
    joins = [name for name in request.joins if name not in request.labels]
    if request.inputs:
        _check_known("join", joins, request.inputs, "an input")
        _check_columns(data, "inputs", [name for name in request.inputs if name not in joins])
        return list(request.inputs)
    if request.columns is None:
        joined = set(itertools.chain(*request.joins.values()))
        alone = [name for name in data.names() if name not in joined]
    else:
        _check_columns(data, "columns", alone := request.columns)
    if taken := [name for name in alone if name in request.joins]:
        raise ValueError(f"The joined batch '{taken[0]}' has the name of a column. Rename it.")
    others = {*request.labels, request.sample_weight}
    features = [name for name in dict.fromkeys(alone) if name not in others] + joins
    if not features:
        raise ValueError(f"No column is left to be a feature. The data has {data.names()}.")
    return features


def _check_columns(data: Described, argument: str, names: Iterable[str]) -> None:
    if absent := [name for name in names if not data.has(name)]:
        known = data.names()
        if fields := [name for name in known if name.startswith(f"{absent[0]}.")]:
            raise TypeError(f"Column '{absent[0]}' holds structs. Name their fields: {fields}.")
        _check_known(argument, absent, known, "a column", data.absence())


def _check_known(
    argument: str, names: Iterable[str], known: Iterable[str], what: str, reasons: str = ""
) -> None:
    known = dict.fromkeys(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Choose from {list(known)[:100]}."
            raise ValueError(f"{argument} names '{name}', which is not {what}. {hint}{reasons}")


def _check_dtypes(request: Request, features: list[str], weights: list[str]) -> None:
    others = [*request.labels, *weights, *itertools.chain(*request.joins.values())]
    _check_known("dtypes", request.dtypes, [*features, *others], "read")
    if request.inputs and (both := request.dtypes.keys() & request.inputs.keys() - set(others)):
        raise ValueError(
            f"inputs already gives the type of {sorted(both)}. Leave them out of dtypes."
        )


def _declared(data: Described, request: Request, name: str, declared: Any) -> Output:
    """The tensor for a `keras.Input`."""
    dtype, given = tf.as_dtype(declared.dtype), tuple(declared.shape[1:])
    form = "ragged" if declared.ragged else "sparse" if declared.sparse else "dense"
    members = request.joins.get(name)
    features: Shape = ()
    if members:
        if not given or given[0] not in (None, len(members)):
            raise ValueError(
                f"join['{name}'] has {len(members)} columns, so its input needs a shape such as "
                f"[{len(members)}, None]; got {list(given)}."
            )
        features, given = (len(members),), given[1:]
    shape = (None,) * len(given) if form == "sparse" else given
    columns = []
    for member in members or [name]:
        stored = data.stored(member, infer=False)
        own = _member_dtype(request, member, stored, dtype) if members else dtype
        splits = request.list_sep is not None and any(length != 1 for length in shape)
        _check_kinds(member, stored, own, parses_strings=splits)
        _check_shape(member, stored, shape, own, splits)
        keys = bool(members) and dtype == tf.int64
        list_sep = request.list_sep if splits else None
        columns.append(Column(member, own, shape, None, keys, list_sep, bool(members)))
    return Output(name, tuple(columns), dtype, (*features, *shape), form, (*features, *given))


def _as_stored(data: Described, request: Request, name: str, role: str | None = None) -> Output:
    """The tensor of a column or a joined batch for which there is no input."""
    members, asked = request.joins.get(name), request.dtypes.get(name)
    if role == "sample weight":
        asked = asked or tf.float32
    if members:
        return _joined_as_stored(data, request, name, members, role)
    stored = data.stored(name, infer=asked is None)
    dtype, shape = asked or _stored_dtype(name, stored), _stored_shape(name, stored)
    if request.inputs and dtype == tf.string and not asked:
        # A model's labels are numbers, which one bad cell of text would turn into strings.
        unparsed = data.stored(name, infer=False)
        if all(one.kind == "text" for one in unparsed):
            stored, dtype = unparsed, tf.float64
    if request.inputs and dtype == tf.bool:
        dtype = tf.int64  # Keras's class_weight takes no booleans
    _check_kinds(name, stored, dtype)
    null_error = _null_error(name, role, name in request.dtypes and dtype.is_floating)
    if not (role or asked or shape) and dtype == tf.int64:
        null_error = (
            f"Column '{name}' has a null, which may be a missing id or a missing number. Pass "
            f"inputs=model, or else dtypes={{'{name}': 'int64'}} to get NO_ID, or 'float32' to "
            "get NaN."
        )
    column = Column(name, dtype, shape, null_error, holds_keys=True)
    return Output(name, (column,), dtype, shape, "ragged" if None in shape else "dense")


def _joined_as_stored(
    data: Described, request: Request, name: str, members: list[str], role: str | None
) -> Output:
    asked = request.dtypes.get(name)
    stored = {one: data.stored(one, infer=one not in request.dtypes) for one in members}
    kinds = {contents.kind for one in stored.values() for contents in one} - {"null"}
    floats = {"float64" if kind == "time" else kind for kind in kinds}
    are_weights = floats and all(kind.startswith("float") for kind in floats)
    dtype = asked or (tf.as_dtype(max(floats)) if are_weights else tf.int64)
    columns = []
    for member in members:
        own = _member_dtype(request, member, stored[member], dtype)
        _check_kinds(member, stored[member], own)
        if len(_stored_shape(member, stored[member])) > 1:
            raise ValueError(
                f"Column '{member}' holds nested lists, but the joined batch '{name}' takes one "
                "id or one list for each row. Leave the column out of join."
            )
        null_error = _null_error(member, role, asked is not None and dtype.is_floating)
        columns.append(Column(member, own, (None,), null_error, holds_keys=True, joined=True))
    return Output(name, tuple(columns), dtype, (len(members), None), "ragged")


def _member_dtype(request: Request, name: str, stored: Stored, joined: tf.DType) -> tf.DType:
    """A joined batch of int64 takes strings too, as their keys."""
    asked = request.dtypes.get(name)
    if joined != tf.int64 or asked not in (None, tf.string):
        return joined
    if asked is None and any(one.kind == "string" for one in stored):
        return _stored_dtype(name, {one: at for one, at in stored.items() if one.kind != "text"})
    return asked or joined


def _null_error(name: str, role: str | None, asked_for_floats: bool) -> str | None:
    if role is None or (role == "label" and asked_for_floats):
        return None
    as_nan = f" To get NaN for a null number, pass dtypes={{'{name}': 'float32'}}."
    advice = as_nan if role == "label" else ""
    return f"The {role} '{name}' has a null. Drop those rows or fill them.{advice}"


def _stored_dtype(name: str, stored: Stored) -> tf.DType:
    kinds = {one.kind for one in stored} - {"null", "other"}
    if len(kinds) > 1 and kinds & {"string", "time"}:
        raise _conflict(name, stored, ", or ask for one in inputs or dtypes")
    floats = [kind for kind in kinds if kind.startswith("float")]
    if kinds == {"time"} or 0 < len(floats) < len(kinds):
        return tf.float64
    return tf.as_dtype(max(kinds, default="int64"))  # the wider type has the later name


def _stored_shape(name: str, stored: Stored) -> Shape:
    shape = max((one.shape for one in stored), key=len)
    if any(one.shape != shape for one in stored if one.kind != "null"):
        raise _conflict(name, stored)
    return shape


def _conflict(name: str, stored: Stored, other_cure: str = "") -> TypeError:
    return TypeError(
        f"Column '{name}' is {', '.join(stored.values())}. Store it as one type in all the "
        f"files{other_cure}."
    )


def _check_kinds(name: str, stored: Stored, dtype: tf.DType, parses_strings: bool = False) -> None:
    for contents, place in stored.items():
        if contents.kind == "other":
            raise TypeError(
                f"Column '{name}' holds {place}, which no tensor can. Convert it to numbers, "
                "strings or lists of them, or leave it out by passing inputs= or columns=."
            )
        if contents.kind == "string" and dtype != tf.string and not parses_strings:
            raise TypeError(
                f"Column '{name}' holds strings ({place}), which cannot be read as {dtype.name}. "
                'Convert it to numbers, or read it as strings: keras.Input(..., dtype="string").'
            )
        if dtype == tf.string and contents.kind not in ("string", "text", "int64", "null"):
            raise TypeError(
                f"Column '{name}' holds {place}, which has no single spelling as a string. "
                "Convert it to strings or integers first."
            )


def _check_shape(name: str, stored: Stored, shape: Shape, dtype: tf.DType, splits: bool) -> None:
    for contents, place in stored.items():
        added: Sequence[int | None] = shape[len(contents.shape) :]
        if splits and contents.kind in ("text", "string"):
            added = added[1:]
        elif contents.kind == "text" and dtype == tf.string and any(n != 1 for n in added):
            raise ValueError(
                f"The input for '{name}' takes lists, but the column is {place}. Pass list_sep to "
                "say what separates the strings in a cell."
            )
        elif len(shape) == 1 and not dtype.is_floating:
            added = ()  # a single id is a bag of one
        fits = contents.kind == "null" or all(n == 1 for n in added) or added == shape == (None,)
        if len(contents.shape) > len(shape) or not fits:
            raise ValueError(
                f"Column '{name}' is {place}, which does not fit an input of shape {list(shape)}. "
                "A single value needs the shape [], and a list needs [None] and ragged=True, or "
                "its length. For lists that are written as text, pass list_sep."
            )
