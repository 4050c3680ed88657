import collections
import re
import sys
import unicodedata

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

from tf_embag.text import Delimited, Words, ngrams

# Characters as old as Unicode 3.2, so that Python's tables and TensorFlow's cannot disagree.
STABLE = [
    character
    for character in map(chr, range(sys.maxunicode // 16))
    if unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character)
    and unicodedata.category(character) not in ("Cn", "Cs", "Co")
]


def separates(character):
    category = unicodedata.category(character)
    is_sign = category in ("Cc", "Sm", "Sc") or character in "^`\xb4\u200b\ufeff"
    return category[0] in "PZ" or is_sign


def decoded(tokens):
    return [[token.decode() for token in row] for row in tokens.to_list()]


def reference_char_buckets(words, shortest, longest, buckets):
    found = []
    for word in (f"<{word}>" for word in words):
        for start in range(len(word)):
            for end in range(start + shortest, min(start + longest, len(word)) + 1):
                state = 0x811C9DC5
                for character in word[start:end]:
                    state = (state ^ ord(character)) * 0x5BD1E995 % 2**32
                state = (state ^ state >> 16) * 0x5BD1E995 % 2**32
                found.append(state * buckets // 2**32)
    return found


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Hello,WORLD! Don't-stop_now $5", ["hello", "world", "don", "t", "stop", "now", "5"]),
        ("«ПРИВЕТ», Мир — ДА…", ["привет", "мир", "да"]),
        ("ΟΔΟΣ· ÉCOLE\xa0¿QUÉ?", ["οδος", "école", "qué"]),
        ("你好\uff0c世界。\u3000再见", ["你好", "世界", "再见"]),
        ("नमस्ते दुनिया। ठीक", ["नमस्ते", "दुनिया", "ठीक"]),
        ("مرحبا، كيف؟", ["مرحبا", "كيف"]),
        ("Good 👍🏽 👩‍💻!", ["good", "👍🏽", "👩‍💻"]),
        ("A\0B", ["a", "b"]),
        ("É\0B", ["é", "b"]),
        (b"Bad\xff, \xe2\x82 END\xc3", ["bad\ufffd", "\ufffd", "end\ufffd"]),
        ("", []),
        (" \t\r\n\u2003?!", []),
    ],
)
@pytest.mark.parametrize("neighbour", ["x", "é"], ids=["ASCII batch", "other batch"])
def test_words_are_split_and_lowered_in_every_script(text, words, neighbour):
    tokens = Words().tokenize([neighbour, text, neighbour.upper()])
    assert decoded(tokens) == [[neighbour], words, [neighbour]]


@pytest.mark.parametrize("characters", [STABLE[:128], STABLE], ids=["ASCII", "all"])
def test_every_character_separates_or_not_as_its_category_says(characters):
    lengths = Words(lowercase=False).tokenize([f"a{c}b" for c in characters]).row_lengths().numpy()
    wrong = [c for c, n in zip(characters, lengths, strict=True) if n != 1 + separates(c)]
    assert wrong == []


@hypothesis.given(st.lists(st.text("aZ9é Ж.\n\0«世\u2028-", max_size=12), max_size=5))
def test_words_match_python(texts):
    expected = [re.findall(r"\w+", text.lower()) for text in texts]
    assert decoded(Words().tokenize(texts)) == expected


def test_case_can_be_kept():
    assert decoded(Words(lowercase=False).tokenize(["Aa, Éé", "B"])) == [["Aa", "Éé"], ["B"]]


def test_delimited_keeps_pieces_as_they_are():
    tokens = Delimited("||").tokenize(["Sci-Fi||||Film Noir||", "", "a|b"])
    assert decoded(tokens) == [["Sci-Fi", "Film Noir"], [], ["a|b"]]
    with pytest.raises(ValueError, match="non-empty"):
        Delimited("")


def test_a_splitter_names_the_shape_that_it_takes():
    with pytest.raises(ValueError, match=r"\[batch\]"):
        Words().tokenize("one text")


def test_word_ngrams_stay_within_their_text():
    words = Words().tokenize(["a b c", "", "d"])
    assert decoded(ngrams.with_word_ngrams(words, 3)) == [
        ["a", "b", "c", "a b", "b c", "a b c"],
        [],
        ["d"],
    ]


@hypothesis.given(
    rows=st.lists(st.lists(st.text("abé世😀", max_size=7), max_size=3), max_size=3),
    lengths=st.tuples(st.integers(1, 6), st.integers(1, 6)).map(sorted),
    buckets=st.sampled_from([1, 1000, 2**31 - 1]),
)
def test_char_ngrams_match_the_documented_hash(rows, lengths, buckets):
    words = tf.ragged.constant(rows, tf.string, ragged_rank=1)
    expected = [reference_char_buckets(row, *lengths, buckets) for row in rows]
    assert ngrams.hash_char_ngrams(words, *lengths, buckets).to_list() == expected


@pytest.mark.parametrize("buckets", [2**14, 20_000])
def test_char_ngrams_collide_no_more_than_random_numbers(buckets):
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [a + b + c for a in letters for b in letters for c in letters]
    hashed = ngrams.hash_char_ngrams(tf.ragged.constant([words]), 5, 5, buckets).values.numpy()
    sizes = np.array(list(collections.Counter(hashed).values()))
    assert (sizes * (sizes - 1)).sum() < 1.05 * len(words) ** 2 / buckets
