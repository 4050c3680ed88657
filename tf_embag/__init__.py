"""A fast, exact embedding bag for TensorFlow and Keras 3."""

from tf_embag import environment  # noqa: F401  (first: it checks for TensorFlow and Keras's backend)

# isort: split
from tf_embag import initializers, layers, optimizers, quantization, text
from tf_embag.backends.choice import backend, runtime
from tf_embag.batch import lookup_batch
from tf_embag.checkpoints import checkpoint
from tf_embag.exporting import export
from tf_embag.inputs import from_multi_hot, pad
from tf_embag.limits import NO_ID
from tf_embag.lookup import embedding_bag, take_grad
from tf_embag.table import Table
from tf_embag.tpu import TPUEngine

__version__ = "0.1.0"

__all__ = [
    "NO_ID",
    "TPUEngine",
    "Table",
    "backend",
    "checkpoint",
    "embedding_bag",
    "export",
    "from_multi_hot",
    "initializers",
    "layers",
    "lookup_batch",
    "optimizers",
    "pad",
    "quantization",
    "runtime",
    "take_grad",
    "text",
]
