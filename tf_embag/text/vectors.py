"""Loads the pretrained word vectors of GloVe, word2vec and fastText."""

import array
import contextlib
import os
from typing import Literal

import numpy as np

from tf_embag._arguments import check_choice, check_count
from tf_embag.text.vector_files import Position, is_number, records


def load_vectors(
    path: str | os.PathLike[str],
    *,
    max_tokens: int | None = None,
    duplicates: Literal["error", "first"] = "error",
    undecodable: Literal["error", "skip"] = "error",
    binary: bool | None = None,
    encoding: str = "utf-8-sig",
    verbose: bool = True,
) -> tuple[list[str], np.ndarray]:
    """Reads a text file with a token and its numbers on each line, or a binary word2vec file.

    A file whose name ends in `.gz`, `.bz2` or `.xz` is decompressed. A first line of two whole
    numbers gives the count and the width, and is checked. The numbered column names that pandas
    writes, as in `word 0 1 2`, are skipped.

    Args:
        path: the file.
        max_tokens: stop after this many tokens. Published files put frequent ones first.
        duplicates: `"first"` keeps the first vector of a repeated token, where `"error"` raises.
        undecodable: `"skip"` leaves out tokens that are not valid text, such as those that
            word2vec cut in the middle of a character.
        binary: whether the numbers are binary floats. By default this is detected.
        encoding: the file's text encoding. The default is UTF-8, with or without a BOM.
        verbose: whether to show a progress bar.

    Returns:
        The tokens, and a float32 table `[len(tokens), width]` whose row i is token i's vector.

    Raises:
        ValueError: for a bad line or vector, with its number.

    Example:

    ```python
    tokens, table = tf_embag.text.load_vectors("glove.6B.100d.txt")
    tokenizer = tf_embag.layers.Tokenizer(tokens)
    bag = tf_embag.layers.EmbeddingBag.from_pretrained(table)
    ```
    """
    if max_tokens is not None:
        max_tokens = check_count("max_tokens", max_tokens)
    check_choice("duplicates", duplicates, ("error", "first"))
    check_choice("undecodable", undecodable, ("error", "skip"))

    at = Position()
    place_of: dict[str, int] = {}
    values = array.array("f")  # Grows in place and becomes the table, so there is no second copy.
    found = 0
    try:
        with contextlib.closing(records(path, at, binary, encoding, verbose)) as file:
            for found, (token, vector) in enumerate(file, 1):
                if at.promised is not None and found > at.promised:
                    raise ValueError(f"the header promises only {at.promised} vectors. Correct it.")
                if not _is_text(token):
                    if undecodable == "skip":
                        continue
                    raise UnicodeError
                if place_of.setdefault(token, at.number) == at.number:
                    values.extend(vector)
                elif duplicates == "error":
                    _check_token_column(place_of, values, at)
                    raise ValueError(
                        f"{token!r} is a duplicate of {at.unit} {place_of[token]}. To keep the "
                        'first vector, pass `duplicates="first"`.'
                    )
                if len(place_of) == max_tokens:
                    break
        _check_token_column(place_of, values, at)
    except UnicodeError:
        raise ValueError(
            f"{path}, {at.unit} {max(at.number, 1)}: not {encoding} text. Name the file's "
            "`encoding`, or, if only a few tokens are cut in the middle of a character, pass "
            '`undecodable="skip"`. The name of a compressed file must end in .gz, .bz2 or .xz.'
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}, {at.unit} {max(at.number, 1)}: {error}") from None
    if at.promised is not None and found < at.promised and len(place_of) != max_tokens:
        raise ValueError(
            f"{path}, line {at.header_line}: the header promises {at.promised} vectors, but the "
            f"file ends after {found}. If it was cut on purpose, pass `max_tokens={len(place_of)}`."
        )
    if not place_of:
        raise ValueError(f"{path} holds no vectors.")
    return list(place_of), np.frombuffer(values, np.float32).reshape(len(place_of), -1)


def _is_text(token: str) -> bool:
    return token.isascii() or not any("\udc80" <= one <= "\udcff" for one in token)


def _check_token_column(
    place_of: dict[str, int], values: "array.array[float]", at: Position
) -> None:
    """Refuses a file in which a column of the table was taken for the tokens, or a part of them."""
    if not place_of or not all(is_number(token.rpartition(" ")[2]) for token in place_of):
        return
    if at.promised is None:
        # Whole numbers before fractions are item ids.
        is_table = not all(map(str.isdigit, place_of)) or not np.any(np.mod(values, 1))
        problem = (
            "there is no column of tokens, only numbers. Read a bare table with `numpy.loadtxt`. "
            "If the numbers are tokens, put a line with the count and the width above them."
        )
    else:
        is_table = len(place_of) > 1 and all(" " in token for token in place_of)
        problem = "every line has more numbers than the header's width. Correct the header."
    if is_table:
        at.number = min(place_of.values())
        raise ValueError(problem)
