"""Trains a table that is split over two parameter servers, on a cluster of local processes.

    python examples/distributed.py [--checkpoints FOLDER]

With a folder, a second run goes on from the first one's last epoch.
"""

import argparse
import tempfile

import keras
import numpy as np
import tensorflow as tf
from local_cluster import LocalCluster, connect, leave

import tf_embag

ITEMS, WIDTH, BATCH, STEPS_PER_EPOCH = 20_000, 16, 512, 25


def make_dataset():
    """Endless baskets of 1 to 8 items. The label says whether most of their ids are even."""

    def batch(_):
        lengths = tf.random.uniform([BATCH], 1, 9, tf.int64)
        ids = tf.random.uniform([tf.reduce_sum(lengths)], 0, ITEMS, tf.int64)
        baskets = tf.RaggedTensor.from_row_lengths(ids, lengths)
        return baskets, 2 * tf.reduce_sum(baskets % 2, 1) < lengths

    return tf.data.Dataset.range(1).repeat().map(batch).prefetch(2)


def make_model():
    baskets = keras.Input([None], dtype="int64", ragged=True)
    pooled = tf_embag.layers.EmbeddingBag(ITEMS, WIDTH, combiner="sqrtn", name="items")(baskets)
    model = keras.Model(baskets, keras.layers.Dense(1)(pooled))
    model.compile(
        tf_embag.optimizers.Split(
            tf_embag.optimizers.RowwiseAdagrad(0.1, initial_accumulator_value=0.0),
            keras.optimizers.Adam(0.02),
        )
    )
    return model


def train(strategy, folder, epochs):
    coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        model = make_model()
    for shard in model.get_layer("items").embeddings.variables:
        print(f"{shard.shape[0]} rows on {shard.device}")
    manager = tf.train.CheckpointManager(tf_embag.checkpoint(model), folder, max_to_keep=1)
    manager.restore_or_initialize()

    def learn(baskets, labels):
        with tf.GradientTape() as tape:
            logits = model(baskets, training=True)[:, 0]
            loss = keras.losses.binary_crossentropy(labels, logits, from_logits=True)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights))
        return loss

    @tf.function
    def step(batches):
        return strategy.run(learn, next(batches))

    batches = iter(coordinator.create_per_worker_dataset(make_dataset))
    for _ in range(epochs):
        losses = [coordinator.schedule(step, (batches,)) for _ in range(STEPS_PER_EPOCH)]
        coordinator.join()
        manager.save()
        epoch = int(manager.checkpoint.save_counter)
        print(f"epoch {epoch}: loss {np.mean(coordinator.fetch(losses)):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoints", help="a folder to save to and resume from")
    parser.add_argument("--epochs", type=int, default=8)
    arguments = parser.parse_args()
    # Keras cannot train a split dense layer, so only large variables are split.
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(256 << 10, 2)
    with tempfile.TemporaryDirectory() as scratch, LocalCluster(workers=1, servers=2) as cluster:
        strategy = connect(cluster.spec, partitioner)
        train(strategy, arguments.checkpoints or scratch, arguments.epochs)
    leave()


if __name__ == "__main__":
    main()
