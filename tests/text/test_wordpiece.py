"""`Tokenizer.from_pretrained`, held to the ids of Hugging Face's `tokenizers`."""

import json
import pathlib
import runpy
import string
import subprocess
import sys
import unicodedata

import huggingface_hub
import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tokenizers

import tf_embag
from tf_embag.layers import Tokenizer

pytest.importorskip("tensorflow_text", reason="docs/install.md says how to install it")
example = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/sentence_embedding.py"))

TEXTS = [
    "I can't top-up my cards!! (It's $5.00, not #1...) ## ##s a##s",
    "Café CAFE\u0301 naïve Straße İstanbul ΟΔΟΣ Ǆ \ufb01ne Tiếng Việt",
    "你好\uff0c世界。東京タワーへ行くが 한국어 \uf900x\U00020000y\U0002b820z",
    "Привет, «МИР» — ёлка и йод…",
    "नमस्ते दुनिया। क़लम ठीक है",
    "great👍 👩‍💻 ❤️ ‼️ 🇫🇷",
    "a\0b c\x07d\x7f e\xadf\u200eg\ufeff h\ufffdi\ue000 j\vk\fl\x85m\x1cn\u2028o\xa0p\tq\r\nr",
    *(letter * length + end for letter in "aéж" for length in (100, 101) for end in ("", ".a")),
    "e\u0301" * 100,
    "a" * 100_000,
    "[CLS]a[MASK][MASK]b [mask] [MA\0SK] [[SEP]] [UNK]",
    "Top Up,COVID-19 covid-190 xCovid <NEW> <new>",
    "",
    " \u3000 ",
]


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


def added(content, number, normalized):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    return {"id": number, "content": content, "normalized": normalized, "special": False, **flags}


def small_tokenizer(**normalizer):
    """A tokenizer.json in which most characters are pieces, so that the ids spell the text."""
    text = "".join(TEXTS) + string.printable
    alphabet = sorted({*text, *text.lower(), *unicodedata.normalize("NFD", text)} - {*"\0界q"})
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, "card", "top", "##up", "aaa", "##aa", "cafe", "café", *alphabet]
    pieces += [f"##{character}" for character in alphabet]
    extra = [("COVID", True), ("Covid-19", True), ("top up", True), ("<NEW>", False)]
    defaults = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    return {
        "version": "1.0",
        "added_tokens": [added(token, number, False) for number, token in enumerate(special)]
        + [added(token, number, flag) for number, (token, flag) in enumerate(extra, len(pieces))],
        "normalizer": {"type": "BertNormalizer", **defaults, "lowercase": True, **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: number for number, piece in enumerate(pieces)},
        },
    }


def write(folder, saved):
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder / "tokenizer.json"


def expected_ids(path, texts):
    theirs = tokenizers.Tokenizer.from_file(path).compile()
    found = theirs.encode_batch(texts, add_special_tokens=False, padding=None, truncation=None)
    return [encoding.ids for encoding in found]


PARTS = [*"".join(TEXTS[:7]), *string.punctuation, "[MASK]", "covid", "<NEW>", "a" * 50]


def random_texts(count, parts=PARTS, longest=30):
    random = np.random.default_rng(0)
    rows = (
        random.integers(len(parts), size=length) for length in random.integers(longest, size=count)
    )
    return ["".join(parts[place] for place in row) for row in rows]


def assert_same_ids(tokenizer, path, texts):
    pairs = zip(texts, tokenizer(texts).to_list(), expected_ids(path, texts), strict=True)
    assert [(text, ours, theirs) for text, ours, theirs in pairs if ours != theirs][:3] == []


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("model"), small_tokenizer())
    return Tokenizer.from_pretrained(path.parent), path


@pytest.mark.parametrize(
    "normalizer",
    [
        {},
        {"lowercase": False},
        slow({"strip_accents": False, "handle_chinese_chars": False}),
        slow({"lowercase": False, "strip_accents": True, "clean_text": False}),
        slow(None),
    ],
    ids=str,
)
def test_ids_equal_hugging_faces_with_each_normalizer(normalizer, tmp_path):
    saved = small_tokenizer(**normalizer or {})
    path = write(tmp_path, {**saved, "normalizer": None} if normalizer is None else saved)
    assert_same_ids(Tokenizer.from_pretrained(path), path, TEXTS + random_texts(2000))


