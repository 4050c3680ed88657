"""A layer's plan and stores when its tables are on an embedding engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tf_embag.backends.source import Source
from tf_embag.tables.store import Store
from tf_embag.tables.store_set import StoreSet
from tf_embag.tables.table import Table
from tf_embag.tpu.executor import Engine
from tf_embag.tpu.tables import EngineTables


class EngineStore(Store):
    def __init__(self, engine: EngineTables, table: Table, weight_name: str) -> None:
        super().__init__(table, weight_name)
        self._engine = engine

    @property
    def variable(self) -> NoReturn:
        raise ValueError(
            f"Table '{self.table.name}' is on the TPU embedding engine, so it has no Keras "
            "variable. Use the layer's get_tables() and set_tables()."
        )

    def source(self) -> Source:
        table, engine = self.table, Engine(self._engine)
        shape = table.input_dim, table.output_dim
        return Source(table.name, None, table.options, "float32", *shape, executor=engine)

    def read(self) -> np.ndarray:
        return self._engine.read()[self.table.name]

    def write(self, values: Any) -> None:
        self._engine.write([(self.table.name, np.asarray(values))])

    def pack(self, quantized: str) -> NoReturn:
        raise ValueError(
            f"Table '{self.table.name}' is on the TPU embedding engine, which does not support "
            f"{quantized}. Build the model without a TPU, copy the tables into it with "
            "set_tables(), and quantize that model."
        )


class EngineStoreSet(StoreSet):
    """An engine copies all its tables to or from the chips at once."""

    def __init__(self, engine: EngineTables, weight_names: Mapping[str, str]) -> None:
        tables = engine.settings.tables.items()
        super().__init__({n: EngineStore(engine, table, weight_names[n]) for n, table in tables})
        self.engine = engine

    def read(self) -> dict[str, np.ndarray]:
        return self.engine.read()

    def write(self, tables: Mapping[str, np.ndarray]) -> None:
        self.engine.write(tables.items())

    def save(self, entries: Any) -> None:
        for name, values in self.read().items():
            entries[self[name].file_key] = values

    def load(self, entries: Any, names: Sequence[str]) -> None:
        self.write({name: self[name].check_values(entries[self[name].file_key]) for name in names})

    def state_outside_weights(self) -> list[Any]:
        return [self.engine.embedding]
