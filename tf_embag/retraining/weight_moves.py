"""Copies a weight that is not a table, so that its rows follow the columns that they read."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_embag.retraining import columns
from tf_embag.retraining.wiring import Wiring


class WeightMove(NamedTuple):
    new: keras.Variable
    old: keras.Variable
    places: dict[int, np.ndarray]  # for each axis that has changed, the old indices, or -1

    @classmethod
    def between(
        cls, new: keras.Variable, old: keras.Variable, ours: Wiring, theirs: Wiring
    ) -> WeightMove | None:
        """None if the old values do not fit the new weight."""
        places = columns.moves(ours.reads(new), theirs.reads(old))
        if places is None or _form(new, places) != _form(old, places):
            return None
        return cls(new, old, places)

    def copy(self, variable: Any, values: np.ndarray) -> None:
        """Fills the weight, or a slot of it. What has no old place stays as it is."""
        if self.places and (variable.shape, values.shape) == (self.new.shape, self.old.shape):
            old = [self.places.get(i, np.arange(size)) for i, size in enumerate(variable.shape)]
            moved = np.array(variable.numpy())
            moved[np.ix_(*(x >= 0 for x in old))] = values[np.ix_(*(x[x >= 0] for x in old))]
            variable.assign(moved)
        elif not self.places and tuple(variable.shape) == values.shape:
            variable.assign(tf.cast(values, variable.dtype))


def _form(weight: keras.Variable, free_axes: dict[int, Any]) -> tuple[Any, ...]:
    dtype = tf.as_dtype(weight.dtype)
    sizes = [None if axis in free_axes else size for axis, size in enumerate(weight.shape)]
    return sizes, "float" if dtype.is_floating else dtype
