"""The size and place of each table of a model, and how a step updates it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_embag.backends.choice import is_native
from tf_embag.layers import inventory
from tf_embag.optimizers.base import RowOptimizer
from tf_embag.tables.costs import moves_only_rows
from tf_embag.tables.optimizer_state import built_optimizer
from tf_embag.tables.store import Store

_LOCAL = "/job:localhost/replica:0/task:0/device:"
_HEADINGS = {
    "rows": "Rows",
    "width": "Width",
    "dtype": "Type",
    "value_bytes": "Values",
    "state_bytes": "State",
    "key_bytes": "Keys",
    "device": "Device",
    "backend": "Backend",
    "update": "Update",
}


def summary(model: keras.Layer, optimizer: Any = None) -> dict[str, dict[str, Any]]:
    """The facts of each table, by the table's name, in a dict that prints as a table.

    Before the first training step, `update` is what the settings lead to. Afterwards it is what the
    step did, which also shows a layer that is called twice or a table that is used elsewhere.

    ```python
    print(tf_embag.summary(model))
    assert tf_embag.summary(model)["items"]["update"] == "fused"
    ```

    Args:
        model: A built Keras model or layer.
        optimizer: By default, the one that the model was compiled with. It is built if need be.

    Returns:
        For each table a dict of `rows`, `width` and `dtype`; `value_bytes`, `state_bytes` (the
        optimizer's) and `key_bytes`, for one replica; `device` and `backend`; `update`, which is
        `"fused"`, `"sparse"`, `"dense"` or `"frozen"`; and the `reason` why it is not fused, or
        None.
    """
    inventory.check_built(model, "model")
    if not isinstance(optimizer, keras.optimizers.Optimizer | None):
        raise TypeError(f"optimizer must be a Keras optimizer or None; got {optimizer!r}.")
    optimizer = built_optimizer(model, optimizer)
    stores = inventory.stores_as_named(model)
    return _Summary({name: _facts(store, model, optimizer) for name, store in stores.items()})


class _Summary(dict[str, dict[str, Any]]):
    def __repr__(self) -> str:
        cells = [["Table", *_HEADINGS.values()]]
        cells += [
            [name, *(_text(key, own[key]) for key in _HEADINGS)] for name, own in self.items()
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        reasons = [f"{name}: {own['reason']}." for name, own in self.items() if own["reason"]]
        return "\n".join([*lines, *([""] if reasons else []), *reasons])


def _text(key: str, value: Any) -> str:
    if not key.endswith("_bytes"):
        return f"{value:,}" if isinstance(value, int) else value
    power = min(int(math.log10(value or 1)) // 3, 4)
    return f"{value / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{value} B"


def _facts(store: Store, model: keras.Layer, optimizer: Any) -> dict[str, Any]:
    rows, backend = store.rows(), _backend(store, model)
    update, reason = _update(store, model, optimizer, backend)
    devices = (name.removeprefix(_LOCAL) for name in store.placement.devices)
    return {
        "rows": store.table.input_dim,
        "width": store.table.output_dim,
        "dtype": store.quantized or rows.dtype.name,
        "value_bytes": math.prod(rows.shape) * rows.dtype.itemsize,
        "state_bytes": _bytes(x for shards in store.slots(optimizer).values() for x in shards),
        "key_bytes": 0 if store.keys is None else _bytes(store.keys.variables()),
        "device": ", ".join(dict.fromkeys(devices)) or "TPU",
        "backend": backend,
        "update": update,
        "reason": reason,
    }


def _bytes(variables: Iterable[Any]) -> int:
    return sum(math.prod(one.shape) * tf.as_dtype(one.dtype).size for one in variables)


def _backend(store: Store, model: keras.Layer) -> str:
    if store.placement.on_engine:
        return "engine"
    compiled = getattr(model, "jit_compile", False)
    native = not compiled and is_native(store.placement.devices[0], store.source().storage)
    return "native" if native else "portable"


def _update(store: Store, model: keras.Layer, outer: Any, backend: str) -> tuple[str, str | None]:
    if not store.trainable:
        return "frozen", "it is quantized" if store.quantized else "it is not trainable"
    if store.placement.on_engine:
        return "fused", None
    # A training loop of the user's own has an optimizer that the model does not know.
    last = list(store.costs.updates)[-1:] if outer is None else [store.optimizer_of(outer)]
    if (optimizer := next(iter(last), None)) is None:
        return "frozen", "no optimizer has been given it yet; compile the model"
    if not store.costs.reached:
        return "frozen", "the loss of the last step did not depend on it"
    seen = store.costs.updates.get(optimizer)
    if reason := _why_dense(store, optimizer, seen):
        return "dense", reason
    if seen == "fused":
        return "fused", None
    reason = _why_unfused(model, outer, optimizer, backend)
    if seen and not reason:
        reason = (
            "the step runs eagerly, calls the layer twice or within another tf.function, or "
            "changes the gradient"
        )
    return "sparse" if reason else "fused", reason


def _why_dense(store: Store, optimizer: Any, seen: str | None) -> str | None:
    table, ours = store.table, isinstance(optimizer, RowOptimizer)
    return _first(
        {
            f"Keras's own {type(optimizer).__name__} updates every row; use one of "
            "tf_embag.optimizers": not (ours or moves_only_rows(optimizer)),
            "embeddings_regularizer gives every row a gradient; use the optimizer's "
            "row_l2": table.embeddings_regularizer,
            "embeddings_constraint rewrites every row; max_norm does not": (
                table.embeddings_constraint
            ),
            "it has sparse=False": not table.options.sparse,
            "use_ema averages every row": optimizer.use_ema,
            "gradient_accumulation_steps keeps a sum for every row": (
                optimizer.gradient_accumulation_steps
            ),
            "its gradient is dense, as when the table is also used in a product or a loop": (
                seen == "dense"
            ),
        }
    )


def _why_unfused(model: keras.Layer, outer: Any, optimizer: Any, backend: str) -> str | None:
    strategy = getattr(model, "distribute_strategy", None)
    scaled = isinstance(outer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor
    return _first(
        {
            "only tf_embag.optimizers fuse": not isinstance(optimizer, RowOptimizer),
            "XLA compiles the step": getattr(model, "jit_compile", False),
            "the portable backend does not fuse": backend == "portable",
            "the model runs eagerly": getattr(model, "run_eagerly", False),
            "clipping needs the gradient first": (
                optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm
            ),
            "loss scaling changes the gradient": scaled,
            "the replicas exchange the gradient": strategy and strategy.num_replicas_in_sync > 1,
        }
    )


def _first(reasons: dict[str, Any]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)
