import bz2
import gzip
import lzma

import numpy as np
import pandas
import pytest

import tf_embag
from tf_embag.text import load_vectors

LINES = "the 0.5 -1 2e-3\n2024 1 2 3\ncafé 4 5 6\n"
TOKENS = ["the", "2024", "café"]
TABLE = np.array([[0.5, -1, 2e-3], [1, 2, 3], [4, 5, 6]], np.float32)
PACKINGS = {"": bytes, ".gz": gzip.compress, ".BZ2": bz2.compress, ".xz": lzma.compress}


def binary(tokens=TOKENS, table=TABLE, end=b"\n"):
    """The layout that word2vec.c writes with `-binary 1`. Some writers leave the newline out."""
    rows = (
        token.encode(errors="surrogateescape") + b" " + row.astype("<f4").tobytes() + end
        for token, row in zip(tokens, table, strict=True)
    )
    return b"%d %d\n" % table.shape + b"".join(rows)


@pytest.fixture
def load(tmp_path):
    def load(content, suffix="", verbose=False, **options):
        path = tmp_path / f"vectors{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_vectors(path, verbose=verbose, **options)

    return load


@pytest.mark.parametrize("suffix", PACKINGS)
@pytest.mark.parametrize(
    "text",
    [
        pytest.param(LINES, id="glove"),
        pytest.param("3 3\n" + LINES, id="word2vec"),
        pytest.param("3 3\n" + LINES.replace("\n", " \n"), id="fasttext"),
        pytest.param("\ufeff3 3\r\n" + LINES.replace("\n", "\r\n"), id="windows"),
        pytest.param(LINES.replace("\n", "\r"), id="carriage returns"),
        pytest.param("\n" + LINES.replace(" ", "\t").replace("\n", "\n\n"), id="tabs and blanks"),
        pytest.param(LINES.rstrip(), id="no last newline"),
    ],
)
def test_every_layout_gives_the_same_vectors(load, text, suffix):
    tokens, table = load(PACKINGS[suffix](text.encode()), suffix)
    assert tokens == TOKENS
    assert table.dtype == np.float32
    np.testing.assert_array_equal(table, TABLE)


@pytest.mark.parametrize("suffix", PACKINGS)
@pytest.mark.parametrize("end", [b"\n", b""])
def test_binary_word2vec_gives_the_same_vectors(load, end, suffix):
    tokens, table = load(PACKINGS[suffix](binary(end=end)), suffix)
    assert (tokens, table.tolist()) == (TOKENS, TABLE.tolist())


def test_a_binary_file_is_read_across_blocks(load):
    expected = np.random.default_rng(0).normal(size=(2500, 300)).astype(np.float32)
    names = [f"w{number}" for number in range(len(expected))]
    tokens, table = load(binary(names, expected))
    assert tokens == names
    np.testing.assert_array_equal(table, expected)


def test_binary_floats_that_look_like_text_need_the_flag(load):
    assert load(b"1 1\nthe 1234", binary=True)[1].tobytes() == b"1234"
    assert load(b"1 1\nthe 1234")[1].tolist() == [[1234]]


def test_a_narrow_binary_file_is_detected_although_its_first_value_is_printable(load):
    table = np.frombuffer(b"abc?\0\0\0?\0\0\x80?", "<f4").reshape(3, 1)
    assert load(binary(table=table))[1].tolist() == table.tolist()


def test_a_binary_token_may_begin_with_a_byte_order_mark(load):
    tokens = ["the", "\ufeffthe", "café"]
    assert load(binary(tokens))[0] == tokens


def test_with_a_header_a_token_may_end_in_a_number(load):
    tokens, table = load("3 2\nroute 66 0.5 1\nweb 2.0 2 3\nthe 4 5\n")
    assert (tokens, table.tolist()) == (["route 66", "web 2.0", "the"], [[0.5, 1], [2, 3], [4, 5]])


@pytest.mark.parametrize("content", ["7 0.5 1\n12 2 3\n", "2 2\n7 0 1\n12 2 3\n"])
def test_item_numbers_are_tokens(load, content):
    assert load(content)[0] == ["7", "12"]


@pytest.mark.parametrize(
    "content",
    [b"3 3\n" + LINES.encode().replace(b"2024", b"caf\xc3"), binary(["the", "caf\udcc3", "café"])],
    ids=["text", "binary"],
)
def test_a_token_cut_in_mid_character_can_be_skipped(load, content):
    with pytest.raises(ValueError, match=r'(line 3|vector 2): not utf-8.*undecodable="skip"'):
        load(content)
    tokens, table = load(content, undecodable="skip")
    assert (tokens, table.tolist()) == (["the", "café"], TABLE[::2].tolist())


