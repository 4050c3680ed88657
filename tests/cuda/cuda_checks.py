"""What the CUDA kernels must compute, by the NumPy reference. No TensorFlow, and no pytest.

Each of CHECKS takes a `Kernels`. The harness runs them on a GPU, and the tests on the emulation.
"""

import itertools
from typing import NamedTuple

import numpy as np
import reference
from cuda_driver import COMBINERS, Batch, Feature, KernelError, Table, decode, encode
from numpy.testing import assert_allclose, assert_array_equal

FLOATS = ("float32", "float16", "bfloat16")
PRECISION = {"float32": 1e-4, "float16": 2**-9, "bfloat16": 2**-6}
# Every size of team; whole and partial quads; one round of a warp, and several.
WIDTHS = (1, 4, 7, 12, 32, 64, 100, 128, 130, 264)
# Around the eight loads in flight and the pieces of 128 ids, with long bags side by side.
LENGTHS = (0, 1, 7, 8, 9, 0, 0, 127, 128, 129, 256, 257, 2, 400, 0)
ROWS = 41

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


class Data(NamedTuple):
    ids: np.ndarray
    splits: np.ndarray
    weights: np.ndarray | None
    upstream: np.ndarray


def draw_data(rng, width, weighted=True, lengths=LENGTHS, rows=ROWS):
    """Row 3 is hot, the last row is never used, and some ids are NO_ID."""
    splits = np.cumsum([0, *lengths])
    ids = rng.integers(0, rows - 1, splits[-1]).astype(rng.choice([np.int32, np.int64]))
    ids[rng.random(len(ids)) < 0.3] = 3
    ids[rng.random(len(ids)) < 0.05] = reference.NO_ID
    # Eighths, so that float32 and float64 agree about which product is the largest.
    weights = rng.integers(1, 17, len(ids)) / 8 if weighted else None
    return Data(ids, splits, weights, rng.normal(size=(len(lengths), width)).astype(np.float32))


def draw_table(kernels, rng, width, storage="float32", rows=ROWS, **options):
    return Table(kernels, encode(rng.normal(size=(rows, width)), storage), storage, **options)


def assert_close(actual, expected, storage="float32"):
    scale = np.abs(expected).max(initial=0)
    assert_allclose(actual, expected, rtol=PRECISION[storage], atol=1e-5 * scale)


def dense_gradient(features):
    rows, sums = Batch(features).table_gradient()
    assert (np.diff(rows) > 0).all()
    dense = np.zeros(features[0].table.shape)
    dense[rows] = sums
    return dense


def error_of(call, *arguments):
    try:
        call(*arguments)
    except KernelError as error:
        return str(error)
    raise AssertionError("The call took bad data.")


@check
def one_call_pools_every_combiner_type_and_width(kernels):
    rng = np.random.default_rng(0)
    features, expected = [], []
    for case, (width, combiner) in enumerate(itertools.product(WIDTHS, COMBINERS)):
        options = {"combiner": combiner} | ({"padding_idx": 5} if case % 5 < 2 else {})
        table = draw_table(kernels, rng, width, FLOATS[case % 3], shifted=case % 7 == 0, **options)
        for weighted in (False, True):
            data = draw_data(rng, width, weighted, rng.permutation(LENGTHS))
            features.append(Feature(table, *data))
            expected.append(reference.pool(table.values(), *data[:3], **options))
    Batch(features).pool()
    for feature, values in zip(features, expected, strict=True):
        assert_close(feature.values.numpy(), values)


@check
def every_id_counts_once_wherever_a_long_bag_starts(kernels):
    table = Table(kernels, np.ones((1, 1), np.float32))
    features, expected = [], []
    for start, length in itertools.product((0, 1, 127, 128, 129), (128, 129, 255, 256, 257, 385)):
        splits = np.cumsum([0, start, length, 0, length])
        weights = np.arange(1, splits[-1] + 1)  # whole numbers, so the sums are exact
        features.append(Feature(table, np.zeros(splits[-1], np.int64), splits, weights))
        expected.append([weights[a:b].sum() for a, b in itertools.pairwise(splits)])
    Batch(features).pool()
    assert_array_equal([feature.values.numpy()[:, 0] for feature in features], expected)


