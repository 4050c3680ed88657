"""Keras layers."""

from tf_embag.layers.bag import EmbeddingBag
from tf_embag.layers.collection import EmbeddingBagCollection
from tf_embag.layers.tokenizer import Tokenizer

__all__ = ["EmbeddingBag", "EmbeddingBagCollection", "Tokenizer"]