def test_tokens_may_hold_any_white_space_or_quotes(load):
    tokens = ['"', ". . .", "at name@domain.com", "\xa0", "\x85", "a\u2028b", "#", "nan"]
    assert load("".join(f"{token} 1 2\n" for token in tokens))[0] == tokens


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + "short 1 2\n", "line 4: expected a token and 3 numbers, as line 1"),
        (LINES + "long 1 2 3 4\n", "line 4: expected a token and 3 numbers"),
        (LINES + "\n1 2 3\n", "line 5: expected a token and 3 numbers"),
        (LINES + "comma 1 2,5 3\n", "line 4: '2,5' is not a number"),
        (LINES + "x 1 nan 3\n", "line 4: 'nan' is not a finite"),
        (LINES + "x 1 1e39 3\n", "line 4: '1e39' is not a finite"),
        (LINES + "the 1 2 3\n", "line 4: 'the' is a duplicate of line 1"),
        ("My vectors\n" + LINES, "line 1: 'vectors' is not a number"),
        ("a,1,2\nb,3,4\n", "line 1: expected a token and its numbers"),
        ("3 4\n" + LINES, "line 2: expected a token and 4 numbers"),
        ("2 3\n" + LINES, "line 4: the header promises only 2"),
        ("4 3\n" + LINES, "line 1: the header promises 4 vectors, but the file ends after 3"),
        (LINES.encode("latin-1"), "line 3: not utf-8"),
        ("2 2\na \u22121 2.5\nb \u22123 4.5\n", "line 2: '\u22121' is not a number"),
        ("2 3\né 1 2\nü 3 4\n", "line 2: expected a token and 3 numbers"),
        ("2 2\né 1,5 2\nü 3 4\n", "line 2: '1,5' is not a number"),
        ("3 2\n" + LINES, "line 2: expected a token and 2 numbers"),
        ("2 2\na 1 2 3\nb 4 5 6\n", "line 2: every line has more numbers than the header"),
        ("2 2\na 1 2\nb 0.25 5 6\n", "line 3: expected a token and 2 numbers"),
        ("0.5 1 2\n-0.25 3 4\n", "line 1: there is no column of tokens"),
        ("0.0 1 2\n0.0 3 4\n", "line 1: there is no column of tokens"),
        ("1 2 3\n4 5 6\n", "line 1: there is no column of tokens"),
        (binary()[:-3], "vector 3: expected a token and 3 binary floats"),
        (binary().replace(b"3 3", b"3 2"), "vector 2: expected a token and 2 binary floats"),
        (binary().replace(b"3 3", b"4 3"), "promises 4 vectors, but the file ends after 3"),
        (binary(table=TABLE * np.inf), "vector 1: the vector of 'the' is not finite"),
        (binary(["a", "b", "a"]), "vector 3: 'a' is a duplicate of vector 1.*duplicates="),
        (b"PK\3\4\x14\0", "zip archive"),
        (np.int32([793712314, 12]).tobytes(), r"fastText model.*\.vec"),
        (bz2.compress(LINES.encode()), r"must end in \.gz, \.bz2"),
        (lzma.compress(LINES.encode()), r"must end in \.gz, \.bz2"),
        (gzip.compress(LINES.encode(), mtime=0), r"must end in \.gz, \.bz2"),
        ("cat 0 1\ndog 1 0\n", "line 1: 'cat 0 1' may be a vector, or the names"),
        ("word x y z\n" + LINES, "line 1: 'x' is not a number.*heading"),
        (" word 0 1\n0 cat 0.5 1.0\n", "line 1: .*index=False"),
        ("\n", "holds no vectors"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_line_is_named(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


@pytest.mark.parametrize("suffix", [".gz", ".BZ2", ".xz"])
def test_a_damaged_or_misnamed_compressed_file_is_named(load, suffix):
    for content in (PACKINGS[suffix](LINES.encode())[:-9], LINES):
        with pytest.raises(ValueError, match=rf"line \d: the file is damaged.*{suffix.lower()}"):
            load(content, suffix)


@pytest.mark.parametrize("sep", [" ", "\t"])
@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("index_name", ["word", None, 0])
def test_a_table_that_pandas_wrote_gives_its_vectors(load, index_name, width, sep):
    tokens = ["new york", '"', "café"]
    frame = pandas.DataFrame(TABLE[:, :width], pandas.Index(tokens, name=index_name))
    if index_name == 0:  # as read_csv(header=None, index_col=0) numbers them
        frame.columns += 1
    found, table = load(frame.to_csv(sep=sep))
    assert (found, table.tolist()) == (tokens, TABLE[:, :width].tolist())


def test_options_limit_skip_and_decode(load):
    tokens, table = load("9 3\n" + LINES + "bad line", max_tokens=2)
    assert (tokens, table.tolist()) == (TOKENS[:2], TABLE[:2].tolist())
    tokens, table = load("4 3\n" + LINES + "the 7 8 9\n", duplicates="first")
    assert (tokens, table.tolist()) == (TOKENS, TABLE.tolist())
    assert load(LINES.encode("utf-16"), encoding="utf-16")[0] == TOKENS


@pytest.mark.parametrize("max_tokens", [None, 1])
def test_the_progress_bar_reaches_its_end(load, capsys, max_tokens):
    load(LINES, verbose=True, max_tokens=max_tokens)
    size = len(LINES.encode())
    assert f"{size}/{size}" in capsys.readouterr().out


def test_vectors_feed_a_tokenizer_and_a_bag(load):
    tokens, table = load(LINES)
    tokenizer = tf_embag.layers.Tokenizer(tokens)
    bag = tf_embag.layers.EmbeddingBag.from_pretrained(table)
    assert tokenizer.vocabulary_size() == len(table)
    np.testing.assert_allclose(bag(tokenizer(["The CAFÉ opens"])), [(TABLE[0] + TABLE[2]) / 2])
