"""Warm starts and change logs on a cluster of local processes."""

import json

import pytest
from test_clusters import pytest_of

from examples.local_cluster import LocalCluster


@pytest.mark.slow
@pytest.mark.native
def test_retraining_on_two_servers(private_network, tmp_path):
    with LocalCluster(workers=1, servers=2) as cluster:
        about = json.dumps(cluster.spec)
        with pytest_of("retraining_on_servers.py", tmp_path / "log", CLUSTER=about) as coordinator:
            coordinator.finish()
