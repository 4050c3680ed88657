"""Keras files of release 0.1.0 hold the optimizers of a `Split` under `optimizers`, by position.

Keras looks for an optimizer under the first attribute that holds it, so `by_name` must be empty
from the moment that such a file is met until the next file.
"""

from typing import Any

from tf_embag._weak import ByIdentity
from tf_embag.optimizers.saving import BY_NAME
from tf_embag.optimizers.split import Split

_by_position: ByIdentity[bool] = ByIdentity()
_load, _save, _by_name = Split.load_own_variables, Split.save_own_variables, vars(Split)["by_name"]


def _load_any(split: Split, store: Any) -> None:
    _by_position[split] = BY_NAME not in set(store.keys())
    _load(split, store)


def _save_by_name(split: Split, store: Any) -> None:
    _by_position[split] = False
    _save(split, store)


for _name, _member in {
    "load_own_variables": _load_any,
    "save_own_variables": _save_by_name,
    "by_name": property(lambda split: [] if _by_position.get(split) else _by_name.fget(split)),
}.items():
    setattr(Split, _name, _member)
