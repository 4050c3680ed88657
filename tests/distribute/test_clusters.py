"""Clusters of local processes. A strategy takes over its process, so none is made in this one."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from scenarios import Case, Job

import tf_embag
from examples.local_cluster import LocalCluster, free_addresses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_network")]

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SECONDS = 400  # for any one process: several times what it needs on two busy cores


class Program:
    """A Python process in a group of its own, killed on leaving, or by `timeout` if pytest dies."""

    def __init__(self, log, *arguments, **environment):
        path = os.pathsep.join(map(str, [ROOT, HERE.parent]))
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                ["timeout", "-s", "KILL", str(SECONDS), sys.executable, *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": path} | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def expect(self, line):
        assert self.process.stdout.readline().strip() == line, self.log.read_text()

    def finish(self, succeeds=True):
        """Gives all that it printed, once it has ended and left no process behind."""
        output = self.process.communicate("\n")[0] + self.log.read_text()
        assert (self.process.returncode == 0) == succeeds, output
        with pytest.raises(ProcessLookupError):
            os.killpg(self.process.pid, 0)
        return output


def pytest_of(name, log, **environment):
    options = ["-x", "-q", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
    return Program(log, "-m", "pytest", *options, HERE / name, **environment)


@pytest.fixture(scope="module")
def cluster(private_network):
    with LocalCluster(workers=1, servers=2) as running:
        yield running


def test_two_workers(tmp_path):
    spec = {"worker": free_addresses(2)}

    def worker(index):
        config = json.dumps({"cluster": spec, "task": {"type": "worker", "index": index}})
        return pytest_of("on_workers.py", tmp_path / f"{index}.log", TF_CONFIG=config)

    with worker(0) as first, worker(1) as second:
        first.finish()
        second.finish()


def test_a_worker_with_two_servers(cluster, tmp_path):
    about = {"CLUSTER": json.dumps(cluster.spec)}
    about["WORKER_PID"] = str(cluster.processes["worker", 0].pid)
    with pytest_of("on_servers.py", tmp_path / "log", **about) as coordinator:
        coordinator.finish()


def test_training_outlives_a_worker_and_resumes_after_a_server_dies(cluster, tmp_path):
    def coordinator(shards):
        script = HERE / "interrupted_training.py"
        return Program(tmp_path / "log", script, json.dumps(cluster.spec), shards, tmp_path)

    with coordinator(shards=2) as first:
        first.expect("kill the worker")
        cluster.kill("worker", 0)
        cluster.start("worker", 0)
        first.expect("kill a server")
        cluster.kill("ps", 1)
        output = first.finish(succeeds=False)
    assert "Worker /job:worker/replica:0/task:0 failed" in output
    error = output.rpartition("Traceback")[2]
    assert "UnavailableError" in error
    assert "/job:ps/replica:0/task:1" in error

    cluster.start("ps", 1)
    with coordinator(shards=3) as second:
        second.finish()
    restored, expected = Job(Case()), Job(Case()).train_alone()
    checkpoint = tf_embag.checkpoint(restored.model, restored.optimizer)
    checkpoint.restore(tf.train.latest_checkpoint(tmp_path)).assert_consumed()
    assert restored.optimizer.iterations.numpy() >= 205
    restored.optimizer.iterations.assign(expected.optimizer.iterations)
    restored.assert_matches(expected)


def test_the_example_learns_and_stops_its_cluster(tmp_path):
    with Program(tmp_path / "log", ROOT / "examples/distributed.py", "--open-ports") as example:
        lines = example.finish().splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("epoch")]
    assert losses[-1] < losses[0] / 2
