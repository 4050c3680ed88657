"""One feature's ids, as a caller gave them and as `Bags`."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag import _graphs
from tf_embag.ids.bags import Bags
from tf_embag.ids.conversion import as_integers, as_tensor, is_ragged, is_sparse, map_values
from tf_embag.ids.forms import to_bags
from tf_embag.ids.id_tensor import Given, IdTensor


class IdRules(NamedTuple):
    """What reading a feature's ids needs to know of its table."""

    rows: int | None  # float ids must be able to name them all
    include_last_offset: bool
    # For a table that takes raw keys: makes integers of a tensor, which its errors name.
    encode: Callable[[Any, str], Any] | None = None


class Form(NamedTuple):
    """What is known of a feature's ids before they have values."""

    shape: tuple[int | None, ...] | None  # with offsets, [bags, None]
    ragged: bool = False
    varying_bags: bool = False  # whether bags may differ in length: all forms but dense ids

    @classmethod
    def of(cls, ids: Any, offsets: Any = None, include_last_offset: bool = False) -> Form:
        if offsets is not None:
            count = tf.TensorShape(offsets.shape).with_rank(1)[0]
            return cls((count and count - include_last_offset, None), varying_bags=True)
        shape = tf.TensorShape(ids.shape)
        known = None if shape.rank is None else tuple(shape)
        return cls(known, is_ragged(ids), is_ragged(ids) or is_sparse(ids))

    @property
    def has_one_id_each(self) -> bool:
        """Whether the ids are a dense vector, in which each is a bag of its own."""
        return not self.varying_bags and self.shape is not None and len(self.shape) == 1


class FeatureIds(abc.ABC):
    """Nothing is converted until an executor asks, so a kernel that reads ids costs no nodes."""

    @property
    @abc.abstractmethod
    def form(self) -> Form: ...

    @abc.abstractmethod
    def bags(self, *, may_fill: bool = True) -> Bags:
        """Unless `may_fill` is false, the bags may end in added `NO_ID`s."""

    def as_given(self, *, strings: bool = False) -> Given | None:
        """The ids, if a kernel can read them as they are. With `strings`, keys may be strings."""
        return None

    @abc.abstractmethod
    def with_ids(self, tensor: IdTensor) -> Inputs:
        """Every feature that this one's tensor holds, with the integers of `tensor` in its place.

        They have the layout of `as_given`, or where there is none, that of `bags`.
        """


Inputs = dict[str, FeatureIds]  # in the order in which the layer declares its features


@dataclass(frozen=True, eq=False)
class BagIds(FeatureIds):
    """Ids that are bags already."""

    given: Bags
    given_form: Form | None = None

    @property
    def form(self) -> Form:
        return self.given_form or Form(None)

    def bags(self, *, may_fill: bool = True) -> Bags:
        return self.given

    def with_ids(self, tensor: IdTensor) -> Inputs:
        return {self.given.name: replace(self, given=replace(self.given, ids=tensor.ids))}


class TensorIds(FeatureIds):
    """A tensor of one feature's ids, with its weights, offsets and Keras mask."""

    def __init__(
        self,
        name: str,
        rules: IdRules,
        ids: Any,
        weights: Any = None,
        offsets: Any = None,
        mask: Any = None,
    ) -> None:
        if ids is None:
            raise TypeError(
                f"The ids of feature '{name}' are None; for empty bags, pass ragged ids."
            )
        _graphs.note_ids(ids, weights)
        self._name, self._rules, self._mask = name, rules, mask
        self._ids = as_tensor(ids, tf.int64)
        self._weights = None if weights is None else as_tensor(weights, tf.float32)
        self._offsets = None if offsets is None else as_tensor(offsets, tf.int64)

    @functools.cached_property
    def form(self) -> Form:
        return Form.of(self._ids, self._offsets, self._rules.include_last_offset)

    def bags(self, *, may_fill: bool = True) -> Bags:
        return self._bags

    def as_given(self, *, strings: bool = False) -> Given | None:
        if not self._is_readable:
            return None
        if strings and self._ids.dtype == tf.string:
            return self._given(self._ids)
        return self._given_integers

    def with_ids(self, tensor: IdTensor) -> Inputs:
        if self.as_given(strings=True) is None:
            return BagIds(self._bags, self.form).with_ids(tensor)
        rules = self._rules._replace(encode=None)
        return {self._name: TensorIds(self._name, rules, tensor.ids, self._weights, self._offsets)}

    @functools.cached_property
    def _is_readable(self) -> bool:
        return self._mask is None and _is_plain(self._ids, self._weights, self._offsets)

    @functools.cached_property
    def _encoded(self) -> Any:
        encode = self._rules.encode
        return encode(self._ids, f"keys of feature '{self._name}'") if encode else self._ids

    @functools.cached_property
    def _bags(self) -> Bags:
        return to_bags(
            self._name,
            self._encoded,
            self._weights,
            self._offsets,
            include_last_offset=self._rules.include_last_offset,
            rows=self._rules.rows,
            mask=self._mask,
        )

    @functools.cached_property
    def _given_integers(self) -> Given | None:
        ids, what = self._encoded, f"ids of feature '{self._name}'"
        if ids.dtype in (tf.int32, tf.int64):
            return self._given(ids)
        if not ids.dtype.is_integer:
            return None
        return self._given(map_values(lambda values: as_integers(values, what), ids))

    def _given(self, ids: Any) -> Given:
        return Given(IdTensor(ids, self._weights, self._offsets, self._rules.include_last_offset))


def by_feature(
    rules: Mapping[str, IdRules],
    ids: Mapping[str, Any],
    weights: Mapping[str, Any],
    offsets: Mapping[str, Any],
    masks: Mapping[str, Any],
) -> Inputs:
    """In the order of `rules`, so that a layer's outputs do not depend on its caller's order."""
    return {
        name: TensorIds(name, rule, ids[name], *(x.get(name) for x in (weights, offsets, masks)))
        for name, rule in rules.items()
        if name in ids
    }


def _is_plain(ids: Any, weights: Any, offsets: Any) -> bool:
    """Anything else goes through `to_bags`, which converts it or says what is wrong with it."""
    shape = ids.shape  # which a ragged tensor works out anew each time
    if not shape.rank or (is_ragged(ids) and shape.rank != 2):
        return False
    if weights is not None and not (
        weights.dtype.is_floating
        and (is_ragged(weights), is_sparse(weights)) == (is_ragged(ids), is_sparse(ids))
        and weights.shape.rank == shape.rank
        and weights.shape.is_compatible_with(shape)
    ):
        return False
    return offsets is None or (
        offsets.dtype in (tf.int32, tf.int64)
        and all(isinstance(x, tf.Tensor) and x.shape.rank == 1 for x in (ids, offsets))
    )
