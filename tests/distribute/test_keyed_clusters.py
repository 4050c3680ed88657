"""Keyed tables on clusters of local processes."""

import json

import pytest
from test_clusters import pytest_of

from examples.local_cluster import LocalCluster, free_addresses

pytestmark = [pytest.mark.slow, pytest.mark.native, pytest.mark.usefixtures("private_network")]


def test_keys_on_two_workers(tmp_path):
    spec = {"worker": free_addresses(2)}

    def worker(index):
        config = json.dumps({"cluster": spec, "task": {"type": "worker", "index": index}})
        return pytest_of("keys_on_workers.py", tmp_path / f"{index}.log", TF_CONFIG=config)

    with worker(0) as first, worker(1) as second:
        first.finish()
        second.finish()


def test_keys_on_two_servers_with_two_workers(tmp_path):
    with LocalCluster(workers=2, servers=2) as cluster:
        about = json.dumps(cluster.spec)
        with pytest_of("keys_on_servers.py", tmp_path / "log", CLUSTER=about) as coordinator:
            coordinator.finish()
