"""A coordinator that trains from its last checkpoint: `CLUSTER SHARDS FOLDER`.

A first run asks test_clusters.py to kill the worker, and later a server.
"""

import json
import sys

import tensorflow as tf
from scenarios import Case, Job, split_tables

import tf_embag
from examples.local_cluster import connect


def main(spec, shards, folder):
    strategy = connect(json.loads(spec), split_tables(int(shards)))
    coordinator = tf.distribute.experimental.coordinator.ClusterCoordinator(strategy)
    job, steps = Job(Case(), strategy.scope()), Case().steps
    manager = tf.train.CheckpointManager(tf_embag.checkpoint(job.model, job.optimizer), folder, 1)
    if manager.restore_or_initialize() is None:
        job.train_on_servers(coordinator, steps[:2])
        # Empty batches: the step that is cut short runs again, and must not move the weights twice.
        for _ in range(200):
            coordinator.schedule(job.step_on_servers, (steps[3],))
        print("kill the worker", flush=True)
        job.train_on_servers(coordinator, steps[2:3])
        manager.save()
        print("kill a server", flush=True)
        input()
    job.train_on_servers(coordinator, steps[3:])
    manager.save()


if __name__ == "__main__":
    main(*sys.argv[1:])
