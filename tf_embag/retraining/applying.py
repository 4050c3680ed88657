"""Brings a model or a loaded export up to date with a change log."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embag import quantization
from tf_embag._internals import (
    keras_optimizers,
)
from tf_embag._weak import ByIdentity
from tf_embag.backends import library
from tf_embag.keys.map_state import MapState
from tf_embag.layers import inventory
from tf_embag.retraining import layer_weights, log_files
from tf_embag.retraining.baseline import Baseline
from tf_embag.retraining.contents import Contents, LayerContents
from tf_embag.tables.optimizer_state import built_optimizer
from tf_embag.tables.state import TableState

_HELD_BYTES = 2**28  # a larger file is read twice: once to check it, and once to apply it
_Write = Callable[[], Any]


@dataclass
class _Position:
    """The last file that a target has had."""

    log: str | None = None
    id: str | None = None
    number: int = 0
    counter: Any = None  # the step counter of the optimizer that took the files' state
    baseline: Baseline | None = None  # the target as the files left it
    lock: threading.Lock = field(default_factory=threading.Lock)


_positions: ByIdentity[_Position] = ByIdentity()
_positions_lock = threading.Lock()


def apply_changes(target: Any, folder: str | os.PathLike[str], *, optimizer: Any = None) -> int:
    """Applies the files of a `ChangeLog` that `target` has not had yet, and returns their number.

    It starts from the last full file if that is new to the target, or if the target has been
    trained or assigned since the last call, which it thereby undoes. Other threads may call the
    target meanwhile. Each file is checked whole before any of it is applied, so after an error the
    target is as its last good file left it.

    ```python
    server = tf.saved_model.load("ranker/1")
    tf_embag.apply_changes(server, "changes")
    ```

    Args:
        target: A built Keras model or layer, float or quantized, or what `tf.saved_model.load`
            gives for an export. It must have the logged model's tables, features, layers and
            vocabularies.
        folder: The log's folder.
        optimizer: Where the files hold optimizer state, the optimizer that takes it. By default
            it is the one that a Keras target is compiled with, if any.

    Raises:
        ValueError: A file is missing or damaged, belongs to another log, or does not fit.
        OSError: The folder or a file cannot be read.
    """
    folder, contents = log_files.checked_folder(folder), _contents_of(target, optimizer)
    with _positions_lock:
        position = _positions.get(target) or _Position()
        _positions[target] = position
    with position.lock:
        present = log_files.list_files(folder)
        if not present:
            return 0
        resuming = _Resuming(target, optimizer, contents)
        # An optimizer that is new to the target has missed the state in the earlier files.
        restart = position.counter is not None and resuming.counter() is not position.counter
        if position.baseline is not None and not position.baseline.holds(contents):
            position.number = 0
        due = _due(present, 0 if restart and resuming.optimizer else position.number, folder)
        _check_neighbour(present, due, position)
        if due:
            _apply_all(due, present, position, contents, resuming)
        return len(due)


def _apply_all(
    due: list[log_files.LogFile],
    present: list[log_files.LogFile],
    position: _Position,
    contents: Contents,
    resuming: _Resuming,
) -> None:
    if position.baseline is not None:
        position.baseline.close()
    try:
        for file in due:
            with log_files.reading(file) as reader:
                _check_order(reader, position, present)
                _apply(reader, contents, resuming.takes(reader))
            header = reader.header
            position.log, position.id, position.number = header["log"], header["id"], file.number
            position.counter = resuming.counter() if "training" in header else None
    finally:
        position.baseline = Baseline(contents) if position.number else None


def _contents_of(target: Any, optimizer: Any) -> Contents:
    if not tf.executing_eagerly():
        raise ValueError("apply_changes cannot run within a tf.function.")
    if not isinstance(optimizer, keras.optimizers.Optimizer | None):
        raise TypeError(f"optimizer must be a Keras optimizer or None; got {optimizer!r}.")
    if isinstance(target, keras.Layer):
        inventory.check_built(target, "target")
        return Contents.of_model(target)
    if not hasattr(target, "signatures"):
        raise TypeError(
            "target must be a Keras model, or the object that tf.saved_model.load returns (not "
            f"one of its signatures); got a {type(target).__name__}."
        )
    if not isinstance(getattr(target, "contents", None), tf.Variable):
        raise ValueError(
            "This SavedModel does not say which of its variables is what, so it cannot take "
            "changes. Write it again with this release's tf_embag.export."
        )
    return Contents.of_export(target)


class _Resuming:
    """Decides whether the target takes the training state in a file."""

    def __init__(self, target: Any, optimizer: Any, contents: Contents) -> None:
        self._target, self._contents, self._added = target, contents, False
        quantized = any(table.quantized for table in contents.tables.values())
        trains = isinstance(target, keras.Layer) and (optimizer is not None or not quantized)
        self.optimizer = (optimizer or getattr(target, "optimizer", None)) if trains else None

    def counter(self) -> Any:
        return False if self.optimizer is None else keras_optimizers.step_counter(self.optimizer)

    def takes(self, reader: log_files.Reader) -> bool:
        if self.optimizer is None or "training" not in reader.header:
            return False
        if not self._added:
            built_optimizer(self._target, self.optimizer)
            self._contents.add_training_state(self._target, self.optimizer)
            self._added = True
        if difference := _difference(
            reader.header["training_form"], self._contents.training_form()
        ):
            warnings.warn(
                f"The optimizer state in {os.path.dirname(reader.file.path)} does not fit "
                f"'{self.optimizer.name}', so only the weights are applied: {difference}. To "
                "resume training, compile the model as the logged one was.",
                stacklevel=3,
            )
        return not difference


def _due(present: list[log_files.LogFile], had: int, folder: str) -> list[log_files.LogFile]:
    start = max((file.number for file in present if file.full), default=0)
    if not had and not start:
        raise ValueError(
            f"{folder} has no full file to start from: the one before {present[0].path} is "
            "missing. Have the trainer write one with log.save(full=True)."
        )
    return [file for file in present if file.number >= max(start, had + 1)]


def _check_neighbour(
    present: list[log_files.LogFile], due: list[log_files.LogFile], position: _Position
) -> None:
    """Looks for a change of log where no file that is due would show it."""
    if not due:
        with log_files.reading(present[-1]) as reader:
            _check_log(reader, position.log)
            if present[-1].number == position.number and reader.header["id"] != position.id:
                raise _forked(reader)
    elif position.log is None and present[0].number < due[0].number:
        # A first full file that has strayed here from another log differs from those before it.
        earlier = [file for file in present if file.number < due[0].number][-1]
        try:
            with log_files.reading(earlier) as reader:
                log = reader.header["log"]
        except (ValueError, OSError):  # it is not needed, so it may be damaged or being deleted
            return
        with log_files.reading(due[0]) as reader:
            _check_log(reader, log)


def _check_log(reader: log_files.Reader, log: str | None) -> None:
    if log not in (None, reader.header["log"]):
        raise ValueError(
            f"{reader.file.path} belongs to another log than the files before it, and was not "
            "applied. Remove it if it has strayed there. To follow a new log, load the model again."
        )


def _check_order(
    reader: log_files.Reader, position: _Position, present: list[log_files.LogFile]
) -> None:
    file = reader.file
    _check_log(reader, position.log)
    if file.full:
        return
    if file.number != position.number + 1:
        if any(one.number == file.number and one.full for one in present):
            raise _forked(reader)
        missing = log_files.file_in(os.path.dirname(file.path), position.number + 1, False)
        raise ValueError(
            f"{missing.path} is missing, so the files after it were not applied. Restore it, or "
            "have the trainer write a new starting point with log.save(full=True)."
        )
    if reader.header["previous"] != position.id:
        raise _forked(reader)


def _forked(reader: log_files.Reader) -> ValueError:
    return ValueError(
        f"{reader.file.path} comes from another writer of this log than the target's last file, "
        "and was not applied. Have one trainer write a full file with log.save(full=True)."
    )


def _apply(reader: log_files.Reader, contents: Contents, resumes: bool) -> None:
    _check_fit(reader, contents)
    held: list[_Write] | None = []
    size = 0
    for write, bytes_held in _writes(reader, contents, resumes):
        size += bytes_held
        held = None if held is None or size > _HELD_BYTES else [*held, write]
    for write in (w for w, _ in _writes(reader, contents, resumes)) if held is None else held:
        write()


def _check_fit(reader: log_files.Reader, contents: Contents) -> None:
    header, path = reader.header, reader.file.path
    saved = {name: table["form"] for name, table in header["tables"].items()}
    problem = _difference(saved, {name: table.form for name, table in contents.tables.items()})
    problem = problem or _difference(
        dict.fromkeys(header["layers"]), dict.fromkeys(contents.layers)
    )
    if not problem and header["full"]:
        problem = _difference_in_meaning(header, contents.meaning())
    if problem:
        raise _misfit(path, problem)
    for name, table in contents.tables.items():
        own = header["tables"][name]
        if own["quantized"] not in (None, table.quantized):
            raise _misfit(path, f"'{name}' is {own['quantized']} in the file, and is not here")
        if table.key_map is not None and library.PROBLEM:
            raise RuntimeError(
                f"Table '{name}' has Keys, which only the op library can change, so {path} was "
                f"not applied. {library.PROBLEM}"
            )
        layout = None if table.key_map is None else table.key_map.layout()
        if layout and len(layout["rows"]) > 1 and layout["rows"] != own["key_shards"]["rows"]:
            raise ValueError(
                f"Table '{name}' has keys, and other shards than in {path}. Apply the log to a "
                "model with the trainer's shards or with none; tf_embag.warm_start can then carry "
                "that one over to any shards."
            )


def _difference_in_meaning(saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    if saved["vocabularies"] != own["vocabularies"]:
        return "a Tokenizer has another vocabulary"
    # Files and exports of release 0.2.0 have no settings.
    theirs, ours = saved.get("settings", {}), own.get("settings", {})
    for name in theirs:
        if name in ours and theirs[name] != ours[name]:
            return f"{name} is {theirs[name]!r} in the file and {ours[name]!r} in the target"
    return None


def _misfit(path: str, problem: str) -> ValueError:
    return ValueError(
        f"{path} is from another model than the target, and was not applied: {problem}. Build or "
        "export the target from the same code and vocabularies as the logged model."
    )


def _difference(saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    for name in saved | own:
        if name not in own or name not in saved:
            return f"only the {'file' if name in saved else 'target'} has '{name}'"
        if saved[name] != own[name]:
            return f"'{name}' is {saved[name]} in the file and {own[name]} in the target"
    return None


def _writes(
    reader: log_files.Reader, contents: Contents, resumes: bool
) -> Iterator[tuple[_Write, int]]:
    """The steps that apply a file, with the bytes that each holds. Making them changes nothing."""
    header = reader.header
    for name, table in contents.tables.items():
        own = header["tables"][name]
        if table.key_map is not None:
            yield functools.partial(table.key_map.adopt_layout, own["key_shards"]), 0
        for block in own["blocks"]:
            yield _block_write(reader, name, table, block, resumes)
        yield table.rows.flush, 0
        if table.key_map is not None:  # a key's age is counted from the table's steps
            yield functools.partial(table.key_map.set_stats, own["key_stats"]), 0
        if resumes and table.key_map is not None:
            state = MapState(**{part: reader.array(x) for part, x in own["key_state"].items()})
            yield functools.partial(table.key_map.set_state, state), 0
    for name, layer in contents.layers.items():
        values = _layer_values(reader, name, layer)
        yield functools.partial(_assign, layer.variables, values), sum(x.nbytes for x in values)
        yield functools.partial(layer_weights.finish_loading, layer.layer), 0
    for name, variable in contents.training.items() if resumes else ():
        array = reader.array(header["training"][name])
        yield functools.partial(_assign, [variable], [array]), array.nbytes


def _block_write(
    reader: log_files.Reader, name: str, table: TableState, block: dict[str, Any], resumes: bool
) -> tuple[_Write, int]:
    rows = np.arange(*block["range"]) if "range" in block else reader.array(block["rows"])
    rows, values = rows.astype(np.int64), reader.array(block["values"])
    if table.quantized and values.dtype != np.uint8:
        values = _packed(reader, name, table.quantized, rows, values)
    arrays = [(table.rows, values)]
    if resumes:
        arrays += [(slot, reader.array(block["slots"][x])) for x, slot in table.slots.items()]
    entries = None if table.key_map is None else reader.array(block["keys"])

    def write_values() -> None:
        for array, new in arrays:
            array.write(rows, new)

    size = rows.nbytes + sum(new.nbytes for _, new in arrays)
    if table.key_map is None or entries is None:
        return write_values, size
    write = functools.partial(table.key_map.write_entries, rows, entries, write_values)
    return write, size + entries.nbytes


def _packed(
    reader: log_files.Reader, name: str, mode: str, rows: np.ndarray, values: np.ndarray
) -> np.ndarray:
    try:
        return quantization.pack(values, mode)
    except ValueError:
        worst = np.abs(values.astype(np.float64)).max(1).argmax()  # NaN counts as the largest
        raise ValueError(
            f"Row {rows[worst]} of table '{name}' in {reader.file.path} holds NaN or infinity, or "
            f"values too large for {mode}, so the file was not applied. Correct the trainer's "
            "table, and write a new starting point with log.save(full=True)."
        ) from None


def _layer_values(reader: log_files.Reader, name: str, layer: LayerContents) -> list[np.ndarray]:
    values = list(map(reader.array, reader.header["layers"][name]))

    def forms(arrays: Any) -> list[tuple[bool, tuple[int, ...]]]:
        return [(tf.as_dtype(one.dtype).is_floating, tuple(one.shape)) for one in arrays]

    if layer.recipe is not None and forms(values) != forms(layer.variables):
        try:
            values = layer_weights.requantize(layer.recipe, values, layer.names)
        except ValueError as error:
            raise _misfit(reader.file.path, f"'{name}' cannot be quantized ({error})") from error
    if forms(values) != forms(layer.variables):
        shapes = [[tuple(one.shape) for one in own] for own in (values, layer.variables)]
        problem = f"the weights of '{name}' are {shapes[0]} in the file and {shapes[1]} here"
        raise _misfit(reader.file.path, f"{problem}, or only one of the two is quantized")
    return values


def _assign(variables: list[Any], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value.astype(tf.as_dtype(variable.dtype).as_numpy_dtype, copy=False))