@pytest.mark.parametrize("missing", ["", slow("#.,aA")])
def test_ascii_texts_give_hugging_faces_ids(missing, tmp_path):
    """These take a shorter route, unless they have a character of an added token."""
    saved = small_tokenizer()
    saved["added_tokens"] = saved["added_tokens"][:5]
    pieces = [piece for piece in saved["model"]["vocab"] if piece not in set(missing)]
    pieces += ["...", "a.b", "##.a", "###a", "a b", "é" * 90, "##" + "b" * 99]
    saved["model"]["vocab"] = {piece: number for number, piece in enumerate(pieces)}
    parts = [
        *string.printable,
        *" " * 20,
        "##",
        "card",
        "a" * 49,
        "a" * 50,
        "a" * 100,
        *pieces[-7:],
    ]
    path = write(tmp_path, saved)
    assert_same_ids(Tokenizer.from_pretrained(path), path, random_texts(20_000, parts, 8))


def made_by_the_library():
    """Its file has no limit on a word's length, and placeholders for the added tokens' ids."""
    pieces = ["a", "##a", "é", "##é", "[UNK]", "[CLS]", "<", ">", "c"]
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece({x: i for i, x in enumerate(pieces)}))
    made.normalizer = tokenizers.normalizers.BertNormalizer(strip_accents=False)
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    made.add_tokens(["covid", tokenizers.AddedToken("<c>", control=True, lstrip=True)])
    made.add_special_tokens(["[CLS]", "[NEW]"])
    return made


def test_a_file_that_the_library_saved_gives_its_ids(tmp_path):
    made_by_the_library().save(path := tmp_path / "tokenizer.json")
    texts = ["[NEW] COVID a <c> <C>[CLS] aab", "a" * 5000, "é" * 5000, "a" * 500 + "b a"]
    assert_same_ids(Tokenizer.from_pretrained(path), path, texts)


def test_settings_of_the_library_that_change_the_ids_are_refused(tmp_path):
    spaced, by_word = made_by_the_library(), made_by_the_library()
    spaced.piece_normalizer = tokenizers.piece_normalizers.Metaspace()
    by_word.add_tokens([tokenizers.AddedToken("ing", single_word=True)])
    for made, message in [(spaced, "sets piece_normalizer"), (by_word, "'ing' sets single_word")]:
        made.save(tmp_path / "tokenizer.json")
        with pytest.raises(ValueError, match=message):
            Tokenizer.from_pretrained(tmp_path)


def test_the_splitter_gives_the_pieces_as_strings(small):
    tokenizer, path = small
    tokens = np.array([token.encode() for token in tokenizer.get_vocabulary()], object)
    expected = [tokens[row].tolist() for row in expected_ids(path, TEXTS)]
    assert tokenizer.get_tokenizer().tokenize(TEXTS).to_list() == expected


def test_a_text_gives_the_same_ids_alone_and_in_a_dataset(small):
    tokenizer, path = small
    dataset = tf.data.Dataset.from_tensor_slices(TEXTS).batch(1).map(tokenizer)
    assert [ids.to_list()[0] for ids in dataset] == expected_ids(path, TEXTS)
    assert tokenizer(tf.zeros([0], tf.string)).to_list() == []


def test_invalid_utf8_is_cleaned_away_as_a_replacement_character_is(small):
    tokenizer, path = small
    random = np.random.default_rng(0)
    texts = [b"ca\xffrd[MASK]\xe2\x82", *(random.bytes(6) + b"[SEP]" for _ in range(100))]
    decoded = [text.decode(errors="replace") for text in texts]
    assert tokenizer(texts).to_list() == expected_ids(path, decoded)


@pytest.mark.slow
def test_a_keras_file_holds_all_of_it(tmp_path):
    path = write(tmp_path, small_tokenizer())
    expected = expected_ids(path, TEXTS)
    model = keras.Sequential([keras.Input((), dtype="string"), Tokenizer.from_pretrained(path)])
    path.unlink()
    model.save(tmp_path / "model.keras")
    assert (
        keras.saving.load_model(tmp_path / "model.keras")(tf.constant(TEXTS)).to_list() == expected
    )


