"""What Keras keeps private of saving and loading."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.saving.saving_lib import _load_state, _model_from_config, _walk_saveable
from keras.src.saving.serialization_lib import in_safe_mode
from keras.src.utils.naming import to_snake_case

__all__ = ["in_safe_mode"]


def parts_by_path(model: keras.Layer) -> Iterator[tuple[str, Any]]:
    """The layers, optimizers and metrics of a model, with their paths in a weights file.

    As in Keras's loader, a part is searched only after the caller has had it.
    """
    seen: dict[int, Any] = {}  # holds them, so that no id is used again

    def visit(part: Any, path: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(part, KerasSaveable | list | tuple | dict) or id(part) in seen:
            return
        seen[id(part)] = part
        if isinstance(part, KerasSaveable):
            yield path, part
            for name, child in _walk_saveable(part):
                yield from visit(child, f"{path}/{name}".lstrip("/"))
            return
        counts: Counter[str] = Counter()
        for child in part.values() if isinstance(part, dict) else part:
            if isinstance(child, KerasSaveable | list | tuple | dict):
                is_part = isinstance(child, KerasSaveable)
                name = to_snake_case(type(child).__name__) if is_part else "container"
                suffix = f"_{counts[name]}" if counts[name] else ""
                yield from visit(child, f"{path}/{name}{suffix}")
                counts[name] += 1

    return visit(model, "")


def model_from_config(config: str, custom_objects: dict[str, Any]) -> keras.Layer:
    """The compiled model of a `.keras` file's config, without its weights."""
    return _model_from_config(config, custom_objects, compile=True, safe_mode=True)


def _loading_frames() -> list[dict[str, Any]]:
    """The arguments of Keras's recursive loader, innermost first. It hands a layer none of them."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return [frame.f_locals for frame in frames if frame.f_code is _load_state.__code__]


def skipping_mismatches() -> bool:
    """Whether the caller is `load_weights(..., skip_mismatch=True)`."""
    return any(frame["skip_mismatch"] for frame in _loading_frames()[-1:])


def optimizer_being_loaded() -> Any:
    """The optimizer of the model that Keras is loading, if it is compiled."""
    frames = _loading_frames()
    return getattr(frames[-1]["saveable"], "optimizer", None) if frames else None
