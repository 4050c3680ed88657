"""Each kind of column that people have becomes the tensor that the docs promise."""

import datetime
import decimal
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import NO_ID

BIG = 2**60 + 1  # no float64 holds it
NAN = float("nan")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read(data, **options):
    """Each feature's type and rows, read in batches of 2."""
    batches = tf_embag.dataset(data, 2, **options)
    rows = {name: [] for name in batches.element_spec}
    for batch in batches:
        for name, tensor in batch.items():
            assert batches.element_spec[name].is_compatible_with(tensor)
            ragged = isinstance(tensor, tf.RaggedTensor)
            rows[name] += tensor.to_list() if ragged else tensor.numpy().tolist()
    return {name: (batches.element_spec[name].dtype.name, rows[name]) for name in rows}


def decimals(values, scale=0):
    values = [None if value is None else decimal.Decimal(value) for value in values]
    return pa.array(values, pa.decimal128(38, scale))


def vectors(*rows):
    return pd.Series([*rows, None], dtype=object)[:-1]


IDS, BAGS = ("int64", [BIG, 7, NO_ID]), ("int64", [[BIG, 7], [], []])
WORDS, NUMBERS = ("string", ["é".encode(), b"a", b""]), ("float64", [0.5, 2.0, NAN])
DAY = ("float64", [86400.0, -86400.0, NAN])
DAYS = pd.Series(pd.to_datetime(["1970-01-02", "1969-12-31", None]))
HIDING = pa.ListArray.from_arrays([0, 2, 3, 3], [BIG, 7, 9], mask=pa.array([False, True, False]))
HIDING_BYTES = pa.Array.from_buffers(
    pa.string(), 3, [pa.py_buffer(b"\3"), *pa.array(["é", "a", "hidden"]).buffers()[1:]]
)

