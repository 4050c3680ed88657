"""`embedding_bag` beside PyTorch and stock TensorFlow, wherever their meanings agree."""

import numpy as np
import pytest
import tensorflow as tf
from batches import (
    assert_close,
    covering,
    dense,
    output_and_gradients,
    random_batch,
    random_table,
    table_gradient,
)

from tf_embag import embedding_bag

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def ours(table, batch, upstream, **options):
    variable = tf.Variable(table)
    return output_and_gradients(
        lambda **given: embedding_bag(variable, **given, **batch.options, **options),
        variable,
        batch.arguments(),
        tf.constant(upstream),
    )


@covering(
    mode=["sum", "weighted sum", "mean", "max"],
    form=["offsets", "row_splits", "dense"],
    padding_idx=[None, 3, -1],
    dtype=["float32", "float64"],
)
def test_outputs_and_gradients_equal_pytorchs(torch, mode, form, padding_idx, dtype):
    weights, mode = dtype if mode == "weighted sum" else None, mode.split()[-1]
    lengths = (6, 6, 6) if form == "dense" else (0, 9, 1, 0, 14, 0)
    table, batch = random_table(dtype=dtype), random_batch(form, lengths=lengths, weights=weights)
    upstream = batch.upstream(table, mode)
    peer = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(table), freeze=False, mode=mode, padding_idx=padding_idx, **batch.options
    )
    given = {
        k: None if v is None else torch.tensor(v.numpy()) for k, v in batch.arguments().items()
    }
    sources = [peer.weight] + ([given["weights"].requires_grad_()] if weights else [])
    output = peer(given["ids"], given["offsets"], given["weights"])
    expected = [output.detach(), *torch.autograd.grad(output, sources, torch.tensor(upstream))]

    actual = ours(table, batch, upstream, combiner=mode, padding_idx=padding_idx)
    for result, wanted in zip(actual, expected, strict=True):
        assert_close(dense(result).ravel(), wanted.numpy().ravel())


@pytest.mark.parametrize("norm_type", [1.0, 2.0, 3.5, np.inf])
def test_max_norm_gives_pytorchs_output(torch, norm_type):
    table, batch = random_table(), random_batch("offsets")
    options = {"max_norm": 1.0, "norm_type": norm_type}
    expected = torch.nn.functional.embedding_bag(
        *map(torch.tensor, (batch.ids, table, batch.splits[:-1])), **options
    )
    assert_close(embedding_bag(table, **batch.arguments(), **options), expected.numpy())


def test_scale_grad_by_freq_gives_the_gradient_of_pytorchs_embedding(torch):
    # PyTorch's own EmbeddingBag counts wrongly on the CPU.
    table, batch = random_table(), random_batch("dense", lengths=(9, 9, 9))
    upstream, peer = batch.upstream(table, "sum"), torch.tensor(table, requires_grad=True)
    rows = torch.nn.functional.embedding(
        torch.tensor(batch.ids.reshape(3, 9)), peer, padding_idx=2, scale_grad_by_freq=True
    )
    rows.sum(1).backward(torch.tensor(upstream))
    _, gradient = ours(
        table, batch, upstream, combiner="sum", padding_idx=2, scale_grad_by_freq=True
    )
    assert_close(dense(gradient), peer.grad.numpy())


@covering(
    combiner=["sum", "mean", "sqrtn"],
    form=["sparse", "ragged"],
    weights=[None, "float32"],
    max_norm=[None, 1.0],
)
def test_outputs_and_gradients_equal_embedding_lookup_sparses(combiner, form, weights, max_norm):
    # It drops empty bags at the end of a batch, so this one has none.
    table, batch = random_table(), random_batch(form, lengths=(4, 1, 9, 2), weights=weights)
    variable, upstream = tf.Variable(table), batch.upstream(table, combiner)
    options = {"combiner": combiner, "max_norm": max_norm}
    expected = output_and_gradients(
        lambda ids, weights, offsets: tf.nn.embedding_lookup_sparse(
            variable, ids, weights, **options
        ),
        variable,
        batch.arguments(),
        tf.constant(upstream),
    )
    for result, wanted in zip(ours(table, batch, upstream, **options), expected, strict=True):
        assert_close(dense(result), dense(wanted))


def test_no_combiner_equals_embedding_lookup():
    table, ids = tf.Variable(random_table()), np.array([[1, 4, 1], [0, 10, 1]])
    expected = table_gradient(lambda: tf.nn.embedding_lookup(table, ids, max_norm=1.0) ** 3, table)
    actual = table_gradient(
        lambda: embedding_bag(table, ids, combiner=None, max_norm=1.0) ** 3, table
    )
    assert_close(actual, expected)
