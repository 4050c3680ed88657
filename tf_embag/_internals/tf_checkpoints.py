"""What `tf.train.Checkpoint` keeps private."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec


class SavedGroup(NamedTuple):
    """Named tensors that a checkpoint holds together, each as a list of parts."""

    tensors: Callable[[], dict[str, list[tf.Tensor]]]
    restore: Callable[[dict[str, list[tf.Tensor]]], None]
    sliced: tuple[str, ...]  # those whose parts are ranges of rows, which may be cut anew


class SavedInGroups(tf.__internal__.tracking.Trackable):
    """What a `tf.train.Checkpoint` saves and restores by calling `groups`, once for each."""

    def groups(self) -> dict[str, SavedGroup]:
        raise NotImplementedError

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        groups = self.groups().items()
        return {key: lambda name=key, x=group: _Saveable(x, name) for key, group in groups}


class _Saveable(SaveableObject):
    def __init__(self, group: SavedGroup, name: str) -> None:
        self._group, self._labels, specs = group, [], []
        for label, parts in group.tensors().items():
            whole, first = [sum(part.shape[0] for part in parts), *parts[0].shape[1:]], 0
            for part in parts:
                offset = [first] + [0] * (len(whole) - 1)
                place = tf.Variable.SaveSliceInfo(name, whole, offset, part.shape.as_list())
                spec = place.spec if label in group.sliced else ""
                specs.append(SaveSpec(part, spec, f"{name}-{label}"))
                self._labels.append(label)
                first += part.shape[0]
        super().__init__(None, specs, name)

    def restore(self, restored_tensors: list[tf.Tensor], restored_shapes: Any) -> None:
        parts: dict[str, list[tf.Tensor]] = {}
        for label, tensor in zip(self._labels, restored_tensors, strict=True):
            parts.setdefault(label, []).append(tensor)
        self._group.restore(parts)


class LiveCheckpoint(tf.train.Checkpoint):
    """A checkpoint that asks for its contents at each save and restore.

    `contents()` gives two dicts of trackables: those to save, and those that only older files hold.
    `reading(path)` goes around each restore.
    """

    def __init__(
        self,
        contents: Callable[[], tuple[dict[str, Any], dict[str, Any]]],
        reading: Callable[[Any], AbstractContextManager[None]],
    ) -> None:
        self._contents, self._reading = contents, reading
        super().__init__()

    def read(self, save_path: Any, options: Any = None) -> Any:
        with self._reading(save_path):
            return super().read(save_path, options)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._contents()[0] | super()._trackable_children(*args, **kwargs)

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        own = super()._lookup_dependency(name, cached_dependencies)
        saved, older = self._contents()
        return (older | saved).get(name) if own is None else own


def trackable(nest: Any) -> Any:
    """Lists and dicts of trackables, in the form that a checkpoint can hold."""
    return tf.__internal__.tracking.wrap(nest)


def label() -> Any:
    """A trackable without values, whose name is all that it says. No restore ever misses it."""
    return tf.__internal__.tracking.AutoTrackable()