PANDAS = {
    "nullable": (pd.Series([BIG, 7, None], dtype="Int64"), IDS),
    "arrow-backed": (pd.Series([BIG, 7, None], dtype="int64[pyarrow]"), IDS),
    "objects with NaN": (pd.Series([BIG, 7, NAN], dtype=object), IDS),
    "objects with NA": (pd.Series([np.int64(BIG), np.uint8(7), pd.NA], dtype=object), IDS),
    "narrow": (pd.Series([255, 7, None], dtype="UInt8"), ("int64", [255, 7, NO_ID])),
    "uint64": (pd.Series([2**64 - 2, BIG, None], dtype="UInt64"), ("int64", [-2, BIG, NO_ID])),
    "large hashes": (pd.Series([2**64 - 2, BIG, None], dtype=object), ("int64", [-2, BIG, NO_ID])),
    "categories": (pd.Series([BIG, 7, None], dtype="Int64").astype("category"), IDS),
    "lists": (pd.Series([[BIG, 7], [], None]), BAGS),
    "tuples and NaN": (pd.Series([(BIG, 7), (), NAN]), BAGS),
    "lists of hashes": (pd.Series([[2**64 - 2], [], None]), ("int64", [[-2], [], []])),
    "null in a list": (pd.Series([[BIG, None], [], [7]]), ("int64", [[BIG, NO_ID], [], [7]])),
    "vectors": (vectors(np.array([BIG, 7]), np.array([], int), None), BAGS),
    "an empty float vector": (vectors(np.array([BIG, 7]), np.array([]), None), BAGS),
    "mixed vectors": (
        vectors(np.array([]), np.array([1], np.int32), np.array([2], np.uint64)),
        ("int64", [[], [1], [2]]),
    ),
    "nested lists": (pd.Series([[[1], None], None, [[2]]]), ("int64", [[[1], []], [], [[2]]])),
    "only nulls": (pd.Series([None] * 3), ("int64", [NO_ID] * 3)),
    "only empty lists": (pd.Series([[], None, []]), ("int64", [[], [], []])),
    "strings": (pd.Series(["é", "a", None]), WORDS),
    "string categories": (pd.Series(["é", "a", None], dtype="category"), WORDS),
    "lists of strings": (pd.Series([["a", None], [], None]), ("string", [[b"a", b""], [], []])),
    "floats": (pd.Series([0.5, 2, None]), NUMBERS),
    "nullable floats": (pd.Series([0.5, 2, None], dtype="Float64"), NUMBERS),
    "whole floats": (pd.Series([1.0, 2.0, 3.0]), ("float64", [1, 2, 3])),
    "float32": (pd.Series([1, 2, None], dtype="float32"), ("float32", [1, 2, NAN])),
    "weights": (pd.Series([[0.5, None], [], None]), ("float64", [[0.5, NAN], [], []])),
    "booleans": (pd.Series([True, False, True]), ("bool", [True, False, True])),
    "nanoseconds": (DAYS.astype("datetime64[ns]"), DAY),
    "milliseconds": (DAYS.astype("datetime64[ms]"), DAY),
    "a time zone": (DAYS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), DAY),
    "durations": (pd.Series(pd.to_timedelta(["0.5s", "2s", None])), NUMBERS),
}
ARROW = {
    "dictionary": (pa.array([BIG, 7, None]).dictionary_encode(), IDS),
    "chunks": (pa.chunked_array([[BIG], [], [7, None]], pa.int64()), IDS),
    "whole decimals": (decimals([BIG, 7, None]), IDS),
    "unsigned decimals": (decimals([2**64 - 2, BIG, None]), ("int64", [-2, BIG, NO_ID])),
    "prices": (decimals(["0.50", "2.00", None], 2), NUMBERS),
    "whole prices": (decimals(["1.00", "2.00", None], 2), ("float64", [1, 2, NAN])),
    "large lists": (pa.array([[BIG, 7], [], None], pa.large_list(pa.int64())), BAGS),
    "sliced lists": (pa.array([[1], [BIG, 7], [], None, [2]])[1:4], BAGS),
    "a null that hides values": (HIDING, BAGS),
    "fixed-size lists": (
        pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.int8(), 2)),
        ("int64", [[1, 2], [3, NO_ID], [5, 6]]),
    ),
    "lists of a dictionary": (
        pa.ListArray.from_arrays([0, 2, 2, 3], pa.array(["a", None, "a"]).dictionary_encode()),
        ("string", [[b"a", b""], [], [b"a"]]),
    ),
    "bytes": (
        pa.array([b"\xff\0", b"ab", None], pa.binary(2)),
        ("string", [b"\xff\0", b"ab", b""]),
    ),
    "dates": (pa.array([datetime.date(1970, 1, 2), datetime.date(1969, 12, 31), None]), DAY),
    "times": (pa.array([500, 2000, None], pa.time32("ms")), NUMBERS),
}
OTHERS = {
    "a list": ([BIG, 7, None], IDS),
    "a masked array": (np.ma.array([BIG, 7, 1], mask=[0, 0, 1]), IDS),
    "NumPy strings": (np.array(["é", "a", ""]), WORDS),
    "a matrix": (np.arange(6).reshape(2, 3).T, ("int64", [[0, 3], [1, 4], [2, 5]])),
    "a matrix of no columns": (np.zeros((3, 0), int), ("int64", [[], [], []])),
    "images": (np.ones((3, 1, 2), np.float32), ("float32", [[[1, 1]]] * 3)),
    "a tensor": (tf.constant(["é", "a", ""]), WORDS),
    "a ragged tensor": (tf.ragged.constant([[BIG, 7], [], []], tf.int64), BAGS),
    "a null fixed-size list": (pa.array([[BIG, 7], None, None], pa.list_(pa.int64(), 2)), BAGS),
    "list views": (pa.array([[BIG, 7], [], None], pa.list_view(pa.int64())), BAGS),
    "a null that hides bytes": (HIDING_BYTES, WORDS),
    "string views": (pa.array(["é", "a", None], pa.string_view()), WORDS),
}


