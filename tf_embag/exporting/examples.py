"""A signature that takes serialized `tf.train.Example`s, with a feature for each input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_embag import _assertions
from tf_embag._graphs import Watched
from tf_embag.exporting.signatures import Signature, take_apart
from tf_embag.ids.limits import NO_ID

# Ops through which padding reaches a lookup as it was.
_KEEPS_VALUES = {"Identity", "Cast", "EnsureShape", "Reshape", "ExpandDims", "Squeeze", "Pack"}
_KEEPS_VALUES |= {"ConcatV2", "StridedSlice"}
_READS_NO_VALUES = {"Shape", "ShapeN", "Size", "Rank"}


@dataclass
class Roles:
    """What the model's lookups do with its inputs, which decides how a short list is padded."""

    ids: set[str] = field(default_factory=set)
    ids_of_weights: dict[str, set[str]] = field(default_factory=dict)
    joined: dict[str, list[str]] = field(default_factory=dict)  # the Example's feature names

    @classmethod
    def of(cls, signature: Signature, traced: Any, lookups: Watched) -> Roles:
        names = [name for name, parts in signature.parts.items() for _ in parts]
        inputs = {tensor.op: name for tensor, name in zip(traced.inputs, names, strict=False)}
        roles = cls()
        for use in lookups.uses:
            ids, weights = (_origins(given, inputs) for given in (use.ids, use.weights))
            if not ids:  # such as the rows that a keyed table has found for the input's keys
                roles.ids_of_weights = dict.fromkeys(weights, ids) | roles.ids_of_weights
                continue
            roles.ids |= ids
            roles.ids_of_weights |= dict.fromkeys(weights, ids)
            if use.joined:
                roles.joined |= {name: list(use.joined) for name in ids}
                roles.joined |= {name: [f"{name}_{one}" for one in use.joined] for name in weights}
        # Any other layer would take the padding for a number.
        read_elsewhere = _read_outside_lookups(traced.outputs, lookups)
        roles.ids -= {name for op, name in inputs.items() if op in read_elsewhere}
        return roles


def parsing_signature(signature: Signature, roles: Roles, serve: Any) -> Any:
    """`serve` as a function of the one input `examples`, a vector of strings."""
    keys = {name: _keys(name, spec, roles) for name, spec in signature.specs.items()}
    features = {
        key: tf.io.RaggedFeature(_stored_type(name, spec.dtype), row_splits_dtype=tf.int64)
        for name, spec in signature.specs.items()
        for key in keys[name]
    }

    def serve_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        lists = tf.io.parse_example(examples, features)
        tensors = []
        for name, spec in signature.specs.items():
            own = [_cast(key, lists[key], spec.dtype) for key in keys[name]]
            if isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank:
                rows = own[0] if spec.shape.rank == 2 else _take_turns(own)
                tensors += [rows.values, tf.cast(rows.row_splits, spec.row_splits_dtype)]
            elif isinstance(spec, tf.SparseTensorSpec):
                tensors += [part for _, part in take_apart(name, _sparse(name, spec, own[0]))]
            else:
                tensors.append(_dense(name, spec, own[0], roles, lists))
        return serve(*tensors)

    spec = tf.TensorSpec([None], tf.string, "examples")
    return tf.function(serve_examples, autograph=False).get_concrete_function(spec)


def _origins(given: Any, inputs: dict[tf.Operation, str]) -> set[str]:
    """The model's inputs whose values reach a lookup as `given`."""
    if isinstance(given, tf.RaggedTensor | tf.SparseTensor):
        return _origins(given.values, inputs)
    if not tf.is_symbolic_tensor(given):
        return set()
    if given.op in inputs:
        return {inputs[given.op]}
    if given.op.type not in _KEEPS_VALUES:
        return set()
    count = given.op.get_attr("N") if given.op.type in ("Pack", "ConcatV2") else 1
    return {name for one in given.op.inputs[:count] for name in _origins(one, inputs)}


def _read_outside_lookups(outputs: Sequence[tf.Tensor], lookups: Watched) -> set[tf.Operation]:
    """The ops whose values reach an output without passing through a lookup."""
    pooled = tf.nest.flatten(lookups.outputs, expand_composites=True)
    ends = {one.op for one in pooled if tf.is_symbolic_tensor(one)}
    waiting, seen = [output.op for output in outputs], set()
    while waiting:
        op = waiting.pop()
        if op not in seen and op.type not in _READS_NO_VALUES and op not in ends:
            seen.add(op)
            waiting += [one.op for one in op.inputs]
    return seen


