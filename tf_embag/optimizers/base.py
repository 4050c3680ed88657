"""The step that every row optimizer takes: clip, combine replicas, accumulate, update, average."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embag._arguments import check_integer
from tf_embag._internals import (
    keras_optimizers,
    keras_weights,
    tf_placement,
    tf_variables,
)
from tf_embag.backends import dispatch, marks
from tf_embag.backends.choice import device_kind, is_native
from tf_embag.backends.native import fusion
from tf_embag.backends.portable import update as portable_update
from tf_embag.backends.portable.grouping import safe_indices
from tf_embag.backends.source import math_type
from tf_embag.backends.step import Step, Target
from tf_embag.distribute import devices, replicas, shards
from tf_embag.optimizers import gradients as sparse
from tf_embag.optimizers import saving
from tf_embag.optimizers.averages import Averages
from tf_embag.tables import position_weights
from tf_embag.tables.placement import explaining_a_full_gpu
from tf_embag.tables.store import Store, store_of, table_name_of, updating


class _Batch(NamedTuple):
    """What the variables of one call of an executor's update have in common."""

    dtype: str
    decays: bool
    penalizes: bool
    by_rows: bool
    home: str | None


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
                    f"'{_name(variable)}' is sharded, and Keras cannot train a sharded weight. "
                    "Split only the tables, with a MinSizePartitioner; for a ShardedVariable of "
                    "your own, pass its `variables`."
                )
        if self.built:
            return
        super().build(variables)
        for _, store in _tables(variables):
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
        if shape == tuple(variable.shape) and not _is_half(variable):
            return super().add_variable_from_reference(weight, name, initializer)
        label = f"{_path(weight)}_{name}".replace("/", "_").replace(":", "_")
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
            grads = list(map(sparse.without_detours, grads, weights))
        if self.loss_scale_factor is not None:
            grads = [sparse.divisible(gradient) for gradient in grads]
        with contextlib.ExitStack() as stack:
            for weight, store in _tables(weights):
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
                self._update(gradients, variables, is_sparse)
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

    def _slot(self, variable: Any, name: str) -> Any:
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
                return tf.cast(gradient, tf.float32) if _is_half(gradient) else gradient
            device = keras_weights.unwrap(variable).device
            return dispatch.sum_repeats(_name(variable), gradient, variable.shape[0], device)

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
        totals = [self._slot(variable, "gradient_accumulator") for variable in variables]
        for gradient, variable, total in zip(gradients, variables, totals, strict=True):
            self.note_any_row(variable)
            self.on_each_copy(total, lambda t, g, v=variable: _add(t, self._summed(g, v)), gradient)

        def mean(total: Any, variable: Any) -> tf.Tensor:
            with devices.beside(variable):
                return tf.convert_to_tensor(total) / steps

        def update() -> None:
            means = self._clip(list(map(mean, totals, variables)), variables)
            means = [sparse.all_rows(m) if s else m for m, s in zip(means, is_sparse, strict=True)]
            self._update(means, variables, is_sparse)
            for total in totals:
                self.on_each_copy(total, lambda t: t.assign(tf.zeros(t.shape, t.dtype)))

        tf.cond((self.calls_so_far() + 1) % steps == 0, update, lambda: None)

    def _update(self, gradients: list[Any], variables: list[Any], is_sparse: list[bool]) -> None:
        with updating(variables):
            self._apply_rule(gradients, variables, is_sparse)

    def _apply_rule(
        self, gradients: list[Any], variables: list[Any], is_sparse: list[bool]
    ) -> None:
        rate = self.learning_rate
        replicated = self.strategy().num_replicas_in_sync > 1
        batches: dict[_Batch, list[Target]] = {}
        for gradient, variable, by_rows in zip(gradients, variables, is_sparse, strict=True):
            # A step moves the average of every row that has ever been trained.
            if self.use_ema or not (by_rows and marks.updates_are_marked(_primary(variable))):
                self.note_any_row(variable)
            if (store := store_of(variable)) is not None:
                store.costs.note_update(self, _kind_of_update(gradient, variable, by_rows))
            mirrored = isinstance(keras_weights.unwrap(variable), tf.distribute.DistributedValues)
            if not (replicated or mirrored) and (by_rows or _is_among_many_small(variable)):
                dtype, decays = tf.as_dtype(variable.dtype).name, self._decays(variable)
                kind = _Batch(
                    dtype, decays, self._penalizes(variable), by_rows, devices.home_of(variable)
                )
                slices = gradient if by_rows else _as_slices(gradient)
                batches.setdefault(kind, []).append(self._target(variable, variable, slices))
            else:
                update = self._updater(variable, by_rows)
                self.on_each_copy(variable, update, gradient, rate)
        for kind, targets in batches.items():
            decay = self.weight_decay if kind.decays else 0.0
            step = self._step(rate, kind.dtype, decay, kind.penalizes)
            if not kind.by_rows:
                step = replace(step, rule=self.dense_rule(targets[0].variable), every_row=True)
            with devices.beside(targets[0].variable):
                dispatch.update(targets, step)

    def _decays(self, variable: Any) -> bool:
        return _may_be_nonzero(self.decay_of(variable))

    def _penalizes(self, variable: Any, by_rows: bool = True) -> bool:
        """A matrix with a sparse gradient is a table too, whoever made it."""
        is_table = table_name_of(variable) is not None or (by_rows and len(variable.shape) == 2)
        return self.row_l2 > 0 and is_table

    def _updater(self, variable: Any, by_rows: bool) -> Any:
        """A function that updates one replica's copy of `variable`."""
        decay, penalizes = self.decay_of(variable), self._penalizes(variable, by_rows)
        slots = [self._slot(variable, name) for name in self.rule()[1]]
        keras_can = not _is_half(variable) and all(s.shape == variable.shape for s in slots)

        def update(copy: tf.Variable, gradient: Any, rate: Any) -> None:
            if penalizes and not by_rows:
                gradient = sparse.with_row_l2(gradient, copy, self.row_l2)
            if keras_can and not by_rows:
                if self._decays(variable):
                    copy.assign_sub(copy * tf.cast(decay, copy.dtype) * tf.cast(rate, copy.dtype))
                self.update_step(gradient, copy, rate)
                return
            target = self._target(variable, copy, gradient)
            step = self._step(rate, copy.dtype.name, decay, penalizes and by_rows)
            if by_rows:
                dispatch.update([target], step)
            else:
                step = replace(step, rule=self.dense_rule(variable))
                portable_update.update_dense(target, step)

        return update

    def _target(self, variable: Any, copy: Any, gradient: Any) -> Target:
        slots = [self._slot(variable, name) for name in self.rule()[1]]
        first_row = shards.place(variable).first_row
        return Target(_name(variable), keras_weights.unwrap(copy), slots, gradient, first_row)

    def _step(self, rate: Any, dtype: str, decay: float, penalizes: bool) -> Step:
        math = math_type(dtype)
        rate = tf.cast(tf.convert_to_tensor(rate), math)
        settings = [
            tf.cast(tf.convert_to_tensor(x, dtype_hint=math), math)
            for x in (decay, rate, *self.settings(rate), *[2 * self.row_l2] * penalizes)
        ]
        number = tf.cast(self.calls_so_far(), tf.int64)
        decays = _may_be_nonzero(decay)
        return Step(self.rule()[0], tf.stack(settings), decays, number, self.seed, penalizes)


