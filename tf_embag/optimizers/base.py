"""The step that every row optimizer takes: clip, combine replicas, accumulate, update, average."""

from __future__ import annotations

import contextlib
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embag._arguments import check_integer
from tf_embag._internals import (
    keras_optimizers,
    keras_weights,
    tf_placement,
    tf_variables,
)
from tf_embag.backends import dispatch
from tf_embag.backends.portable.grouping import safe_indices
from tf_embag.backends.source import math_type
from tf_embag.distribute import devices, replicas, shards
from tf_embag.optimizers import gradients as sparse
from tf_embag.optimizers import saving
from tf_embag.optimizers.averages import Averages
from tf_embag.optimizers.updating import apply_rule
from tf_embag.optimizers.weights import is_half, name_of, path_of, tables_among
from tf_embag.tables.placement import explaining_a_full_gpu
from tf_embag.tables.store import store_of, table_name_of


class _Slots:
    """Optimizer state by variable and name, in an object that Keras does not search."""

    def __init__(self) -> None:
        self.of: dict[Any, dict[str, Any]] = {}


class RowOptimizer(keras_optimizers.OptimizerHooks):
    """A mixin that replaces a Keras optimizer's sparse updates. List it first among the bases.

    A subclass names its update `rule` and supplies the rule's `settings`.
    """

    def __init__(self, *args: Any, row_l2: float = 0.0, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.check_hooks()
        self.row_l2 = _checked_l2(row_l2)
        self.seed = check_integer("seed", seed)
        self._slots = _Slots()

    def rule(self) -> tuple[str, Sequence[str]]:
        """The rule's name in the backends, and Keras's names of its slots in the rule's order."""
        raise NotImplementedError

    def settings(self, rate: tf.Tensor) -> list[Any]:
        """The rule's own settings for this step, as numbers or as scalars of `rate`'s type."""
        raise NotImplementedError

    def dense_rule(self, variable: Any) -> str:
        """The rule for a dense gradient that Keras's own update cannot take."""
        return self.rule()[0]

    def slot_shape(self, variable: Any, name: str | None) -> tuple[int, ...]:
        return tuple(variable.shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"row_l2": self.row_l2, "seed": self.seed}

    def build(self, variables: Any) -> None:
        for variable in variables:
            if isinstance(keras_weights.unwrap(variable), tf_variables.ShardedVariable):
                raise ValueError(
                    f"'{name_of(variable)}' is sharded, and Keras cannot train a sharded weight. "
                    "Split only the tables, with a MinSizePartitioner; for a ShardedVariable of "
                    "your own, pass its `variables`."
                )
        if self.built:
            return
        super().build(variables)
        for _, store in tables_among(variables):
            store.claim(self)
        if self.use_ema:
            self.stand_in_for_averages(Averages(self))

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        parts = [shard for variable in var_list or () for shard in shards.shards_of(variable)]
        super().exclude_from_weight_decay(parts, var_names)

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> Any:
        table = table_name_of(reference_variable)
        state = f"The optimizer state of table '{table}'"
        # `fit` may build the optimizer while it traces, where a slot would lose its device.
        with tf.init_scope(), explaining_a_full_gpu(state) if table else contextlib.nullcontext():
            slot = self._new_slot(reference_variable, name, initializer)
        if _host(reference_variable):
            tf_placement.access_in_place(keras_weights.unwrap(slot))
        self._slots.of.setdefault(self.key_of(reference_variable), {})[name or "var"] = slot
        if (store := store_of(reference_variable)) is not None:
            store.add_slot(self, reference_variable, str(name), slot, initializer)
        return slot

    def _new_slot(self, weight: Any, name: str | None, initializer: Any) -> Any:
        variable, shape = keras_weights.unwrap(weight), self.slot_shape(weight, name)
        if shape == tuple(variable.shape) and not is_half(variable):
            return super().add_variable_from_reference(weight, name, initializer)
        label = f"{path_of(weight)}_{name}".replace("/", "_").replace(":", "_")
        dtype = math_type(tf.as_dtype(variable.dtype).name).name
        with self.strategy().extended.colocate_vars_with(variable):
            return self.add_variable(shape, initializer, dtype, name=label)

    def slots_for(self, weight: Any) -> dict[str, Any]:
        return dict(self._slots.of.get(self.key_of(weight), {}))

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        given = None if trainable_variables is None else list(trainable_variables)
        weights, grads = self.known_variables() if given is None else given, list(grads)
        if len(grads) == len(weights):  # Keras refuses the rest
            grads = list(map(sparse.without_detours, _ending_steps(grads, weights), weights))
        if self.loss_scale_factor is not None:
            grads = [sparse.divisible(gradient) for gradient in grads]
        with contextlib.ExitStack() as stack:
            for weight, store in tables_among(weights):
                stack.enter_context(store.claims.working())
                if weight.constraint is not None:
                    self.note_any_row(weight)
            super().apply(grads, given)

    def apply_unscaled(self, gradients: list[Any], variables: list[Any]) -> None:
        is_sparse = [isinstance(gradient, tf.IndexedSlices) for gradient in gradients]
        if not self.gradient_accumulation_steps:
            gradients = self._clip(gradients, variables)
        if replicas.are_several():
            # Summed first, so that a row crosses once, and in a type that collectives take.
            summed = list(map(self._summed, gradients, variables))
            gradients = replicas.combine_gradients(summed, variables, list(map(_host, variables)))

        def step(strategy: tf.distribute.Strategy, gradients: list[Any]) -> None:
            if self.gradient_accumulation_steps:
                self._accumulate(gradients, variables, is_sparse)
            else:
                apply_rule(self, gradients, variables, is_sparse)
            if self.use_ema:
                self.averages().update()

        keras_optimizers.across_replicas(step, self.strategy(), gradients)

    def finalize_variable_values(self, var_list: Any) -> None:
        if self.use_ema and self.built:
            self.averages().overwrite(var_list)

    def save_own_variables(self, store: Any) -> None:
        saving.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        if saving.BY_NAME in set(store.keys()):
            saving.load(self, store)
        else:
            super().load_own_variables(store)

    def note_any_row(self, variable: Any) -> None:
        # Tells a table's store of a write whose rows no backend marks.
        if (store := store_of(variable)) is not None:
            store.changes.note_unmarked_step(self)

    def slot_of(self, variable: Any, name: str) -> Any:
        return keras_weights.unwrap(self.slots_for(variable).get(name))

    def on_each_copy(self, variable: Any, function: Any, *args: Any) -> None:
        extended = self.strategy().extended

        def update(copy: tf.Variable, *args: Any) -> Any:
            with devices.on_host_of(copy):
                return function(copy, *args)

        extended.update(keras_weights.unwrap(variable), update, args=args, group=False)

    def _summed(self, gradient: Any, variable: Any) -> Any:
        """The gradient in the math type, with at most one non-zero slice for each row."""
        with devices.beside(variable):
            if not isinstance(gradient, tf.IndexedSlices):
                return tf.cast(gradient, tf.float32) if is_half(gradient) else gradient
            device = keras_weights.unwrap(variable).device
            return dispatch.sum_repeats(name_of(variable), gradient, variable.shape[0], device)

    def _clip(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        if not (self.clipnorm or self.global_clipnorm or self.clipvalue):
            return gradients
        summed = [self._summed(g, v) for g, v in zip(gradients, variables, strict=True)]
        if not any(map(devices.home_of, variables)):
            return sparse.map_values(self.clip_dense, summed)
        clip = sparse.clip_values if self.clipvalue else sparse.clip_norms
        return sparse.map_values(lambda values: clip(self.clip_dense, values, variables), summed)

    def _accumulate(
        self, gradients: list[Any], variables: list[Any], is_sparse: list[bool]
    ) -> None:
        steps = self.gradient_accumulation_steps
        totals = [self.slot_of(variable, "gradient_accumulator") for variable in variables]
        for gradient, variable, total in zip(gradients, variables, totals, strict=True):
            self.note_any_row(variable)
            self.on_each_copy(total, lambda t, g, v=variable: _add(t, self._summed(g, v)), gradient)

        def mean(total: Any, variable: Any) -> tf.Tensor:
            with devices.beside(variable):
                return tf.convert_to_tensor(total) / steps

        def update() -> None:
            means = self._clip(list(map(mean, totals, variables)), variables)
            means = [sparse.all_rows(m) if s else m for m, s in zip(means, is_sparse, strict=True)]
            apply_rule(self, means, variables, is_sparse)
            for total in totals:
                self.on_each_copy(total, lambda t: t.assign(tf.zeros(t.shape, t.dtype)))

        tf.cond((self.calls_so_far() + 1) % steps == 0, update, lambda: None)


def _checked_l2(row_l2: Any) -> float:
    if isinstance(row_l2, bool) or not isinstance(row_l2, numbers.Real):
        raise TypeError(f"row_l2 must be a number, such as 1e-5; got {row_l2!r}.")
    if not 0 <= float(row_l2) < float("inf"):
        raise ValueError(f"row_l2 must be finite and at least 0; got {row_l2}.")
    return float(row_l2)


def _ending_steps(gradients: list[Any], weights: Sequence[Any]) -> list[Any]:
    """The gradients, with one of no rows for each table that has none and awaits an update."""
    if all(gradient is None for gradient in gradients):  # which Keras refuses
        return gradients
    filled = list(gradients)
    for i, weight in enumerate(weights):
        if (store := store_of(weight)) is not None:
            store.costs.reached = gradients[i] is not None
            if gradients[i] is None and store.awaits_update():
                warnings.warn(
                    f"Table '{store.table.name}' is looked up, but the loss does not depend on it, "
                    "so it is not trained. Use its output, or leave its features out.",
                    stacklevel=1,
                )
                filled[i] = sparse.no_rows(weight)
    return filled


def _host(weight: Any) -> str | None:
    """The device of a table with `placement="host"`."""
    store = store_of(weight)
    return store.placement.devices[0] if store is not None and store.placement.on_host else None


def _add(total: tf.Variable, gradient: Any) -> None:
    gradient = tf.cast(gradient, total.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        total.scatter_add(tf.IndexedSlices(gradient.values, safe_indices(gradient.indices, total)))
    else:
        total.assign_add(gradient)
