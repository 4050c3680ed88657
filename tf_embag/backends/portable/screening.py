"""Finds which ids count and which are bad, for every graph of stock ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag import _assertions, _gpu
from tf_embag.backends.portable import combiners
from tf_embag.backends.source import Source
from tf_embag.ids.bags import Bags
from tf_embag.ids.limits import MAX_IDS, NO_ID


class Reader(NamedTuple):
    """A feature, as far as it decides which ids count."""

    name: str
    source: Source
    max_length: int | None = None  # counted from the start of a bag


class Verdict(NamedTuple):
    """An entry for each id."""

    kept: tf.Tensor
    bad: tf.Tensor | None  # None if every reader skips what is out of range


def classify(
    ids: tf.Tensor, readers: Sequence[Reader], owner: Any = None, place: Any = None
) -> Verdict:
    """Sorts int64 ids. The graph does not grow with the number of readers.

    With several readers, `owner` gives each id's. With a `max_length`, `place` gives its place in
    its bag.
    """

    def setting(of: Callable[[Reader], Any], dtype: tf.DType) -> tf.Tensor:
        values = list(map(of, readers))
        if len(values) == 1 or len(set(values)) == 1:
            return tf.convert_to_tensor(values[0], dtype)
        return tf.gather(tf.constant(values, dtype), owner)

    kept, bad = (ids >= 0) & (ids < setting(_rows, tf.int64)), None
    if any(map(_is_strict, readers)):
        bad = ~kept & (ids != NO_ID)
        if not all(map(_is_strict, readers)):
            bad &= setting(_is_strict, tf.int32) > 0
    if any(one.source.options.padding_idx is not None for one in readers):
        kept &= ids != setting(_padding_row, tf.int64)
    if any(one.max_length is not None for one in readers):
        early = place < setting(lambda one: one.max_length or MAX_IDS, place.dtype)
        kept, bad = kept & early, None if bad is None else bad & early
    return Verdict(kept, bad)


def refuse_bad_ids(
    bad: tf.Tensor,
    ids: tf.Tensor,
    bag: tf.Tensor,
    readers: Sequence[Reader],
    owner: Any = None,
    starts: Any = None,
    static_shapes: bool = True,
) -> list[Any]:
    """Raises for the first id that `classify` found bad. `starts` are where readers' ids begin."""

    def details() -> dict[str, Any]:
        # Empty for good ids where shapes allow it, so that the details cost next to nothing.
        position = _assertions.first_of(bad) if static_shapes else tf.where(bad)[:1, 0]
        found = {"position": position}
        found |= {"id": _assertions.entry(ids, position), "bag": _assertions.entry(bag, position)}
        facts = zip(*((one.name, one.source.name, _rows(one)) for one in readers), strict=True)
        at_fault = None if len(readers) == 1 else _assertions.entry(owner, position)
        if starts is not None:
            found["position"] -= tf.gather(starts, at_fault)
        for name, values in zip(("feature", "table", "rows"), facts, strict=True):
            found[name] = values[0] if at_fault is None else tf.gather(values, at_fault)
        return found

    return _assertions.require(
        ~tf.reduce_any(bad),
        "Id {id} at position {position} (bag {bag}) of feature '{feature}' is outside table "
        "'{table}', which has {rows} rows. Correct the id, or pass out_of_range=\"skip\".",
        details,
    )


@dataclass(frozen=True)
class Screened:
    """One feature's ids in static shapes, which are valid both inside and outside XLA."""

    bags: Bags
    combiner: str
    bag: tf.Tensor  # [n]: each id's bag
    kept: tf.Tensor  # [n]: neither left out, nor in an invalid bag
    invalid: tf.Tensor  # [bags]: holds bad data, which is only ever seen under XLA
    divisors: tf.Tensor | None  # [bags], for the combiners that divide
    ok: Callable[[], tf.Tensor]  # whether all of the data is good
    refuse: Callable[[], list[Any]]  # makes the checks that say what is not

    @functools.cached_property
    def assertions(self) -> list[Any]:
        return self.refuse()

    def has_divisor(self) -> tf.Tensor:
        """[n]: whether the divisor of each id's bag is other than zero."""
        return tf.gather(tf.pad(self.divisors, [[0, 1]]), self.bag) != 0

    def checks(self, strict_divisors: bool = False) -> list[Any]:
        """The ops that later work must wait for."""
        if self.divisors is None or self.bags.weights is None or not strict_divisors:
            return self.assertions
        has_ids = combiners.any_in_bag(self.kept, self.bag, tf.size(self.divisors) + 1)[:-1]
        return self.assertions + _assertions.require_none(
            (self.divisors == 0) & has_ids,
            f"The weights of bag {{position}} of feature '{self.bags.name}' give the "
            f"'{self.combiner}' combiner a zero divisor. Correct the weights, or use 'sum'.",
        )


def screen(source: Source, bags: Bags, combiner: str) -> Screened:
    readers = [Reader(bags.name, source)]
    ids, bag = tf.cast(bags.ids, tf.int64), bags.bag_of_each_id(_gpu.position_type())
    slots = tf.maximum(tf.size(bags.splits), 1)  # one more than there are bags
    invalid = tf.fill([slots], ~bags.well_formed())
    kept, bad = classify(ids, readers)
    if bad is not None:
        invalid |= combiners.any_in_bag(bad, bag, slots)
    padding = source.options.padding_idx if source.rows is None else None

    def padding_fits() -> tf.Tensor:
        return (-source.row_count() <= padding) & (padding < source.row_count())

    def ok() -> tf.Tensor:
        valid = ~tf.reduce_any(invalid)
        return valid if padding is None else valid & padding_fits()

    def refuse() -> list[Any]:
        assertions = bags.check_splits()
        if bad is not None:
            with tf.control_dependencies(assertions):
                assertions = assertions + refuse_bad_ids(bad, ids, bag, readers)
        if padding is not None:
            message = f"padding_idx={padding} is outside table '{source.name}'."
            assertions = assertions + _assertions.require(padding_fits(), message)
        return assertions

    kept &= ~tf.gather(invalid, bag)
    divisors = combiners.divisors(combiner, bags.weights, bag, slots, source.math_type, kept)
    divisors = None if divisors is None else divisors[:-1]
    return Screened(bags, combiner, bag, kept, invalid[:-1], divisors, ok, refuse)


def _rows(reader: Reader) -> Any:
    return reader.source.row_count() if reader.source.rows is None else reader.source.rows


def _is_strict(reader: Reader) -> int:
    return int(reader.source.options.out_of_range == "error")


def _padding_row(reader: Reader) -> Any:
    row = reader.source.padding_row
    return NO_ID if row is None else row