def _checked_l2(row_l2: Any) -> float:
    if isinstance(row_l2, bool) or not isinstance(row_l2, numbers.Real):
        raise TypeError(f"row_l2 must be a number, such as 1e-5; got {row_l2!r}.")
    if not 0 <= float(row_l2) < float("inf"):
        raise ValueError(f"row_l2 must be finite and at least 0; got {row_l2}.")
    return float(row_l2)


def _is_among_many_small(variable: Any) -> bool:
    """Position weights share one call of the op, where Keras's update takes many nodes for each."""
    if not position_weights.is_one(variable) or _is_half(variable):
        return False
    device = _primary(variable).device
    return device_kind(device) == "CPU" and is_native(device)


def _as_slices(vector: tf.Tensor) -> tf.IndexedSlices:
    return tf.IndexedSlices(vector, tf.constant([*range(vector.shape[0])], tf.int64))


def _kind_of_update(gradient: Any, variable: Any, by_rows: bool) -> str:
    if not by_rows:
        return "dense"
    primary = _primary(variable)
    fused = fusion.origin_of(gradient) and is_native(primary.device, primary.dtype.name)
    return "fused" if fused else "sparse"


def _tables(weights: Sequence[Any]) -> list[tuple[Any, Store]]:
    return [(one, store) for one in weights if (store := store_of(one)) is not None]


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


def _may_be_nonzero(decay: Any) -> bool:
    return tf.is_tensor(decay) or bool(decay)


def _is_half(value: Any) -> bool:
    return tf.as_dtype(value.dtype) in (tf.float16, tf.bfloat16)


def _primary(variable: Any) -> Any:
    return replicas.copies_of(keras_weights.unwrap(variable))[0]


def _name(variable: Any) -> str:
    return table_name_of(variable) or _path(variable)


def _path(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name
