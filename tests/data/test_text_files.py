"""CSV and TSV files as people save them give the batches of a clean one, or an error."""

import bz2
import gzip

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_embag
from tf_embag import NO_ID
from tf_embag.data import delimited

CLEAN = "user,age,zip,tags,y\n7,30,007,a|b,1\n,,NA,,0\n"
ROWS = {
    "user": [7, NO_ID],
    "age": [30, np.nan],
    "zip": [b"007", b"NA"],
    "tags": [[b"a", b"b"], []],
    "y": [1, 0],
}
ERRORS = (ValueError, tf.errors.InvalidArgumentError)


def inputs():
    return {
        "user": keras.Input([], dtype="int64"),
        "age": keras.Input([]),
        "zip": keras.Input([], dtype="string"),
        "tags": keras.Input([None], dtype="string", ragged=True),
    }


def save(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def columns(batches):
    rows = {}
    for batch in batches:
        batch = batch[0] | {"y": batch[1]} if isinstance(batch, tuple) else batch
        for name, one in batch.items():
            ragged = isinstance(one, tf.RaggedTensor)
            rows.setdefault(name, []).extend(one.to_list() if ragged else one.numpy().tolist())
    return rows


def read(path, **options):
    return columns(tf_embag.dataset(path, 4, inputs=inputs(), label="y", list_sep="|", **options))


SAME = {
    "clean.csv": (CLEAN, {}),
    "windows.CSV": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "blank lines.csv": ("\n" + CLEAN.replace("\n", "\n\n  \n").rstrip(), {}),
    "quotes.csv": ('"user",age,zip,tags,y\n"7","30","007","a|b","1"\n"","","NA","",0', {}),
    "pandas.csv": (",user,age,zip,tags,y\n0,7.0, 30 ,007,a|b,True\n1,,NaN,NA,,False\n", {}),
    "tabs.tsv": (CLEAN.replace(",", "\t"), {}),
    "semicolons.csv": (CLEAN.replace(",", ";"), {"sep": ";"}),
    "day_0": (CLEAN.partition("\n")[2], {"sep": ",", "names": list(ROWS)}),
    "names and a header.csv": (CLEAN, {"names": list(ROWS)}),
    "rows.csv.gz": (gzip.compress(CLEAN[:25].encode()) + gzip.compress(CLEAN[25:].encode()), {}),
    "rows.csv.bz2": (bz2.compress(CLEAN.encode()), {}),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, name):
    text, options = SAME[name]
    np.testing.assert_equal(read(save(tmp_path / name, text), **options), ROWS)


REFUSED = {
    "semicolons.csv": (CLEAN.replace(",", ";"), "single column.*pass sep"),
    "title.csv": ("Clicks\n" + CLEAN, "no title above it"),
    "padded title.csv": ("Clicks,,,,\n" + CLEAN, "no title above it"),
    "no header.csv": (CLEAN.partition("\n")[2], "pass names"),
    "bad cell.csv": (CLEAN.replace("30", "thirty"), "Column 'age'.*'thirty'"),
    "thousands.csv": (CLEAN.replace("\n7", "\n7.000"), r"Column 'user'.*'7\.000'"),
    "short row.csv": (CLEAN + "8,9\n", "2 cells, but there are 5 columns: '8,9'"),
    "open quote.csv": (CLEAN.replace("a|b", '"a|b'), "quote .* never closed"),
    "open last quote.csv": (CLEAN.replace(",1\n", ',"1\n'), "quote .* never closed"),
    "stray quotes.csv": (
        CLEAN.replace("a|b", '"a|b').replace("NA,", 'NA,27" tv'),
        r"quote .* '\"a\|b,1'.*quotes=False",
    ),
    "quoted word.csv": (CLEAN.replace("a|b", '"a" b'), "closed before the cell ends"),
    "bad label.csv": (CLEAN.replace(",1\n", ",#N/A!\n"), "Column 'y'.*'#N/A!'"),
    "no label.csv": (CLEAN.replace(",1\n", ",\n"), "label 'y' has a null"),
    "latin.csv": (CLEAN.replace("NA", "é").encode("latin-1"), "UTF-?8"),
    "utf-16.csv": (CLEAN.encode("utf-16"), "UTF-8"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-12], "compressed"),
    "empty.csv": ("", "is empty"),
    "rows.txt": (CLEAN, "pass sep"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_file_is_refused_with_its_name_and_the_cause(tmp_path, name):
    text, cause = REFUSED[name]
    with pytest.raises(ERRORS, match=f"(?s){name}.*{cause}"):
        read(save(tmp_path / name, text))


@pytest.mark.parametrize("name", ["semicolons.csv", "title.csv", "padded title.csv"])
def test_a_wrong_header_is_also_refused_when_no_column_is_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"(?s){name}.*pass sep"):
        tf_embag.dataset(save(tmp_path / name, REFUSED[name][0]), 4)


def test_without_inputs_the_types_are_those_that_arrow_infers(tmp_path):
    path = save(tmp_path / "a.csv", "id,zip,share,day,word\n1,007,0.5,1970-01-02,a\n")
    expected = {"id": [1], "zip": [7], "share": [0.5], "day": [86400], "word": [b"a"]}
    assert columns(tf_embag.dataset(path, 4)) == expected
    assert columns(tf_embag.dataset(path, 4, dtypes={"zip": str}))["zip"] == [b"007"]


def test_inferred_hashes_of_64_bits_are_not_rounded(tmp_path):
    path = save(tmp_path / "a.csv", f"id,large\n{2**64 - 1},1e19\n{2**53 + 1},0.5\n")
    assert columns(tf_embag.dataset(path, 4)) == {"id": [-1, 2**53 + 1], "large": [1e19, 0.5]}


@pytest.mark.parametrize("suffix", ["tsv", "tsv.gz"])
def test_without_quotes_every_line_is_a_row_as_it_is_written(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(delimited, "LONGEST_ROW_BYTES", 200)
    queries = [b'"red shoes', b"lamp", b'27"', b'"a" b', b'""'] * 200
    text = b'"query\trow\n' + b"".join(b"%s\t%d\n" % (q, i) for i, q in enumerate(queries))
    path = save(tmp_path / f"a.{suffix}", gzip.compress(text) if "gz" in suffix else text)
    expected = {'"query': queries, "row": list(range(1000))}
    assert columns(tf_embag.dataset(path, 500, quotes=False)) == expected


def test_files_may_order_their_columns_differently_but_must_have_them_all(tmp_path):
    save(tmp_path / "0.csv", "a,b\n")
    save(tmp_path / "1.csv", "a,b\n1,2\n")
    save(tmp_path / "2.tsv", "b\ta\n4\t3\n")
    assert columns(tf_embag.dataset(tmp_path, 4)) == {"a": [1, 3], "b": [2, 4]}
    save(tmp_path / "3.csv", "5,6\n")
    with pytest.raises(ValueError, match=r"3\.csv' has no column 'a'"):
        tf_embag.dataset(tmp_path, 4, columns=["a"])


def test_cells_are_never_split_or_hashed_unasked(tmp_path):
    path = save(tmp_path / "a.csv", CLEAN)
    with pytest.raises(ValueError, match=r"'tags' takes lists.*Pass list_sep"):
        tf_embag.dataset(path, 4, inputs=inputs())
    options = {"inputs": {"ids": keras.Input([1], dtype="int64")}, "join": {"ids": ["tags"]}}
    with pytest.raises(ERRORS, match="'tags' is read as int64"):
        list(tf_embag.dataset(path, 4, **options))
    keys = columns(tf_embag.dataset(path, 4, dtypes={"tags": "string"}, **options))
    assert keys == {"ids": [[int(tf_embag.encode_keys("a|b"))], [NO_ID]]}


@pytest.mark.parametrize("suffix", ["csv", "csv.gz"])
@pytest.mark.parametrize("share_quoted", [0, 0.02, 1])
def test_blocks_are_cut_between_rows_and_not_at_line_ends_within_quotes(
    tmp_path, monkeypatch, suffix, share_quoted
):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(delimited, "LONGEST_ROW_BYTES", 200)
    random = np.random.default_rng(0)
    quoted = ["a\n1,b\n2,c", 'say "hi"\n', "\n\n3,d", ",", '"', 'x""\r\n""y']
    texts = [random.choice(quoted) if random.random() < share_quoted else "w" for _ in range(3000)]
    pd.DataFrame({"row": range(3000), "text": texts}).to_csv(tmp_path / f"a.{suffix}")
    assert columns(tf_embag.dataset(tmp_path, 1000)) == {
        "row": list(range(3000)),
        "text": [text.encode() for text in texts],
    }


def test_a_file_without_line_ends_is_refused(tmp_path):
    with pytest.raises(ERRORS, match="line of more than 1,048,576 bytes"):
        list(tf_embag.dataset(save(tmp_path / "a.csv", "a\n" + "x" * 2**23), 1))


@pytest.mark.parametrize("model_class", [keras.Model, tf_embag.Model])
def test_fitting_shows_its_progress_although_the_length_is_unknown(tmp_path, capsys, model_class):
    path = save(tmp_path / "a.csv", "x,y\n" + "1,0\n" * 10)
    x = keras.Input([1], name="x")
    model = model_class(x, keras.layers.Dense(1)(x))
    model.compile("sgd", "mse")
    batches = tf_embag.dataset(path, 4, inputs=model, label="y", shuffle=True)
    steps = []

    # Not `iterations`, which an older Keras also raises in the step that finds no more data.
    class Count(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            steps.append(batch)

    model.fit(batches, epochs=2, shuffle=False, verbose=1, callbacks=[Count()])
    shown = capsys.readouterr().out
    assert "1/Unknown" in shown and "3/3" in shown and steps == [0, 1, 2] * 2
