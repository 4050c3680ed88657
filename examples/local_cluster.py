"""A parameter-server cluster of local processes, for the example, the benchmark and the tests.

On a real cluster, each worker and server runs what `serve` does, and a scheduler starts them.
The tasks listen on every interface, so start them within `private_network`.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys

import tensorflow as tf

import tf_embag  # noqa: F401  (a server can run the op only once it has loaded it)

os.environ["GRPC_FAIL_FAST"] = "use_caller"  # or a dead task is waited for, and not reported


class LocalCluster:
    """Starts the tasks, and stops them on leaving its `with` block or when this process dies."""

    def __init__(self, workers=1, servers=2):
        addresses = free_addresses(workers + servers)
        self.spec = {"worker": addresses[:workers], "ps": addresses[workers:]}
        self.processes = {}

    def __enter__(self):
        for job, addresses in self.spec.items():
            for task in range(len(addresses)):
                self.start(job, task)
        return self

    def __exit__(self, *error):
        for job, task in list(self.processes):
            self.kill(job, task)

    def start(self, job, task):
        command = [sys.executable, __file__, json.dumps(self.spec), job, str(task)]
        self.processes[job, task] = subprocess.Popen(command, stdin=subprocess.PIPE)

    def kill(self, job, task):
        process = self.processes.pop((job, task))
        process.kill()
        process.communicate()


def connect(spec, partitioner):
    """Makes this process the coordinator of the cluster, and gives its strategy."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(spec), rpc_layer="grpc"
    )
    return tf.distribute.experimental.ParameterServerStrategy(resolver, partitioner)


def leave():
    """Ends the coordinator. In a normal exit, TensorFlow would log errors about stopped tasks."""
    sys.stdout.flush()
    os._exit(0)


def free_addresses(count):
    with contextlib.ExitStack() as stack:  # all held at once, so that they differ
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]


def serve(spec, job, task):
    _server = tf.distribute.Server(spec, job, task, protocol="grpc")
    sys.stdin.read()  # ends when the process that started this one does, however it ends
    os._exit(0)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