def test_ids_that_no_token_has_keep_their_place(tmp_path):
    saved = {**small_tokenizer(), "added_tokens": []}
    saved["model"]["vocab"] = {"##b": 4, "[UNK]": 0, "a": 2}
    tokenizer = Tokenizer.from_pretrained(write(tmp_path, saved), output_length=4)
    assert tokenizer.vocabulary_size() == 5
    assert tokenizer(["ab c"]).numpy().tolist() == [[2, 4, 0, tf_embag.NO_ID]]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("model", {"type": "BPE"}, "model is BPE"),
        ("model", {"type": "Unigram"}, "model is Unigram"),
        ("normalizer", {"type": "Precompiled"}, "normalizer is Precompiled"),
        ("pre_tokenizer", {"type": "Metaspace"}, "pre_tokenizer is Metaspace"),
        ("model", {"unk_token": "<unk>"}, "'<unk>', is not in its vocabulary"),
        ("model", {"vocab": {"[UNK]": 1, "a": 1}}, "the same id, 1"),
        ("model", {"byte_fallback": True}, "model sets byte_fallback"),
        ("normalizer", {"nfkc": True}, "normalizer sets nfkc"),
        ("model", {"vocab": {"[UNK]": 1, "a": 10**12}}, "the id of 'a' is"),
        ("model", {"vocab": {"[UNK]": 1, "a" * 300: 0}}, "exceeds the max"),
    ],
)
def test_what_would_give_other_ids_is_refused_by_name(part, change, message, tmp_path):
    saved = small_tokenizer()
    saved[part].update(change)
    with pytest.raises(ValueError, match=rf"tokenizer\.json.*{message}"):
        Tokenizer.from_pretrained(write(tmp_path, saved))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"model": {"vocab": {}, "merges": []}}', "model is BPE"),
        ('{"the": 0}', "lacks 'model'"),
        ("[]", "not a Hugging Face tokenizer"),
        ("[PAD]\n[UNK]\n", "is not JSON"),
    ],
)
def test_other_files_are_refused(content, message, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"local tokenizer\.json"):
        Tokenizer.from_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        Tokenizer.from_pretrained(tmp_path)


def test_without_tensorflow_text_the_error_gives_the_command(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_text", None)
    with pytest.raises(
        ImportError, match=rf"--no-deps 'tensorflow-text=={tf.__version__[:4]}\.\*'"
    ):
        Tokenizer.from_pretrained(small[1])


def mean_vectors(table, rows, unknown):
    assert any(unknown in row for row in rows)
    rows = [[one for one in row if one != unknown] for row in rows]
    return [table[row].sum(axis=0, dtype=np.float64) / max(len(row), 1) for row in rows]


@pytest.mark.slow
def test_the_example_exports_the_mean_of_the_tokens_vectors(small, tmp_path):
    tokenizer, path = small
    table = np.random.default_rng(0).normal(size=(tokenizer.vocabulary_size(), 4)).astype("float16")
    tensors = {"words": table, "decoder": -table, "positions": table[:5]}
    safetensors.numpy.save_file(tensors, path.with_name("model.safetensors"))
    with pytest.raises(SystemExit, match=r"\['decoder', 'words'\].*--table"):
        example["main"]([str(path.parent), str(tmp_path)])
    with pytest.warns(UserWarning, match="tensorflow-text"):
        example["main"]([str(path.parent), str(tmp_path), "--table", "words"])
    exported = tf.saved_model.load(tmp_path)
    found = exported.signatures["serving_default"](text=tf.constant(TEXTS))["embedding"]
    np.testing.assert_allclose(found, mean_vectors(table, expected_ids(path, TEXTS), 1), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-multilingual-cased"]
)
def test_ids_equal_hugging_faces_for_published_models(name):
    path = huggingface_hub.hf_hub_download(name, "tokenizer.json")
    tokenizer = Tokenizer.from_pretrained(path)
    # Hugging Face's Unicode tables are of another age than Python's, so new characters may differ.
    old = [
        f"a{character}b {character}"
        for character in map(chr, range(0x30000))
        if unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character)
        and unicodedata.category(character) not in ("Cn", "Cs")
    ]
    assert_same_ids(tokenizer, path, TEXTS + random_texts(5000) + tokenizer.get_vocabulary() + old)


SERVE = """
import sys; sys.modules["tf_embag"] = None
import tensorflow as tf, tensorflow_text
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    serve = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1]).signature_def
    serve = serve["serving_default"]
    feed = {serve.inputs["text"].name: sys.argv[2:]}
    print(session.run(serve.outputs["embedding"].name, feed).tolist())
"""


@pytest.mark.slow
def test_a_published_model_is_served_without_tf_embag(tmp_path):
    path, weights = (
        huggingface_hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", file)
        for file in ("tokenizer.json", "model.safetensors")
    )
    with pytest.warns(UserWarning, match="tensorflow-text"):
        example["main"]([str(pathlib.Path(path).parent), str(tmp_path)])
    found = json.loads(subprocess.check_output([sys.executable, "-c", SERVE, tmp_path, *TEXTS[:6]]))
    table = safetensors.numpy.load_file(weights)["embeddings.word_embeddings.weight"]
    expected = mean_vectors(table, expected_ids(path, TEXTS[:6]), unknown=100)
    np.testing.assert_allclose(found, expected, atol=1e-6)
