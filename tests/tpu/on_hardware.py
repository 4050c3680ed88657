"""The conformance tests on a real TPU: `TPU_NAME=local python -m pytest tests/tpu/on_hardware.py`.

The file's name keeps pytest from collecting it otherwise. TPUClusterResolver asks a cloud service,
so it is made only here, and only once TPU_NAME is set.
"""

import os

import pytest
import tensorflow as tf
from conformance import *  # noqa: F403


@pytest.fixture(scope="session")
def resolver():
    if not os.environ.get("TPU_NAME"):
        pytest.fail("Set TPU_NAME to the TPU's name, or to 'local' on a TPU VM.", pytrace=False)
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(os.environ["TPU_NAME"])
    tf.config.experimental_connect_to_cluster(resolver)
    return resolver


@pytest.fixture
def strategy(resolver):
    tf.tpu.experimental.initialize_tpu_system(resolver)  # anew, since V1 is set up once a system
    return tf.distribute.TPUStrategy(resolver)


@pytest.fixture(params=[False, True], ids=["replicated", "engine"])
def on_engine(request, strategy):
    feature = strategy.extended.tpu_hardware_feature.embedding_feature
    if request.param and feature.name == "UNSUPPORTED":
        pytest.skip("This TPU has no embedding engine.")
    return request.param
