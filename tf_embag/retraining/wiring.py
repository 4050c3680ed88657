"""Which columns reach each weight of a model, and which vocabularies number each table's rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from tf_embag._internals import keras_files, keras_graphs, keras_layers
from tf_embag.layers import inventory
from tf_embag.layers.base import BagLayer
from tf_embag.retraining import columns, vocabularies
from tf_embag.retraining.columns import FeatureName, Layout, Read, Span
from tf_embag.retraining.embedding_store import EmbeddingStore
from tf_embag.tables.store import Store

# The layers of Keras and keras-rs, and the operations of `keras.ops`, by the names of the classes.
_RESHAPING = {"Cast", "ExpandDims", "Flatten", "Identity", "Reshape", "Squeeze"}
_NORMALIZING = {"BatchNormalization", "LayerNormalization", "Normalization", "RMSNormalization"}
_COLUMN_BY_COLUMN = {
    *_RESHAPING,
    *_NORMALIZING,
    *("Add", "Average", "Divide", "Maximum", "Minimum", "Multiply", "Subtract", "TrueDivide"),
    *("Activation", "ELU", "LeakyReLU", "PReLU", "ReLU", "Gelu", "Relu", "Sigmoid", "Silu", "Tanh"),
    *("AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"),
    *("FeatureCross", "GlobalAveragePooling1D", "UnitNormalization"),
}


class Feed(NamedTuple):
    """The layers with a vocabulary from which some ids come."""

    layers: frozenset[keras.Layer] = frozenset()
    certain: bool = True  # False if the ids pass through code that may change or choose them


class _Value(NamedTuple):
    layout: Layout
    feed: Feed = Feed()
    makers: Sequence[keras.Variable] = ()  # the weights that gave the columns their order


class Wiring:
    """Follows a model's graph. Within a layer that has none, it goes by the weights' shapes.

    Attributes:
        layers: By their paths in a weights file.
        tables: The stores of the bag layers, by name.
        embeddings: Stand-ins for the stores of Keras's `Embedding` layers, by layer.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.layers = {
            path: part
            for path, part in keras_files.parts_by_path(model)
            if isinstance(part, keras.Layer)
        }
        self._paths = {layer: path for path, layer in self.layers.items()}
        self.tables = inventory.stores_of(model)
        self.embeddings = {x: EmbeddingStore(x) for x in self._paths if EmbeddingStore.suits(x)}
        self._table_names = {id(store): name for name, store in self.tables.items()}
        self._reads: dict[int, list[Read]] = defaultdict(list)
        self._feeds: dict[int, list[Feed]] = defaultdict(list)
        if (graph := keras_graphs.graph_of(model)) is not None:
            self._follow_graph(graph, [_input(i, x) for i, x in enumerate(graph.inputs)])
        else:
            self._follow_code(model, [], [])

    def reads(self, weight: keras.Variable) -> list[Read]:
        return self._reads[id(weight)]

    def feed(self, table: Store) -> Feed:
        return _joined(self._feeds[id(table)])

    def name_of(self, table: Store) -> str:
        return self._table_names[id(table)]

    def _follow_graph(self, graph: keras_graphs.Graph, inputs: list[_Value]) -> list[_Value]:
        values = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for call in graph.calls:
            values |= zip(map(id, call.outputs), self._follow(call, values), strict=True)
        return [values[id(tensor)] for tensor in graph.outputs]

    def _follow(self, call: keras_graphs.Call, values: Mapping[int, _Value]) -> list[_Value]:
        operation, kind = call.operation, _kind(call.operation)
        inputs = [values[id(tensor)] for tensor in call.inputs]
        widths = list(map(_width, call.outputs))
        graph = keras_graphs.graph_of(operation)
        if graph and len(graph.inputs) <= len(inputs) and len(graph.outputs) == len(widths):
            return self._follow_graph(graph, inputs[: len(graph.inputs)])
        if isinstance(operation, BagLayer):
            ids = keras.tree.map_structure(lambda x: values.get(id(x)), call.first_argument)
            return self._follow_bags(operation, ids)
        if len(widths) != 1 or not inputs:
            return self._follow_code(operation, inputs, widths)
        first, (width,) = inputs[0], widths
        if operation in self.embeddings:
            self._feeds[id(self.embeddings[operation])].append(first.feed)
            name = self._paths.get(operation) if is_unnamed(operation) else operation.name
            # A layer that has since been given a name is found by the ids that it reads.
            names = FeatureName(str(name), _name(first)), name, ("ids", _name(first))
            return [_Value((Span(names, width),))]
        if isinstance(operation, keras.layers.Dense):
            return [self._follow_dense(operation, first.layout, width)]
        if isinstance(operation, vocabularies.KINDS):
            feed = Feed(frozenset(vocabularies.layers_in(operation)))
            return [_Value((first.layout[0]._replace(width=width),), feed)]
        feed = _joined([x.feed for x in inputs], certain=kind in (*_RESHAPING, "GetItem"))
        if kind == "Concatenate" and operation.axis in (-1, len(call.outputs[0].shape) - 1):
            return [_Value(tuple(span for x in inputs for span in x.layout), feed)]
        wide = [x for x in inputs if columns.width_of(x.layout) == width]
        if kind in _COLUMN_BY_COLUMN and wide:
            return [self._follow_columns(operation, wide)._replace(feed=feed)]
        return [x._replace(feed=feed) for x in self._follow_code(operation, inputs, widths)]

    def _follow_bags(self, layer: BagLayer, ids: Any) -> list[_Value]:
        features, spans = layer.plan().features, self._spans(layer)
        if isinstance(ids, Mapping):
            feeds = {name: value.feed if value else Feed() for name, value in ids.items()}
        else:
            feed = ids.feed if isinstance(ids, _Value) else Feed()
            feeds = dict.fromkeys(features, _joined([feed], certain=len(features) == 1))
        for name, feed in feeds.items():
            self._feeds[id(layer.plan().stores[features[name].table.name])].append(feed)
        if layer.concatenate:
            return [_Value(tuple(spans.values()))]
        if list(features) == ["ids"] and isinstance(ids, _Value):  # its input names the feature
            _, table, _ = spans["ids"].names
            return [_Value((columns.feature_span(str(table), _name(ids), spans["ids"].width),))]
        return [_Value((spans[name],)) for name in sorted(feeds)]  # as Keras flattens a dict

    def _spans(self, layer: BagLayer) -> dict[str, Span]:
        plan = layer.plan()
        return {
            name: columns.feature_span(
                self.name_of(plan.stores[x.table.name]), name, x.table.output_dim
            )
            for name, x in plan.features.items()
        }

    def _follow_dense(self, layer: keras.layers.Dense, layout: Layout, width: int) -> _Value:
        weights = keras_layers.own_weights(layer)
        for weight in weights:
            if weight.name in ("kernel", "lora_kernel_a"):
                unpacked = weight.shape[0] == columns.width_of(layout)
                self._reads[id(weight)].append(Read(0 if unpacked else None, layout))
        return _Value((columns.other_span(self._paths.get(layer), width),), makers=weights)

    def _follow_columns(self, operation: Any, inputs: list[_Value]) -> _Value:
        """For an operation in which each column of the output belongs to that of its inputs."""
        width = columns.width_of(inputs[0].layout)
        joined = list(dict.fromkeys(x.layout for x in inputs if len(x.layout) > 1))
        if len(joined) > 1:
            layout: Layout = (columns.mixed_span(joined, width),)
        elif joined or len({x.layout for x in inputs}) == 1:
            layout = joined[0] if joined else inputs[0].layout
        else:
            layout = (columns.other_span(_kind(operation), width),)
        makers = [weight for x in inputs for weight in x.makers]
        for weight in makers if joined else ():
            self._reads[id(weight)].append(Read(None, layout))
        for _, weight in _weights(operation):
            axes = (axis for axis, size in enumerate(weight.shape) if size == width)
            self._reads[id(weight)] += [Read(axis, layout) for axis in axes]
        return _Value(layout, makers=() if joined else list({id(x): x for x in makers}.values()))

    def _follow_code(self, operation: Any, inputs: list[_Value], widths: list[int]) -> list[_Value]:
        """For a layer or an operation of which only the parts are known."""
        parts = inventory.layers_of(operation) if isinstance(operation, keras.Layer) else []
        own = Feed(frozenset(vocabularies.layers_in(operation)) if parts else frozenset())
        feed = _joined([own, *(x.feed for x in inputs)], certain=False)
        layouts = list(dict.fromkeys(x.layout for x in inputs))
        apart: list[Span] = []
        for part in parts:
            if part in self.embeddings:
                self._feeds[id(self.embeddings[part])].append(feed)
            elif isinstance(part, BagLayer) and part.built:
                for store in part.plan().stores.values():
                    self._feeds[id(store)].append(feed)
                spans = tuple(self._spans(part).values())
                layouts += [spans] if part.concatenate else []
                apart += [] if part.concatenate else spans
        layouts += [(span,) for span in sorted(apart, key=lambda span: str(span.names[0]))]
        self._guess_reads(list(_weights(operation)), layouts)
        if len(layouts) == 1 and len(layouts[0]) == 1:
            return [_Value((layouts[0][0]._replace(width=width),), feed) for width in widths]
        made = _units(parts) - set(map(columns.width_of, layouts))
        place = self._paths.get(operation)
        spans = tuple(
            columns.other_span(place, x) if x in made else columns.mixed_span(layouts, x)
            for x in widths
        )
        return [_Value((span,), feed) for span in spans]

    def _guess_reads(self, weights: list[tuple[Any, Any]], layouts: list[Layout]) -> None:
        units = _units([layer for layer, _ in weights])
        joined = [layout for layout in layouts if len(layout) > 1]

        def beyond(weight: Any, width: int) -> bool:
            """Whether it reads more columns than that, and no `Dense` layer gives them."""
            return any(size > width and size not in units for size in weight.shape)

        for layout in joined:
            width = columns.width_of(layout)
            readers = [(layer, x) for layer, x in weights if width in x.shape or beyond(x, width)]
            others = [(layer, x) for layer, x in readers if _kind(layer) not in _NORMALIZING]
            plain = (
                [isinstance(layer, keras.layers.Dense) for layer, _ in others] == [True]
                and all(weight.shape[0] == width for _, weight in readers)
                and [*units, *map(columns.width_of, layouts)].count(width) == 1
            )
            for _, weight in readers:
                self._reads[id(weight)].append(Read(0 if plain else None, layout))
        # The code may join these in any order, so only a change among them can be noticed.
        if len(apart := tuple(layout[0] for layout in layouts if len(layout) == 1)) > 1:
            for _, weight in weights:
                if beyond(weight, 0) or columns.width_of(apart) in weight.shape:
                    self._reads[id(weight)].append(Read(None, apart))


