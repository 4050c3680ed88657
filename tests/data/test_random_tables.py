"""Random tables, as three libraries write them, give back every row once with its own values."""

import itertools

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import NO_ID
from tf_embag.data import delimited, streaming

WORDS = ["a", "é", "007", "NA", " x ", "a,b", 'say "hi"', "two\nlines", "\t", "x" * 40]
# Each kind's Arrow type, its input's type, what a null becomes, and a random value.
KINDS = {
    "id": (pa.int64(), "int64", NO_ID, lambda random: int(random.integers(-(2**63), 2**63))),
    "small": (pa.int16(), "int32", NO_ID, lambda random: int(random.integers(-9, 99))),
    "count": (pa.int64(), "float32", np.nan, lambda random: int(random.integers(99))),
    "number": (pa.float64(), "float64", np.nan, lambda random: random.normal() * 1e5),
    "flag": (pa.bool_(), "float32", np.nan, lambda random: bool(random.integers(2))),
    "word": (pa.string(), "string", "", lambda random: WORDS[random.integers(len(WORDS))]),
}
WRITERS = {
    ("arrow", "parquet"): lambda t, path, n: pq.write_table(t, path, row_group_size=n),
    ("pandas", "parquet"): lambda t, path, n: as_pandas(t).to_parquet(path, row_group_size=n),
    ("polars", "parquet"): lambda t, path, n: pl.DataFrame(t).write_parquet(path, row_group_size=n),
    ("arrow", "csv"): lambda t, path, _: pyarrow.csv.write_csv(t, path),
    ("pandas", "csv"): lambda t, path, _: as_pandas(t).to_csv(path),
    ("polars", "csv"): lambda t, path, _: pl.DataFrame(t).write_csv(path),
    ("pandas", "csv.gz"): lambda t, path, _: as_pandas(t).to_csv(path),
}


def as_pandas(table):
    """Large ids stay exact. Other integers beside a null become floats, as they usually do."""
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get).set_index("row")


def random_column(random, rows, as_text):
    """Its Arrow array, its input, and the rows that it must give."""
    kind = random.choice(list(KINDS))
    arrow_type, dtype, missing, draw = KINDS[kind]
    nulls = random.choice([0, 0.3, 1], p=[0.3, 0.6, 0.1])

    def expected(value):
        value = missing if value is None else value
        return value.encode() if dtype == "string" else value

    if random.random() < 0.6:
        values = [None if random.random() < nulls else draw(random) for _ in range(rows)]
        array = pa.array(values, arrow_type)
        if kind == "word" and not as_text and random.random() < 0.5:
            array = array.dictionary_encode()
        return array, keras.Input([], dtype=dtype), list(map(expected, values))
    bags = [
        None if random.random() < nulls else [draw(random) for _ in range(random.integers(4))]
        for _ in range(rows)
    ]
    cells = [(bag and "|".join(map(str, bag))) or None for bag in bags]
    array = pa.array(cells, pa.string()) if as_text else pa.array(bags, pa.list_(arrow_type))
    declared = keras.Input([None], dtype=dtype, ragged=True)
    return array, declared, [list(map(expected, bag or [])) for bag in bags]


def with_an_interruption(make, random, folder):
    """An epoch's batches, of which the later ones come from a restored iterator."""
    iterator = iter(make())
    batches = list(itertools.islice(iterator, random.integers(8)))
    saved = tf.train.Checkpoint(iterator=iterator).write(str(folder / "_saved"))
    restored = iter(make())
    tf.train.Checkpoint(iterator=restored).read(saved)
    return batches + list(restored)


SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(32)]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_row_comes_once_with_its_own_values(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(delimited, "LONGEST_ROW_BYTES", 1000)
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 500)
    random = np.random.default_rng(seed)
    way = [*WRITERS, None][seed * 3 % 8]  # None leaves the table in memory
    rows, as_text = int(random.integers(1, 300)), way is not None and way[1] != "parquet"
    made = {f"c{i}": random_column(random, rows, as_text) for i in range(random.integers(1, 6))}
    made["row"] = pa.array(range(rows)), keras.Input([], dtype="int64"), list(range(rows))
    data = pa.table({name: array for name, (array, _, _) in made.items()})
    if way:
        cuts = [0, *sorted(random.integers(0, rows, random.integers(3))), rows]
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            path = str(tmp_path / f"{number}.{way[1]}")
            WRITERS[way](data[start:stop], path, int(random.integers(1, 100)))
        data = tmp_path
    size, shares = int(random.integers(1, 20)), int(random.integers(1, 4))
    options = {
        "inputs": {name: declared for name, (_, declared, _) in made.items()},
        "list_sep": "|" if as_text else None,
        "shuffle": bool(random.integers(3)),
        "buffer_bytes": int(random.choice([2000, 10**6])),
    }
    order = []
    with tf_embag.backend("portable" if seed % 5 == 2 else tf_embag.runtime().backend):
        for index in range(shares):

            def make(shard=(index, shares)):
                return tf_embag.dataset(data, size, shard=shard, **options)

            batches = with_an_interruption(make, random, tmp_path)
            assert all(len(batch["row"]) == size for batch in batches[:-1])
            for batch in batches:
                order += (own := batch["row"].numpy().tolist())
                for name, one in batch.items():
                    given = one.to_list() if hasattr(one, "to_list") else one.numpy().tolist()
                    np.testing.assert_equal(given, [made[name][2][row] for row in own], name)
    in_order = shares == 1 and not options["shuffle"]
    assert (order if in_order else sorted(order)) == list(range(rows))
