"""Trains a table that is split over two parameter servers, on a cluster of local processes.

    python examples/distributed.py [--checkpoints FOLDER]

With a folder, a second run goes on from the first one's last epoch. The cluster runs in a private
network, because TensorFlow's servers obey anyone who can reach them.
"""

import argparse
import sys
import tempfile

import keras
import private_network
import tensorflow as tf
from local_cluster import LocalCluster, connect, leave

import tf_embag

ITEMS, WIDTH, BATCH = 20_000, 16, 512


def make_dataset(batches):
    """New baskets of 1 to 8 items in each epoch. The label says whether most ids are even."""

    def batch(_):
        lengths = tf.random.uniform([BATCH], 1, 9, tf.int64)
        ids = tf.random.uniform([tf.reduce_sum(lengths)], 0, ITEMS, tf.int64)
        baskets = tf.RaggedTensor.from_row_lengths(ids, lengths)
        label = 2 * tf.reduce_sum(baskets % 2, 1) < lengths
        return {"basket": baskets}, tf.cast(label, tf.float32)

    return tf.data.Dataset.range(batches).map(batch).prefetch(2)


def make_model():
    inputs = {"basket": keras.Input([None], dtype="int64", ragged=True, name="basket")}
    bag = tf_embag.layers.EmbeddingBag(ITEMS, WIDTH, combiner="sqrtn", name="items")
    model = tf_embag.Model(inputs, keras.layers.Dense(1, "sigmoid")(bag(inputs["basket"])))
    optimizer = tf_embag.optimizers.Split(
        tf_embag.optimizers.RowwiseAdagrad(0.1), keras.optimizers.Adam(0.02)
    )
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
    return model


def train(strategy, folder, epochs):
    with strategy.scope():
        model = make_model()
        # Each server writes its own rows to this checkpoint.
        manager = tf.train.CheckpointManager(tf_embag.checkpoint(model), folder, max_to_keep=1)
    for shard in model.get_layer("items").embeddings.variables:
        print(f"{shard.shape[0]} rows on {shard.device}")
    manager.restore_or_initialize()

    def end_epoch(_, logs):
        manager.save()
        epoch = int(manager.checkpoint.save_counter)
        print(f"epoch {epoch}: accuracy {logs['val_accuracy']:.3f}, loss {logs['loss']:.3f}")

    model.fit(
        make_dataset(25),
        validation_data=make_dataset(4),
        epochs=epochs,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)],
        verbose=0,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoints", help="a folder to save to and resume from")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument(
        "--open-ports",
        action="store_true",
        help="run even without a private network, so that others could run code as you",
    )
    arguments = parser.parse_args()
    if not private_network.enter() and not arguments.open_ports:
        sys.exit(
            "This machine cannot give the cluster a private network (`unshare --net`). Without "
            "one, anyone who can reach this machine could run code as you while the example runs. "
            "If a firewall or a container prevents that, pass --open-ports."
        )
    # Keras cannot train a split dense layer, so only large variables are split.
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(256 << 10, 2)
    with tempfile.TemporaryDirectory() as scratch, LocalCluster(workers=1, servers=2) as cluster:
        strategy = connect(cluster.spec, partitioner)
        train(strategy, arguments.checkpoints or scratch, arguments.epochs)
    leave()


if __name__ == "__main__":
    main()
