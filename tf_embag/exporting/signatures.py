"""A model's call as a function of named, plain tensors, which is all that a server can send."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_embag import _assertions
from tf_embag._graphs import export_graph, for_serving
from tf_embag.backends import library
from tf_embag.ids.end_to_end import FEWEST_TOGETHER, EndToEnd, check_splits
from tf_embag.ids.splits import are_valid

_EXAMPLE = 'input_signature={"history": tf.RaggedTensorSpec([None, None], tf.int64)}'


class Signature:
    """A model's inputs by name.

    Attributes:
        specs: Each input's spec, in the form that the model takes.
        parts: The specs of the plain tensors that stand for each input.
    """

    def __init__(self, model: keras.Layer, input_signature: Any) -> None:
        self._model, self._arguments = model, _arguments(model, input_signature)
        specs = [_as_spec(leaf) for leaf in keras.tree.flatten(self._arguments)]
        names = _input_names(model, self._arguments)
        if bad := [name for name in names if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.A)]:
            raise ValueError(
                f"An export cannot have the inputs {bad}: rename them with ASCII letters, digits, "
                "'_', '.' and '-'."
            )
        parts = [_part_specs(name, spec) for name, spec in zip(names, specs, strict=True)]
        # TensorFlow tells arguments apart by these forms of their names.
        plain = (re.sub(r"\W", "_", part.name).lower() for own in parts for part in own)
        _check_distinct("inputs", plain)
        _check_distinct("inputs", names)
        self.specs = dict(zip(names, specs, strict=True))
        self.parts = dict(zip(names, parts, strict=True))

    def trace(self, native_checks: bool = False) -> tf.types.experimental.ConcreteFunction:
        """The model's inference, from plain tensors by name to a dict of plain tensors.

        With `native_checks`, one call of the op library checks the row splits of all inputs.
        """

        def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            remaining = iter(tensors)
            parts = {name: [next(remaining) for _ in own] for name, own in self.parts.items()}
            checked = self._check_together(parts, native_checks)
            inputs = [
                _assemble(name, spec, parts[name], checked.get(name))
                for name, spec in self.specs.items()
            ]
            arguments = keras.tree.pack_sequence_as(self._arguments, inputs)
            with for_serving():
                outputs = self._model(*arguments, training=False)
            names = _output_names(self._model, outputs)
            named = zip(names, keras.tree.flatten(outputs), strict=True)
            plain = [pair for name, value in named for pair in take_apart(name, value)]
            _check_distinct("outputs", (name for name, _ in plain))
            return dict(plain)

        specs = [part for own in self.parts.values() for part in own]
        return tf.function(serve, autograph=False).get_concrete_function(*specs)

    def _check_together(
        self, parts: Mapping[str, list[tf.Tensor]], natively: bool
    ) -> dict[str, tf.Tensor]:
        """The innermost int64 row splits of the ragged inputs, once they are known to be good."""
        names = [
            name
            for name, spec in self.specs.items()
            if getattr(spec, "ragged_rank", 0) and spec.row_splits_dtype == tf.int64
        ]
        values, splits = ([parts[name][i] for name in names] for i in (0, -1))
        subjects = [self.parts[name][-1].name for name in names]
        if names and natively:
            checked = library.ops().embag_check_splits(splits=splits, values=values, names=subjects)
        elif len(names) >= FEWEST_TOGETHER and export_graph() == "serving":
            shapes = [tf.shape(one, tf.int64) for one in values]
            counts = tf.concat([one if one.shape[0] == 1 else one[:1] for one in shapes], 0)
            with tf.control_dependencies(check_splits(EndToEnd(splits), counts, subjects)):
                checked = tf.identity_n(splits)
        else:
            return {}
        return dict(zip(names, checked, strict=True))


def _arguments(model: keras.Layer, input_signature: Any) -> list[Any]:
    """A description of each positional argument of the model's call."""
    declared = _declared_inputs(model)
    if input_signature is not None:
        if not isinstance(input_signature, list | tuple):
            return [input_signature]
        one_list_of_inputs = declared and len(input_signature) > 1
        return [input_signature] if one_list_of_inputs else list(input_signature)
    if not declared:
        raise ValueError(
            f"'{model.name}' has no keras.Input that says whether its inputs are dense, ragged or "
            f"sparse, and what type they have. Describe them, as in {_EXAMPLE}, or begin the model "
            'with keras.Input(..., dtype="int64").'
        )
    return [declared[0] if isinstance(model, keras.Sequential) else model.input]


