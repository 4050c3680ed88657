"""The simulated GPUs behave as the other tests assume."""

import numpy as np
import pytest
import tensorflow as tf
from simulated_gpu import COUNT, crossings, needs_gpus, tensors_up_to

pytestmark = needs_gpus(1)


def test_tensorflow_places_variables_as_with_a_real_gpu():
    assert len(tf.config.list_logical_devices("GPU")) == COUNT
    assert tf.Variable([1.0]).device.endswith("GPU:0")
    assert tf.Variable([1], dtype=tf.int32).device.endswith("CPU:0")  # it has no GPU kernel


def test_a_copy_to_the_host_and_a_scatter_of_integers_are_recorded():
    floats, integers = tf.Variable(tf.ones([100])), tf.Variable(tf.ones([100], tf.int64))
    with crossings() as sizes:
        floats.numpy()
    assert sizes == [400]
    with crossings() as sizes:
        integers.scatter_update(tf.IndexedSlices(np.int64([7]), np.int64([0])))
    assert sizes.count(800) == 2


def test_a_gpu_can_run_out_of_memory():
    with tensors_up_to(1000), pytest.raises(tf.errors.ResourceExhaustedError):
        tf.fill([251], 1.0)


@needs_gpus(2)
def test_two_gpus_add_a_segment_in_different_orders():
    def total(device):
        with tf.device(device):
            return tf.math.unsorted_segment_sum([1.0, 1e8, -1e8], [0, 0, 0], 1).numpy().item()

    assert (total("GPU:0"), total("GPU:1")) == (0, 1)
