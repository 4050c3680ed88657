"""Several files, files that differ, and damaged ones."""

import datetime

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import NO_ID

BIG = 2**60 + 1


def write(folder, *tables, **options):
    folder.mkdir(exist_ok=True)
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"part-{number}.parquet", **options)
    return folder


def whole(data, **options):
    [batch] = tf_embag.dataset(data, 100, **options)
    return {
        name: one.to_list() if isinstance(one, tf.RaggedTensor) else one.numpy().tolist()
        for name, one in batch.items()
    }


def test_a_folder_a_pattern_and_a_list_name_the_same_files(tmp_path):
    none = {"a": pa.array([], pa.int64())}
    folder = write(tmp_path / "day [1]", {"a": [0, 1]}, none, {"a": [2]})
    (folder / "_SUCCESS").touch()
    (folder / ".part-0.parquet.crc").write_text("crc")
    files = sorted(folder.glob("part*"))
    patterns = [f"{tmp_path}/day*", f"{tmp_path}/*/*", f"{tmp_path}/**"]
    for data in (folder, tmp_path, files, iter(map(str, files)), *patterns):
        assert whole(data) == {"a": [0, 1, 2]}
    assert whole([files[2], files[0], files[2]]) == {"a": [2, 0, 1, 2]}


def test_the_leftovers_of_an_unfinished_write_are_not_read(tmp_path):
    folder = write(tmp_path / "_data", {"a": [0, 1]})
    write(folder / "_temporary", {"a": [1]})
    for data in (folder, f"{folder}/**/*.parquet", f"{folder}/*"):
        assert whole(data) == {"a": [0, 1]}


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/x", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_whose_folder_keeps_deleted_rows_is_refused_also_in_part(tmp_path, log, kind):
    table = tmp_path / "table"
    (table / log).parent.mkdir(parents=True)
    (table / log).touch()
    day = write(table / "day=1", {"a": [0]})
    for data in (table, day, tmp_path, f"{table}/*/*.parquet"):
        with pytest.raises(ValueError, match=f"table' is a {kind}"):
            whole(data)
    assert whole(list(day.glob("part*"))) == {"a": [0]}


@pytest.mark.parametrize("target", ["absent", "link.parquet", "."])
def test_a_link_that_leads_nowhere_is_named(tmp_path, target):
    (write(tmp_path, {"a": [0]}) / "link.parquet").symlink_to(tmp_path / target)
    for data in (tmp_path, f"{tmp_path}/**/*.parquet", tmp_path / "link.parquet"):
        with pytest.raises(FileNotFoundError, match=r"link.parquet' is a link that leads to no"):
            whole(data)


def test_a_partition_keeps_its_key_whatever_the_other_folders_hold(tmp_path):
    for shop in ("007", "2147483648"):
        write(tmp_path / f"shop={shop}", {"a": [0]})
    assert whole(tmp_path)["shop"] == [7, 2**31]
    write(tmp_path / "shop=a%20b", {"a": [0]})
    with pytest.raises(TypeError, match=r"'shop' is int64 in .*, string in .*inputs or dtypes"):
        whole(tmp_path)
    shop = keras.Input([], dtype="string")
    assert whole(tmp_path, inputs={"shop": shop}) == {"shop": [b"007", b"2147483648", b"a b"]}


def test_the_partitions_that_polars_writes_have_the_type_in_their_files(tmp_path):
    frame = pl.DataFrame({"a": [0, 1], "day": [3, 2**40], "zip": ["007", "008"]})
    frame.write_parquet(tmp_path, partition_by=["zip", "day"])
    assert whole(tmp_path) == {"a": [0, 1], "day": [3, 2**40], "zip": [b"007", b"008"]}


def test_an_index_that_pandas_stored_as_a_range_is_read_beside_other_files(tmp_path):
    for number, users in enumerate(([5, 6, 7], [9, 2, 4])):
        frame = pd.DataFrame({"user": users, "a": 0}).set_index("user")
        frame.to_parquet(tmp_path / f"{number}.parquet")
    assert whole(tmp_path)["user"] == [5, 6, 7, 9, 2, 4]
    shares = [whole(tmp_path, shard=(index, 3), columns=["user"])["user"] for index in range(3)]
    assert shares == [[5, 6], [7, 9], [2, 4]]


