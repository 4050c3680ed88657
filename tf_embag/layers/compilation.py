"""Keeps `jit_compile="auto"` from choosing XLA where it would compile anew at every step.

XLA compiles for each shape, and each ragged or sparse batch has its own number of ids.

Keras asks a layer the same question for `"auto"` as for `True`, and only the stack tells them
apart. If that ever fails, `"auto"` acts as `True`: the results are the same, and what XLA cannot
compile raises an error.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_embag._internals import (
    keras_layers,
    tf_functions,
    tf_variables,
)

_ARGUMENTS = ("ids", "weights", "offsets")
_FIXED = "_tf_embag_fixed"
_CALLS_WATCHED = 100  # each look waits for the device, and varying shapes show long before this


class XlaAwareLayer(keras.Layer):
    """A layer whose `(ids, weights, offsets)` decide whether `"auto"` may choose XLA.

    An explicit `jit_compile=True` always holds. A subclass with a reason of its own against XLA
    sets `suits_xla` to False.
    """

    suits_xla = True
    _chosen_by_auto = False

    @property
    def supports_jit(self) -> bool:
        if self._supports_jit and (model := keras_layers.resolving_auto_jit()) is not None:
            self._chosen_by_auto = self.suits_xla and auto_may_choose_xla(model)
            return self._chosen_by_auto
        return self._supports_jit

    @supports_jit.setter
    def supports_jit(self, value: bool) -> None:
        self._supports_jit = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.suits_xla or self._chosen_by_auto:
            given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            if varying := _of_varying_size(given.get("ids"), given.get("offsets")):
                self.suits_xla = False
                # A model without an `Input` is compiled before its layers have seen any ids.
                if self._chosen_by_auto and tf_functions.tracing_for_xla():
                    self._watch([ids for ids in varying if tf.is_tensor(ids)])
        if tf_functions.tracing_for_xla():
            args, kwargs = self._with_fixed_sizes(args, kwargs)
        return super().__call__(*args, **kwargs)

    def shows_each_id(self, name: str | None) -> bool:
        """Whether the output has a row for every id of that feature, or of any for None."""
        raise NotImplementedError

    def _with_fixed_sizes(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The same call, on the forms from `offer_fixed` wherever they give the same result."""
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        ids, weights = given.get("ids"), given.get("weights")
        if len(args) > len(_ARGUMENTS) or any(
            given.get(x) is not None for x in ("mask", "ids_mask")
        ):
            return args, kwargs

        def fixed(name: str | None, own_ids: Any, own_weights: Any) -> tuple[Any, Any]:
            new_ids, new_weights = (getattr(x, _FIXED, None) for x in (own_ids, own_weights))
            if new_ids is None or (new_weights is None) != (own_weights is None):
                return own_ids, own_weights
            if new_ids.dtype.is_integer and not self.shows_each_id(name):
                return new_ids, new_weights
            return own_ids, own_weights

        if not isinstance(ids, Mapping):
            ids, weights = fixed(None, ids, weights)
        elif weights is None or isinstance(weights, Mapping):
            pairs = {name: fixed(name, one, (weights or {}).get(name)) for name, one in ids.items()}
            ids = {name: pair[0] for name, pair in pairs.items()}
            weights = weights and {x: pairs[x][1] if x in pairs else weights[x] for x in weights}
        new = {name: {"ids": ids, "weights": weights}.get(name, one) for name, one in given.items()}
        return [new.pop(name) for name in _ARGUMENTS[: len(args)]], new

    def _watch(self, features: list[Any]) -> None:
        """Warns once the numbers of ids have changed.

        One trace serves every number, so the compiled step itself has to record them.
        """
        if not features:
            return
        counts = tf.stack([tf.size(_values(ids), tf.int64) for ids in features])
        least = tf_variables.scratch_variable([tf.int64.max] * len(features))
        most = tf_variables.scratch_variable([0] * len(features))
        least.assign(tf.minimum(least, counts))
        most.assign(tf.maximum(most, counts))
        looks = iter(range(_CALLS_WATCHED))

        def look() -> None:
            watching = self._chosen_by_auto and next(looks, None) is not None
            if watching and (least.numpy() < most.numpy()).any():
                self._chosen_by_auto = False
                warnings.warn(
                    f"Layer '{self.name}' gets a changing number of ids, and jit_compile=\"auto\" "
                    "chose XLA before seeing the inputs, so the model is compiled again for each "
                    "number. Pass jit_compile=False to compile(), or give every batch the same "
                    "number with tf_embag.pad.",
                    stacklevel=1,
                )

        tf_functions.before_each_call(look)


def offer_fixed(tensor: Any, fixed: Any) -> None:
    """Lets a layer that is called on this very tensor read `fixed`, as `tf_embag.pad` makes it."""
    setattr(tensor, _FIXED, fixed)


def auto_may_choose_xla(model: keras.Model) -> bool:
    # Keras counts hidden GPUs too. On a CPU, XLA is slower than the native op.
    if all(device.device_type == "CPU" for device in tf.config.get_visible_devices()):
        return False
    # A layer inside another layer is shown only dense placeholders, whatever the inputs are.
    inputs = getattr(model, "inputs", None) or []
    return not any(is_uneven(one) or one.dtype == "string" for one in inputs)


def _of_varying_size(ids: Any, offsets: Any) -> list[Any]:
    """The features that are ragged or sparse, or that offsets divide into bags."""
    by_name = ids if isinstance(ids, Mapping) else {None: ids}
    starts = offsets if isinstance(offsets, Mapping) else dict.fromkeys(by_name, offsets)
    return [one for name, one in by_name.items() if is_uneven(one) or starts.get(name) is not None]


def is_uneven(ids: Any) -> bool:
    """Whether a tensor, or what describes one, is ragged or sparse."""
    if isinstance(ids, keras.KerasTensor):
        return ids.ragged or ids.sparse
    return isinstance(
        ids, tf.RaggedTensor | tf.SparseTensor | tf.RaggedTensorSpec | tf.SparseTensorSpec
    )


def _values(ids: Any) -> tf.Tensor:
    if isinstance(ids, tf.RaggedTensor):
        return ids.flat_values
    return ids.values if isinstance(ids, tf.SparseTensor) else ids
