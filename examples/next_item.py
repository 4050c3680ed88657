"""Predicts each user's next item with self-attention (SASRec), and prints HR@10 and NDCG@10.

    python examples/next_item.py [sequences.txt]

Each line of the file is a user, followed by that user's items, oldest first. Each user's last item
is held out, and ranked among all items. If users never repeat an item, their earlier ones are left
out. Without a file it uses MovieLens. It needs keras-rs.
"""

import argparse
import pathlib
import sys

import interactions
import keras
import keras_rs
import numpy as np
import tensorflow as tf

import tf_embag

K = 10
DROPOUT = 0.2
NEGATIVES = 256


class Block(keras.Layer):
    """Attention over the earlier positions, and then a small network at each position."""

    def __init__(self, width: int):
        super().__init__()
        self.norm = keras.layers.LayerNormalization()
        self.attention = keras.layers.MultiHeadAttention(1, width, dropout=DROPOUT)
        self.network = keras.Sequential(
            [
                keras.layers.LayerNormalization(),
                keras.layers.Dense(width, "relu"),
                keras.layers.Dropout(DROPOUT),
                keras.layers.Dense(width),
            ]
        )

    def call(self, states, training=False):
        # Padding comes last, so the causal mask also hides it from every real position.
        normed = self.norm(states)
        states += self.attention(normed, normed, use_causal_mask=True, training=training)
        return states + self.network(states, training=training)


class SASRec(tf_embag.Model):
    def __init__(self, counts: np.ndarray, width: int, length: int, blocks: int = 2):
        super().__init__()
        self.counts, self.length = tf.constant(counts, tf.float32), length
        items = tf_embag.Table("items", len(counts), width)
        recent = tf_embag.Feature(items, combiner=None, max_length=length, keep="last")
        self.tables = tf_embag.layers.EmbeddingBagCollection(
            {"history": recent, "candidates": items}
        )
        self.positions = self.add_weight((length, width), "uniform", name="positions")
        self.dropout = keras.layers.Dropout(DROPOUT)
        self.blocks = [Block(width) for _ in range(blocks)]
        self.norm = keras.layers.LayerNormalization()
        self.correction = keras_rs.layers.SamplingProbabilityCorrection()

    def vectors(self, feature: str, ids):
        return self.tables({feature: ids})[feature]

    def call(self, history, training=False):
        """For each of the latest positions, the vector that scores the item after it."""
        states = self.dropout(self.vectors("history", history) + self.positions, training=training)
        for block in self.blocks:
            states = block(states, training=training)
        return self.norm(states)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        """At each position, a softmax over all the batch's targets and some uniform draws."""
        count, targets = len(self.counts), y.values
        draws = tf.random.uniform([NEGATIVES], 0, count, tf.int64)
        candidates, columns = tf.unique(tf.concat([targets, draws], 0))
        states = y_pred[tf.sequence_mask(y.row_lengths(), self.length)]
        scores = tf.matmul(states, self.vectors("candidates", candidates), transpose_b=True)

        shares = tf.gather(self.counts, candidates) / tf.reduce_sum(self.counts)
        expected = shares * tf.cast(tf.size(targets), tf.float32) + NEGATIVES / count
        scores = self.correction(scores, 1 - tf.exp(-expected))  # the chance of being a candidate
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(columns[:-NEGATIVES], scores)
        return tf.reduce_mean(losses)

    def predict_step(self, history):
        last = tf.minimum(history.row_lengths(), self.length) - 1
        return tf.gather(self(history), last, batch_dims=1)


def random_stretch(sequences: tf.RaggedTensor, length: int):
    """The inputs and targets of a step. Each step takes another part of a long history."""
    lengths = sequences.row_lengths()
    draws = tf.random.uniform(tf.shape(lengths), 0, 2**62, tf.int64)
    ends = tf.minimum(length + 1 + draws % lengths, lengths)
    items = tf.gather(
        sequences, tf.ragged.range(tf.maximum(ends - length - 1, 0), ends), batch_dims=1
    )
    return items[:, :-1], items[:, 1:]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=pathlib.Path)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--length", type=int, default=50, help="the latest items that are read")
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args(arguments)
    keras.utils.set_random_seed(0)

    lists = [items for items in interactions.read(options.file).values() if len(items) >= 3]
    if not lists:
        sys.exit(f"No user in {options.file} has 3 items: two to train on, and one to test.")
    count, (sequences,) = interactions.numbered(lists)
    train, test = sequences[:, :-1], sequences[:, -1:]
    users = tf.data.Dataset.range(len(lists))

    def batches(users: tf.data.Dataset) -> tf.data.Dataset:
        return users.batch(options.batch_size).map(lambda chosen: tf.gather(train, chosen))

    counts = np.bincount(train.values, minlength=count)
    model = SASRec(counts, options.width, options.length)
    model.compile(tf_embag.optimizers.Adam(3e-3), jit_compile=False)
    steps = batches(users.shuffle(len(lists))).map(lambda x: random_stretch(x, options.length))
    model.fit(steps, epochs=options.epochs, shuffle=False, verbose=2)

    repeats = any(len(set(items[:-1])) < len(items) - 1 for items in lists)
    seen = train[:, :0] if repeats else train
    popularity = np.log1p(counts, dtype="float32")
    for name, states, items in [
        ("most popular", tf.ones([len(lists), 1]), popularity[:, None]),
        (
            "SASRec",
            model.predict(batches(users), verbose=0),
            model.vectors("candidates", tf.range(count)),
        ),
    ]:
        ranked = interactions.best_unseen(states, items, seen, K)
        hit_rate, ndcg = interactions.recall_and_ndcg(ranked, test)
        print(f"{name}: HR@{K}: {hit_rate:.4f}, NDCG@{K}: {ndcg:.4f}")


if __name__ == "__main__":
    main()
