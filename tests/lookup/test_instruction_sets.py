"""Each instruction set is right, and gives the same bits with any number of threads.

Both are fixed when a process starts, so the tests run this file as a program.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys

import batches
import pytest
import reference
import tensorflow as tf
import training

import tf_embag

pytestmark = [pytest.mark.native, pytest.mark.slow]

INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]


@functools.cache
def report_of(instruction_set, threads):
    printed = subprocess.run(
        [sys.executable, __file__, str(threads)],
        env=os.environ | {"TF_EMBAG_ISA": instruction_set, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_each_instruction_set_agrees_with_the_reference(instruction_set):
    if INSTRUCTION_SETS.index(instruction_set) > INSTRUCTION_SETS.index(
        tf_embag.runtime().instruction_set
    ):
        pytest.skip(f"this CPU has no {instruction_set}")
    assert report_of(instruction_set, 1)["instruction_set"] == instruction_set


@pytest.mark.parametrize("threads", [2, 7])
def test_the_bits_are_the_same_on_every_run_with_any_thread_count(threads):
    best = tf_embag.runtime().instruction_set
    assert report_of(best, threads) == report_of(best, 1)


def check_every_kernel():
    for number, width in enumerate([1, 3, 8, 15, 16, 17, 33, 64, 65, 129, 257, 600]):
        for dtype in batches.FLOAT_TYPES:
            table = batches.random_table(11, width, dtype)
            for turn, combiner in enumerate(batches.POOLING, number):
                batch = batches.random_batch(weights=[None, "float32"][turn % 2])
                options = {"combiner": combiner, "max_norm": [None, None, 1.5][turn % 3]}
                batches.check_against_reference(table, batch, padding_idx=3, **options)
        table = batches.random_table(11, width)
        for mode in ("int8", "int4"):
            layer = batches.bag_layer(table)
            layer.quantize(mode)
            values = reference.dequantize(layer.get_tables()[layer.name], mode, width)
            batches.assert_close(layer(**batch.arguments()), batch.pool(values))
    for rule in training.RULES:
        for dtype in batches.FLOAT_TYPES:
            table = batches.random_table(11, 83, dtype)
            layer = batches.bag_layer(table)
            training.train(
                training.training_step(layer, training.row_optimizer(rule)), table, [batch]
            )
            expected = training.reference_training(rule, table, [batch]).table
            batches.assert_close(layer.embeddings.numpy(), expected)


def digests():
    """The bits of outputs, gradients and trained tables, on work that threads must share."""
    batch = batches.random_batch(
        rows=5_000, lengths=[70_000, *[0, 9, 40] * 1_000], weights="float32"
    )
    batch.ids[::3] = 77
    for combiner, dtype, rule in [
        ("sum", "float32", "adagrad"),
        ("mean", "float16", "rowwise"),
        ("sqrtn", "float64", "ftrl"),
        ("max", "bfloat16", "adam"),
    ]:
        table = batches.random_table(5_000, 35, dtype)
        layer = batches.bag_layer(table, combiner=combiner)
        given = batch.arguments(), tf.constant(batch.upstream(table, combiner))
        results = batches.output_and_gradients(layer, layer.embeddings, *given)
        step = training.training_step(layer, training.row_optimizer(rule))
        step(*given)
        training.in_graph(step)(*given)
        for result in (*results, layer.embeddings):
            yield hashlib.sha256(batches.dense(result).tobytes()).hexdigest()


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
    with tf_embag.backend("native"):
        if sys.argv[1] == "1":
            check_every_kernel()
        print(
            json.dumps(
                {"instruction_set": tf_embag.runtime().instruction_set, "bits": [*digests()]}
            )
        )
