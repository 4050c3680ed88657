"""What `TPUStrategy` and the embedding engines keep private."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.tpu.kernels.sparse_core_layout_pb2 import SparseCoreTableLayouts
from tensorflow.python.distribute import tpu_util
from tensorflow.python.eager import context
from tensorflow.python.tpu.tpu_embedding_v3_checkpoint_adapter import (
    TpuEmbeddingV3CheckpointAdapter,
)
from tensorflow.python.tpu.tpu_embedding_v3_utils import SPARSECORE_LAYOUTS_CHECKPOINT_KEY


class TPUEmbeddingV2(tf.tpu.experimental.embedding.TPUEmbeddingV2):
    """One of several in a checkpoint. TensorFlow's takes the file's first layouts for its own.

    TensorFlow recognizes the class by its name.
    """

    def _checkpoint_adapter(self, path: str) -> Any:
        reader, own = tf.train.load_checkpoint(path), self.embedding_layouts
        stored = [
            SparseCoreTableLayouts.FromString(reader.get_tensor(name))
            for name in reader.get_variable_to_dtype_map()
            if SPARSECORE_LAYOUTS_CHECKPOINT_KEY in name
        ]
        candidates = [one for one in stored if {x.table_name for x in one.tables} == own.keys()]
        if not candidates:
            return super()._checkpoint_adapter(path)
        best = max(candidates, key=lambda one: sum(x == own[x.table_name] for x in one.tables))
        return TpuEmbeddingV3CheckpointAdapter(best)


def tpu_step() -> tuple[Any, tf.Graph | None]:
    """What stands for the `TPUStrategy.run` being traced, and its graph; or two Nones."""
    return tpu_util.enclosing_tpu_context_and_graph()


def in_tpu_step(op: tf.Operation) -> bool:
    return "_tpu_replicate" in op.node_def.attr


def run_on_host(op: tf.Operation) -> None:
    """Does to an op of a TPU step what `outside_compilation` does to the ops made within it."""
    op._set_attr("_xla_outside_compilation", AttrValue(s=b"tf_embag"))


def set_string(constant: tf.Tensor, value: str) -> None:
    """Changes a scalar constant of a graph that is still being traced."""
    constant.op._set_attr("value", AttrValue(tensor=tf.make_tensor_proto(value)))


def mlir_bridge_is_refused() -> bool:
    """Whether the user has turned the MLIR bridge off, rather than left it off."""
    choice = context.context().enable_mlir_bridge
    return choice == tf.compat.v1.ConfigProto.Experimental.MLIR_BRIDGE_ROLLOUT_DISABLED


def cores_per_replica(strategy: tf.distribute.TPUStrategy) -> int:
    return strategy.extended._tpu_devices.shape[1]


def retrieve_shards(embedding: Any) -> dict[str, list[tf.Variable]]:
    """Copies a `TPUEmbedding` from the chips to its hosts, and gives each table's row ranges."""
    embedding._retrieve_variables()
    return {name: list(own["parameters"].variables) for name, own in embedding._variables.items()}


def load_shards(embedding: Any) -> None:
    """Copies a `TPUEmbedding` from its hosts to the chips."""
    embedding._load_variables()
