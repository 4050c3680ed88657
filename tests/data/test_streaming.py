"""Shuffles, shares and saved iterators, and what they cost."""

import gc
import itertools
import subprocess
import sys
import time
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tf_embag
from tf_embag.data import delimited, parquet, streaming


def order_of(batches):
    return [row for batch in batches for row in batch["row"].numpy().tolist()]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 600)
    monkeypatch.setattr(delimited, "LONGEST_ROW_BYTES", 100)
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 4000)


@pytest.fixture(params=["parquet", "csv"])
def rows_file(request, tmp_path, small_blocks):
    """The rows 0 to 3,999, in about 40 pieces."""
    frame, path = pd.DataFrame({"row": range(4000), "a": 0}), tmp_path / f"rows.{request.param}"
    if request.param == "csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path, row_group_size=100)
    return path


@pytest.fixture
def pieces_read(monkeypatch):
    read = []

    def noting(piece, *arguments, read_piece=streaming.read_piece):
        read.append(piece.number)
        return read_piece(piece, *arguments)

    monkeypatch.setattr(streaming, "read_piece", noting)
    return read


def test_a_sorted_file_that_fits_in_the_buffer_is_shuffled_completely(tmp_path):
    frame = pd.DataFrame({"row": range(400_000), "y": np.repeat([0, 1], 200_000)})
    frame.to_parquet(tmp_path / "rows")
    batches = tf_embag.dataset(tmp_path / "rows", 10_000, label="y", shuffle=True)
    means = [labels.numpy().mean() for _, labels in batches]
    np.testing.assert_allclose(means, [0.5] * 40, atol=0.025)


def test_each_buffer_of_a_larger_file_is_drawn_from_all_over_it(rows_file):
    order = order_of(tf_embag.dataset(rows_file, 100, shuffle=True, buffer_rows=800))
    assert sorted(order) == list(range(4000))
    for buffer in np.reshape(order, [5, 800])[:-1]:
        assert np.bincount(buffer // 1000, minlength=4).min() >= 80


def test_an_epoch_reads_each_piece_once_and_a_file_that_fits_is_read_once(rows_file, pieces_read):
    large = tf_embag.dataset(rows_file, 100, shuffle=True, buffer_bytes=20_000)
    assert order_of(large) != order_of(large)
    pieces = max(pieces_read) + 1
    assert sorted(pieces_read) == sorted([*range(pieces)] * 2)
    pieces_read.clear()
    small = tf_embag.dataset(rows_file, 100, shuffle=True, buffer_bytes=2**50)
    assert order_of(small) != order_of(small) and len(pieces_read) == pieces


@pytest.mark.parametrize("shuffle", [False, True])
def test_shares_hold_every_row_once_and_each_reads_only_its_own(rows_file, pieces_read, shuffle):
    shares = [
        order_of(tf_embag.dataset(rows_file, 100, shuffle=shuffle, shard=(index, 3)))
        for index in range(3)
    ]
    assert sorted(itertools.chain(*shares)) == list(range(4000))
    assert len(pieces_read) <= max(pieces_read) + 1 + 2
    for share in shares:
        assert abs(len(share) - 4000 / 3) < (1 if rows_file.suffix == ".parquet" else 60)
        assert abs(np.mean(share) - 2000) < 400


def test_workers_that_divide_an_unseeded_dataset_themselves_miss_no_row():
    tf.random.set_seed(None)
    workers = [tf_embag.dataset({"row": range(64)}, 4, shuffle=True).shard(2, i) for i in range(2)]
    for _ in range(2):
        assert sorted(order_of(workers[0]) + order_of(workers[1])) == list(range(64))
    tf.random.set_seed(0)


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True}, {"shuffle": True, "buffer_bytes": 30_000}],
    ids=["in order", "one buffer", "many buffers"],
)
def test_a_restored_iterator_goes_on_where_it_was(rows_file, tmp_path, options):
    batches = tf_embag.dataset(rows_file, 30, **options)
    order_of(batches)  # so that it is a later epoch that is saved
    iterator = iter(batches)
    first = order_of(itertools.islice(iterator, 70))
    saved = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "_saved"))
    rest = order_of(iterator)
    restored = iter(tf_embag.dataset(rows_file, 30, **options))
    tf.train.Checkpoint(iterator=restored).read(saved)
    assert order_of(restored) == rest and sorted(first + rest) == list(range(4000))


