"""Ids in the form in which the user gave them, for the kernels that read such forms directly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag.ids.bags import Bags


@dataclass(frozen=True, eq=False)
class IdTensor:
    """The ids of one feature, or of all the features of a joined batch.

    | `ids` | one feature | a joined batch |
    |---|---|---|
    | dense | `[n]`, or `[..., bag]` | `[batch, features]` or `[batch, features, bag]` |
    | ragged | `[bags, None]` | `[batch, features, None]` |
    | sparse | `[..., bag]`, in any order | |

    Types, ranks and static shapes have been checked. What only the data shows has not.
    """

    ids: Any  # int32 or int64; strings only for the ops that look up keys
    weights: Any = None  # floats, in the form of `ids`
    offsets: tf.Tensor | None = None  # int32 or int64; they divide a dense vector of ids
    include_last_offset: bool = False
    joined_features: int | None = None  # the length of axis 1, for a joined batch

    @property
    def is_dense(self) -> bool:
        return isinstance(self.ids, tf.Tensor) and self.offsets is None


class Given(NamedTuple):
    """Where a kernel finds one feature's ids."""

    tensor: IdTensor
    column: int | None = None  # in a joined batch

    @classmethod
    def of(cls, bags: Bags) -> Given:
        return cls(IdTensor(bags.ids, bags.weights, bags.splits, include_last_offset=True))