def is_unnamed(layer: keras.Layer) -> bool:
    """Whether Keras chose its name, which then differs from one model to the next."""
    automatic = keras_layers.to_snake_case(type(layer).__name__)
    return bool(re.fullmatch(rf"{automatic}(_\d+)?", layer.name))


def _input(position: int, tensor: keras.KerasTensor) -> _Value:
    unnamed = re.fullmatch(r"(keras_tensor|input_layer)(_\d+)?(CLONE)?", tensor.name)
    return _Value((columns.other_span(position if unnamed else tensor.name, _width(tensor)),))


def _name(ids: _Value) -> Any:
    name = ids.layout[0].names[0]
    return name[0] if isinstance(name, tuple) else name


def _width(tensor: keras.KerasTensor) -> int:
    return (tensor.shape or (1,))[-1] or 1


def _kind(operation: Any) -> str | None:
    package = type(operation).__module__.partition(".")[0]
    return type(operation).__name__ if package in ("keras", "keras_rs") else None


def _joined(feeds: Sequence[Feed], certain: bool = True) -> Feed:
    layers = frozenset(layer for feed in feeds for layer in feed.layers)
    return Feed(layers, certain and all(feed.certain for feed in feeds if feed.layers))


def _units(layers: Sequence[Any]) -> set[int]:
    return {layer.units for layer in layers if isinstance(layer, keras.layers.Dense)}


def _weights(operation: Any) -> Iterator[tuple[keras.Layer, keras.Variable]]:
    """Those that may read columns, each with its layer."""
    for layer in inventory.layers_of(operation) if isinstance(operation, keras.Layer) else ():
        if not isinstance(layer, BagLayer | keras.layers.Embedding):
            yield from ((layer, weight) for weight in keras_layers.own_weights(layer))
