"""Writes this release's files into stored/VERSION, with the outputs that they must keep giving.

Run it once for each release that changes a format, and commit the new folder. The old folders stay
as they are: they stand for the files that users already have. Those of 0.1.0 have no weights file,
no keyed tables and no tokenizer files, and those before 0.3.0 no `tf_embag.Model`.
"""

import contextlib
import json
import pathlib
import pickle
import shutil

import keras
import numpy as np
import tensorflow as tf

import tf_embag
from tf_embag import optimizers
from tf_embag.layers import EmbeddingBag, EmbeddingBagCollection, Tokenizer

STORED = pathlib.Path(__file__).parent / "stored"
PUBLISHED_TOKENIZER = {
    "added_tokens": [],
    "normalizer": {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": True,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {"[UNK]": 0, "cafe": 1, "##s": 2, "!": 3},
    },
}


def batch():
    history = tf.ragged.constant([[1, 2, 2], [], [7, 0]], tf.int64)
    return {
        "text": tf.constant(["Lost card", "", "Où est ma card?"]),
        "history": history,
        "counts": history.with_values([1.0, 0.5, 2.0, 3.0, 1.0]),
        "tags": tf.ragged.constant([[3], [0, 4], []], tf.int64).to_sparse(),
    }


def build_model(tokens=("card", "lost", "lost card")):
    inputs = {
        "text": keras.Input([], dtype="string", name="text"),
        "history": keras.Input([None], dtype="int64", ragged=True, name="history"),
        "counts": keras.Input([None], ragged=True, name="counts"),
        "tags": keras.Input([None], dtype="int64", sparse=True, name="tags"),
    }
    tokenizer = Tokenizer(tokens, word_ngrams=2, char_ngrams=(2, 3), char_buckets=8, oov_buckets=2)
    ids = tokenizer(inputs["text"])
    drawn = {"embeddings_initializer": "he_normal"}
    collection = EmbeddingBagCollection(
        {
            "history": tf_embag.Table("items", 8, 4, combiner="sqrtn", padding_idx=0, **drawn),
            "tags": tf_embag.Table("tags", 5, 2, combiner="max", **drawn),
        }
    )
    pooled = collection(
        {name: inputs[name] for name in ("history", "tags")}, {"history": inputs["counts"]}
    )
    vectors = [pooled["history"], pooled["tags"]]
    vectors.append(EmbeddingBag(tokenizer.vocabulary_size(), 4, name="words", **drawn)(ids))
    for mode in ("int8", "int4"):
        packed = EmbeddingBag(8, 3, name=mode, **drawn)
        vectors.append(packed(inputs["history"]))
        packed.quantize(mode)
    score = keras.layers.Dense(1, name="score")(keras.layers.Concatenate()(vectors))
    model = keras.Model(inputs, score)
    by_table = {"items": optimizers.RowwiseAdagrad(0.1), "words": optimizers.Adam(0.1)}
    model.compile(optimizers.Split(by_table, keras.optimizers.Adam(0.05)), "mse")
    return model


def keyed_features():
    """Small enough that keys wait for a row, and are evicted."""
    drawn = {"embeddings_initializer": "he_normal"}
    films = tf_embag.Table("films", 6, 4, keys=tf_embag.Keys(min_count=2, oov_buckets=1), **drawn)
    return {
        "user": tf_embag.Table("users", 4, 4, keys=tf_embag.Keys(evict="lfu"), **drawn),
        "seen": tf_embag.Feature(films, combiner="sum", max_length=3, position_weights=True),
        "page": tf_embag.Table("pages", 7, 2, keys="hash", **drawn),
    }


def keyed_batch(step):
    films = [f"film {n}" for n in range(2 * step, 2 * step + 4)]
    return {
        "user": tf.constant([2**62 + step, -5, step], tf.int64),
        "seen": tf.ragged.constant([films, [], films[1:]]),
        "page": tf.constant(["/", "/é", f"/{step}"]),
    }


def build_keyed_model():
    inputs = {
        "user": keras.Input([], dtype="int64", name="user"),
        "seen": keras.Input([None], dtype="string", ragged=True, name="seen"),
        "page": keras.Input([], dtype="string", name="page"),
    }
    vectors = EmbeddingBagCollection(keyed_features(), concatenate=True, name="bags")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(1, name="score")(vectors))
    model.compile(optimizers.Adam(0.1), "mse")
    return model


