"""Bad data given straight to the ops gets an error: nothing aborts or reads out of bounds."""

import numpy as np
import pytest
import tensorflow as tf
from batches import BAD_DATA, ZERO, E, assert_equal, assert_names, assert_same_bits

from tf_embag.backends import library

pytestmark = pytest.mark.native

OPS = ["lookup", "table_grad", "weights_grad", "update"]


def int64(*values):
    return [tf.constant(values, tf.int64)]


def ones(*shape):
    return [tf.ones(shape)]


class Calls:
    """A right call of each op on the bags [[1, 3], [], [3]], any argument of which can change."""

    def __init__(self):
        self.table, self.slot = tf.Variable(E), tf.Variable(tf.zeros([6, 2]))
        features = {
            "ids": int64(1, 3, 3),
            "splits": int64(0, 2, 2, 3),
            "weights": ones(3),
            "table_ids": [0],
            "weighted": [True],
            "feature_names": ["history"],
            "table_names": ["films"],
            "combiners": ["mean"],
            "paddings": [-(2**63)],
            "skip_out_of_range": [False],
            "scale_by_frequency": [False],
        }
        table = {"tables": [self.table.handle], "storage": "float32"}
        reading = table | {"rows": [6], "widths": [2], "max_norms": ["inf"], "norm_types": ["2"]}
        backward = features | {
            "upstreams": ones(3, 2),
            "divisors": [tf.constant([2.0, 0.0, 1.0])],
            "winners": [tf.zeros([0], tf.int32)],
        }
        step = {
            "slots": [self.slot.handle],
            "rule": "adagrad",
            "settings": tf.constant([0.0, 1.0, 0.0]),
            "step": 0,
            "seed": 0,
            "first_rows": [0],
            "round_sums": [True],
        }
        self.arguments = {
            "lookup": features | reading | {"gradients": ["sparse"], "clip_gradients": [False]},
            "table_grad": backward | {"table_rows": 6, "dtype": tf.float32},
            "weights_grad": backward | reading,
            "update": backward | table | step,
        }

    def call(self, op, **changes):
        return getattr(library.ops(), f"embag_{op}")(**self.arguments[op] | changes)

    def refusal(self, op, error=BAD_DATA, **changes):
        with pytest.raises(error) as raised:
            self.call(op, **changes)
        assert_same_bits(self.table, E)
        assert not self.slot.numpy().any()
        return raised


def test_the_calls_that_the_other_tests_spoil_are_right():
    calls = Calls()
    assert_equal(calls.call("lookup").pooled[0], [E[2], ZERO, E[3]])
    rows, sums = calls.call("table_grad")
    assert_equal(rows, [1, 3])
    assert_equal(sums, [[0.5, 0.5], [1.5, 1.5]])
    assert_equal(calls.call("weights_grad"), [-2, 2, 0])
    calls.call("update")
    assert_equal((E - calls.table)[:, 0], [0, 1, 0, 1, 0, 0])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("bad", [6, -7, 2**32 + 1, 2**63 - 1])
def test_a_bad_id_is_named_with_its_place(op, bad):
    assert_names(Calls().refusal(op, ids=int64(1, 3, bad)), bad, 2, "films")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("splits", "named"),
    [((1, 2, 2, 3), 1), ((0, 2, -77, 3), -77), ((0, 2**40, 2, 3), 2**40), ((0, 2, 2, 77), 77)],
)
def test_a_bad_split_is_named(op, splits, named):
    assert_names(Calls().refusal(op, splits=int64(*splits)), named)


