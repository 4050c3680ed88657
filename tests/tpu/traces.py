"""Reads a traced step, before and after TensorFlow's TPU bridge."""

import re

import tensorflow as tf


def trace(strategy, step, *args):
    @tf.function(autograph=False)
    def run(*args):
        return strategy.run(step, args)

    return run.get_concrete_function(*args)


def ops_of(function, kind):
    return [op for op in function.graph.get_operations() if op.type == kind]


def bridged(function):
    """The text of the host's program and of the chip's, once the real bridge has parted them."""
    pipeline = "tf-replicated-clustering-bridge-v2"
    text = tf.mlir.experimental.convert_function(function, pass_pipeline=pipeline)
    (name,) = re.findall(r"tf_device\.cluster_func.*?func = (@\w+)", text)
    host, _, chip = text.partition(f"func.func private {name}(")
    return host, chip


def waits_for_host(chip):
    """Whether the chip calls the host in the middle of its step."""
    return "_XlaHostComputeMlir" in chip
