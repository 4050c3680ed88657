"""Reads the `tokenizer.json` of a Hugging Face model."""

import json
import os
import pathlib
from collections.abc import Iterable
from typing import Any

from tf_embag._arguments import check_count
from tf_embag.text import wordpiece

_MOST_IDS = 1 << 22  # TensorFlow Text's limit.
_ANY_LENGTH = 1 << 28  # characters, whose bytes TensorFlow Text can still count in an int32
# The fields that are followed here, or that leave the ids of a text's own tokens as they are.
_KNOWN_FIELDS = {
    "file": "version added_tokens normalizer pre_tokenizer model post_processor decoder padding "
    "truncation role_to_token",
    "model": "type vocab unk_token continuing_subword_prefix max_input_chars_per_word",
    "normalizer": "type clean_text handle_chinese_chars strip_accents lowercase",
    "pre_tokenizer": "type",
    "added token": "id content normalized special control lstrip rstrip",
}
_ADVICE = (
    "Compute this model's ids with Hugging Face's `tokenizers`, and pass them to the embedding "
    "layer."
)


def read_tokenizer(path: str | os.PathLike[str]) -> tuple[wordpiece.WordPiece, list[str]]:
    """Returns the splitter, and the tokens in the order of the model's ids."""
    file = pathlib.Path(path)
    if file.is_dir():
        file /= "tokenizer.json"
    if not file.exists():
        raise FileNotFoundError(
            f"There is no {file}. `from_pretrained` takes a local tokenizer.json or its folder, "
            'such as `huggingface_hub.hf_hub_download(name, "tokenizer.json")` returns.'
        )
    try:
        return _parse(json.loads(file.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file} is not JSON, so it is not a tokenizer.json: {error}") from None
    except KeyError as error:
        raise ValueError(f"{file} is not a Hugging Face tokenizer: it lacks {error}.") from None
    except (AttributeError, TypeError) as error:
        raise ValueError(f"{file} is not a Hugging Face tokenizer: {error}") from None
    except (ValueError, RuntimeError) as error:  # The second is TensorFlow Text's.
        raise ValueError(f"{file}: {error}") from None


def _parse(saved: dict[str, Any]) -> tuple[wordpiece.WordPiece, list[str]]:
    model, normalizer = saved["model"], saved.get("normalizer")
    _require("model", _model_type(model), "WordPiece")
    _require("pre_tokenizer", (saved.get("pre_tokenizer") or {}).get("type"), "BertPreTokenizer")
    clean = ideographs = strip_accents = lowercase = False
    if normalizer is not None:
        _require("normalizer", normalizer.get("type"), "BertNormalizer")
        clean, ideographs = normalizer["clean_text"], normalizer["handle_chinese_chars"]
        lowercase, strip_accents = normalizer["lowercase"], normalizer.get("strip_accents")
        strip_accents = lowercase if strip_accents is None else strip_accents
    if model["unk_token"] not in model["vocab"]:
        raise ValueError(f"its unk_token, {model['unk_token']!r}, is not in its vocabulary.")
    # As in `tokenizers`, an empty token is ignored, and a repeated one has its last settings.
    added = {one["content"]: one for one in saved.get("added_tokens") or [] if one["content"]}
    _check_fields("file", saved)
    for part in ("model", "normalizer", "pre_tokenizer"):
        _check_fields(part, saved.get(part) or {})
    for entry in added.values():
        _check_fields("added token", entry)
    longest_word = model["max_input_chars_per_word"]
    longest_word = _ANY_LENGTH if longest_word is None else longest_word
    tokens = _in_order(model["vocab"], added)
    splitter = wordpiece.WordPiece(
        pieces=list(model["vocab"]),
        unknown=model["unk_token"],
        prefix=model["continuing_subword_prefix"],
        longest_word=min(check_count("max_input_chars_per_word", longest_word), _ANY_LENGTH),
        lowercase=lowercase,
        tables=wordpiece.current_tables(clean, ideographs, strip_accents, lowercase),
        raw_tokens=[token for token, entry in added.items() if not entry["normalized"]],
        normalized_tokens=[token for token, entry in added.items() if entry["normalized"]],
    )
    return splitter, tokens


def _model_type(model: dict[str, Any]) -> str:
    if "type" in model:
        return model["type"]
    # Older files name no type, and are told apart by their fields.
    marks = {"merges": "BPE", "unk_id": "Unigram", "max_input_chars_per_word": "WordPiece"}
    return next((name for field, name in marks.items() if field in model), "WordLevel")


def _require(part: str, found: str | None, supported: str) -> None:
    if found != supported:
        raise ValueError(
            f"its {part} is {found or 'missing'}, and only {supported} is supported. {_ADVICE}"
        )


def _check_fields(part: str, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if value and name not in _KNOWN_FIELDS[part].split():
            owner = "it" if part == "file" else f"its {part}"
            owner += f" {fields['content']!r}" if part == "added token" else ""
            raise ValueError(f"{owner} sets {name}, which is not supported. {_ADVICE}")


def _in_order(vocabulary: dict[str, int], added: Iterable[str]) -> list[str]:
    ids = dict(vocabulary)
    # `tokenizers` numbers added tokens in this way, and may save placeholders as their ids.
    for token in added:
        ids.setdefault(token, len(ids))
    token_of: dict[int, str] = {}
    for token, number in ids.items():
        if not (isinstance(number, int) and 0 <= number < _MOST_IDS):
            raise ValueError(f"the id of {token!r} is {number!r}, not from 0 to {_MOST_IDS - 1}.")
        if token_of.setdefault(number, token) != token:
            raise ValueError(f"{token_of[number]!r} and {token!r} have the same id, {number}.")
    # A token that a model's vocab.txt listed twice leaves a gap.
    return [token_of.get(number, f"[no token {number}]") for number in range(max(token_of) + 1)]