def test_an_iterator_is_not_restored_over_other_rows(rows_file, tmp_path):
    iterator, other = (iter(tf_embag.dataset(rows_file, 30, shard=(i, 2))) for i in range(2))
    next(iterator)
    saved = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "_saved"))
    tf.train.Checkpoint(iterator=other).read(saved)
    with pytest.raises(tf.errors.InvalidArgumentError, match="restored from one over other files"):
        list(other)


def test_two_iterators_do_not_disturb_each_other(rows_file):
    batches = tf_embag.dataset(rows_file, 100)
    pairs = zip(batches, itertools.islice(batches, 1, None), strict=False)
    assert [(int(a["row"][0]), int(b["row"][0])) for a, b in pairs] == [
        (row, row + 100) for row in range(0, 3900, 100)
    ]


@pytest.mark.parametrize("buffer_bytes", [20_000, 10**6], ids=["many buffers", "one buffer"])
def test_buffers_go_with_their_iterator_and_dataset(rows_file, monkeypatch, buffer_bytes):
    buffers = []

    def noting(self, finish=streaming._Buffer.finish):
        records = finish(self)
        buffers.append(weakref.ref(records.data.base))
        return records

    monkeypatch.setattr(streaming._Buffer, "finish", noting)
    batches = tf_embag.dataset(rows_file, 10, shuffle=True, buffer_bytes=buffer_bytes)
    iterator = iter(batches)
    next(iterator)
    if buffer_bytes == 10**6:
        del batches
    assert any(buffer() is not None for buffer in buffers)
    del iterator
    gc.collect()
    tf.numpy_function(time.time, [], tf.float64)  # TensorFlow lets go of arrays at its next one
    assert all(buffer() is None for buffer in buffers)


@pytest.mark.slow
def test_footers_are_parsed_a_bounded_number_of_times(tmp_path, monkeypatch):
    for number in range(40):
        pq.write_table(pa.table({"row": range(100)}), tmp_path / str(number), row_group_size=1)
    parsed = []
    monkeypatch.setattr("tf_embag.data.file_set._KEPT_FOOTER_BYTES", 0)
    monkeypatch.setattr(
        parquet.pq, "read_metadata", lambda at, read=pq.read_metadata: parsed.append(at) or read(at)
    )
    assert len(order_of(tf_embag.dataset(tmp_path, 1000, shuffle=True))) == 4000
    assert 0 < len(parsed) <= 16 * 40


PEAK = """
import sys
sys.path.insert(0, sys.argv[1])
import tf_embag
from memory import MEGABYTE, extra_memory
for path in sys.argv[2:]:
    batches = tf_embag.dataset(path, 64, shuffle=True, buffer_bytes=50 * MEGABYTE)
    print(extra_memory(lambda: batches.reduce(0, lambda count, _: count + 1)) // MEGABYTE)
"""


@pytest.mark.slow
def test_memory_stays_within_the_budget_whatever_the_first_rows_suggest(tmp_path, pytestconfig):
    ids = np.random.default_rng(0).integers(0, 2**62, 2**22)  # 32 MB that do not compress
    bags = pa.table({"a": pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, 512), ids)})
    with pq.ParquetWriter(tmp_path / "empty lists first", bags.schema) as writer:
        writer.write_table(pa.table({"a": [[]] * 10_000}, bags.schema))
        writer.write_table(pa.concat_tables([bags] * 20))
    codes = np.repeat([0, 1], 20_000)  # 1 GB in all
    strings = pa.table({"a": pa.DictionaryArray.from_arrays(codes, ["", "x" * 50_000])})
    pq.write_table(strings, tmp_path / "repeated strings", store_schema=False)
    with pa.output_stream(tmp_path / "long.csv.zst") as text:
        for part in [b"a\n", *[(b"x" * 999 + b"\n") * 10_000] * 70]:
            text.write(part)
    paths = list(tmp_path.iterdir())
    command = [sys.executable, "-c", PEAK, pytestconfig.rootpath / "tests", *paths]
    peaks = dict(zip(paths, map(int, subprocess.check_output(command).split()), strict=True))
    for path in paths:
        path.unlink()
    assert max(peaks.values()) < 50 + 250, peaks
