"""One feature's part of a call: its ids, its table, and how they are pooled."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_embag.backends.options import Options
from tf_embag.backends.portable.screening import Screened, screen
from tf_embag.backends.source import Source
from tf_embag.ids import places
from tf_embag.ids.bags import Bags
from tf_embag.ids.inputs import BagIds, FeatureIds
from tf_embag.ids.limits import NO_ID
from tf_embag.ids.places import Window


class Output(NamedTuple):
    values: Any
    mask: tf.Tensor | None = None


@dataclass(frozen=True, eq=False)
class Lookup:
    """The properties that take stock ops are worked out once, and only if an executor asks."""

    name: str
    source: Source  # features that share a table hold the same object
    ids: FeatureIds
    combiner: str | None
    window: Window | None = None
    position_weights: tf.Tensor | None = None  # one for each place of the window
    masked: bool = False  # whether the output gets a mask of the rows that stand for an id

    @classmethod
    def of_bags(cls, source: Source, bags: Bags, combiner: str | None) -> Lookup:
        return cls(bags.name, source, BagIds(bags), combiner)

    @property
    def pooling(self) -> str:
        """A lookup without pooling is a sum over bags of one id."""
        return self.combiner or "sum"

    @property
    def is_sequence(self) -> bool:
        return self.combiner is None and self.window is not None

    @functools.cached_property
    def given_bags(self) -> Bags:
        return self.ids.bags(may_fill=self.combiner is not None or self.is_sequence)

    @functools.cached_property
    def cut_bags(self) -> Bags:
        """The bags within their window, with their position weights."""
        bags, window = self.given_bags, self.window
        if window is None:
            return bags
        if self.is_sequence:
            bags, window = places.to_sequences(bags, window), Window(window.length)
        else:
            bags = places.truncate(bags, window)
        if self.position_weights is None:
            return bags
        return places.weigh_places(bags, window, self.position_weights)

    @functools.cached_property
    def bags(self) -> Bags:
        """A bag for each row of the output."""
        return self.cut_bags.singletons() if self.combiner is None else self.cut_bags

    @functools.cached_property
    def screened(self) -> Screened:
        return screen(self.source, self.bags, self.pooling)

    def kept_ids(self) -> tf.Tensor:
        """The ids as int64, with -1 for those that do not count."""
        return tf.where(self.screened.kept, tf.cast(self.bags.ids, tf.int64), -1)

    def shaped(self, rows: tf.Tensor) -> Any:
        """From a row for each of `bags` to the shape of the user's output."""
        if self.combiner is not None:
            return self.given_bags.shape_bags(rows)
        if self.window is None:
            return self.given_bags.shape_ids(rows)
        return places.shape_sequences(self.given_bags, rows, self.window.length)

    def output(self, rows: tf.Tensor, dtype: Any) -> Output:
        """`rows` in their final type and shape, with a mask in stock ops."""
        values = self.shaped(tf.cast(rows, dtype or self.source.storage))
        if not self.masked:
            return Output(values)
        mask = are_used(self.cut_bags.ids, self.source.options, self.source.rows)
        return Output(values, self.shaped_mask(mask))

    def shaped_mask(self, mask: tf.Tensor) -> tf.Tensor:
        return self.shaped(mask[..., None])[..., 0]


def are_used(ids: Any, options: Options, rows: Any) -> Any:
    """A mask of the ids that a lookup does not leave out. They may be Keras's symbolic tensors."""
    ids = keras.ops.cast(ids, "int64")
    if options.out_of_range == "skip":
        mask = keras.ops.logical_and(ids >= 0, ids < rows)
    else:
        mask = keras.ops.not_equal(ids, NO_ID)
    if options.padding_idx is not None:
        mask = keras.ops.logical_and(mask, keras.ops.not_equal(ids, options.padding_idx % rows))
    return mask


def sources_of(lookups: Iterable[Lookup]) -> list[Source]:
    return list(dict.fromkeys(lookup.source for lookup in lookups))


def check_one_count(sources: list[Source]) -> None:
    """Refuses `scale_grad_by_freq` on a table that one call has to read in several passes."""
    for source in sources:
        if source.options.scale_grad_by_freq and sources.count(source) > 1:
            raise ValueError(
                f"Table '{source.name}' has scale_grad_by_freq and features with different "
                "combiners, which its shards or its GPU kernels would count apart. Give those "
                "features one combiner, or do without scale_grad_by_freq."
            )
