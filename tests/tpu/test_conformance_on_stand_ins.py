"""The conformance tests, with the CPU standing in for two TPU cores."""

import pytest
from conformance import *  # noqa: F403
from stand_ins import tpu_strategy


@pytest.fixture(params=["replicated", "V1", "V2"])
def tables(request):
    return request.param


@pytest.fixture
def on_engine(tables):
    return tables != "replicated"


@pytest.fixture
def strategy(tables):
    with tpu_strategy("UNSUPPORTED" if tables == "replicated" else tables) as strategy:
        yield strategy
