"""`pad` gives every batch one shape, so that XLA compiles once."""

import numpy as np
import pytest
import tensorflow as tf
from batches import (
    BAD_ARGUMENT,
    BAD_DATA,
    BAD_SHAPE,
    POOLING,
    E,
    assert_close,
    assert_equal,
    assert_names,
    bag_layer,
    eagerly,
    ragged,
    random_batch,
    random_table,
    rows_of,
    under_xla,
    values_of,
    with_unknown_shapes,
)
from training import reference_training, row_optimizer, training_step

from tf_embag import NO_ID, embedding_bag, pad


@pytest.mark.slow_on_portable
@pytest.mark.parametrize("run", [eagerly, with_unknown_shapes])
@pytest.mark.parametrize("form", ["ragged", "ragged_3d", "sparse_shuffled", "sparse_3d", "dense"])
def test_padding_changes_no_pooled_result(backend, form, run):
    table, batch = random_table(), random_batch(form, weights="float32")
    given = batch.arguments()
    ids, weights = run(lambda ids, weights: pad(ids, weights, size=20))(
        given["ids"], given["weights"]
    )
    assert type(ids) is type(weights) is type(given["ids"])
    assert values_of(ids).shape[-1] == values_of(weights).shape[-1] == 20
    for combiner in POOLING:
        output = rows_of(embedding_bag(table, ids, weights, combiner=combiner))
        assert_close(output, batch.pool(table, combiner=combiner))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_filler_is_no_id_and_the_ids_keep_their_type(dtype):
    ids = pad(ragged([[1], [2]], dtype), size=4)
    assert ids.to_list() == [[1], [2, NO_ID, NO_ID]]
    assert ids.dtype == dtype


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "uint64"])
def test_ids_of_a_type_without_no_id_are_widened(dtype):
    assert pad(ragged([[5]], dtype), size=2).to_list() == [[5, NO_ID]]


@pytest.mark.parametrize("bags", [[[], []], [[1, 2], [3]]], ids=["empty", "full"])
@pytest.mark.parametrize("sparse", [False, True])
def test_an_empty_and_an_exactly_full_batch_can_be_padded(bags, sparse):
    ids = ragged(bags).to_sparse() if sparse else ragged(bags)
    assert_equal(embedding_bag(E, pad(ids, size=3)), embedding_bag(E, ids))


def test_a_padded_sparse_tensor_is_valid():
    ids = pad(ragged([[1], [2, 3]]).to_sparse(), size=6)
    assert np.count_nonzero(tf.sparse.to_dense(ids) == NO_ID) == 3


@pytest.mark.parametrize("form", ["ragged", "sparse", "dense"])
def test_a_batch_that_overflows_is_an_error_with_both_sizes(form):
    ids = random_batch(form, lengths=[1_234]).arguments()["ids"]
    with pytest.raises(BAD_SHAPE) as raised:
        pad(ids, size=1_233)
    assert_names(raised, 1_234, 1_233)
    with pytest.raises(BAD_DATA, match="1234"):
        with_unknown_shapes(lambda ids: pad(ids, size=1_233))(ids)


@pytest.mark.parametrize("call", [lambda ids: pad(ids, size=3), lambda ids: embedding_bag(E, ids)])
def test_a_dict_of_features_is_refused_with_the_fix(call):
    with pytest.raises(TypeError, match="one feature"):
        call({"history": ragged([[1]])})


def test_pad_does_not_hide_weights_in_another_layout():
    with pytest.raises(BAD_SHAPE, match="weights"):
        embedding_bag(E, *pad(ragged([[1], [2, 3]]), ragged([[1], [1]], "float32"), size=5))


@pytest.mark.parametrize("size", [-1, 2.5, None, 2**40])
def test_a_bad_size_is_refused(size):
    with pytest.raises(BAD_ARGUMENT, match="size"):
        pad(ragged([[1]]), size=size)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.slow
def test_fifty_batches_of_changing_size_compile_once(sparse):
    table, rng = random_table(), np.random.default_rng(0)
    batches = [random_batch(lengths=rng.integers(9, size=4), seed=seed) for seed in range(50)]
    assert len({len(batch.ids) for batch in batches}) > 10
    examples = tf.concat([batch.arguments()["ids"] for batch in batches], 0)
    data = tf.data.Dataset.from_tensor_slices(examples).batch(4)
    data = data.map(lambda ids: pad(ids.to_sparse() if sparse else ids, size=32))

    layer = bag_layer(table)
    step, programs = under_xla(training_step(layer, row_optimizer("adagrad"))), set()
    for seed, (ids, batch) in enumerate(zip(data, batches, strict=True)):
        step({"ids": ids}, tf.constant(batch.upstream(table, "mean", seed)))
        programs.add(str([part.shape for part in tf.nest.flatten(ids, expand_composites=True)]))
    assert len(programs) == 1
    assert step.experimental_get_tracing_count() == 1
    assert_close(layer.embeddings, reference_training("adagrad", table, batches).table)