@check
def more_bags_and_rows_than_a_grid_has_teams(kernels):
    rng = np.random.default_rng(1)
    count = 50_000 if kernels.torch_device == "cuda" else 700
    table = draw_table(kernels, rng, 68, rows=4 * count, combiner="mean")
    data = draw_data(rng, 68, lengths=rng.integers(0, 6, count), rows=4 * count)
    values, feature = table.values(), Feature(table, *data)
    to_table, to_weights = reference.gradients(values, *data)
    batch = Batch([feature])
    batch.pool()
    assert_close(feature.values.numpy(), reference.pool(values, *data[:3]))
    assert_close(dense_gradient([feature]), to_table)
    assert_close(batch.weight_gradients(), to_weights)
    batch.update("sgd", [0, 1])
    assert_close(table.values(), values - to_table)


@check
def packed_rows_are_unpacked(kernels):
    rng = np.random.default_rng(2)
    for (storage, number), width in itertools.product([("int8", "<f4"), ("int4", "<f2")], (5, 136)):
        codes = rng.integers(0, 256, (ROWS, width if storage == "int8" else (width + 1) // 2))
        numbers = rng.normal(size=(ROWS, 2)).astype(number).view(np.uint8)
        packed = np.hstack([codes.astype(np.uint8), numbers])
        data = draw_data(rng, width)
        feature = Feature(Table(kernels, packed, storage, width=width, combiner="mean"), *data)
        Batch([feature]).pool()
        values = reference.dequantize(packed, storage, width)
        assert_close(feature.values.numpy(), reference.pool(values, *data[:3]))


@check
def max_norm_clips_rows_without_overflow(kernels):
    rng = np.random.default_rng(3)
    for norm_type, width in zip((2.0, 1.0, 0.5, 3.0, np.inf), (64, 7, 3, 130, 12), strict=True):
        values = rng.normal(size=(ROWS, width)) * 10.0 ** rng.integers(-3, 3, (ROWS, 1))
        values[1], values[2] = 0, 3e38
        options = {"combiner": "sqrtn", "max_norm": 2.0, "norm_type": norm_type}
        table = Table(kernels, values.astype(np.float32), **options)
        data = draw_data(rng, width, lengths=(3, 0, 150, 40))
        feature = Feature(table, *data)
        batch = Batch([feature])
        batch.pool()
        assert_close(feature.values.numpy(), reference.pool(values, *data[:3], **options))
        assert_close(batch.weight_gradients(), reference.gradients(values, *data, **options)[1])


@check
def max_takes_the_first_tie_and_the_first_nan_across_pieces(kernels):
    values = np.array([[-1, -1, -1], [-1, 2, np.nan], [-1, 2, 5]], np.float32)
    ids = np.zeros(600, np.int64)
    ids[:130], ids[[200, 400]], ids[500] = reference.NO_ID, 1, 2
    feature = Feature(Table(kernels, values, combiner="max"), ids, [0, 0, 600])
    Batch([feature]).pool()
    assert_array_equal(feature.values.numpy(), [[0, 0, 0], [-1, 2, np.nan]])
    assert_array_equal(feature.winners.numpy(), [[-1, -1, -1], [130, 200, 200]])


@check
def zeros_leave_the_backward_pass_what_it_needs(kernels):
    rng = np.random.default_rng(4)
    for combiner in ("sqrtn", "max"):
        table, data = draw_table(kernels, rng, 6, combiner=combiner), draw_data(rng, 6)
        full, empty = Feature(table, *data), Feature(table, *data)
        Batch([full]).pool()
        Batch([empty]).pool(zeros=True)
        assert not empty.values.numpy().any()
        assert_array_equal(dense_gradient([empty]), dense_gradient([full]))


@check
def gradients_sum_over_features_and_hot_rows(kernels):
    rng = np.random.default_rng(5)
    for case, width in enumerate(WIDTHS):
        options = {"combiner": COMBINERS[case % 4], "padding_idx": 5}
        storage, scaled = FLOATS[case % 3], case % 5 == 1
        table = draw_table(kernels, rng, width, storage, scale_grad_by_freq=scaled, **options)
        datas = [draw_data(rng, width), draw_data(rng, width, False, (4, 0, 200))]
        features = [Feature(table, *data) for data in datas]
        Batch(features).pool()
        expected = [reference.gradients(table.values(), *data, **options) for data in datas]
        ids = np.concatenate([data.ids for data in datas])
        uses = np.maximum(np.bincount(ids[ids >= 0], minlength=ROWS), 1)[:, None] if scaled else 1
        assert_close(dense_gradient(features), (expected[0][0] + expected[1][0]) / uses, storage)
        assert_close(Batch(features[:1]).weight_gradients(), expected[0][1])


def _adam_settings(step):
    return [0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step), 1 - 0.9, 1 - 0.999, 1e-7]


_FTRL = {
    "learning_rate_power": -0.4,
    "l1_regularization_strength": 0.01,
    "l2_regularization_strength": 0.02,
    "l2_shrinkage_regularization_strength": 0.03,
}
# Each rule's name and arguments in the reference, and its own settings at a step.
OPTIMIZERS = {
    "sgd": ("SGD", {}, lambda step: []),
    "momentum": ("SGD", {"momentum": 0.9}, lambda step: [0.9]),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}, lambda step: [0.9]),
    "adagrad": ("Adagrad", {}, lambda step: [1e-7]),
    "rowwise_adagrad": ("RowwiseAdagrad", {}, lambda step: [1e-7]),
    "adam": ("Adam", {}, _adam_settings),
    "amsgrad": ("Adam", {"amsgrad": True}, _adam_settings),
    "ftrl": ("Ftrl", _FTRL, lambda step: [0.4, 0.01, 0.02, 0.03]),
}


