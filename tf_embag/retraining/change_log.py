"""Writes what has changed in a model since the last file."""

from __future__ import annotations

import contextlib
import os
import threading
import uuid
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag._internals import (
    keras_weights,
)
from tf_embag.distribute.rows import in_blocks
from tf_embag.keys import layout
from tf_embag.layers import inventory
from tf_embag.retraining import log_files
from tf_embag.retraining.contents import Contents
from tf_embag.tables.optimizer_state import built_optimizer
from tf_embag.tables.state import TableState
from tf_embag.tables.store import Store


class ChangeLog:
    """Writes numbered files into a folder, from which `apply_changes` updates another model.

    The first file holds everything. Later ones hold the rows and keys that have changed since the
    file before, and all other weights. If the folder already holds a log, this one continues it.

    ```python
    log = tf_embag.ChangeLog(model, "changes")
    log.save()  # everything
    model.fit(data)
    log.save()  # the rows that fit() changed
    ```

    Args:
        model: A built Keras model or layer.
        folder: A path that `tf.io.gfile` can write. It is made if need be.
        optimizer: With True, the files also hold the state of the optimizer that the model is
            compiled with, so that training can resume from them. A custom training loop passes
            its optimizer instead.
    """

    def __init__(
        self, model: keras.Layer, folder: str | os.PathLike[str], *, optimizer: Any = False
    ) -> None:
        inventory.check_built(model, "model")
        if not isinstance(optimizer, bool | keras.optimizers.Optimizer):
            raise TypeError(f"optimizer must be True, False or an optimizer; got {optimizer!r}.")
        self.model, self.folder = model, log_files.checked_folder(folder)
        self._optimizer, self._lock = optimizer, threading.Lock()
        self._tables: dict[str, _FollowedTable] = {}
        self._last: dict[str, Any] | None = None  # the header of the last file that this wrote
        self._variables: list[Any] = []  # those that the last file was made from
        self._checksum = 0  # of the weights in the last file, other than tables
        self._vocabularies: list[int] = []  # their checksums, as of the last file
        self._attempts: dict[int, set[str]] = {}  # the ids of the files begun since, by number
        self._contents()
        log_files.make_folder(self.folder)

    def save(self, full: bool = False) -> str:
        """Writes the next file, and returns its path.

        If it fails, the changes stay recorded and go into the next file.

        Args:
            full: Whether the file holds everything, so that all earlier files may be deleted. It
                also does if the model was quantized, or given another optimizer or vocabulary,
                since the last.
        """
        if not tf.executing_eagerly():
            raise ValueError("A ChangeLog cannot save within a tf.function: do it between steps.")
        with self._lock:
            contents = self._contents()
            variables, vocabularies = _variables_of(contents), contents.vocabulary_checksums()
            full = full or vocabularies != self._vocabularies
            full = bool(full) or list(map(id, variables)) != list(map(id, self._variables))
            header = self._next_header(full or self._last is None)
            file = log_files.file_in(self.folder, header["number"], header["full"])
            self._attempts.setdefault(file.number, set()).add(header["id"])
            with contextlib.ExitStack() as taken, log_files.writing(self.folder, file) as writer:
                writer.header |= header | {"tables": {}}
                for name, table in contents.tables.items():
                    if name not in self._tables:
                        self._tables[name] = _FollowedTable(contents.stores[name])
                    rows = taken.enter_context(self._tables[name].taking(self._with_state()))
                    own = _write_table(writer, table, None if file.full else rows)
                    writer.header["tables"][name] = own | self._key_state(writer, table)
                layers = contents.layer_values()
                writer.header["layers"] = {x: list(map(writer.add, layers[x])) for x in layers}
                self._write_the_rest(writer, contents, file.full)
            self._last, self._variables, self._vocabularies = header, variables, vocabularies
            self._checksum, self._attempts = contents.checksum(layers), {}
            return file.path

    def close(self) -> None:
        """Stops recording the changed rows. If you save again, that file holds everything."""
        with self._lock:
            for table in self._tables.values():
                table.reader.close()
            self._tables, self._last, self._variables = {}, None, []

    def lacks_edits(self) -> bool:
        # For SaveChanges: whether weights were assigned, or keys removed, since the last file.
        with self._lock:
            contents = self._contents()
            return (
                any(table.is_edited() for table in self._tables.values())
                or contents.checksum() != self._checksum
                or contents.vocabulary_checksums() != self._vocabularies
            )

    def _with_state(self) -> bool:
        return self._optimizer is not False

    def _contents(self) -> Contents:
        contents = Contents.of_model(self.model)
        if not self._with_state():
            return contents
        optimizer = built_optimizer(
            self.model, None if self._optimizer is True else self._optimizer
        )
        if optimizer is None:
            raise ValueError(
                f"optimizer=True saves the optimizer of a compiled model, and '{self.model.name}' "
                "has none. Compile it first, or pass the optimizer itself."
            )
        contents.add_training_state(self.model, optimizer)
        return contents

    def _next_header(self, full: bool) -> dict[str, Any]:
        """The file's place in the log. Each file has an id, and names that of the one before."""
        last = self._last
        present = log_files.list_files(self.folder)
        if last is None:
            log_files.remove_unfinished(self.folder)
            last = {"log": _log_of(present), "id": None, "number": 0}
            last["number"] = present[-1].number if present else 0
        elif present and present[-1].number > last["number"] and self._began(present[-1]):
            # Its save failed, but a rename that copies may have left some or all of it.
            left = _header_of(present[-1])
            full, last = full or not left, left or last | {"number": present[-1].number}
        elif present and present[-1].number > last["number"]:
            raise ValueError(
                f"Another ChangeLog has written {present[-1].path}, and a folder takes one writer "
                "at a time. Give each its own folder, or call close() on this one to take over."
            )
        # Readers could not go on from a last file that is gone.
        full = full or not present or present[-1].number < last["number"]
        header = {"log": last["log"], "previous": last["id"], "id": uuid.uuid4().hex}
        return header | {"number": last["number"] + 1, "full": full}

    def _began(self, file: log_files.LogFile) -> bool:
        ids, header = self._attempts.get(file.number, set()), _header_of(file)
        return header["id"] in ids if header else bool(ids)

    def _key_state(self, writer: log_files.Writer, table: TableState) -> dict[str, Any]:
        key_map = table.key_map
        if key_map is None:
            return {}
        own: dict[str, Any] = {"key_shards": key_map.layout(), "key_stats": key_map.stats()}
        if self._with_state():
            state = key_map.state(entries=False).arrays()
            own["key_state"] = {name: writer.add(values) for name, values in state.items()}
        return own

    def _write_the_rest(self, writer: log_files.Writer, contents: Contents, full: bool) -> None:
        if full:
            writer.header |= contents.meaning()
        if self._with_state():
            writer.header["training_form"] = contents.training_form()
            writer.header["training"] = {
                name: writer.add(variable.numpy()) for name, variable in contents.training.items()
            }


