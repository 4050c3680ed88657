"""What Keras keeps private of saving and loading."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.saving.saving_lib import _model_from_config, _walk_saveable
from keras.src.saving.serialization_lib import in_safe_mode
from keras.src.utils.naming import to_snake_case

__all__ = ["in_safe_mode"]

_LOADER = "_load_state"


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


def _loader_arguments() -> dict[str, Any]:
    """Those of the outermost call of Keras's loader, which hands a layer none of them."""
    frames = [x for x, _ in traceback.walk_stack(None) if x.f_code.co_name == _LOADER]
    return frames[-1].f_locals if frames else {}


def skipping_mismatches() -> bool:
    """Whether the caller is `load_weights(..., skip_mismatch=True)`.

    If that cannot be told, a layer loads all of its tables or none, and Keras reports the latter.
    """
    return bool(_loader_arguments().get("skip_mismatch"))


def optimizer_being_loaded() -> Any:
    """The optimizer of the model that Keras is loading, if it can be told. Only for messages."""
    return getattr(_loader_arguments().get("saveable"), "optimizer", None)
