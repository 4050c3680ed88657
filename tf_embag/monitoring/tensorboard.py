"""Writes scalars and the projector's files, without needing TensorBoard to be installed."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

_SCALAR = tf.compat.v1.SummaryMetadata(
    plugin_data={"plugin_name": "scalars"}, data_class="DATA_CLASS_SCALAR"
)


def write_scalars(writer: tf.summary.SummaryWriter, values: Mapping[str, float], step: int) -> None:
    with writer.as_default(), tf.summary.record_if(True):
        for tag, value in values.items():
            tf.summary.write(tag, tf.constant(value, tf.float32), step, _SCALAR)
    writer.flush()


def write_projector(folder: str, tables: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """`tables` has each table's labels and vectors."""
    entries = []
    for number, (name, (labels, vectors)) in enumerate(tables.items()):
        files = {"tensor_path": f"table_{number}.tsv", "metadata_path": f"labels_{number}.tsv"}
        for file, values, form in zip(
            files.values(), (vectors, labels), ("%.7g", "%d"), strict=True
        ):
            with tf.io.gfile.GFile(tf.io.gfile.join(folder, file), "w") as stream:
                np.savetxt(stream, values, form, "\t")
        fields = {"tensor_name": name} | files
        text = " ".join(f"{key}: {json.dumps(x, ensure_ascii=False)}" for key, x in fields.items())
        entries.append(f"embeddings {{ {text} }}\n")
    with tf.io.gfile.GFile(tf.io.gfile.join(folder, "projector_config.pbtxt"), "w") as stream:
        stream.write("".join(entries))
