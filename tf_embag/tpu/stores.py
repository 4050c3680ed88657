"""The stores of tables that are on a TPU's embedding engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import keras
import numpy as np

from tf_embag.backends.source import Source
from tf_embag.distribute.rows import Rows
from tf_embag.tables.placement import Placement
from tf_embag.tables.state import TableState
from tf_embag.tables.store import Store
from tf_embag.tables.store_set import CheckpointParts, StoreSet
from tf_embag.tables.table import Table
from tf_embag.tpu.executor import Engine
from tf_embag.tpu.tables import EngineTables


class EngineStore(Store):
    def __init__(self, engine: EngineTables, table: Table, weight_name: str) -> None:
        super().__init__(table, weight_name)
        self._engine, self.placement = engine, Placement(on_engine=True)

    @property
    def embeddings(self) -> NoReturn:
        raise ValueError(
            f"Table '{self.table.name}' is on the TPU embedding engine, so it has no Keras "
            "variable. Use the layer's get_tables() and set_tables()."
        )

    @property
    def trainable(self) -> bool:
        return self._engine.layer.trainable and self.table.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        """The engine's tables follow their layer."""

    def source(self) -> Source:
        table, engine = self.table, Engine(self._engine)
        shape = table.input_dim, table.output_dim
        return Source(table.name, None, table.options, "float32", *shape, executor=engine)

    def rows(self) -> Rows:
        return _CopiedRows(self)

    def state(self, optimizer: Any = None) -> TableState:
        if optimizer is not None:
            raise ValueError(
                f"Table '{self.table.name}' is on a TPU embedding engine, whose optimizer state a "
                "change log cannot read. Pass optimizer=False, and use tf_embag.checkpoint to "
                "resume."
            )
        return super().state()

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

    def weights(self) -> list[keras.Variable]:
        return [self.engine.layer.engine_anchor, self.engine.layer.engine_steps]

    def read(self) -> dict[str, np.ndarray]:
        return self.engine.read()

    def write(self, tables: Mapping[str, np.ndarray]) -> None:
        self.engine.write(tables.items())
        for name in tables:
            self[name].changes.note_assignment()

    def save(self, entries: Any) -> None:
        for name, values in self.read().items():
            entries[self[name].file_key] = values

    def load(self, entries: Any, names: Sequence[str]) -> None:
        self.write({name: self[name].check_values(entries[self[name].file_key]) for name in names})

    def checkpoint_parts(self, optimizer: Any) -> CheckpointParts:
        return CheckpointParts({"engines": [self.engine.embedding]}, [])


class _CopiedRows(Rows):
    """The engine reads and writes only whole tables, so a copy is held until `flush`."""

    def __init__(self, store: EngineStore) -> None:
        self._store = store
        self._held: np.ndarray | None = None
        self.shape, self.dtype = store.shape, np.dtype(np.float32)

    @property
    def _values(self) -> np.ndarray:
        if self._held is None:
            self._held = np.array(self._store.read())
        return self._held

    def flush(self) -> None:
        if self._held is not None:
            self._store.write(self._held)
        self._held = None
