"""Saves a model out of sight, and then renames its files into place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tf_embag._internals import keras_trainer
from tf_embag.exporting import staging


def save_whole(filepath: Any, overwrite: bool, save: Callable[[Any], None]) -> None:
    """Has `save(path)` write to `filepath`, such that a kill leaves what was there before."""
    is_path = isinstance(filepath, str | os.PathLike)
    if not is_path or "://" in os.fspath(filepath):  # an object store replaces a file at once
        save(filepath)
        return
    given = Path(filepath)
    if given.exists() and not overwrite and not keras_trainer.ask_to_proceed_with_overwrite(given):
        return
    target = given.resolve()
    staging.clear_leftovers(target.parent)
    with staging.scratch(target.parent) as folder:
        folder.mkdir()
        save(folder / given.name)
        for entry in folder.iterdir():
            _replace(entry, target if entry.name == given.name else target.with_name(entry.name))


def _replace(new: Path, target: Path) -> None:
    if new.is_dir() and target.is_dir():
        for entry in new.iterdir():
            _replace(entry, target / entry.name)
        return
    if target.is_file():
        shutil.copymode(target, new)
    new.replace(target)
