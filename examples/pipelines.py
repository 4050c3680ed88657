"""Trains one model from Parquet list columns, and again from TFRecord `tf.Example`s.

Each row is a bag of items with a weight for each, and a label. The data is generated: the label
says whether the even items outweigh the odd ones. Some bags are empty, and some are null.
"""

import pathlib
import tempfile

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import tf_embag

ITEMS, BATCH_SIZE = 50, 128
SCHEMA = pa.schema(
    {"items": pa.list_(pa.int64()), "weights": pa.list_(pa.float32()), "label": pa.float32()}
)


def read_parquet(path: str, batch_size: int = BATCH_SIZE) -> tf.data.Dataset:
    """Streams batches from list columns. Null and empty lists are empty bags."""
    return tf_embag.dataset(path, batch_size)


def read_tfrecord(path: str, batch_size: int = BATCH_SIZE) -> tf.data.Dataset:
    """Parses a batch of `tf.Example`s at a time. Missing and empty features are empty bags."""
    features = {
        "items": tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64),
        "weights": tf.io.RaggedFeature(tf.float32, row_splits_dtype=tf.int64),
        "label": tf.io.FixedLenFeature([], tf.float32),
    }
    records = tf.data.TFRecordDataset(path).batch(batch_size)
    return records.map(lambda batch: tf.io.parse_example(batch, features))


def read_with_tensorflow_io(path: str, batch_size: int = BATCH_SIZE) -> tf.data.Dataset:
    """Reads Parquet whose bags are text, such as "3 7", and never null. TensorFlow 2.17 only."""
    import tensorflow_io as tfio

    def parse(columns: dict) -> dict:
        return {
            "items": tf.strings.to_number(tf.strings.split(columns[b"items"]), tf.int64),
            "weights": tf.strings.to_number(tf.strings.split(columns[b"weights"]), tf.float32),
            "label": columns[b"label"],
        }

    return tfio.IODataset.from_parquet(path).batch(batch_size).map(parse)


def generate(count: int, seed: int) -> list[dict]:
    random = np.random.default_rng(seed)
    rows = []
    for length in random.integers(0, 12, count):
        items, weights = random.integers(0, ITEMS, length), random.exponential(size=length)
        label = float(np.where(items % 2, -weights, weights).sum() > 0)
        is_null = length == 0 and random.random() < 0.5
        bag = {} if is_null else {"items": items.tolist(), "weights": weights.tolist()}
        rows.append(bag | {"label": label})
    return rows


def write_parquet(rows: list[dict], path: str) -> None:
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path, row_group_size=1000)


def write_tfrecord(rows: list[dict], path: str) -> None:
    with tf.io.TFRecordWriter(path) as writer:
        for row in rows:
            example = tf.train.Example()
            feature = example.features.feature
            feature["label"].float_list.value.append(row["label"])
            if "items" in row:
                feature["items"].int64_list.value.extend(row["items"])
                feature["weights"].float_list.value.extend(row["weights"])
            writer.write(example.SerializeToString())


def train(batches: tf.data.Dataset, test_batches: tf.data.Dataset) -> float:
    """Returns the test accuracy."""
    items = keras.Input([None], dtype="int64", ragged=True, name="items")
    weights = keras.Input([None], ragged=True, name="weights")
    pooled = tf_embag.layers.EmbeddingBag(ITEMS, 8, combiner="sum")(items, weights)
    model = tf_embag.Model(
        {"items": items, "weights": weights}, keras.layers.Dense(1, "sigmoid")(pooled)
    )
    model.compile(tf_embag.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])

    def for_keras(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(lambda b: ({n: b[n] for n in model.input}, b["label"])).prefetch(2)

    model.fit(for_keras(batches), epochs=3, verbose=0)
    return model.evaluate(for_keras(test_batches), verbose=0)[1]


def main() -> None:
    formats = {
        "Parquet": (write_parquet, read_parquet),
        "TFRecord": (write_tfrecord, read_tfrecord),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (write, read) in formats.items():
            train_path, test_path = (str(pathlib.Path(folder, part)) for part in ("train", "test"))
            write(generate(4000, seed=0), train_path)
            write(generate(1000, seed=1), test_path)
            keras.utils.set_random_seed(0)
            accuracy = train(read(train_path), read(test_path))
            print(f"{name}, generated data: test accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
