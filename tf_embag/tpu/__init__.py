"""Tables on a TPU's embedding engine: `TPUEmbedding` (V1) or `TPUEmbeddingV2` (SparseCore)."""

from tf_embag.tpu.engine import TPUEngine
from tf_embag.tpu.feed import Request
from tf_embag.tpu.tables import EngineTables, engine_state

__all__ = ["EngineTables", "Request", "TPUEngine", "engine_state"]
