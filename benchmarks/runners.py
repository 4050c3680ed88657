"""One step of each library on a workload. Each runner imports its own library, and no other."""

from __future__ import annotations

import ctypes
import mmap
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Bags, Workload

Batches = list[list[Bags]]
Steps = list[Callable[[], object]]  # one step per batch

TRAINING = ("adagrad", "rowwise")
LEARNING_RATE = 0.01


def upstream(w: Workload) -> np.ndarray:
    """The gradient that arrives at each table's output."""
    return np.random.default_rng(1).standard_normal((w.batch, w.dim), dtype=np.float32)


def tf_steps(
    w: Workload, batches: Batches, lookup: Callable, variables: list, optimizer: object | None
) -> Steps:
    """One graph around `lookup(list of id and partition pairs)` and the optimizer's update."""
    import tensorflow as tf

    count = len(batches[0])  # of inputs and of outputs: one for each table, or one for all
    grads = [tf.constant(np.tile(upstream(w), len(w.rows) // count))] * count

    def step(*flat):
        pairs = list(zip(flat[::2], flat[1::2], strict=True))
        if optimizer is None:
            return lookup(pairs)
        with tf.GradientTape() as tape:
            outputs = lookup(pairs)
        optimizer.apply_gradients(
            list(zip(tape.gradient(outputs, variables, grads), variables, strict=True))
        )
        return outputs

    graph = tf.function(step).get_concrete_function(
        *[tf.TensorSpec([None], tf.int64)] * (2 * count)
    )
    inputs = [[tf.constant(a) for bags in batch for a in bags] for batch in batches]
    # `step` keeps the variables alive, since a graph refers to them only weakly.
    return [lambda flat=flat, owner=step: graph(*flat) for flat in inputs]


def embag_tables(w: Workload) -> dict:
    import tf_embag

    return {
        name: tf_embag.Table(name, rows, w.dim, combiner=w.combiner)
        for name, rows in zip(w.names, w.rows, strict=True)
    }


def ragged_ids(w: Workload, pairs: list) -> dict:
    import tensorflow as tf

    return {
        name: tf.RaggedTensor.from_row_splits(*pair, validate=False)
        for name, pair in zip(w.names, pairs, strict=True)
    }


def prepare(layer: Any, task: str) -> Any:
    """Quantizes a built layer, or gives its optimizer, as the task asks."""
    from tf_embag.optimizers import Adagrad, RowwiseAdagrad

    if task in TRAINING:
        optimizer = (Adagrad if task == "adagrad" else RowwiseAdagrad)(LEARNING_RATE)
        optimizer.build(layer.trainable_weights)
        return optimizer
    if task != "forward":
        layer.quantize(task)
    return None


def run_embag(w: Workload, batches: Batches, task: str) -> Steps:
    import tf_embag

    layer = tf_embag.layers.EmbeddingBagCollection(embag_tables(w))

    def lookup(pairs):
        outputs = layer(ragged_ids(w, pairs), training=task in TRAINING)
        return [outputs[name] for name in w.names]

    lookup(batches[0])  # builds the tables
    optimizer = prepare(layer, task)
    return tf_steps(w, batches, lookup, layer.trainable_weights, optimizer)


def run_joined(w: Workload, batches: Batches, task: str) -> Steps:
    """One joined batch in and one output out, as FBGEMM has it."""
    import tensorflow as tf

    import tf_embag

    layer = tf_embag.layers.EmbeddingBagCollection(embag_tables(w), concatenate=True)
    joined = [layer.join(ragged_ids(w, batch)) for batch in batches]

    def lookup(pairs):
        bags = tf.RaggedTensor.from_row_splits(*pairs[0], validate=False)
        ids = tf.RaggedTensor.from_uniform_row_length(bags, len(w.rows), validate=False)
        return [layer(ids, training=task in TRAINING)]

    layer(joined[0])  # builds the tables
    optimizer = prepare(layer, task)
    parts = [[(ids.flat_values, ids.values.row_splits)] for ids in joined]
    return tf_steps(w, parts, lookup, layer.trainable_weights, optimizer)


def run_inside(w: Workload, batches: Batches, task: str) -> Steps:
    """One step that looks up every batch in turn, so that they share one graph call."""
    import tensorflow as tf

    steps = run_embag(w, batches, task)

    def chain():
        outputs = []
        for step in steps:
            with tf.control_dependencies(outputs):
                outputs = step()
        return outputs

    return [tf.function(chain).get_concrete_function()]


def run_portable(w: Workload, batches: Batches, task: str) -> Steps:
    import tf_embag

    with tf_embag.backend("portable"):
        return run_embag(w, batches, task)


def run_tensorflow(w: Workload, batches: Batches, task: str) -> Steps:
    """Stock TensorFlow at its best: segment ids made beforehand, and the raw sparse Adagrad op."""
    import tensorflow as tf

    tables = [tf.Variable(tf.random.uniform((rows, w.dim))) for rows in w.rows]
    reduce = {"sum": tf.sparse.segment_sum, "mean": tf.sparse.segment_mean}[w.combiner]

    def lookup(pairs):
        return [
            reduce(t.read_value_no_copy(), *pair, sparse_gradient=True)
            for t, pair in zip(tables, pairs, strict=True)
        ]

    segmented = [
        [(ids, np.repeat(np.arange(w.batch), np.diff(splits))) for ids, splits in b]
        for b in batches
    ]
    optimizer = tf.compat.v1.train.AdagradOptimizer(LEARNING_RATE) if task in TRAINING else None
    return tf_steps(w, segmented, lookup, tables, optimizer)


def run_keras(w: Workload, batches: Batches, task: str) -> Steps:
    """What a Keras user writes today: `embedding_lookup_sparse`, and Keras's Adagrad."""
    import keras
    import tensorflow as tf

    tables = [keras.Variable("random_uniform", (rows, w.dim), "float32") for rows in w.rows]

    def lookup(pairs):
        ids = [tf.RaggedTensor.from_row_splits(*pair, validate=False) for pair in pairs]
        return [
            tf.nn.embedding_lookup_sparse(t.value, i, None, w.combiner, allow_fast_lookup=True)
            for t, i in zip(tables, ids, strict=True)
        ]

    optimizer = None
    if task in TRAINING:
        optimizer = keras.optimizers.Adagrad(LEARNING_RATE)
        optimizer.build(tables)
    return tf_steps(w, batches, lookup, tables, optimizer)


def run_torch(w: Workload, batches: Batches, task: str) -> Steps:
    import torch

    torch.set_grad_enabled(task in TRAINING)
    bags = [
        torch.nn.EmbeddingBag(r, w.dim, mode=w.combiner, sparse=True, include_last_offset=True)
        for r in w.rows
    ]
    optimizer = (
        torch.optim.Adagrad([b.weight for b in bags], LEARNING_RATE) if task in TRAINING else None
    )
    grads = [torch.from_numpy(upstream(w))] * len(bags)
    if task in ("int8", "int4"):
        stem = "embedding_bag_byte" if task == "int8" else "embedding_bag_4bit"
        pack, pool = (
            getattr(torch.ops.quantized, f"{stem}_{op}") for op in ("prepack", "rowwise_offsets")
        )
        bags = [partial(pool, pack(b.weight), include_last_offset=True) for b in bags]

    def step(batch):
        outputs = [bag(ids, splits) for bag, (ids, splits) in zip(bags, batch, strict=True)]
        if optimizer:
            torch.autograd.backward(outputs, grads)
            optimizer.step()
            optimizer.zero_grad()

    inputs = [[tuple(map(torch.from_numpy, pair)) for pair in batch] for batch in batches]
    return [lambda batch=batch: step(batch) for batch in inputs]


def fbgemm_tables(w: Workload, task: str) -> Any:
    """FBGEMM's table-batched embedding with its fused optimizers, which is TorchRec's engine."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, w.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for rows in w.rows],
        optimizer=tbe.OptimType.EXACT_ADAGRAD
        if task == "adagrad"
        else tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        pooling_mode=tbe.PoolingMode[w.combiner.upper()],
    )


def fbgemm_ids(batch: list[Bags]) -> tuple:
    """All the tables' ids as one tensor, and their offsets."""
    import torch

    ids = np.concatenate([ids for ids, _ in batch])
    lengths = np.concatenate([[0]] + [np.diff(splits) for _, splits in batch])
    return torch.from_numpy(ids), torch.from_numpy(np.cumsum(lengths))


def fbgemm_packed_tables(w: Workload, task: str) -> Any:
    """FBGEMM's module for inference on quantized tables, which takes int32 ids."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    from fbgemm_gpu.split_embedding_configs import SparseType

    kind, host = SparseType[task.upper()], inference.EmbeddingLocation.HOST
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(name, rows, w.dim, kind, host) for name, rows in zip(w.names, w.rows, strict=True)],
        device="cpu",
        pooling_mode=inference.PoolingMode[w.combiner.upper()],
        output_dtype=SparseType.FP32,
    )
    module.fill_random_weights()
    return module


def run_fbgemm(w: Workload, batches: Batches, task: str) -> Steps:
    import torch

    torch.set_grad_enabled(task in TRAINING)
    if task in ("int8", "int4"):
        packed = fbgemm_packed_tables(w, task)
        return [partial(packed, *(part.int() for part in fbgemm_ids(one))) for one in batches]
    module = fbgemm_tables(w, task)
    grad = torch.from_numpy(np.tile(upstream(w), len(w.rows)))

    def step(ids, splits):
        output = module(ids, splits)
        if task in TRAINING:
            output.backward(grad)

    return [partial(step, *fbgemm_ids(batch)) for batch in batches]


def run_limit(w: Workload, batches: Batches, task: str) -> Steps:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", f"-DWIDTH={w.dim}"]
        subprocess.run(
            ["g++", *flags, Path(__file__).with_name("limit.cc"), "-o", f"{folder}/limit.so"],
            check=True,
        )
        probe = ctypes.CDLL(f"{folder}/limit.so")

    def table(rows):
        memory = mmap.mmap(-1, rows * w.dim * 4, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        values = np.frombuffer(memory, np.float32)
        values[:] = 1
        return values.ctypes.data_as(ctypes.c_void_p)

    def counted(ids):
        return ids.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(len(ids))

    tables = [table(rows) for rows in w.rows]
    states = [table(rows) if task == "adagrad" else None for rows in w.rows]

    def step(batch):
        for t, (ids, _) in zip(tables, batch, strict=True):
            probe.read_rows(t, *ids)
        if task in TRAINING:
            for t, state, (_, distinct) in zip(tables, states, batch, strict=True):
                probe.write_rows(t, state, *distinct)

    inputs = [[(counted(ids), counted(np.unique(ids))) for ids, _ in batch] for batch in batches]
    return [lambda batch=batch: step(batch) for batch in inputs]


RUNNERS = {
    "embag": run_embag,
    "joined": run_joined,
    "inside": run_inside,
    "portable": run_portable,
    "tensorflow": run_tensorflow,
    "keras": run_keras,
    "torch": run_torch,
    "fbgemm": run_fbgemm,
    "limit": run_limit,
}
