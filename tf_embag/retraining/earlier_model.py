"""The earlier model of a warm start: in memory, or in a `.keras` file that is read in blocks."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_files,
    keras_layers,
    keras_optimizers,
)
from tf_embag.distribute.rows import Rows, VariableRows
from tf_embag.keys.map_state import MapState
from tf_embag.layers import Tokenizer, inventory
from tf_embag.layers.base import BagLayer
from tf_embag.optimizers import saving as optimizer_files
from tf_embag.optimizers.split import Split
from tf_embag.retraining import vocabularies
from tf_embag.tables import keras_entries, outline
from tf_embag.tables.store import Store

_CONFIG, _WEIGHTS, _ASSETS = "config.json", "model.weights.h5", "assets"


class EarlierModel:
    """A model in memory. Its values are read through these methods, never from its variables."""

    def __init__(self, model: keras.Layer) -> None:
        self.model = model

    def table(self, store: Store) -> Rows:
        return store.state().rows

    def keys(self, store: Store) -> MapState | None:
        key_map = store.state().key_map
        return None if key_map is None else key_map.state()

    def slot(self, shards: Sequence[Any]) -> Rows:
        return VariableRows(shards)

    def value(self, variable: Any) -> np.ndarray:
        return np.asarray(variable.numpy())

    def has(self, variable: Any) -> bool:
        """Whether the value of a seed or of an optimizer's variable is known."""
        return True


class _EarlierFile(EarlierModel):
    """`model` has the saved model's structure and dense weights. The rest stays in the file."""

    def __init__(self, model: keras.Layer, file: h5py.File, assets: str) -> None:
        super().__init__(model)
        self._saved: dict[int, _Dataset] = {}  # by variable
        self._entries: dict[int, _Entries] = {}  # by store
        for path, part in keras_files.parts_by_path(model):
            entries = _Entries(file, path)
            if isinstance(part, keras.optimizers.Optimizer):
                self._find_state(part, entries)
            elif isinstance(part, BagLayer) and part.built:
                self._find_tables(part, entries)
            elif vocabularies.is_lookup(part):
                part.load_assets(os.path.join(assets, path))
            elif isinstance(part, keras.Layer) and keras_layers.own_weights(part):
                part.load_own_variables(entries)
            elif len(entries) and isinstance(part, keras.Layer) and not isinstance(part, Tokenizer):
                raise ValueError(
                    f"The file has weights for '{part.name}', but Keras could not build that layer "
                    "from the file. Build the old model in code, call load_weights, and pass that "
                    "model as the source."
                )

    def table(self, store: Store) -> Rows:
        if id(store) not in self._entries:  # a Keras Embedding, which has been loaded
            return super().table(store)
        return Rows(self._entries[id(store)].dataset(store.file_key))

    def keys(self, store: Store) -> MapState | None:
        if store.state().key_map is None:
            return None
        return keras_entries.read_map(self._entries[id(store)], store)

    def slot(self, shards: Sequence[Any]) -> Rows:
        return Rows(self._saved[id(shards[0])])

    def value(self, variable: Any) -> np.ndarray:
        saved = self._saved.get(id(variable))
        return super().value(variable) if saved is None else saved[()]

    def has(self, variable: Any) -> bool:
        return id(variable) in self._saved

    def _find_tables(self, layer: BagLayer, entries: _Entries) -> None:
        for store in layer.plan().stores.values():
            entries.dataset(store.file_key)
            self._entries[id(store)] = entries
        for weights in layer.plan().position_weights.values():
            weights.assign(entries[weights.name])

    def _find_state(self, optimizer: Any, entries: _Entries) -> None:
        """A file whose entries are not those of this optimizer has no state that can be used."""
        if isinstance(optimizer, Split) and "0" in entries:
            optimizer.load_own_variables(entries)  # which tells it where its inner ones are
            wanted, fits = {"0": keras_optimizers.step_counter(optimizer)}, True
        elif optimizer_files.BY_NAME in entries:
            wanted = {key: x[0] for key, x in optimizer_files.variables_by_entry(optimizer).items()}
            fits = set(wanted) <= set(entries)
        else:
            wanted = {str(i): variable for i, variable in enumerate(optimizer.variables)}
            fits = set(wanted) == set(entries)
        if fits:
            self._saved |= {id(x): entries.dataset(key) for key, x in wanted.items()}


