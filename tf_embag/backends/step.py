"""What the backends are asked to update."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True, eq=False)
class Step:
    """One step of a rule. portable/rules.py and cc/core/rules.h say what the settings are."""

    rule: str
    settings: tf.Tensor  # in the math type: the weight decay, the rate, then the rule's own
    decays: bool  # whether the weight decay is other than 0
    number: tf.Tensor  # int64; with the seed, it keys stochastic rounding
    seed: int
    penalizes: bool = False  # whether the settings end with twice `row_l2`
    every_row: bool = False  # whether a row moves even if its slice is zero; on a CPU's op only


@dataclass(frozen=True, eq=False)
class Target:
    """A variable, its optimizer state in the rule's order, and its gradient."""

    name: str
    variable: tf.Variable
    slots: list[tf.Variable]
    gradient: Any
    first_row: int = 0  # where a shard starts in its table
