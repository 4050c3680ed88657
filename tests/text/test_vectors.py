import gzip

import numpy as np
import pytest

import tf_embag
from tf_embag.text import load_vectors

LINES = "the 0.5 -1 2e-3\n2024 1 2 3\ncafé 4 5 6\n"
TOKENS = ["the", "2024", "café"]
TABLE = np.array([[0.5, -1, 2e-3], [1, 2, 3], [4, 5, 6]], np.float32)


@pytest.fixture
def load(tmp_path):
    def load(content, verbose=False, **options):
        path = tmp_path / "vectors"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_vectors(path, verbose=verbose, **options)

    return load


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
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
def test_every_layout_gives_the_same_vectors(load, text, pack):
    tokens, table = load(pack(text.encode()))
    assert tokens == TOKENS
    assert table.dtype == np.float32
    np.testing.assert_array_equal(table, TABLE)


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
        (b"1 2\nthe " + np.float32([0.1, -0.3]).tobytes(), r"line 2: .*\.bin"),
        (gzip.compress(LINES.encode())[:-9], r"line \d: the gzip file is damaged"),
        ("\n", "holds no vectors"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_line_is_named(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content)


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
