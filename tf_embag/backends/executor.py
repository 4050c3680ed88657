"""The one interface through which every group of tables is looked up."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_embag.backends.lookup import Lookup, Output
from tf_embag.backends.portable import rewriting
from tf_embag.backends.source import Source
from tf_embag.backends.step import Step, Target


@dataclass(frozen=True)
class CallOptions:
    """The settings that can differ from call to call."""

    mode_override: str = "unspecified"
    training: bool = False  # whether the call may write to the tables
    dtype: Any = None  # of the outputs; by default each has its table's
    device_ordinal: int = -1
    concatenate: bool = False
    strict_divisors: bool = False  # whether weights that give a bag a zero divisor are an error

    @property
    def zeros(self) -> bool:
        """Whether the outputs are zeros that still carry the gradient."""
        return self.mode_override == "backward_pass_only"


class Executor(abc.ABC):
    """Serves tables in one place. Tables whose executors are equal share one call.

    The methods here use stock ops, and an executor overrides those that it can do better.
    """

    has_queue = False  # if so, a call's `device_ordinal` names the queue, not the outputs' device

    @abc.abstractmethod
    def pool(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
        """An output for each lookup, or with `call.concatenate` perhaps one for all."""

    def check(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Any]:
        """Raises for bad data, and reads no table. Gives the ops that later work must wait for."""
        return [op for one in lookups for op in one.screened.checks(call.strict_divisors)]

    def rewrite_rows(self, lookups: Sequence[Lookup], sources: Sequence[Source]) -> bool:
        """Checks the lookups and does the `rewrite` of the sources in one step, if it can."""
        return False

    def rewrite_ids(self, source: Source, variable: Any, ids: tf.Tensor) -> None:
        """Does the source's `rewrite` on rows of one of its copies. Negative ids are left out."""
        rewriting.rewrite_ids(source, variable, ids)

    def enqueue(
        self, batch: Any, lookups_of: Callable[[Any], list[Lookup]], call: CallOptions
    ) -> None:
        """Hands over the next step's batch. Only a TPU's embedding engine has a queue."""
        return


class LocalExecutor(Executor):
    """For tables, or shards of them, that are whole variables or tensors on one device."""

    @abc.abstractmethod
    def pool_max(self, lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
        """`[bags, width]` maxima, and the position among the ids of each one's winner."""

    @abc.abstractmethod
    def update(self, targets: list[Target], step: Step) -> None:
        """Applies `IndexedSlices` gradients to variables of one type."""

    @abc.abstractmethod
    def sum_repeats(self, name: str, gradient: tf.IndexedSlices, rows: int) -> tf.IndexedSlices:
        """The same gradient in the math type, with at most one non-zero slice for each row."""
