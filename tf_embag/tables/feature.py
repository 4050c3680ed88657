"""One way to read a table."""

from __future__ import annotations

from typing import Any

import keras

from tf_embag._arguments import check_choice, check_count, default
from tf_embag.backends.options import COMBINERS
from tf_embag.ids.places import Window
from tf_embag.tables.table import Table

_THE_TABLES = default("<the table's>")


@keras.saving.register_keras_serializable(package="tf_embag")
class Feature:
    """One way for an `EmbeddingBagCollection` to read a table.

    Features of one table share its variable and give it one gradient, whatever their combiners.

    ```python
    items = tf_embag.Table("items", 50_000, 32)
    features = {
        "liked": tf_embag.Feature(items, combiner="sum", max_length=20, position_weights=True),
        "recent": tf_embag.Feature(items, combiner=None, max_length=8),  # [batch, 8, 32]
    }
    ```

    Args:
        table: The `Table` to read.
        combiner: `"sum"`, `"mean"`, `"sqrtn"`, `"max"`, or `None` for no pooling.
        max_length: Uses only this many positions of each bag. With `combiner=None` the output is
            dense, `[batch, max_length, width]`, and carries a Keras mask.
        keep: Whether `max_length` takes the `"first"` or the `"last"` positions of a longer bag.
            They stay in their order, and padding at the end of a bag is not a position.
        position_weights: Whether to learn a weight for each position up to `max_length`. It starts
            at 1 and multiplies the id's own weight. Ignored ids still take up a position.
    """

    keep = "first"

    def __init__(
        self,
        table: Table,
        *,
        combiner: str | None = _THE_TABLES,
        max_length: int | None = None,
        keep: str = "first",
        position_weights: bool = False,
    ) -> None:
        if not isinstance(table, Table):
            raise TypeError(f"A Feature reads a tf_embag.Table; got {table!r}.")
        self.table = table
        self.combiner = table.options.combiner if combiner is _THE_TABLES else combiner
        check_choice("combiner", self.combiner, COMBINERS)
        self.max_length = None if max_length is None else check_count("max_length", max_length)
        check_choice("keep", keep, ("first", "last"))
        self.keep = keep
        if keep == "last" and max_length is None:
            raise ValueError('keep="last" needs max_length, the number of positions to keep.')
        check_choice("position_weights", position_weights, (True, False))
        self.position_weights = bool(position_weights)
        if self.position_weights and max_length is None:
            raise ValueError("position_weights=True needs max_length, the number of positions.")

    @property
    def is_sequence(self) -> bool:
        return self.combiner is None and self.max_length is not None

    @property
    def window(self) -> Window | None:
        # For the package's own use, so it has no docstring.
        if self.max_length is None:
            return None
        return Window(self.max_length, self.keep == "last", self.table.padding_row)

    def get_config(self) -> dict[str, Any]:
        return {
            "table": self.table.get_config(),
            "combiner": self.combiner,
            "max_length": self.max_length,
            "keep": self.keep,
            "position_weights": self.position_weights,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Feature:
        options = dict(config)
        return cls(Table.from_config(options.pop("table")), **options)

    def __repr__(self) -> str:
        return (
            f"Feature({self.table!r}, combiner={self.combiner!r}, max_length={self.max_length}, "
            f"keep={self.keep!r}, position_weights={self.position_weights})"
        )
