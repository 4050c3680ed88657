import keras
import numpy as np
import pytest

from tf_embag import Table
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection, Tokenizer
from tf_embag.text import Delimited, Words

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("content", "example"),
    [
        ("the \ncard \n", r"'card ' into \['card'\]"),
        ("the 10\ncard 5\n", r"'the 10' into \['the', '10'\]"),
        ('{"the": 0, "card": 1}', r"""'{"the": 0, "card": 1}' into \['the', '0', 'card', '1'\]"""),
        ("The\nCard\nlost\n", r"67%.*'Card' into \['card'\]"),
    ],
)
def test_a_vocabulary_that_the_splitter_cannot_produce_is_reported(content, example, tmp_path):
    (tmp_path / "tokens.txt").write_text(content)
    with pytest.warns(UserWarning, match=f"can never produce.*{example}") as caught:
        Tokenizer(tmp_path / "tokens.txt")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (["the 10", "card 5"], {"word_ngrams": 2}, "end in a number, as 'the 10'"),
        (["the\t10", "card\t5"], {"tokenizer": Delimited()}, r"end in a number, as 'the\\t10'"),
        (["[UNK]", "the", "play", "card", "##ing"], {}, "'##ing'.*from_pretrained"),
    ],
)
def test_counts_and_subwords_are_reported_even_if_most_tokens_can_occur(tokens, options, message):
    with pytest.warns(UserWarning, match=message):
        Tokenizer(tokens, **options)


def test_a_new_splitter_is_checked_against_the_vocabulary():
    tokenizer = Tokenizer(["Sci-Fi", "Film Noir"], tokenizer=Delimited("|"))
    with pytest.warns(UserWarning, match="can never produce 100%"):
        tokenizer.set_tokenizer(Words())


def test_a_few_odd_tokens_and_phrases_that_can_occur_are_no_problem():
    assert Tokenizer(["<pad>", ",", "the", "card"])(["the card"]).to_list() == [[2, 3]]
    assert Tokenizer(["my card", "top up"], word_ngrams=2)(["top up"]).to_list() == [[1]]
    assert Tokenizer(["route", "route 66"], word_ngrams=2)(["route 66"]).to_list() == [[0, 1]]
    assert Tokenizer(["Day 1", "Day 2"], tokenizer=Delimited("|"))(["Day 2"]).to_list() == [[1]]


@pytest.mark.parametrize("content", ["", "\ufeff", "\r\n \n"])
def test_an_empty_file_fails_when_it_is_read(content, tmp_path):
    (tmp_path / "tokens.txt").write_text(content, "utf-8")
    with pytest.raises(ValueError, match=r"tokens\.txt is empty"):
        Tokenizer(tmp_path / "tokens.txt")


@pytest.mark.slow
@pytest.mark.parametrize(("texts", "buckets"), [(["b b a"], 0), (["a b c"], 1)])
def test_adapting_again_renumbers_only_when_asked(texts, buckets):
    tokenizer = Tokenizer(oov_buckets=buckets)
    tokenizer.adapt(["a b"], verbose=False)
    with pytest.raises(ValueError, match=r"renumber=True.*remap_from"):
        tokenizer.adapt(texts, verbose=False)
    assert tokenizer.get_vocabulary() == ["a", "b"]
    tokenizer.adapt(texts, verbose=False, renumber=True)
    assert tokenizer.get_vocabulary() != ["a", "b"]


def test_adapting_is_silent_when_every_id_stays():
    tokenizer = Tokenizer(["a", "b"])
    tokenizer.adapt(["a b"], verbose=False)
    tokenizer.adapt(["a b c"], verbose=False)
    assert tokenizer.get_vocabulary() == ["a", "b", "c"]


def test_remapped_rows_pool_as_the_old_ones_did():
    options = {"oov_buckets": 5, "char_ngrams": (2, 3), "char_buckets": 50, "role": "target"}
    old, new = Tokenizer(["a", "b", "gone"], **options), Tokenizer(["x", "b", "y", "a"], **options)
    remap = new.remap_from(old)
    assert (remap.dtype, remap[:4].tolist()) == (np.int64, [-1, 1, -1, 0])
    assert len(remap) == new.vocabulary_size()
    table = np.random.default_rng(0).normal(size=(old.vocabulary_size(), 4)).astype(np.float32)
    texts = ["a b unknown", "b"]
    np.testing.assert_array_equal(
        EmbeddingBag.from_pretrained(table[remap])(new(texts)),
        EmbeddingBag.from_pretrained(table)(old(texts)),
    )


def test_buckets_of_another_number_have_no_old_rows():
    old = Tokenizer(["a"], oov_buckets=3, char_ngrams=(2, 3), char_buckets=2)
    new = Tokenizer(["a"], oov_buckets=2, char_ngrams=(2, 4), char_buckets=2, role="decoder")
    assert new.remap_from(old).tolist() == [0, -1, -1, 4, 5, -1, -1]
    with pytest.raises(TypeError, match="the earlier Tokenizer"):
        new.remap_from(["a"])


def test_a_table_too_short_for_the_tokenizer_is_reported_when_the_model_is_made():
    text, tokenizer = keras.Input((), dtype="string"), Tokenizer(["a", "b"], oov_buckets=3)
    message = r"has 5 ids.*only 2 rows.*input_dim=tokenizer\.vocabulary_size"
    with pytest.warns(UserWarning, match=message):
        keras.Sequential([text, tokenizer, EmbeddingBag.from_pretrained(np.ones((2, 3)))])
    with pytest.warns(UserWarning, match=message):
        EmbeddingBagCollection({"title": Table("words", 2, 3)})({"title": tokenizer(text)})
    hashed = {"keys": "hash", "same_hash": True}
    for options in ({"input_dim": 5}, {"out_of_range": "skip"}, hashed):
        EmbeddingBag.from_pretrained(np.ones((2, 3)), **options)(tokenizer(text))


@pytest.mark.parametrize(("options", "added"), [({}, 0), ({"embeddings_initializer": "ones"}, 1)])
def test_a_pretrained_table_gains_rows_for_the_buckets(options, added):
    tokenizer, given = Tokenizer(["a", "b"], oov_buckets=2), [[2.0, 3.0], [4.0, 5.0]]
    bag = EmbeddingBag.from_pretrained(
        given, input_dim=tokenizer.vocabulary_size(), combiner="sum", **options
    )
    assert bag.embeddings.numpy().tolist() == [*given, [added] * 2, [added] * 2]
    assert bag(tokenizer(["b unknown"])).numpy().tolist() == [[4 + added, 5 + added]]
    with pytest.raises(ValueError, match="input_dim=1 would drop"):
        EmbeddingBag.from_pretrained(given, input_dim=1)
