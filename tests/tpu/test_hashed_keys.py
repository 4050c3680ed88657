"""Hashed keys on the stand-ins for a TPU: replicated, on an engine, and enqueued from the host."""

import numpy as np
import pytest
import tensorflow as tf
from conformance import BAGS, everywhere, small_layer, stepper, train
from stand_ins import tpu_strategy

from tf_embag.layers import EmbeddingBag

KEYS = (np.arange(2 * BAGS).reshape(BAGS, 2) - 1) * 2**40 + 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "enqueue"), [(None, False), ("V1", False), ("V1", True), ("V2", False)]
)
def test_hashed_keys_read_the_rows_that_they_read_on_a_cpu(engine, enqueue):
    with tpu_strategy(engine or "V1") as strategy:
        layer, optimizer = small_layer(strategy, engine is not None, keys="hash", padding_idx=3)
        table, run = layer.get_tables()["t"], stepper(strategy, layer, optimizer, enqueue=enqueue)
        outputs = train(strategy, run, everywhere(strategy, KEYS))
    on_cpu = EmbeddingBag.from_pretrained(
        table, combiner="sum", keys="hash", same_hash=True, padding_idx=3
    )
    np.testing.assert_allclose(outputs[0], on_cpu(tf.constant(KEYS)), atol=1e-6)
