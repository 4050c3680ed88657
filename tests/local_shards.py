"""Sharded tables in one process, on its two logical CPUs, for the tests that need no cluster."""

import types

import numpy as np
import tensorflow as tf

from tf_embag._internals.tf_variables import ShardedVariable


def sharded(table, shards=3):
    variables = []
    for i, rows in enumerate(np.array_split(table, shards)):
        with tf.device(f"CPU:{i % 2}"):
            variables.append(tf.Variable(rows))
    return ShardedVariable(variables)


def splitting_tables(shards, only=""):
    """A scope that splits the bag layers' tables, as a strategy's partitioner would."""

    def create(next_creator, **kwargs):
        draw, shape = kwargs["initial_value"], kwargs["shape"]
        is_table = getattr(draw, "__name__", None) == "initial_value"
        if shards == 1 or not is_table or only not in kwargs["name"]:
            return next_creator(**kwargs)
        variables = []
        for i, rows in enumerate(np.array_split(np.arange(shape[0]), shards)):
            info = types.SimpleNamespace(shape=(len(rows), shape[1]), offset=(int(rows[0]), 0))
            with tf.device(f"CPU:{i % 2}"):
                part = {"initial_value": draw(shard_info=info), "shape": info.shape}
                variables.append(next_creator(**kwargs | part))
        return ShardedVariable(variables)

    return tf.variable_creator_scope(create)


def whole(gradients):
    """The dense gradient of a table, from those of its shards."""
    return np.concatenate([tf.convert_to_tensor(gradient).numpy() for gradient in gradients])