class _Dataset:
    """An array in the file, as Keras wrote it."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self.shape = dataset, dataset.shape
        is_bfloat16 = dataset.attrs.get("dtype") == "bfloat16"
        self.dtype = np.dtype(tf.bfloat16.as_numpy_dtype) if is_bfloat16 else dataset.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self._dataset[index]).view(self.dtype)


class _Entries(Mapping[str, np.ndarray]):
    """The arrays of one layer or optimizer."""

    def __init__(self, file: h5py.File, path: str) -> None:
        self._path, self._group = path, file
        for name in filter(None, f"{path}/vars".split("/")):
            self._group = _child(self._group, name) if name in self._group else {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)

    def __contains__(self, key: object) -> bool:
        return key in self._group

    def __getitem__(self, key: str) -> np.ndarray:
        return self.dataset(key)[()]

    def dataset(self, key: str) -> _Dataset:
        if key not in self._group:
            raise ValueError(
                f"The file has no '{key}' under '{self._path}', where its model should have it. If "
                "nested models share that layer, build the old model in code, call load_weights, "
                "and pass that model as the source."
            )
        return _Dataset(_child(self._group, key))


def _child(group: h5py.Group, name: str) -> Any:
    """HDF5 can point to other files on the machine. Keras never writes that, and refuses it."""
    child = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    if child is None or (isinstance(child, h5py.Dataset) and (child.external or child.is_virtual)):
        raise ValueError(f"The weight '{name}' is a link to other data, and Keras wrote no such.")
    return child


@contextlib.contextmanager
def opened(source: Any, like: keras.Layer, custom_objects: Any) -> Iterator[EarlierModel]:
    """`like` lends its own classes, so that a model's classes need not be registered."""
    if not isinstance(source, str | os.PathLike):
        inventory.check_built(source, "source, unless it is the path of a .keras file,")
        yield EarlierModel(source)
        return
    classes = [type(layer) for layer in inventory.layers_of(like)]
    own = {x.__name__: x for x in classes if x.__module__.partition(".")[0] != "keras"}
    # HDF5 seeks all over its file, which a member of an archive cannot do quickly.
    with tempfile.TemporaryDirectory(prefix="tf_embag-") as scratch:
        config = _unpack(os.fspath(source), scratch)
        with outline.outlining():
            model = keras_files.model_from_config(config, own | dict(custom_objects or {}))
            inventory.check_built(model, "The saved model")
        with h5py.File(os.path.join(scratch, _WEIGHTS), "r") as file:
            yield _EarlierFile(model, file, os.path.join(scratch, _ASSETS))


def _unpack(path: str, scratch: str) -> str:
    """Copies the weights and assets to `scratch`, which checks them, and returns the config."""
    if not tf.io.gfile.exists(path):
        raise FileNotFoundError(f"There is no file {path} to start from.")
    try:
        with tf.io.gfile.GFile(path, "rb") as stream, zipfile.ZipFile(stream) as archive:
            config = archive.read(_CONFIG).decode()
            json.loads(config)
            assets = [name for name in archive.namelist() if name.startswith(f"{_ASSETS}/")]
            archive.extractall(scratch, [_WEIGHTS, *assets])
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, tf.errors.OpError) as error:
        raise ValueError(
            f"{path} is no .keras file, or is damaged ({getattr(error, 'message', error)}). For a "
            "weights file or a checkpoint, restore it into the old model, and pass that as source."
        ) from error
    return config
