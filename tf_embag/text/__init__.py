"""The parts of `tf_embag.layers.Tokenizer`, and a reader for pretrained word vectors."""

from tf_embag.text.splitters import Delimited, Words
from tf_embag.text.vectors import load_vectors

__all__ = ["Delimited", "Words", "load_vectors"]
