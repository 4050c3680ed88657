"""The reference judges everything else, so it is checked against sums by hand and slopes."""

import numpy as np
import pytest
import reference
from batches import COMBINERS, E, assert_close, random_batch, random_table


@pytest.mark.parametrize(
    ("combiner", "expected"),
    [
        ("sum", [[0, 0], [23, 30]]),
        ("mean", [[0, 0], [23 / 7, 30 / 7]]),
        ("sqrtn", [[0, 0], [23 / 5, 6]]),
        ("max", [[0, 0], [20, 24]]),
        (None, [[3, 6], [0, 0], [20, 24]]),
    ],
)
def test_the_reference_agrees_with_sums_by_hand(combiner, expected):
    pooled = reference.pool(E, [0, 5, 2], [0, 0, 3], [3, 9, 4], combiner=combiner, padding_idx=-1)
    assert_close(pooled, expected)


def slopes(function, point):
    steps = 1e-6 * np.eye(point.size).reshape(-1, *point.shape)
    rises = [function(point + step) - function(point - step) for step in steps]
    return np.reshape(rises, point.shape) / 2e-6


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("norm_type", [0.5, 1, 2, 3, np.inf])
def test_the_reference_gradients_are_the_slopes_of_its_output(combiner, norm_type):
    table, batch = random_table(6, 3, "float64"), random_batch(rows=6, weights="float64")
    options = {"combiner": combiner, "padding_idx": 3, "max_norm": 1.0, "norm_type": norm_type}
    upstream = batch.upstream(table, combiner)

    def loss(table, weights):
        return np.sum(upstream * reference.pool(table, batch.ids, batch.splits, weights, **options))

    to_table, to_weights = batch.gradients(table, upstream, **options)
    np.testing.assert_allclose(to_table, slopes(lambda t: loss(t, batch.weights), table), atol=1e-6)
    np.testing.assert_allclose(
        to_weights, slopes(lambda w: loss(table, w), batch.weights), atol=1e-6
    )