class _FollowedTable:
    """One log's view of the rows and the keys that have changed in a table."""

    def __init__(self, store: Store) -> None:
        self.reader, self._key_map = store.changes.reader(), store.state().key_map
        self._version: np.ndarray | None = None

    def is_edited(self) -> bool:
        if self._key_map is None or self._version is None:
            return self.reader.everything
        return self.reader.everything or not np.array_equal(self._key_map.version(), self._version)

    @contextlib.contextmanager
    def taking(self, with_counts: bool) -> Any:
        """Gives the changed rows, or None for all. After an error they still count as changed."""
        rows = taken = self.reader.take()
        try:
            version = None if self._key_map is None else self._key_map.version()
            if rows is not None and self._key_map is not None and self._version is not None:
                rows = np.union1d(rows, self._key_map.changed_since(self._version, with_counts))
            yield rows
        except BaseException:
            self.reader.put_back(taken)
            raise
        self._version = version


def _write_table(
    writer: log_files.Writer, table: TableState, rows: np.ndarray | None
) -> dict[str, Any]:
    blocks = []
    for own in in_blocks(rows, [table.rows, *table.slots.values()]):
        first, last = int(own[0]), int(own[-1])
        block: dict[str, Any] = {}
        if last - first + 1 == len(own):
            block["range"] = [first, last + 1]
        else:
            block["rows"] = writer.add(own.astype(np.min_scalar_type(last)))
        before = None if table.key_map is None else table.key_map.read_entries(own)
        block["values"] = writer.add(table.rows.read(own))
        block["slots"] = {name: writer.add(slot.read(own)) for name, slot in table.slots.items()}
        if table.key_map is not None and before is not None:
            # A row that another thread gave away meanwhile gets its key in the next file.
            after = table.key_map.read_entries(own)
            kept = layout.have_keys(before) & layout.have_keys(after)
            kept &= before[:, 0] == after[:, 0]
            block["keys"] = writer.add(np.where(kept[:, None], after, 0))
        blocks.append(block)
    return {"form": table.form, "quantized": table.quantized, "blocks": blocks}


def _variables_of(contents: Contents) -> list[Any]:
    variables = [shard for table in contents.tables.values() for shard in table.rows.shards]
    variables += [variable for layer in contents.layers.values() for variable in layer.variables]
    return [keras_weights.unwrap(one) for one in (*variables, *contents.training.values())]


def _log_of(present: list[log_files.LogFile]) -> str:
    """The id of the log in a folder, or a new one. A damaged last file does not stop a restart."""
    headers = filter(None, map(_header_of, reversed(present)))
    return next((header["log"] for header in headers), uuid.uuid4().hex)


def _header_of(file: log_files.LogFile) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, FileNotFoundError), log_files.reading(file) as reader:
        return reader.header
    return None
