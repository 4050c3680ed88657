"""Writes a model for serving: a SavedModel, a LiteRT file or an ONNX file."""

from __future__ import annotations

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_embag._arguments import check_choice
from tf_embag._graphs import PYTHON_OPS, exporting, op_types, watching_lookups
from tf_embag._internals import (
    keras_layers,
    tf_saved_models,
)
from tf_embag.backends import choice
from tf_embag.exporting import converting, devices, staging
from tf_embag.exporting.examples import Roles, parsing_signature
from tf_embag.exporting.signatures import Signature
from tf_embag.layers import inventory
from tf_embag.retraining.contents import Contents

_FORMATS = ("saved_model", "litert", "onnx")


def export(
    model: keras.Layer,
    path: str | os.PathLike[str],
    *,
    portable: bool = False,
    input_signature: Any = None,
    format: str = "saved_model",
    examples: bool = False,
) -> None:
    """Writes a model whose `serving_default` signature takes and gives plain tensors.

    They are named after the model's inputs and outputs. A ragged `history` becomes
    `history_values` and `history_row_splits`; a sparse one `history_indices`, `history_values` and
    `history_dense_shape`. Vocabularies and quantized tables go along, and optimizer state does not.

    ```python
    tf_embag.export(model, "ranker/1", portable=True)
    serve = tf.saved_model.load("ranker/1").signatures["serving_default"]
    serve(history_values=tf.constant([3, 7], tf.int64), history_row_splits=row_splits)
    ```

    Args:
        model: A built Keras model or layer.
        path: A local folder, or a file for LiteRT and ONNX. An earlier export there is replaced
            once the new one is complete.
        portable: Whether to use stock ops only, so that it loads where tf_embag is not installed.
            LiteRT and ONNX files always do.
        input_signature: For a model without `keras.Input`s: the `tf.TensorSpec`,
            `tf.RaggedTensorSpec` or `tf.SparseTensorSpec` of its input, or a dict of them; or a
            list with one such entry for each argument of its `call`.
        format: `"saved_model"`, `"litert"` or `"onnx"`. In the last two, a bad id gives NaN.
        examples: Whether a SavedModel also gets the signature `serving_examples`, whose one input,
            `examples`, takes serialized `tf.train.Example`s with a feature for each input.
    """
    check_choice("format", format, _FORMATS)
    check_choice("examples", examples, (True, False))
    if not isinstance(model, keras.Layer):
        raise TypeError(f"export takes a Keras model or layer; got a {type(model).__name__}.")
    if not model.built:
        raise ValueError(f"'{model.name}' has no variables yet: call it on a batch, or build it.")
    if examples and format != "saved_model":
        raise ValueError(
            f'format="{format}" cannot parse tf.Examples. Parse them in the client and leave '
            'examples=True out, or export with format="saved_model".'
        )
    target = _checked_path(path, format)
    signature = Signature(model, input_signature)
    if not getattr(model, "is_chief", True):  # a `tf_embag.Model` on one of several workers
        return
    if format == "saved_model":
        _write_saved_model(model, signature, target, portable, examples)
    else:
        _write_converted(signature, target, format)


def _write_saved_model(
    model: keras.Layer, signature: Signature, folder: Path, portable: bool, examples: bool
) -> None:
    with choice.backend("portable") if portable else contextlib.nullcontext():
        natively = choice.is_native("")
        with watching_lookups() as lookups, exporting(None if natively else "serving"):
            serve = signature.trace()
        roles = Roles.of(signature, serve, lookups)
        _check_ops(serve.graph, portable)
        if not natively:
            serve = devices.for_any_device(on_cpu=serve, trace_elsewhere=signature.trace)
        elif _has_our_ops(serve.graph):
            serve = signature.trace(native_checks=True)
    signatures = {"serving_default": serve}
    if examples:
        signatures["serving_examples"] = parsing_signature(signature, roles, serve)
    root = tf.Module()
    root.state = _state(model, serve)
    root.contents = Contents.of_model(model).describe(root.state)  # for apply_changes
    native = devices.native_variables(serve, root.state) if _has_our_ops(serve.graph) else []
    with tf_saved_models.loading_on_host(native):
        staging.write_saved_model(folder, lambda path: tf.saved_model.save(root, path, signatures))


def _write_converted(signature: Signature, file: Path, format: str) -> None:
    converting.check_inputs(signature.specs, format)
    with choice.backend("portable"), exporting("convertible"):
        serve = signature.trace()
    converting.check(serve, format)
    _check_ops(serve.graph, portable=True)
    if format == "litert":
        from tf_embag.exporting import litert  # each needs its extra

        with staging.scratch(file.parent) as scratch:
            content = litert.convert(serve, scratch)
    else:
        from tf_embag.exporting import onnx

        content = onnx.convert(serve)
    staging.write_file(file, content)


def _checked_path(path: str | os.PathLike[str], format: str) -> Path:
    if "://" in os.fspath(path):
        kind = "folder" if format == "saved_model" else "file"
        raise ValueError(f"path must be a local {kind}; got {path}. Export first, then upload.")
    target = Path(path)
    staging.clear_leftovers(target.parent)
    if format != "saved_model":
        if target.is_dir():
            raise ValueError(
                f'{target} is a folder, but format="{format}" writes one file. Give the path of '
                "that file."
            )
        return target
    if target.exists() and not target.is_dir():
        raise ValueError(f"{target} is a file, and a SavedModel is a folder. Choose another path.")
    staging.clear_leftovers(target)
    taken = [entry for entry in staging.ENTRIES if (target / entry).exists()]
    if taken and staging.ENTRIES[0] not in taken:
        raise ValueError(
            f"{target} is not a SavedModel, but it contains {taken}, which an export would "
            "replace. Choose another path."
        )
    return target


def _check_ops(graph: tf.Graph, portable: bool) -> None:
    ops = op_types(graph)
    if ops & PYTHON_OPS:
        raise ValueError(
            "The model calls Python through tf.py_function or tf.numpy_function, which an "
            "export cannot hold. Write that step with TensorFlow ops."
        )
    if portable and _has_our_ops(graph):
        raise ValueError(
            "The model holds a tf.function or SavedModel that was traced with tf_embag's op, so it "
            'is not portable. Trace that part within `tf_embag.backend("portable")`, or remove '
            "its tf.function."
        )
    # tf.raw_ops has every op that TensorFlow itself registers, and none that a library adds.
    if portable and (added := sorted(op for op in ops if not hasattr(tf.raw_ops, op))):
        warnings.warn(
            f"The export holds the ops {added}, which are not part of TensorFlow, so it loads only "
            "where their package (such as tensorflow-text) is imported or linked. To avoid that "
            "dependency, use only TensorFlow's ops for that step, as tf_embag.text.Words does.",
            stacklevel=4,
        )


def _has_our_ops(graph: tf.Graph) -> bool:
    return any(op.startswith("Embag") for op in op_types(graph))


def _state(model: keras.Layer, serve: tf.types.experimental.ConcreteFunction) -> list[Any]:
    """The variables, lookup tables and assets. The model itself would bring its optimizer."""
    held = [
        part
        for layer in keras_layers.all_layers(model)  # TensorFlow's walk misses layers in lists
        for part in tf.train.TrackableView(layer).descendants()
        if isinstance(part, tf.saved_model.experimental.TrackableResource | tf.saved_model.Asset)
    ]
    parts = [*inventory.exported_variables(model), *serve.variables, *held]
    return list({id(part): part for part in parts}.values())