def assert_reads(data, cases):
    expected = {name: rows for name, (_, rows) in cases.items()}
    ids = {name: kind for name, (kind, rows) in expected.items() if rows[-1] == NO_ID}
    np.testing.assert_equal(read(data, dtypes=ids), expected)


def columns_of(cases):
    return {name: column for name, (column, _) in cases.items()}


def test_the_columns_of_a_dataframe():
    assert_reads(pd.DataFrame(columns_of(PANDAS)), PANDAS)


def test_the_columns_of_an_arrow_table():
    assert_reads(pa.table(columns_of(ARROW)), ARROW)


def test_the_columns_of_a_dict(backend):
    assert_reads(columns_of(OTHERS), OTHERS)


@pytest.mark.slow
def test_the_columns_of_a_parquet_file(tmp_path):
    unwritable = ("large hashes", "lists of hashes", "objects with NA")
    unwritable += ("an empty float vector", "mixed vectors")
    cases = {name: case for name, case in PANDAS.items() if name not in unwritable}
    table = pa.Table.from_pandas(pd.DataFrame(columns_of(cases)))
    for name, column in columns_of(ARROW).items():
        if name != "a null that hides values":
            table, cases[name] = table.append_column(name, column), ARROW[name]
    pq.write_table(table, tmp_path / "rows", row_group_size=2)
    assert_reads(tmp_path / "rows", cases)


@pytest.mark.slow
def test_empty_data_gives_no_batches_and_keeps_its_types(tmp_path):
    table = pa.table(columns_of(ARROW)).select(["large lists", "bytes", "prices"])
    pq.write_table(table.slice(0, 0), tmp_path / "rows")
    for empty in (table.slice(0, 0), tmp_path / "rows"):
        batches = tf_embag.dataset(empty, 2, shuffle=True)
        assert len(batches) == 0 and not list(batches)
        assert batches.element_spec == tf_embag.dataset(table, 2).element_spec
    assert not list(tf_embag.dataset({"a": [], "b": np.zeros((0, 2))}, 2, join={"ids": ["a"]}))


@pytest.mark.parametrize("stored", [False, True], ids=["DataFrame", "Parquet"])
def test_floats_stay_floats_whatever_their_values_unless_ids_are_asked_for(tmp_path, stored):
    data = pd.DataFrame({"user": [2**53 - 1, 7, None], "age": [3, None, 5]})
    data["items"] = vectors(np.array([1, NAN]), np.array([]), np.array([2.0]))
    if stored:
        data.to_parquet(data := tmp_path / "rows", row_group_size=2)
    np.testing.assert_equal(
        read(data, dtypes={"user": "int64", "items": np.int64}),
        {
            "user": ("int64", [2**53 - 1, 7, NO_ID]),
            "age": ("float64", [3, NAN, 5]),
            "items": ("int64", [[1, NO_ID], [], [2]]),
        },
    )


@pytest.mark.parametrize("stored", [False, True], ids=["Arrow", "Parquet"])
def test_the_fields_of_structs_are_columns_also_within_lists(tmp_path, stored):
    data = pa.table(
        {
            "history": [[{"item": 3, "seen": {"at": 0.5}}, None], None, [{"item": 4}]],
            "user": [{"name": "a", "tags": [1]}, None, {"name": None, "tags": [2, 3]}],
        }
    )
    if stored:
        pq.write_table(data, data := tmp_path / "rows", row_group_size=2)
    expected = {
        "history.item": ("int64", [[3, NO_ID], [], [4]]),
        "history.seen.at": ("float64", [[0.5, NAN], [], [NAN]]),
        "user.name": ("string", [b"a", b"", b""]),
        "user.tags": ("int64", [[1], [], [2, 3]]),
    }
    np.testing.assert_equal(read(data), expected)
    assert read(data, columns=["user.tags"]) == {"user.tags": expected["user.tags"]}