FAULTS = {
    "no splits": {"splits": int64()},
    "scalar splits": {"splits": [tf.constant(0, tf.int64)]},
    "splits that end early": {"splits": int64(0, 1, 2, 2)},
    "a matrix of ids": {"ids": [tf.ones([3, 0], tf.int64)]},
    "scalar ids": {"ids": [tf.constant(1, tf.int64)]},
    "more lists of ids than features": {"ids": int64(1, 3, 3) * 2},
    "too few weights": {"weights": ones(2)},
    "a matrix of weights": {"weights": ones(3, 0)},
    "a table id past the tables": {"table_ids": [1]},
    "a negative table id": {"table_ids": [-1]},
    "an unknown combiner": {"combiners": ["median"]},
    "a table of rank 1": {"tables": ones(12), "rows": [-1], "widths": [-1]},
    "a table of another width": {"tables": ones(6, 1), "rows": [6]},
    "a table with too few rows": {"tables": ones(2, 2), "rows": [6]},
    "a table of another type": {"storage": "float16"},
    "floats as packed bytes": {"storage": "int8", "rows": [6]},
    "packed rows that are too short": {
        "tables": [tf.zeros([6, 3], tf.uint8)],
        "storage": "int4",
        "widths": [2],
    },
    "a norm that is no number": {"max_norms": ["big"]},
    "a negative norm": {"max_norms": ["-1"]},
    "a zero power": {"max_norms": ["1"], "norm_types": ["0"]},
    "too few upstream rows": {"upstreams": ones(2, 2)},
    "an upstream of rank 1": {"upstreams": ones(3)},
    "an upstream of another width": {"upstreams": ones(3, 1), "storage": "float32"},
    "too few divisors": {"divisors": ones(1)},
    "no winners": {"combiners": ["max"], "winners": [tf.zeros([0], tf.int32)]},
    "too few winners": {"combiners": ["max"], "winners": [tf.zeros([3, 1], tf.int32)]},
    "a negative row count": {"table_rows": -1},
    "a row count past the limit": {"table_rows": 2**40},
    "no row count": {"table_rows": tf.zeros([0], tf.int64)},
    "an unknown rule": {"rule": "newton"},
    "too few settings": {"settings": tf.ones([1])},
    "no slots": {"slots": []},
    "no step": {"step": tf.zeros([0], tf.int64)},
}
LISTS = "table_ids weighted feature_names table_names combiners paddings skip_out_of_range"
LISTS += " scale_by_frequency rows widths max_norms norm_types first_rows round_sums"
FAULTS |= {f"no {name}": {name: []} for name in LISTS.split()}


@pytest.mark.parametrize("fault", FAULTS)
def test_arguments_that_do_not_fit_together_are_refused_by_every_op_that_takes_them(fault):
    calls = Calls()
    ops = [op for op in OPS if FAULTS[fault].keys() <= calls.arguments[op].keys()]
    assert ops
    for op in ops:
        calls.refusal(op, **FAULTS[fault])


@pytest.mark.parametrize("op", ["table_grad", "weights_grad", "update"])
@pytest.mark.parametrize("winner", [3, 2**31 - 1, -(2**31)])
def test_a_winner_that_is_no_ids_place_wins_nothing(op, winner):
    calls = Calls()
    result = calls.call(op, combiners=["max"], winners=[tf.fill([3, 2], winner)])
    if op != "update":
        assert not np.any(result.sums if op == "table_grad" else result)
    assert_same_bits(calls.table, E)


@pytest.mark.parametrize(
    "slot",
    [tf.zeros([5, 2]), tf.zeros([6, 1]), tf.zeros([6, 2], tf.float16), tf.zeros([])],
    ids=str,
)
def test_a_slot_that_does_not_fit_its_table_is_refused(slot):
    variable = tf.Variable(slot)
    Calls().refusal("update", slots=[variable.handle])


def test_a_table_given_as_its_own_slot_is_refused_and_does_not_deadlock():
    calls = Calls()
    calls.refusal("update", slots=[calls.table.handle])


@pytest.mark.parametrize("op", ["lookup", "weights_grad", "update"])
def test_a_handle_that_is_no_live_variable_is_an_error(op):
    empty = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[6, 2], shared_name="never_assigned")
    lookup_table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    for handle in (empty, lookup_table.resource_handle):
        Calls().refusal(op, tf.errors.OpError, tables=[handle])
