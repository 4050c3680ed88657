"""What the columns of a tensor hold, and where a weight's rows go when those columns move."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Span(NamedTuple):
    """Neighbouring columns with one origin.

    Spans of two models are paired by their first names, those left over by their second, and the
    rest by their third. So a feature may be renamed, if it keeps its table.
    """

    names: tuple[Hashable, Hashable, Hashable]
    width: int


Layout = tuple[Span, ...]
"""The last axis of a tensor."""


class Read(NamedTuple):
    """A weight meets these columns: along one of its axes, or with None in an unknown way."""

    axis: int | None
    layout: Layout


class FeatureName(NamedTuple):
    table: str
    feature: Hashable


def feature_span(table: str, feature: Hashable, width: int) -> Span:
    return Span((FeatureName(table, feature), table, table), width)


def other_span(name: Hashable, width: int) -> Span:
    """An input, or the output of a layer whose own weights decide what its columns mean."""
    return Span(((name,), (name,), None), width)


def mixed_span(sources: Iterable[Layout], width: int) -> Span:
    """Columns that keep their meaning only as long as all of `sources` do."""
    name = hash(tuple(span.names[0] for layout in sources for span in layout))
    return Span((name, name, name), width)


def width_of(layout: Layout) -> int:
    return sum(span.width for span in layout)


def starts_of(layout: Layout) -> list[int]:
    return np.cumsum([0, *(span.width for span in layout)])[:-1].tolist()


def old_columns(new: Layout, old: Layout) -> np.ndarray:
    """The place in `old` of each column of `new`, or -1."""
    places = np.full(width_of(new), -1)
    unpaired, free = (dict(zip(starts_of(one), one, strict=True)) for one in (new, old))
    for i in range(3):
        for start, span in list(unpaired.items()):
            alike = (
                at for at, x in free.items() if (x.names[i], x.width) == (span.names[i], span.width)
            )
            if (old_start := next(alike, None)) is not None:
                places[start : start + span.width] = old_start + np.arange(span.width)
                del unpaired[start], free[old_start]
    return places


def moves(new: Sequence[Read], old: Sequence[Read]) -> dict[int, np.ndarray] | None:
    """For each axis of a weight along which columns have moved, the old place of each, or -1.

    It is None if they have moved in a way that the weight cannot follow.
    """
    shared = all(len(read.layout) == 1 for read in new) and not set(new).isdisjoint(old)
    if shared or Counter(new) == Counter(old):
        return {}
    by_axis: dict[int, np.ndarray] = {}
    moved = set()
    for ours, theirs in zip(new, old, strict=False):
        places, count = old_columns(ours.layout, theirs.layout), width_of(theirs.layout)
        stay = np.array_equal(places, np.arange(count))
        if ours.axis is None or ours.axis != theirs.axis:
            # With another number of columns, the weights that do read them have another shape.
            if not stay and len(places) == count:
                return None
        elif (places < 0).all() or not np.array_equal(
            by_axis.setdefault(ours.axis, places), places
        ):
            return None
        elif not stay:
            moved.add(ours.axis)
    return {axis: by_axis[axis] for axis in moved}
