"""A fast, exact embedding bag for TensorFlow and Keras 3."""

from tf_embag import _environment  # noqa: F401  (first: it checks TensorFlow and Keras's backend)

# isort: split
from tf_embag import (
    callbacks,
    compat,  # noqa: F401
    initializers,
    layers,
    optimizers,
    quantization,
    text,
)
from tf_embag.backends.choice import backend, runtime
from tf_embag.checkpoints import checkpoint
from tf_embag.data.dataset import dataset
from tf_embag.exporting.export import export
from tf_embag.ids.limits import NO_ID
from tf_embag.ids.multi_hot import from_multi_hot
from tf_embag.ids.padding import pad
from tf_embag.keys.encoding import encode_keys
from tf_embag.keys.settings import Keys
from tf_embag.lookup.many_tables import lookup_batch
from tf_embag.lookup.one_table import embedding_bag, take_grad
from tf_embag.monitoring.summary import summary
from tf_embag.retraining.applying import apply_changes
from tf_embag.retraining.change_log import ChangeLog
from tf_embag.retraining.warm_starting import WarmStartReport, warm_start
from tf_embag.tables.feature import Feature
from tf_embag.tables.table import Table
from tf_embag.tpu import TPUEngine
from tf_embag.training.model import Model

__version__ = "0.3.0"

__all__ = [
    "NO_ID",
    "ChangeLog",
    "Feature",
    "Keys",
    "Model",
    "TPUEngine",
    "Table",
    "WarmStartReport",
    "apply_changes",
    "backend",
    "callbacks",
    "checkpoint",
    "dataset",
    "embedding_bag",
    "encode_keys",
    "export",
    "from_multi_hot",
    "initializers",
    "layers",
    "lookup_batch",
    "optimizers",
    "pad",
    "quantization",
    "runtime",
    "summary",
    "take_grad",
    "text",
    "warm_start",
]