def test_the_columns_of_a_polars_frame_and_of_its_file(tmp_path):
    words = ["é", "a", None]
    frame = pl.DataFrame(
        {
            "text": words,
            "category": pl.Series(words, dtype=pl.Categorical),
            "enum": pl.Series(words, dtype=pl.Enum(["a", "é"])),
            "categories": pl.Series([words, None, []], dtype=pl.List(pl.Categorical)),
        }
    )
    frame.write_parquet(tmp_path / "rows")
    expected = dict.fromkeys(frame.columns, WORDS) | {"categories": ("string", [WORDS[1], [], []])}
    assert read(frame) == read(tmp_path / "rows") == expected


def test_dtypes_say_what_a_null_becomes():
    data = {"count": [3, None], "flag": [True, None], "share": [True, None]}
    np.testing.assert_equal(
        read(data, dtypes={"count": "float32", "flag": "int64", "share": "float16"}),
        {
            "count": ("float32", [3, NAN]),
            "flag": ("int64", [1, NO_ID]),
            "share": ("float16", [1, NAN]),
        },
    )


@pytest.mark.parametrize("users", [[5, 9, 6], [5, 6, 7]], ids=["uneven", "stored as a range"])
def test_a_named_index_is_a_column_and_any_other_is_left_out(tmp_path, users):
    frame = pd.DataFrame({"user": users, "item": [1, 2, 3]}, index=[8, 2, 4])
    for form in (frame, frame.set_index("user"), frame.set_index("user", drop=False)):
        form.to_parquet(tmp_path / "rows", row_group_size=2)
        for data in (form, pa.Table.from_pandas(form), tmp_path / "rows"):
            assert read(data) == {"user": ("int64", users), "item": ("int64", [1, 2, 3])}


def test_columns_that_are_not_asked_for_may_hold_anything():
    frame = pd.DataFrame({0: [1], "mixed": [object()], "record": [{"a": 1}]})
    assert read(frame, columns=[0]) == {"0": ("int64", [1])}


def test_columns_and_types_may_be_named_as_in_pandas():
    frame = pd.DataFrame([[1.0, 2, 3]])
    [(features, label)] = tf_embag.dataset(frame, 1, label=np.int64(2), dtypes={0: int, 1: float})
    assert [features["0"].dtype, features["1"].dtype, label.numpy()] == [tf.int64, tf.float64, [3]]


def test_grouped_integers_with_a_null_stay_exact():
    events = pd.DataFrame({"user": [1, 1, 2], "item": pd.array([BIG, None, 3], "Int64")})
    bags = events.groupby("user")["item"].unique()
    assert read({"items": bags}) == {"items": ("int64", [[BIG, NO_ID], [3]])}


def test_strings_of_every_length_stay_whole(backend):
    words = [bytes(range(length)) for length in range(40)]
    assert read({"word": words}) == {"word": ("string", words)}


def test_a_sparse_column_is_read_as_its_values():
    frame = pd.DataFrame({"count": pd.arrays.SparseArray([0, 4, 0])})
    assert read(frame) == {"count": ("int64", [0, 4, 0])}


def test_changing_the_data_later_does_not_change_the_batches():
    ids = np.arange(64)
    batches = tf_embag.dataset({"ids": ids}, 64)
    ids[:] = 0
    assert next(iter(batches))["ids"].numpy().tolist() == list(range(64))