def _declared_inputs(model: keras.Layer) -> list[keras.KerasTensor]:
    """The model's `Input`s, unless Keras may have made one up from a Sequential's first batch.

    That one is unnamed and dense, and has the first layer's type, whatever the batch was. Its
    batch size is fixed, or else a ragged axis has left it an unknown length.
    """
    inputs = getattr(model, "inputs", None) or []
    if not (inputs and isinstance(model, keras.Sequential)):
        return inputs
    first = inputs[0]
    made_up = (
        first.name.startswith(("keras_tensor", "input_layer"))  # as built, and as loaded
        and not (first.ragged or first.sparse)
        and first.dtype == model.layers[0].compute_dtype
        and (first.shape[0] is not None or None in first.shape[1:])
    )
    can_have_no_other_form = first.dtype == "string" and first.ndim == 1
    return [] if made_up and not can_have_no_other_form else inputs


def _as_spec(leaf: Any) -> tf.TypeSpec:
    if isinstance(leaf, keras.KerasTensor):
        shape = [None, *leaf.shape[1:]]
        if leaf.ragged:
            unknown = [axis for axis, length in enumerate(shape) if length is None]
            return tf.RaggedTensorSpec(shape, leaf.dtype, ragged_rank=max(*unknown, 1))
        return (tf.SparseTensorSpec if leaf.sparse else tf.TensorSpec)(shape, leaf.dtype)
    if isinstance(leaf, keras.InputSpec) and leaf.shape is not None and leaf.dtype:
        return tf.TensorSpec(leaf.shape, leaf.dtype)
    if not isinstance(leaf, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        raise TypeError(f"input_signature holds specs, as in {_EXAMPLE}; got {leaf!r}.")
    if leaf.shape.rank is None:
        raise ValueError(f"Give {leaf} in input_signature a shape, with None for any length.")
    return leaf


def _input_names(model: keras.Layer, arguments: list[Any]) -> list[str]:
    """Each input's dict key, or else its own name, its `Input`'s, or its parameter's."""
    parameters = list(inspect.signature(model.call).parameters)
    leaves = keras.tree.flatten_with_path(arguments)
    own = [declared.name for declared in _declared_inputs(model)]
    names = []
    for place, ((argument, *path), leaf) in enumerate(leaves):
        parameter = parameters[argument] if argument < len(parameters) else f"input_{argument}"
        if len(arguments) == 1 and _has_key(path):
            names.append(_join(path))
        elif not _has_key(path) and getattr(leaf, "name", None):
            if len(own) == len(leaves) and leaf.name in own and own[place] != leaf.name:
                raise ValueError(
                    f"input_signature gives '{leaf.name}' where the model takes '{own[place]}'. "
                    f"List the specs in the order {own}."
                )
            names.append(leaf.name)
        elif len(own) == len(leaves):
            names.append(own[place])
        else:
            names.append(_join([parameter, *path]))
    return names


def _output_names(model: keras.Layer, outputs: Any) -> list[str]:
    """Each output's dict key, or else the name of the layer that made it."""
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    if isinstance(model, keras.Sequential):
        makers = [model.layers[-1].name] * len(paths)
    else:
        makers = getattr(model, "output_names", None) or [f"output_{i}" for i in range(len(paths))]
    uses = Counter(makers)
    return [
        _join(path) if _has_key(path) else maker if uses[maker] == 1 else _join([maker, *path])
        for path, maker in zip(paths, makers, strict=True)
    ]


def _has_key(path: Iterable[Any]) -> bool:
    return any(isinstance(step, str) for step in path)


def _join(path: Iterable[Any]) -> str:
    return "_".join(map(str, path))


def _check_distinct(what: str, names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Two of the export's {what} would be named {repeated}. Rename one.")


def _splits_names(name: str, ragged: Any) -> Mapping[int, str]:
    """The name of the row splits of each ragged axis. An outer axis of one length needs none."""
    last = ragged.ragged_rank
    axes = [axis for axis in range(1, last + 1) if ragged.shape[axis] is None or axis == last]
    if len(axes) == 1:
        return {last: f"{name}_row_splits"}
    return {axis: f"{name}_row_splits_{level}" for level, axis in enumerate(axes)}


def _part_specs(name: str, spec: Any) -> list[tf.TensorSpec]:
    if isinstance(spec, tf.SparseTensorSpec):
        return [
            tf.TensorSpec([None, spec.shape.rank], tf.int64, f"{name}_indices"),
            tf.TensorSpec([None], spec.dtype, f"{name}_values"),
            tf.TensorSpec([spec.shape.rank], tf.int64, f"{name}_dense_shape"),
        ]
    if isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank:
        values_shape = [None, *spec.shape[spec.ragged_rank + 1 :]]
        splits = _splits_names(name, spec).values()
        return [
            tf.TensorSpec(values_shape, spec.dtype, f"{name}_values"),
            *(tf.TensorSpec([None], spec.row_splits_dtype, one) for one in splits),
        ]
    return [tf.TensorSpec(spec.shape, spec.dtype, name)]


def _assemble(name: str, spec: Any, parts: list[tf.Tensor], checked: tf.Tensor | None) -> Any:
    """The input that `parts` stand for. `checked` replaces its innermost row splits."""
    if isinstance(spec, tf.SparseTensorSpec):
        sparse = tf.SparseTensor(*parts)
        sparse.set_shape(spec.shape)
        return sparse
    values, *all_splits = parts
    if not all_splits:
        return values
    names = _splits_names(name, spec)
    for axis in range(spec.ragged_rank, 0, -1):
        if axis in names:
            splits = all_splits.pop()
            if axis == spec.ragged_rank and checked is not None:
                splits = checked
            else:
                splits, values = _checked_splits(names[axis], splits, values)
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        else:
            values = _in_groups(name, values, spec.shape[axis])
    return values


def _checked_splits(name: str, splits: tf.Tensor, values: Any) -> tuple[tf.Tensor, Any]:
    """Ragged ops trust their splits, and TensorFlow's own check costs more than a small lookup."""
    if isinstance(values, tf.RaggedTensor):
        count = values.nrows(splits.dtype)[None]
    else:
        count = tf.shape(values, splits.dtype)
        count = count if values.shape.rank == 1 else count[:1]
    valid = are_valid(splits, count)
    assertions = _assertions.require(
        valid,
        f"{name} must start at 0, never fall, and end at {{count}}, the number of values that it "
        "splits; got {splits}.",
        lambda: {"count": count, "splits": splits},
    )
    return _assertions.after(assertions, splits), _spoiled_unless(valid, values)


def _spoiled_unless(valid: tf.Tensor, values: Any) -> Any:
    """Where nothing can raise, a lookup gives NaN for bad splits, but sees only the innermost."""
    if not isinstance(values, tf.RaggedTensor):
        return values
    if values.ragged_rank > 1:
        return values.with_values(_spoiled_unless(valid, values.values))
    splits = tf.where(valid, values.row_splits, tf.constant(-1, values.row_splits.dtype))
    return tf.RaggedTensor.from_row_splits(values.values, splits, validate=False)


def _in_groups(name: str, rows: tf.RaggedTensor, length: int) -> tf.RaggedTensor:
    count = rows.nrows()
    assertions = _assertions.require(
        count % length == 0,
        f"The row splits of {name} must describe {length} bags for each example, but they describe "
        "{count} bags in all.",
        lambda: {"count": count},
    )
    splits = _assertions.after(assertions, rows.row_splits)
    rows = tf.RaggedTensor.from_row_splits(rows.values, splits, validate=False)
    examples = tf.cast(tf.cast(count, tf.int32) // length, count.dtype)  # LiteRT divides no int64
    return tf.RaggedTensor.from_uniform_row_length(rows, length, examples, validate=False)


def take_apart(name: str, value: Any) -> list[tuple[str, tf.Tensor]]:
    if isinstance(value, tf.SparseTensor):
        parts = [value.indices, value.values, value.dense_shape]
    elif isinstance(value, tf.RaggedTensor):
        splits = value.nested_row_splits
        parts = [value.flat_values, *(splits[axis - 1] for axis in _splits_names(name, value))]
    else:
        return [(name, value)]
    specs = _part_specs(name, tf.type_spec_from_value(value))
    return [(spec.name, part) for spec, part in zip(specs, parts, strict=True)]
