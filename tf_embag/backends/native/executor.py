"""Each job as one call of an op that reads dense, ragged and sparse ids as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_embag._internals import tf_gradients
from tf_embag.backends import library
from tf_embag.backends.executor import CallOptions, LocalExecutor
from tf_embag.backends.lookup import Lookup, Output, sources_of
from tf_embag.backends.native import arguments, outputs, update
from tf_embag.backends.source import Source, math_type
from tf_embag.backends.step import Step, Target
from tf_embag.ids.id_tensor import Given
from tf_embag.ids.inputs import IdRules, TensorIds


@dataclass(frozen=True)
class Native(LocalExecutor):
    device: str
    storage: str

    def pool(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Output]:
        dtype = call.dtype or self.storage
        with arguments.on_device(self.device):
            result = self._look_up(lookups, call)
            pooled = result.pooled
            if _have_gradients(lookups):
                pooled = outputs.marked(pooled)
            pooled = [tf.cast(rows, dtype) for rows in pooled]
            if call.concatenate:
                return [Output(pooled[0])]
            masks = dict(zip([one for one in lookups if one.masked], result.masks, strict=True))
            return [
                _output(lookup, rows, masks.get(lookup))
                for lookup, rows in zip(lookups, pooled, strict=True)
            ]

    def pool_max(self, lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
        with arguments.on_device(self.device):
            result = self._look_up([lookup], CallOptions())
            return result.pooled[0], tf.reshape(result.winners, [-1, lookup.source.width])

    def check(self, lookups: Sequence[Lookup], call: CallOptions) -> list[Any]:
        if call.strict_divisors:
            return super().check(lookups, call)
        with arguments.on_device(self.device):
            op = library.ops().embag_direct_check(**self._arguments(lookups))
        return [] if tf.executing_eagerly() else [op]

    def rewrite_rows(self, lookups: Sequence[Lookup], sources: Sequence[Source]) -> bool:
        rewrites = [source.rewrite for source in sources if source.rewrite is not None]
        if any(one.across_replicas or len(one.variables) > 1 for one in rewrites):
            return False
        numbers = {source: i for i, source in enumerate(sources_of(lookups))}
        with arguments.on_device(self.device):
            library.ops().embag_direct_clip_rows(
                tables=[source.values.handle for source in sources],
                **self._arguments(lookups),
                max_norms=[repr(one.max_norm) for one in rewrites],
                norm_types=[repr(source.options.norm_type) for source in sources],
                storage=self.storage,
                selected=[numbers[source] for source in sources],
            )
        return True

    def rewrite_ids(self, source: Source, variable: Any, ids: tf.Tensor) -> None:
        assert source.rewrite is not None
        copy = replace(
            source,
            values=variable,
            options=replace(source.options, padding_idx=None, out_of_range="skip"),
            rows=variable.shape[0],
            rewrite=source.rewrite._replace(variables=[variable], across_replicas=False),
        )
        lookup = Lookup("ids", copy, TensorIds("ids", IdRules(None, False), ids), "sum")
        replace(self, device=variable.device).rewrite_rows([lookup], [copy])

    def update(self, targets: list[Target], step: Step) -> None:
        update.update(targets, step)

    def sum_repeats(self, name: str, gradient: tf.IndexedSlices, rows: int) -> tf.IndexedSlices:
        with arguments.on_device(self.device):
            return update.sum_repeats(name, gradient, rows)

    def _arguments(self, lookups: Sequence[Lookup], concatenate: bool = False) -> dict[str, Any]:
        return arguments.of_lookups(lookups, concatenate) | {"T": math_type(self.storage)}

    def _look_up(self, lookups: Sequence[Lookup], call: CallOptions) -> Any:
        sources = sources_of(lookups)
        tables = [arguments.table_input(source) for source in sources]
        given = self._arguments(lookups, call.concatenate)
        # Eagerly, each new value of an attribute would make a kernel, and keep it. Forward mode
        # fails on an attribute of shapes, before our own error can name the portable backend.
        shapeless = tf.executing_eagerly() or tf_gradients.has_tangents(
            tables + given["weights"] + given["position_weights"]
        )
        masked = [i for i, lookup in enumerate(lookups) if lookup.masked]
        return library.ops().embag_direct_lookup(
            tables=tables,
            **given,
            **arguments.norm_attributes(sources),
            **arguments.gradient_attributes(sources),
            storage=self.storage,
            N=1 if call.concatenate else len(lookups),
            shapes=[] if shapeless else _output_shapes(lookups, call.concatenate),
            zeros=call.zeros,
            strict_divisors=call.strict_divisors,
            K=len(masked),
            masked=masked,
        )


def _have_gradients(lookups: Sequence[Lookup]) -> bool:
    return any(
        not one.source.frozen
        or one.position_weights is not None
        or _ids(one).tensor.weights is not None
        for one in lookups
    )


def _output(lookup: Lookup, rows: tf.Tensor, mask: tf.Tensor | None) -> Output:
    if mask is not None:
        mask.set_shape(rows.shape[:-1])
    if arguments.given_ids(lookup) is not None:
        return Output(rows, mask)
    return Output(lookup.shaped(rows), None if mask is None else lookup.shaped_mask(mask))


def _ids(lookup: Lookup) -> Given:
    return arguments.given_ids(lookup) or Given.of(lookup.given_bags)


def _output_shapes(lookups: Sequence[Lookup], concatenate: bool) -> list[tf.TensorShape]:
    shapes = [_batch_shape(one).concatenate([one.source.width]) for one in lookups]
    if not concatenate:
        return shapes
    counts = (shape[:-1].num_elements() for shape in shapes)
    bags = next((count for count in counts if count is not None), None)
    return [tf.TensorShape([bags, sum(shape[-1] for shape in shapes)])]


def _batch_shape(lookup: Lookup) -> tf.TensorShape:
    """The shape of the op's output, without the width."""
    tensor = _ids(lookup).tensor
    ids, shape = tensor.ids, tensor.ids.shape
    if lookup.combiner is None and lookup.window is None:
        return shape[:1].concatenate(shape[2:]) if tensor.joined_features else shape
    if tensor.offsets is not None:
        count = tensor.offsets.shape.with_rank(1)[0]
        shape = tf.TensorShape([count - tensor.include_last_offset if count else None])
    elif tensor.joined_features or isinstance(ids, tf.RaggedTensor):
        shape = shape[:1]
    elif isinstance(ids, tf.SparseTensor) or shape.rank != 1:
        shape = shape[:-1]
    return (
        shape.concatenate([lookup.window.length]) if lookup.is_sequence and lookup.window else shape
    )