def _keys(name: str, spec: Any, roles: Roles) -> list[str]:
    """The features of an Example that make up an input."""
    shape = spec.shape
    if isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank:
        if shape.rank == 3 and spec.ragged_rank == 2 and shape[1] and name in roles.joined:
            return roles.joined[name]
        fits = shape.rank == 2
    elif isinstance(spec, tf.SparseTensorSpec):
        fits = shape.rank == 2
    else:
        fits = shape.rank in (1, 2) or (shape.rank > 2 and shape[1:].is_fully_defined())
    if not fits or shape[0] is not None:
        raise ValueError(
            f"A tf.Example holds one flat list for each feature, which cannot describe the input "
            f"'{name}' of shape {shape}. Make that input [batch], [batch, length] or a joined "
            "batch, with None for the batch size, or export without examples=True."
        )
    return [name]


def _stored_type(name: str, dtype: tf.DType) -> tf.DType:
    if dtype.is_integer or dtype.is_bool:
        return tf.int64
    if dtype.is_floating or dtype == tf.string:
        return tf.float32 if dtype.is_floating else tf.string
    raise TypeError(
        f"A tf.Example cannot hold the input '{name}', which is {dtype.name}. Use integers, floats "
        "or strings, or export without examples=True."
    )


def _cast(key: str, lists: tf.RaggedTensor, dtype: tf.DType) -> tf.RaggedTensor:
    if dtype == lists.dtype or not dtype.is_integer:
        return tf.cast(lists, dtype)
    narrow = tf.cast(lists.values, dtype)
    assertions = _assertions.require_none(  # or an id would wrap round to another row
        tf.cast(narrow, tf.int64) != lists.values,
        f"Feature '{key}' holds {{value}}, which does not fit the model's {dtype.name} input.",
        value=lists.values,
    )
    return lists.with_values(_assertions.after(assertions, narrow))


def _take_turns(features: Sequence[tf.RaggedTensor]) -> tf.RaggedTensor:
    """The first example's list of each feature, then the second's, and so on."""
    by_feature = tf.concat(features, 0)
    order = tf.transpose(tf.reshape(tf.range(by_feature.nrows()), [len(features), -1]))
    return tf.gather(by_feature, tf.reshape(order, [-1]))


def _sparse(name: str, spec: Any, lists: tf.RaggedTensor) -> tf.SparseTensor:
    sparse, length = lists.to_sparse(), spec.shape[1]
    if length is None:
        return sparse
    checks = _check_lengths(name, lists, lists.row_lengths() > length, f"at most {length}")
    shape = tf.stack([lists.nrows(), length])
    return tf.SparseTensor(sparse.indices, _assertions.after(checks, sparse.values), shape)


def _dense(name: str, spec: Any, lists: tf.RaggedTensor, roles: Roles, parsed: Any) -> tf.Tensor:
    """Ids, their weights and texts may be short or missing. Any other input would be guessed."""
    inner, lengths = spec.shape[1:], lists.row_lengths()
    size = inner.num_elements()
    longest = tf.maximum(tf.reduce_max(lengths), 0) if size is None else size
    # Only in a flat list is it clear which places are the missing ones.
    short_list_is_clear = inner.rank <= 1 and name not in roles.joined
    padding, checks = _padding(name, spec, roles), []
    if padding is None:
        rule = "as many as the longest of the batch" if size is None else str(size)
        checks += _check_lengths(name, lists, lengths != longest, rule)
    elif not short_list_is_clear:
        wrong = (lengths != longest) & (lengths > 0)
        checks += _check_lengths(name, lists, wrong, f"{size} or none")
    elif size is not None:
        checks += _check_lengths(name, lists, lengths > size, f"at most {size}")
    ids = sorted(roles.ids_of_weights.get(name, ()))
    if len(ids) == 1 and ids[0] in parsed:
        wrong = lengths != parsed[ids[0]].row_lengths()
        checks += _check_lengths(name, lists, wrong, f"one for each id of '{ids[0]}'")
    shape = tf.stack([lists.nrows(), longest])
    dense = lists.to_tensor(
        None if padding is None else tf.constant(padding, spec.dtype), shape=shape
    )
    if inner.rank != 1:
        dense = tf.reshape(dense, [-1, *inner])
    return _assertions.after(checks, dense)


def _padding(name: str, spec: Any, roles: Roles) -> Any:
    if spec.dtype == tf.string:
        return "" if name in roles.ids or spec.shape[1:].num_elements() == 1 else None
    if name in roles.ids:
        return NO_ID if spec.dtype in (tf.int32, tf.int64, tf.float32, tf.float64) else None
    return 0 if name in roles.ids_of_weights else None


def _check_lengths(name: str, lists: tf.RaggedTensor, wrong: tf.Tensor, rule: str) -> list[Any]:
    return _assertions.require_none(
        wrong,
        f"Example {{position}} has {{count}} values for the feature '{name}', which takes {rule}.",
        count=lists.row_lengths(),
    )