@check
def every_rule_moves_the_touched_rows_of_many_tables(kernels):
    rng = np.random.default_rng(6)
    for rule, (name, arguments, own) in OPTIMIZERS.items():
        tables = [draw_table(kernels, rng, width, combiner="mean") for width in (1, 24, 134)]
        expected = [reference.RowOptimizer(name, t.values(), 0.1, 0.5, **arguments) for t in tables]
        for table in tables:
            table.add_slots(rule, 0.1 if name in ("Adagrad", "RowwiseAdagrad", "Ftrl") else 0)
        for step, row_l2 in ((1, 0.125), (2, 0)):
            features = []
            for table, optimizer in zip(tables, expected, strict=True):
                data = draw_data(rng, table.width, lengths=(1, 5, 0, 500))
                # The last row gets no gradient at first, and then one in its last column alone.
                data.ids[0], data.upstream[0] = ROWS - 1, 0
                data.upstream[0, -1] = step - 1
                features.append(Feature(table, *data))
                optimizer.apply(reference.gradients(optimizer.table, *data)[0], row_l2)
            batch = Batch(features)
            batch.pool()
            batch.update(rule, [0.5, 0.1, *own(step), 2 * row_l2], step)
        for table, optimizer in zip(tables, expected, strict=True):
            assert_close(table.values(), optimizer.table)


@check
def half_tables_round_to_a_neighbour_without_bias(kernels):
    for storage, gap in (("float16", 2**-10), ("bfloat16", 2**-7)):
        table = Table(kernels, encode(np.ones((64, 66)), storage), storage)
        upstream = np.full((1, 66), -gap / 4)
        Batch([Feature(table, np.arange(64), [0, 64], None, upstream)]).update("sgd", [0, 1])
        assert set(table.values().flat) == {1, 1 + gap}
        assert abs((table.values() > 1).mean() - 0.25) < 0.03


@check
def a_fused_step_has_the_bits_of_two_steps_whatever_shares_its_call(kernels):
    rng = np.random.default_rng(7)
    for storage in FLOATS:
        stored, data = encode(rng.normal(size=(ROWS, 20)), storage), draw_data(rng, 20)
        fused, other = (Table(kernels, stored, storage, combiner="sqrtn") for _ in range(2))
        stepwise = Table(kernels, stored, storage)
        for table in (fused, other, stepwise):
            table.add_slots("rowwise_adagrad", 0.1)
        features = [Feature(other, *draw_data(rng, 20, lengths=(77,))), Feature(fused, *data)]
        Batch(features).pool()
        rows, sums = Batch(features[1:]).table_gradient()
        slices = Feature(stepwise, rows, np.arange(len(rows) + 1), None, sums)
        for batch in (Batch(features), Batch([slices])):
            batch.update("rowwise_adagrad", [0, 0.1, 1e-7])
        assert (fused.values() != decode(stored, storage)).any()
        assert_array_equal(fused.values(), stepwise.values())
        assert_array_equal(fused.slots[0].numpy(), stepwise.slots[0].numpy())


