"""Fixtures and settings for the whole suite.

pytest puts this folder on `sys.path`, so any test can import `reference`.
"""

import ctypes
import gc
import os
import random

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_embag

PORTABLE_ONLY = os.environ.get("TF_EMBAG_TEST_PORTABLE_ONLY") == "1"

# With oneDNN, which is on by default on recent CPUs, TensorFlow keeps freed tensors in a pool. A
# copy that fits into the pool would be invisible to the tests that measure memory.
os.environ["TF_ONEDNN_USE_SYSTEM_ALLOCATOR"] = "1"

# Devices are fixed once TensorFlow runs its first op, which a test module's import may do.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

keras.utils.set_random_seed(0)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    # The `backend` fixture holds no state that one example could leave for the next.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes long or much memory; `make test` leaves it out")
    config.addinivalue_line("markers", "native: needs the op library")
    config.addinivalue_line("markers", "slow_on_portable: slow with that backend's large graphs")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_on_portable") and not item.get_closest_marker("native"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each garbage collection would visit all of TensorFlow's modules again


def pytest_runtest_setup(item):
    # Only the variable skips these, so that a broken build fails and cannot pass by skipping.
    if PORTABLE_ONLY and item.get_closest_marker("native"):
        pytest.skip("TF_EMBAG_TEST_PORTABLE_ONLY=1")


@pytest.fixture(params=[pytest.param("native", marks=pytest.mark.native), "portable"])
def backend(request):
    """Runs the test once on each backend, and gives the backend's name."""
    if request.param == "native" and tf.config.get_visible_devices("GPU"):
        pytest.skip("the simulated GPUs have no CUDA kernels")
    with tf_embag.backend(request.param):
        yield request.param


@pytest.fixture
def freeing_tables():
    """Frees a test's large tables, which reference cycles keep until a full garbage collection."""
    yield
    gc.collect()


@pytest.fixture(scope="session")
def mirrored():
    """The process's one MirroredStrategy: the collectives of two would collide."""
    kind = "GPU" if len(tf.config.list_logical_devices("GPU")) > 1 else "CPU"
    return tf.distribute.MirroredStrategy([f"{kind}:0", f"{kind}:1"])


@pytest.fixture(autouse=True)
def seeded():
    # Keras's initializers draw their seeds from `random`. Seeding TensorFlow for each test would
    # empty its cache of kernels, and make eager tests several times slower.
    random.seed(0)
    np.random.seed(0)


@pytest.fixture(scope="module")
def private_network():
    """Gives this thread, and the servers that it starts, a network that nothing else can reach.

    That takes root. For another user, run pytest under examples/private_network.py.
    """
    from examples.private_network import start_loopback

    libc, new_network = ctypes.CDLL(None), 0x40000000
    with open("/proc/thread-self/ns/net") as usual:
        if entered := libc.unshare(new_network) == 0:
            start_loopback()
        yield
        if entered:
            assert libc.setns(usual.fileno(), new_network) == 0
