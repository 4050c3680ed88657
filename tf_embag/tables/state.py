"""The list of a table's state, from which files, checkpoints, change logs and warm starts work."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tf_embag.distribute.rows import Rows
from tf_embag.keys.key_map import KeyMap
from tf_embag.keys.settings import Keys
from tf_embag.tables.table import Table


@dataclass
class TableState:
    form: dict[str, Any]  # "rows", "width" and "keys": what two holders of a table must agree on
    quantized: str | None
    rows: Rows
    key_map: KeyMap | None = None
    slots: dict[str, Rows] = field(default_factory=dict)  # optimizer state for each row
    other_slots: dict[str, Any] = field(default_factory=dict)  # such as Adafactor's for the columns


def form_of(table: Table) -> dict[str, Any]:
    keys = table.keys
    return {
        "rows": table.input_dim,
        "width": table.output_dim,
        "keys": f"Keys(oov_buckets={keys.oov_buckets})" if isinstance(keys, Keys) else keys,
    }


def check_same_keys(table: Table, saved: str | None) -> None:
    """Refuses rows that a table with another `form["keys"]` saved, where they mean other things."""
    if saved != (own := form_of(table)["keys"]):
        now, then = ('"hash"' if keys == "hash" else keys for keys in (own, saved))
        raise ValueError(
            f"Table '{table.name}' has keys={now}, but was saved with keys={then}, so its rows "
            "stand for other ids. Build it as it was saved, or see what tf_embag.warm_start can "
            "carry over."
        )
