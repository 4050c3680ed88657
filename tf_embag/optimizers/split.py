"""Separate optimizers for the tables and for the dense layers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from tf_embag.optimizers.rules import SGD, Adagrad, Adam, AdamW, Ftrl, RowwiseAdagrad
from tf_embag.optimizers.saving import BY_NAME
from tf_embag.tables.optimizer_state import inner_optimizers
from tf_embag.tables.store import table_name_of

Optimizer: TypeAlias = keras.optimizers.Optimizer
_EVERY_TABLE = "/"  # no table can have this name


class _ByTable(keras.optimizers.OptimizerMap):
    """Routes by table name. Keras's routes by a variable's path, which changes on loading."""

    def __call__(self, variable: Any) -> Optimizer:
        name, routes = table_name_of(variable), self.routes()
        if name is None:
            return self.default_optimizer
        return routes.get(name, routes.get(_EVERY_TABLE, self.default_optimizer))

    def routes(self) -> dict[str, Optimizer]:
        return {name: self[name] for name in self}


@keras.saving.register_keras_serializable(package="tf_embag")
class Split(keras.optimizers.MultiOptimizer):
    """Trains the tables with one optimizer, or one each, and the other weights with another.

    ```python
    for_tables = tf_embag.optimizers.RowwiseAdagrad(0.1)
    optimizer = tf_embag.optimizers.Split(for_tables, keras.optimizers.Adam())
    ```

    Args:
        tables: One optimizer for every table, or a dict by table name. An `EmbeddingBag`'s table
            has the layer's name. A name that matches no trainable table is an error.
        rest: The optimizer for all other variables, and for tables that the dict leaves out.
        loss_scale_factor: A fixed factor for the loss, which all the inner optimizers undo.
        name: The optimizer's name.
    """

    def __init__(
        self,
        tables: Any,
        rest: Any,
        *,
        loss_scale_factor: float | None = None,
        name: str | None = None,
    ) -> None:
        named = tables if isinstance(tables, Mapping) else {_EVERY_TABLE: tables}
        routes = {table: _optimizer(_by_rows(optimizer)) for table, optimizer in named.items()}
        by_table = _ByTable(_optimizer(rest), routes)
        # Keras gives every inner optimizer the outer one's factor, even if that is None.
        factors = {o.loss_scale_factor for o in (*routes.values(), by_table.default_optimizer)}
        if factors - {None, loss_scale_factor}:
            raise ValueError(
                "An optimizer inside Split has its own loss_scale_factor, but they all share one "
                "loss. Pass loss_scale_factor to Split instead."
            )
        super().__init__(by_table, loss_scale_factor=loss_scale_factor, name=name)
        self._by_table = by_table
        self._loaded = False

    def build(self, var_list: Any) -> None:
        names = {table_name_of(variable) for variable in var_list} - {None}
        unknown = set(self._by_table) - names - {_EVERY_TABLE}
        # A saved model must open, even if its table was frozen or quantized after training.
        if unknown and not self._loaded:
            raise ValueError(
                f"Split has optimizers for {sorted(unknown)}, but the trainable tables are "
                f"{sorted(map(str, names))}. Correct the names, or leave out frozen tables."
            )
        if _EVERY_TABLE in set(self._by_table) and not names and not self._loaded:
            warnings.warn(
                "Split found no trainable table, so `rest` trains everything. If the tables are "
                "frozen or quantized, use a plain optimizer. For a table that is not a tf_embag "
                "layer's, call tf_embag.optimizers.mark_table.",
                stacklevel=2,
            )
        super().build(var_list)

    def get_config(self) -> dict[str, Any]:
        # By position, so that an optimizer that serves twice is still one when it is loaded.
        position = self.optimizers.index
        return {
            "name": self.name,
            "loss_scale_factor": self.loss_scale_factor,
            "optimizers": [keras.optimizers.serialize(one) for one in self.optimizers],
            "tables": [[name, position(one)] for name, one in self._by_table.routes().items()],
            "rest": position(self._by_table.default_optimizer),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Split:
        config = dict(config)
        inner = [keras.optimizers.deserialize(c, custom_objects) for c in config.pop("optimizers")]
        tables = {name: inner[position] for name, position in config.pop("tables")}
        split = cls(tables, inner[config.pop("rest")], **config)
        split._loaded = True
        return split

    # Keras saves the inner optimizers too, so their state would otherwise be in the file twice.
    def save_own_variables(self, store: Any) -> None:
        store["0"], store[BY_NAME] = self.iterations.numpy(), np.ones((), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        self.iterations.assign(store["0"])

    @property
    def by_name(self) -> list[Optimizer]:
        # Keras goes through attributes alphabetically, and saves an optimizer where it first meets
        # it. Under `optimizers`, they would be in the order of the user's dict.
        return list(named_optimizers(self).values())


def named_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizers directly inside another, under names that do not depend on a dict's order."""
    if not isinstance(optimizer, Split):
        return {str(i): one for i, one in enumerate(inner_optimizers(optimizer))}
    named = {"rest": optimizer._by_table.default_optimizer}
    for table, one in sorted(optimizer._by_table.routes().items()):
        if one not in named.values():
            named[f"for_{table}"] = one
    return named


def _by_rows(value: Any) -> Any:
    """For a table, a name such as "adagrad" means our optimizer, where Keras would give its own."""
    for kind in (SGD, Adagrad, RowwiseAdagrad, Adam, AdamW, Ftrl):
        if isinstance(value, str) and value.lower() == kind.__name__.lower():
            return kind()
    return value


def _optimizer(value: Any) -> Optimizer:
    if not isinstance(value, Optimizer | str):
        raise TypeError(f"Split takes Keras optimizers or their names; got {value!r}.")
    return keras.optimizers.get(value)