def build_sequence_model():
    """What release 0.3.0 added to a model's files."""
    seen = keras.Input([None], dtype="string", ragged=True, name="seen")
    drawn = {"embeddings_initializer": "he_normal"}
    films = tf_embag.Table("films", 8, 4, keys=tf_embag.Keys(), placement="host", **drawn)
    features = {
        "recent": tf_embag.Feature(films, combiner=None, max_length=2, keep="last"),
        "all": tf_embag.Table("frozen", 7, 2, keys="hash", **drawn),
    }
    bags = EmbeddingBagCollection(features, name="bags")
    rows = bags(dict.fromkeys(features, seen))
    bags.embeddings["frozen"].trainable = False
    vectors = keras.layers.Concatenate()([keras.ops.sum(rows["recent"], 1), rows["all"]])
    model = tf_embag.Model({"seen": seen}, keras.layers.Dense(1, name="score")(vectors))
    model.compile(optimizers.Adagrad(0.1, row_l2=0.5), "mse")
    return model


def sequence_batch(step):
    return {"seen": keyed_batch(step)["seen"]}


def train_step(model, inputs=None):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(
            (model(inputs or batch(), training=True) - [[3.0], [-2.0], [1.0]]) ** 2
        )
    variables = model.trainable_variables
    model.optimizer.apply(tape.gradient(loss, variables), variables)


def plain_objects():
    """What users pickle without Keras's help, which names each class by its module."""
    builder = tf_embag.initializers.TensorBuilder("he_normal", (6, 2)).gain(0.5).seed(1)
    options = {"combiner": "sqrtn", "padding_idx": -1, "embeddings_initializer": builder}
    return {
        "builder": builder,
        "table": tf_embag.Table("items", 6, 2, **options),
        "engine": tf_embag.TPUEngine(optimizers.Adagrad(0.5), 8),
        "words": tf_embag.text.Words(lowercase=False),
        "delimited": tf_embag.text.Delimited(","),
        "runtime": tf_embag.runtime(),
    }


def store_model(folder, model, batch_of, log=None):
    for step in range(3):
        train_step(model, batch_of(step))
        if log:
            log.save()
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf_embag.checkpoint(model).write(str(folder / "checkpoint" / "step"))
    with tf_embag.backend("native"):
        tf_embag.export(model, folder / "native")
    tf_embag.export(model, folder / "portable", portable=True)
    expected = {"tensorflow": tf.__version__, "keras": keras.__version__}
    expected["scores"] = model(batch_of(3)).numpy().tolist()
    train_step(model, batch_of(3))
    expected["scores_after_a_step"] = model(batch_of(3)).numpy().tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def load_saved_model(path, release):
    """As docs/gpu.md says: before 0.3.0, a file did not record what has to stay on the host."""
    with tf.device("CPU") if release in ("0.1.0", "0.2.0") else contextlib.nullcontext():
        return tf.saved_model.load(str(path))


def assert_scores(scores, folder, key="scores"):
    expected = json.loads((folder / "expected.json").read_text())[key]
    np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-5)


def store_tokenizers(folder):
    (folder / "published.json").write_text(json.dumps(PUBLISHED_TOKENIZER))
    words = tf_embag.text.Words(normalize=True)
    tokenizers = {
        "normalized": Tokenizer(["strasse", "123", "\N{THUMBS UP SIGN}"], tokenizer=words),
        "wordpiece": Tokenizer.from_pretrained(folder / "published.json"),
    }
    (folder / "published.json").unlink()
    for name, tokenizer in tokenizers.items():
        (folder / f"{name}.json").write_text(tokenizer.to_json(), encoding="utf-8")


def main():
    folder = STORED / tf_embag.__version__
    (folder / "keyed").mkdir(parents=True)
    keras.utils.set_random_seed(0)
    store_model(folder, build_model(), lambda step: batch())
    keyed = build_keyed_model()
    log = tf_embag.ChangeLog(keyed, folder / "keyed" / "changes", optimizer=True)
    store_model(folder / "keyed", keyed, keyed_batch, log)
    (folder / "keyed" / "sequence").mkdir()
    store_model(folder / "keyed" / "sequence", build_sequence_model(), sequence_batch)
    (folder / "objects.pickle").write_bytes(pickle.dumps(plain_objects()))
    (folder / "keyed" / "features.pickle").write_bytes(pickle.dumps(keyed_features()))
    # Packed, since each copy of a keyed table has megabytes of counters, nearly all of them zero.
    shutil.make_archive(folder / "keyed", "xztar", folder / "keyed")
    shutil.rmtree(folder / "keyed")
    store_tokenizers(folder)


if __name__ == "__main__":
    main()
