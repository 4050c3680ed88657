"""Trains a text classifier on one CSV file, and prints its accuracy on another."""

import argparse
import csv
import json
import math
import pathlib
import sys

import keras
import numpy as np
import pandas as pd

import tf_embag

EPOCHS, BATCH, WIDTH, RATE, DROPOUT = 8, 32, 64, 0.01, 0.5


def build_model(texts: np.ndarray, classes: int) -> keras.Model:
    """Returns a model from raw strings to logits, with its vocabulary taken from `texts`."""
    tokenizer = tf_embag.layers.Tokenizer(word_ngrams=2, char_ngrams=(2, 5))
    tokenizer.adapt(texts, max_tokens=1_000_000)
    bag = tf_embag.layers.EmbeddingBag(tokenizer.vocabulary_size(), WIDTH, combiner="sqrtn")
    head = [keras.layers.Dropout(DROPOUT), keras.layers.Dense(classes, name="logits")]
    return keras.Sequential([keras.Input((), dtype="string", name="text"), tokenizer, bag, *head])


def train(texts: np.ndarray, targets: np.ndarray) -> keras.Model:
    """Returns a model trained on strings and their class numbers."""
    model = build_model(texts, int(targets.max()) + 1)
    steps = EPOCHS * math.ceil(len(texts) / BATCH)
    optimizer = tf_embag.optimizers.Adam(keras.optimizers.schedules.PolynomialDecay(RATE, steps, 0))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(texts, targets, batch_size=BATCH, epochs=EPOCHS, verbose=2)
    return model


def read(path: str, text: str | None = None, label: str | None = None) -> np.ndarray:
    """Returns the texts and the labels, from the named columns or else the first two."""
    csv.field_size_limit(2**31 - 1)
    as_written = {"header": None, "dtype": str, "keep_default_na": False, "encoding": "utf-8-sig"}
    try:
        rows = pd.read_csv(path, sep=None, engine="python", **as_written).fillna("").map(str.strip)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"{path}: expected UTF-8 CSV whose first line names the columns: {error}")
    names = list(rows.iloc[0])
    others = (name for name in names if name not in (text, label))
    text, label = text or next(others, ""), label or next(others, "")
    if not (text and label and names.count(text) == names.count(label) == 1):
        sys.exit(f"{path}: line 1 must name the --text and --label columns, but it has {names}.")
    rows = rows.set_axis(names, axis=1)[[text, label]][1:]
    rows = rows[(rows != "").any(axis=1)]
    if len(bad := rows.index[rows[label].isin(["", label])]):
        sys.exit(f"{path}, row {bad[0] + 1}: the label is missing, or line 1 is not the header.")
    if rows.empty:
        sys.exit(f"{path}: there are no rows below the header.")
    return rows.to_numpy(object).T


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", metavar="TRAIN.csv")
    parser.add_argument("test", metavar="TEST.csv")
    parser.add_argument("--text", metavar="COLUMN", help="the text column (default: the first)")
    parser.add_argument("--label", metavar="COLUMN", help="the label column (default: the second)")
    parser.add_argument("--save", type=pathlib.Path, metavar="PATH", help=".keras, or a SavedModel")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    keras.utils.set_random_seed(args.seed)

    texts, labels = read(args.train, args.text, args.label)
    test_texts, test_labels = read(args.test, args.text, args.label)
    classes, targets = np.unique(labels, return_inverse=True)
    if len(classes) > min(len(set(texts)), max(len(texts) // 2, 20)):
        sys.exit(f"{args.train}: too few texts for {len(classes)} labels. Set --text and --label.")
    unseen = set(test_labels) - set(classes)
    if unseen == set(test_labels):
        sys.exit(f"{args.test}: none of its labels is in {args.train}. Set --text and --label.")
    if unseen:
        print(f"{len(unseen)} test labels, such as {min(unseen)!a}, are new and count as errors.")

    model = train(texts, targets)
    if args.save:
        args.save.parent.mkdir(parents=True, exist_ok=True)
        save = keras.saving.save_model if args.save.suffix == ".keras" else tf_embag.export
        save(model, str(args.save))
        pathlib.Path(f"{args.save}.labels.json").write_text(json.dumps(list(classes)))
    predicted = classes[model.predict(test_texts, batch_size=1024, verbose=0).argmax(axis=1)]
    print(f"Test accuracy: {np.mean(predicted == test_labels):.4f}")


if __name__ == "__main__":
    main()