TWO = {"user": [1], "item": [2]}
WRONG = [
    ({"a": [float(BIG)]}, {"dtypes": {"a": int}}, "the id 1152921504606846976 as a float64"),
    ({"age": [30, None]}, {}, "'age' has a null, which may be.*inputs=model.*dtypes="),
    (pa.table(pd.DataFrame(TWO, pd.RangeIndex(1, name="i")))[:0], {}, "index 'i' is lost"),
    ({"a": np.float32([2**24])}, {"dtypes": {"a": "int64"}}, "exact only below 16777216"),
    ({"a": [0.5], "b": [1]}, {"join": {"ids": ["a", "b"]}}, "'a' is read as int64, but holds 0.5"),
    ({"a": [np.inf]}, {"dtypes": {"a": "int64"}}, "holds inf, which is not a whole"),
    ({"a": decimals([2**70])}, {}, "'a' holds a decimal that is no 64-bit integer"),
    ({"a": [2**70]}, {}, "'a' cannot be read as one type"),
    ({"a": [1, "b"]}, {}, "'a' cannot be read as one type"),
    ({"a": [[1], 2]}, {}, "'a' cannot be read as one type"),
    ({"a": [BIG, 0.5]}, {}, "'a' cannot be read as one type"),
    ({"a": [{"b": 1}]}, {"columns": ["a"]}, "'a' holds structs.*'a.b'"),
    ({"a": [{"b": 1}], "a.b": [2]}, {}, "several columns named.*'a.b'"),
    ({"a": pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8()))}, {}, "'a' holds map"),
    ({"a": [True, None]}, {}, "'a' has a null, for which bool has no value"),
    ({"a": [1, 2], "y": [1.0, NAN]}, {"label": "y"}, "label 'y' has a null"),
    ({"a": [1, 2], "y": [1, None]}, {"label": "y"}, "label 'y' has a null"),
    ({"a": ["1"]}, {"dtypes": {"a": "int64"}}, "'a' holds strings"),
    ({"a": [[[1]]]}, {"join": {"ids": ["a"]}}, "'a' holds nested lists"),
    ({"a": [1], "b": [1, 2]}, {}, "'a' has 1, 'b' has 2"),
    ({"a": "abc"}, {}, "'a' must be a list or an array"),
    ({"a": 3}, {}, "'a' must be a list or an array"),
    ({}, {}, "No column is left"),
    ([], {}, "empty list"),
    ([{"a": 1}], {}, "data must be a pandas DataFrame"),
    (pd.Series([1]), {}, "got a Series"),
    (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, r"several columns named \['a'\]"),
    (TWO, {"label": "itme"}, "label names 'itme'.*Did you mean 'item'"),
    (TWO, {"label": ["user", "item"]}, "No column is left"),
    (TWO, {"columns": ["z"]}, r"columns names 'z'.*\['user', 'item'\]"),
    (TWO, {"join": ["user"]}, "join must be a dict"),
    (TWO, {"join": {"ids": "user"}}, "must be a list of column names"),
    (TWO, {"join": {"ids": {"user", "item"}}}, "must be a list of column names"),
    (TWO, {"join": {"ids": []}}, "is empty"),
    (TWO, {"join": {"user": ["item"]}}, "has the name of a column"),
    (TWO, {"dtypes": {"user": "int8"}}, "must be one of 'int64'"),
    (TWO, {"columns": ["item"], "dtypes": {"user": "int64"}}, "'user', which is not read"),
    (TWO, {"sample_weight": "item"}, "needs a label too"),
    (TWO, {"label": "item", "sample_weight": [1.0]}, "sample_weight must name a column"),
    (TWO | {"w": [NAN]}, {"label": "item", "sample_weight": "w"}, "sample weight 'w' has a null"),
    (TWO, {"shard": (2, 2)}, "shard's index must be from 0 to 1"),
    (TWO, {"shard": 2}, r"shard must be \(index, count\)"),
    (TWO, {"sep": ";"}, "describe text files"),
    (TWO, {"list_sep": " "}, "Pass inputs too"),
    (TWO, {"batch_size": 0}, "batch_size must be from 1"),
    (TWO, {"seed": 0.5}, "seed must be an integer"),
]


@pytest.mark.parametrize(("data", "options", "message"), WRONG, ids=[case[2] for case in WRONG])
def test_bad_input_is_refused_at_once_by_name(data, options, message):
    with warnings.catch_warnings(), pytest.raises((TypeError, ValueError), match=message):
        warnings.simplefilter("ignore")
        tf_embag.dataset(data, **{"batch_size": 2} | options)


@pytest.mark.slow
def test_the_package_imports_without_pyarrow_and_says_how_to_get_it():
    code = "import sys; sys.modules['pyarrow'] = None; import tf_embag; tf_embag.dataset({}, 1)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: tf_embag.dataset needs pyarrow" in done.stderr
