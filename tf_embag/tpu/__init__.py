"""Tables on a TPU's embedding engine: `TPUEmbedding` (V1) or `TPUEmbeddingV2` (SparseCore)."""

from tf_embag.tpu.engine import TPUEngine
from tf_embag.tpu.stores import EngineStoreSet

__all__ = ["EngineStoreSet", "TPUEngine"]
