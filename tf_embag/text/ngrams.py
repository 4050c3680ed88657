"""Word n-grams, as strings, and character n-grams, as hash buckets."""

import tensorflow as tf

# Trained rows are found by this hash, so it may never change. The multiplier is odd, and under
# 2**31 so that its product with 32 bits of state fits an int64.
_HASH_START = 0x811C9DC5
_HASH_MULTIPLIER = 0x5BD1E995
_LOW_32_BITS = 0xFFFFFFFF


def with_word_ngrams(words: tf.RaggedTensor, longest: int) -> tf.RaggedTensor:
    """Returns each row's words, then its pairs, and so on up to `longest`, joined by spaces."""
    if longest == 1:
        return words
    ngrams, splits = tf.raw_ops.StringNGrams(
        data=words.values,
        data_splits=words.row_splits,
        separator=" ",
        ngram_widths=list(range(1, longest + 1)),
        left_pad="",
        right_pad="",
        pad_width=0,
        preserve_short_sequences=False,
    )
    return tf.RaggedTensor.from_row_splits(ngrams, splits, validate=False)


def hash_char_ngrams(
    words: tf.RaggedTensor, shortest: int, longest: int, buckets: int
) -> tf.RaggedTensor:
    """Returns the buckets `[batch, None]` of the n-grams of code points in each "<word>".

    A rolling hash makes no substrings: `tf.strings.substr` would take time quadratic in a word's
    length, and raises on invalid UTF-8.
    """
    word_splits, points = tf.raw_ops.UnicodeDecode(
        input=tf.strings.join(["<", words.values, ">"]), input_encoding="UTF-8", errors="replace"
    )
    count = tf.size(points, tf.int64)
    points = tf.pad(tf.cast(points, tf.int64), [[0, longest]])
    hashes = []
    state = tf.constant(_HASH_START, tf.int64)
    for length in range(1, longest + 1):
        state = _mix(state, points[length - 1 : count + length - 1])
        if length >= shortest:
            hashes.append(state)

    # How many code points each one's word has left, counting itself.
    room = tf.ragged.range(word_splits[1:] - word_splits[:-1], 0, -1).values
    fitting = tf.clip_by_value(room - (shortest - 1), 0, len(hashes))
    kept = tf.boolean_mask(tf.stack(hashes, axis=1), tf.sequence_mask(fitting, len(hashes)))
    kept_before = tf.pad(tf.cumsum(fitting), [[1, 0]])
    splits = tf.gather(kept_before, tf.gather(word_splits, words.row_splits))
    # Without this last round, similar n-grams share buckets more often than chance has it.
    mixed = _mix(kept, tf.bitwise.right_shift(kept, 16))
    return tf.RaggedTensor.from_row_splits(
        tf.bitwise.right_shift(mixed * buckets, 32), splits, validate=False
    )


def _mix(state: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    product = tf.bitwise.bitwise_xor(state, value) * _HASH_MULTIPLIER
    return tf.bitwise.bitwise_and(product, _LOW_32_BITS)