def test_the_last_timestamp_of_spark_keeps_its_year(tmp_path):
    last = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)
    write(tmp_path, {"until": [last]}, use_deprecated_int96_timestamps=True, store_schema=False)
    assert whole(tmp_path) == {"until": [last.timestamp()]}


def test_a_flipped_bit_in_a_page_with_a_checksum_is_refused(tmp_path):
    write(tmp_path, {"a": [BIG]}, write_page_checksum=True, compression="none")
    path, stored = tmp_path / "part-0.parquet", BIG.to_bytes(8, "little")
    path.write_bytes(path.read_bytes().replace(stored, (BIG ^ 4).to_bytes(8, "little"), 1))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"part-0.parquet' cannot be.*CRC"):
        whole(tmp_path)


def test_the_folders_of_a_partition_are_a_column(tmp_path):
    frame = pd.DataFrame({"a": [0, 1, 2], "day": [3, 3, 12], "land": ["de", "fr", None]})
    pq.write_to_dataset(pa.table(frame), tmp_path, partition_cols=["day", "land"])
    assert whole(tmp_path) == {"a": [2, 0, 1], "day": [12, 3, 3], "land": [b"", b"de", b"fr"]}
    assert whole(tmp_path, columns=["day"], shuffle=True)["day"].count(3) == 2


def test_files_may_differ_in_types_and_columns(tmp_path):
    first = {
        "user": [BIG],
        "price": [2],
        "items": pa.array([[1]], pa.list_(pa.int32())),
        "tag": pa.array(["a"]).dictionary_encode(),
        "old": [[5]],
    }
    second = {
        "tag": pa.array(["b", None], pa.large_string()),
        "items": pa.array([[BIG], None], pa.large_list(pa.uint64())),
        "price": pa.array([0.5, 1], pa.float32()),
        "user": [7.0, None],
    }
    third = {"user": [None], "price": [3.0], "items": [None], "new": [8], "old": [[]]}
    assert whole(write(tmp_path, first, second, third), dtypes={"user": int, "new": int}) == {
        "user": [BIG, 7, NO_ID, NO_ID],
        "price": [2, 0.5, 1, 3],
        "items": [[1], [BIG], [], []],
        "tag": [b"a", b"b", b"", b""],
        "old": [[5], [], [], []],
        "new": [NO_ID, NO_ID, NO_ID, 8],
    }


def test_integers_beside_a_file_of_floats_are_floats_unless_that_rounds_them(tmp_path):
    write(tmp_path, {"a": [1]}, {"a": [2.0, None]})
    np.testing.assert_equal(whole(tmp_path), {"a": [1, 2, np.nan]})
    write(tmp_path, {"a": [BIG]})
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{BIG}, which float64 cannot"):
        whole(tmp_path)


@pytest.mark.parametrize("other", [["1"], [[1]], pa.array([1], pa.date32())])
def test_files_whose_types_conflict_are_named(tmp_path, other):
    write(tmp_path, {"a": [1]}, {"a": other})
    with pytest.raises(TypeError, match=r"'a' is int64 in '.*part-0.parquet', .* in '.*part-1"):
        tf_embag.dataset(tmp_path, 2)


def test_a_bad_value_is_refused_with_its_file_and_column(tmp_path):
    write(tmp_path, {"a": [1], "y": [1]}, {"a": [1], "y": [None]})
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"part-1.parquet': The label 'y'"):
        list(tf_embag.dataset(tmp_path, 2, label="y"))


def test_missing_and_damaged_files_are_named(tmp_path):
    for nothing in (tmp_path, tmp_path / "absent", f"{tmp_path}/*.parquet"):
        with pytest.raises(FileNotFoundError, match="There is no file at"):
            tf_embag.dataset(nothing, 2)
    write(tmp_path, {"a": [1]}, {"a": range(1000)})
    path = tmp_path / "part-1.parquet"
    good = path.read_bytes()
    path.write_bytes(good[:4] + b"\xff" * 100 + good[104:])
    batches = tf_embag.dataset(tmp_path, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"part-1.parquet' cannot be read"):
        list(batches)
    pq.write_table(pa.table({"a": range(999)}), path)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"part-1.parquet': It has changed"):
        list(batches)
    for damaged in (good[:-20], b"", b"a,b\n1,2\n"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"part-1.parquet' cannot be read as Parquet"):
            tf_embag.dataset(tmp_path, 2)
