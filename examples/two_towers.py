"""Retrieves items for a user with two towers, and prints Recall@20 and NDCG@20.

    python examples/two_towers.py [train.txt [test.txt]]

Each line of a file is a user, followed by that user's items. Without a test file, a random part of
each user's items is held out, and without any file it uses MovieLens. It needs keras-rs.
"""

import argparse
import pathlib
import time

import interactions
import keras
import keras_rs
import numpy as np
import tensorflow as tf

import tf_embag

K = 20
HELD_OUT = 0.15
TARGET_SHARE = 0.5  # in each step, this part of a user's items is predicted from the rest
TEMPERATURE = 0.125
POPULARITY = 0.5  # the weight in an item's score of the logarithm of its count


class TwoTowers(tf_embag.Model):
    """Both towers read one table. A user's vector is the direction of their items' sum."""

    def __init__(self, counts: np.ndarray, width: int, negatives: int, batch_share: float):
        super().__init__()
        self.items = tf_embag.layers.EmbeddingBag(
            len(counts),
            width,
            combiner="sum",
            embeddings_initializer=keras.initializers.RandomNormal(stddev=0.01),
            name="items",
        )
        self.negatives = negatives
        self.popularity = tf.constant(POPULARITY * np.log1p(counts), tf.float32)
        # The chance that an item is among a step's candidates, as a target or as a uniform draw.
        missed = (1 - TARGET_SHARE * batch_share) ** counts * (1 - 1 / len(counts)) ** negatives
        self.chance = tf.constant(1 - missed, tf.float32)
        self.correction = keras_rs.layers.SamplingProbabilityCorrection()

    def call(self, history):
        """The user tower. Its last column, of ones, picks up the items' popularity."""
        direction = tf.math.l2_normalize(self.items(history), axis=1)
        return tf.pad(direction / TEMPERATURE, [[0, 0], [0, 1]], constant_values=1)

    def item_tower(self, ids):
        direction = tf.math.l2_normalize(self.items(ids), axis=1)
        return tf.concat([direction, tf.gather(self.popularity, ids)[:, None]], axis=1)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        """A softmax over the targets of all the batch's users, and some uniform draws."""
        history, targets, users = x, y, y_pred
        draws = tf.random.uniform([self.negatives], 0, self.items.input_dim, tf.int64)
        candidates, _ = tf.unique(tf.concat([targets.values, draws], 0))
        scores = tf.matmul(users, self.item_tower(candidates), transpose_b=True)
        scores = self.correction(scores, tf.gather(self.chance, candidates))

        columns = tf.tensor_scatter_nd_update(
            tf.fill([self.items.input_dim], tf.constant(-1, tf.int64)),
            candidates[:, None],
            tf.range(tf.size(candidates, tf.int64)),
        )
        scores = interactions.without(scores, tf.gather(columns, history))
        totals = tf.gather(tf.reduce_logsumexp(scores, axis=1), targets.value_rowids())
        right = tf.gather_nd(scores, interactions.places(tf.gather(columns, targets)))
        return tf.math.divide_no_nan(
            tf.reduce_sum(totals - right), tf.cast(tf.size(right), "float32")
        )


def split(items: tf.RaggedTensor, share: float = TARGET_SHARE):
    """Each user's items in two random parts, of which the second has that share."""
    chosen = items.with_values(tf.random.uniform(tf.shape(items.values)) < share)
    return tf.ragged.boolean_mask(items, ~chosen), tf.ragged.boolean_mask(items, chosen)


def load(train_path: pathlib.Path | None, test_path: pathlib.Path | None):
    """The number of items, and each user's distinct training and test items."""
    train = interactions.read(train_path)
    test = {} if test_path is None else interactions.read(test_path)
    users = list(train | test)
    parts = ([list(dict.fromkeys(part.get(user, []))) for user in users] for part in (train, test))
    count, (train, test) = interactions.numbered(*parts)
    return count, *(split(train, HELD_OUT) if test_path is None else (train, test))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", nargs="?", type=pathlib.Path)
    parser.add_argument("test", nargs="?", type=pathlib.Path)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=256, help="users in each step")
    parser.add_argument("--negatives", type=int, default=1024, help="uniform draws in each step")
    parser.add_argument("--learning-rate", type=float, default=0.03)
    options = parser.parse_args(arguments)
    keras.utils.set_random_seed(0)

    count, train, test = load(options.train, options.test)
    users, counts = int(train.nrows()), np.bincount(train.values, minlength=count)
    batch_size = min(options.batch_size, users)
    batches = tf.data.Dataset.range(users).shuffle(users).batch(batch_size, drop_remainder=True)
    batches = batches.map(lambda chosen: split(tf.gather(train, chosen)))

    model = TwoTowers(counts, options.width, options.negatives, batch_size / users)
    steps = options.epochs * len(batches)
    rate = keras.optimizers.schedules.PolynomialDecay(options.learning_rate, steps)
    model.compile(tf_embag.optimizers.RowwiseAdagrad(rate), jit_compile=False)
    start = time.perf_counter()
    model.fit(batches, epochs=options.epochs, shuffle=False, verbose=2)
    print(f"trained for {time.perf_counter() - start:.0f} s")

    ranked = interactions.best_unseen(model(train), model.item_tower(tf.range(count)), train, K)
    recall, ndcg = interactions.recall_and_ndcg(ranked, test)
    print(f"Recall@{K}: {recall:.4f}, NDCG@{K}: {ndcg:.4f}")


if __name__ == "__main__":
    main()
