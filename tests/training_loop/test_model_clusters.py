"""`tf_embag.Model` on clusters of local processes, each cluster in a private network."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PRIVATELY = [sys.executable, ROOT / "examples/private_network.py"]
PYTEST = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=short", "-p", "no:cacheprovider"]

pytestmark = pytest.mark.slow

TWO_WORKERS = """
import json, os, subprocess, sys

cluster = {"worker": ["127.0.0.1:20000", "127.0.0.1:20001"]}
configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
workers = [
    subprocess.Popen(sys.argv[1:], env=os.environ | {"TF_CONFIG": json.dumps(config)})
    for config in configs
]
sys.exit(any([worker.wait() for worker in workers]))
"""


def run(*command, **environment):
    path = os.pathsep.join(map(str, [ROOT, HERE.parent]))
    return subprocess.run(
        ["timeout", "-s", "KILL", "400", *map(str, command)],  # it kills the whole group
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def launcher():
    """Where a container forbids private networks, these clusters run as the other tests' do."""
    return PRIVATELY if run(*PRIVATELY, "true").returncode == 0 else []


def test_two_workers(launcher, tmp_path):
    tests = [*PYTEST, HERE / "model_on_workers.py"]
    done = run(*launcher, sys.executable, "-c", TWO_WORKERS, *tests, SHARED=str(tmp_path))
    assert done.returncode == 0, done.stdout


def test_parameter_servers(launcher):
    done = run(*launcher, *PYTEST, HERE / "model_on_servers.py")
    assert done.returncode == 0, done.stdout


def test_a_private_network_shares_no_port_with_the_machine(launcher):
    if not launcher:
        pytest.skip("This machine cannot make a private network.")
    with socket.create_server(("127.0.0.1", 0)) as outside:
        listen = f"import socket; socket.create_server({outside.getsockname()})"
        assert run(sys.executable, "-c", listen).returncode != 0
        assert run(*launcher, sys.executable, "-c", listen).returncode == 0


def test_without_a_private_network_the_example_starts_nothing_unless_asked(tmp_path):
    (tmp_path / "unshare").symlink_to("/bin/false")
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    command = "env", "-u", "TF_EMBAG_PRIVATE_NETWORK", sys.executable
    done = run(*command, ROOT / "examples/distributed.py", PATH=path)
    assert done.returncode == 1 and "--open-ports" in done.stdout and "rows on" not in done.stdout
