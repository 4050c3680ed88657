"""Writes any splitter into a Keras config, and reads it back."""

import base64
import gc
import io
import pathlib
import tempfile
import types
import warnings
import zipfile
from typing import Any

import keras
import tensorflow as tf

from tf_embag._graphs import PYTHON_OPS, op_types
from tf_embag._internals import (
    keras_files,
)
from tf_embag.text.splitters import Delimited, Words, split, trace
from tf_embag.text.wordpiece import WordPiece

_NEW_TABLES = (
    "The splitter {!r} makes a new lookup table in each call, so it cannot be exported or saved as "
    "a graph. Make the table once, outside the function."
)


def serialize_splitter(splitter: Any) -> dict[str, Any]:
    """Returns a config: by name where Keras can find the splitter again, else as its graph."""
    by_name = hasattr(splitter, "get_config") or (
        isinstance(splitter, types.FunctionType)
        and splitter in keras.saving.get_custom_objects().values()
    )
    return keras.saving.serialize_keras_object(splitter if by_name else SavedSplitter.of(splitter))


def owner(splitter: Any) -> Any:
    """Returns the object that holds the splitter's lookup tables, which TensorFlow must track."""
    return splitter.__self__ if isinstance(splitter, types.MethodType) else splitter


def resources(splitter: Any) -> tf.Module | None:
    """Checks the splitter, and returns the lookup tables and variables that its graph reads.

    A function may reach them through a closure or a global, where TensorFlow does not look.
    """
    if type(splitter) in (Words, Delimited, WordPiece):
        return None
    traced = trace(splitter)
    handles = _handles(traced)
    if not handles:
        return None
    if _makes_tables(splitter):
        warnings.warn(_NEW_TABLES.format(splitter), stacklevel=4)
        return None
    # A handle does not lead back to its table, and asking a table for its own may create one.
    tables = [
        one
        for one in gc.get_objects()
        if issubclass(type(one), tf.saved_model.experimental.TrackableResource)
        and not handles.isdisjoint(map(id, vars(one).values()))
    ]
    held = tf.Module()
    held.parts = [*traced.variables, *tables]
    return held


def _handles(traced: tf.types.experimental.ConcreteFunction) -> set[int]:
    return {id(one) for one in traced.captured_inputs if one.dtype == tf.resource}


def _makes_tables(splitter: Any) -> bool:
    first, second = trace(splitter), trace(splitter)
    return _handles(first) != _handles(second)


@keras.saving.register_keras_serializable(package="tf_embag")
class SavedSplitter(tf.Module):
    """A splitter that has no config, such as TensorFlow Text's, kept as a zipped SavedModel."""

    def __init__(self, archive: bytes) -> None:
        super().__init__(name="saved_splitter")
        self._archive = archive
        # The graph may name asset files, which have to outlive this call.
        self._folder = tempfile.TemporaryDirectory()
        zipfile.ZipFile(io.BytesIO(archive)).extractall(self._folder.name)
        self._loaded = tf.saved_model.load(self._folder.name)

    @classmethod
    def of(cls, splitter: Any) -> "SavedSplitter":
        if _makes_tables(splitter):
            raise TypeError(_NEW_TABLES.format(splitter))
        module = tf.Module()
        module.owner = owner(splitter)
        module.resources = resources(splitter)
        module.tokenize = tf.function(
            lambda texts: split(splitter, texts), input_signature=[tf.TensorSpec([None], tf.string)]
        )
        if op_types(module.tokenize.get_concrete_function().graph) & PYTHON_OPS:
            raise TypeError(
                f"The splitter {splitter!r} calls Python, so its graph cannot be saved. Decorate "
                "it with `keras.saving.register_keras_serializable()` to save it by name."
            )
        archive = io.BytesIO()
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive, "w") as zipped:
            tf.saved_model.save(module, folder)
            for path in sorted(pathlib.Path(folder).rglob("*")):
                zipped.write(path, path.relative_to(folder), zipfile.ZIP_DEFLATED)
        return cls(archive.getvalue())

    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        return self._loaded.tokenize(texts)

    def get_config(self) -> dict[str, Any]:
        return {"saved_model": base64.b64encode(self._archive).decode()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SavedSplitter":
        if keras_files.in_safe_mode() is not False:
            raise ValueError(
                "This tokenizer's splitter was saved as a TensorFlow graph, which is a program. "
                "If you trust its source, load it with `safe_mode=False`, or call "
                "`keras.config.enable_unsafe_deserialization()`."
            )
        return cls(base64.b64decode(config["saved_model"]))
