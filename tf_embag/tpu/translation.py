"""Our tables and optimizers in the engines' terms, and what the engines lack."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_embag import optimizers
from tf_embag._internals import (
    keras_optimizers,
)
from tf_embag.tables.table import Table

_MAX_ROWS = 2**31 - 1  # the engines narrow ids to int32
_RULES = ("SGD", "Adagrad", "Adam", "Ftrl")
# V1 has a decay and a clip, but applies them at other points of the step; SparseCore has neither.
_OPTIMIZER_OPTIONS_LACKED = (
    "momentum",
    "amsgrad",
    "l2_shrinkage_regularization_strength",
    "weight_decay",
    "row_l2",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)


def check_table(table: Table) -> None:
    options = table.options
    refuse(
        f"Table '{table.name}'",
        {
            "max_norm": options.max_norm is not None,
            "scale_grad_by_freq": options.scale_grad_by_freq,
            "sparse=False": not options.sparse,
            "embeddings_regularizer": table.embeddings_regularizer is not None,
            "embeddings_constraint": table.embeddings_constraint is not None,
            f"dtype={table.dtype}": table.dtype not in (None, "float32"),
            f"an input_dim above {_MAX_ROWS}": table.input_dim > _MAX_ROWS,
        },
    )


def check_optimizer(optimizer: keras.optimizers.Optimizer, table: str) -> None:
    # By exact type, since a subclass such as RowwiseAdagrad has a rule of its own.
    known = [getattr(module, rule) for module in (optimizers, keras.optimizers) for rule in _RULES]
    if type(optimizer) not in known:
        raise ValueError(
            f"The TPU embedding engine does not support {type(optimizer).__name__}, the optimizer "
            f"of table '{table}'. Use one of {', '.join(_RULES)}, or remove engine=."
        )
    used = {name: bool(getattr(optimizer, name, None)) for name in _OPTIMIZER_OPTIONS_LACKED}
    adds_epsilon = isinstance(optimizer, keras.optimizers.Adagrad) and optimizer.epsilon > 0
    starts_at_zero = getattr(optimizer, "initial_accumulator_value", None) == 0
    used["initial_accumulator_value=0"] = starts_at_zero and not adds_epsilon
    refuse(f"The optimizer of table '{table}'", used)


def refuse(owner: str, used: dict[str, bool]) -> None:
    if lacked := [option for option, is_used in used.items() if is_used]:
        raise ValueError(
            f"{owner} uses {', '.join(lacked)}, which the TPU embedding engine does not support. "
            "Remove the option, or remove engine= to use replicated tables."
        )


def table_config(table: Table, optimizer: Any) -> Any:
    return tf.tpu.experimental.embedding.TableConfig(
        table.input_dim,
        table.output_dim,
        # The engines call an initializer once for each shard, and a seeded one repeats itself.
        initializer=tf.zeros_initializer(),
        optimizer=optimizer,
        combiner="sum",  # the feed's weights are already divided
        name=table.name,
    )


def engine_optimizer(optimizer: Any, steps: Callable[[], tf.Tensor]) -> Any:
    """The engine's optimizer with the same rule. A frozen table, which has None, gets rate 0."""
    theirs = tf.tpu.experimental.embedding
    shared = {"low_dimensional_packing_status": 0}  # protobuf 7 refuses the default, False
    if optimizer is None:
        return theirs.SGD(0.0, **shared)

    def rate() -> tf.Tensor:
        return tf.cast(keras_optimizers.rate_at(optimizer, steps()), tf.float32)

    def unbiased_rate() -> tf.Tensor:  # the engines leave Adam's bias correction to the caller
        step = tf.cast(steps() + 1, tf.float32)
        return rate() * tf.sqrt(1 - optimizer.beta_2**step) / (1 - optimizer.beta_1**step)

    if isinstance(optimizer, keras.optimizers.SGD):
        return theirs.SGD(rate, **shared)
    if isinstance(optimizer, keras.optimizers.Adagrad):
        # Their rule has no epsilon. Ours adds it to the accumulator, so it can start there.
        start = optimizer.initial_accumulator_value + optimizer.epsilon
        return theirs.Adagrad(rate, start, **shared)
    if isinstance(optimizer, keras.optimizers.Adam):
        settings = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon
        return theirs.Adam(unbiased_rate, *settings, sum_inside_sqrt=False, **shared)
    return theirs.FTRL(
        rate,
        optimizer.learning_rate_power,
        optimizer.l1_regularization_strength,
        optimizer.l2_regularization_strength,
        optimizer.beta,
        optimizer.initial_accumulator_value,
        **shared,
    )