@check
def results_repeat(kernels):
    def results():
        rng = np.random.default_rng(8)
        table = draw_table(kernels, rng, 36, combiner="sqrtn")
        table.add_slots("rowwise_adagrad", 0.1)
        batch = Batch([feature := Feature(table, *draw_data(rng, 36))])
        batch.pool()
        arrays = [feature.values.numpy(), batch.weight_gradients(), batch.table_gradient()[1]]
        batch.update("rowwise_adagrad", [0, 0.1, 1e-7])
        return b"".join(array.tobytes() for array in [*arrays, table.values()])

    assert len({results() for _ in range(4)}) == 1


@check
def batches_without_kept_ids_change_nothing(kernels):
    rng = np.random.default_rng(9)
    table = draw_table(kernels, rng, 8, combiner="mean", skip=True, padding_idx=0)
    before = table.values()
    for ids, splits in (([], [0]), ([], [0, 0]), ([0, -1, ROWS, 2**40] * 50, [0, 1, 200])):
        upstream = np.ones((len(splits) - 1, 8))
        feature = Feature(table, np.array(ids, np.int64), splits, np.ones(len(ids)), upstream)
        batch = Batch([feature])
        batch.pool(strict_divisors=True)
        assert not feature.values.numpy().any()
        assert not len(batch.table_gradient()[0])
        assert not batch.weight_gradients().any()
        batch.update("sgd", [0.5, 1])
    assert_array_equal(table.values(), before)


@check
def bad_data_is_named_and_writes_no_table(kernels):
    rng = np.random.default_rng(10)
    good = Feature(draw_table(kernels, rng, 8), *draw_data(rng, 8))
    table = draw_table(kernels, rng, 8, combiner="mean", max_norm=1.0)
    before = [good.table.values(), table.values()]
    cases = [
        (ROWS, [0, 2, 300], f"Id {ROWS} at position 299 (bag 1)"),
        (-1, [0, 299, 300], "Id -1 at position 299 (bag 1)"),
        (2**32, [0, 300], "Id 4294967296 at position 299 (bag 0)"),
        (1, [1, 300], "Bad offset 1 at position 0"),
        (1, [0, 2**62, 300], f"Bad offset {2**62} at position 1"),
        (1, [0, -(2**63), 300], f"Bad offset {-(2**63)} at position 1"),
        (1, [0, 299], "Bad offset 299 at position 1"),
        (1, [0, 301], "Bad offset 301 at position 1"),
        (1, [0], "Bad offset 0 at position 0"),
    ]
    for last_id, splits, message in cases:
        ids = np.array([1] * 299 + [last_id])
        bad = Feature(table, ids, splits, np.ones(300), np.ones((len(splits) - 1, 8)))
        alone, both = Batch([bad]), Batch([good, bad])
        for call in (both.pool, alone.table_gradient, alone.weight_gradients):
            assert message in error_of(call)
        assert message in error_of(both.update, "sgd", [0, 1])
    assert_array_equal([good.table.values(), table.values()], before)


@check
def a_zero_divisor_gives_zeros_or_names_the_first_bag(kernels):
    table = Table(kernels, np.array([[1.0], [2.0]], np.float32), combiner="mean")
    ids, weights = np.tile([0, 1], 151), np.tile([1, -1], 151)
    feature = Feature(table, ids, [0, 0, 300, 302], weights, np.ones((3, 1)))
    batch = Batch([Feature(table, ids[:1], [0, 1]), feature])
    batch.pool()
    assert not feature.values.numpy().any()
    assert not dense_gradient([feature]).any()
    assert "bag 1 of" in error_of(batch.pool, True)


@check
def the_largest_row_numbers_stay_apart(kernels):
    table = Table(kernels, np.zeros((1, 1), np.float32))
    table.fields.rows = 2**32 - 1  # the gradient reads no row
    ids = np.array([2**32 - 2, 0, reference.NO_ID, 2**31, 0])
    rows, sums = Batch([Feature(table, ids, [0, 5], None, np.ones((1, 1)))]).table_gradient()
    assert_array_equal(rows, [0, 2**31, 2**32 - 2])
    assert_array_equal(sums[:, 0], [2, 1, 1])
