"""Runs a program in a network of its own, which nothing else can reach. It needs Linux.

    python examples/private_network.py COMMAND...

TensorFlow's servers listen on every interface, even when they are given 127.0.0.1, and they run
the ops of anyone who connects. A local cluster is safe only in such a network.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_INSIDE = "TF_EMBAG_PRIVATE_NETWORK"
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
_WAYS = ["unshare", "--net"], ["unshare", "--net", "--map-root-user"]  # for root, and for others


def enter(command=None):
    """Restarts this program in a private network. Returns whether it is in one."""
    if _INSIDE in os.environ and command is None:
        return True
    if shutil.which("unshare"):
        for way in _WAYS:
            launcher = [*way, sys.executable, __file__, "--inside"]
            if subprocess.run([*launcher, "true"], capture_output=True).returncode == 0:
                sys.stdout.flush()
                os.execvp(way[0], [*launcher, *(command or [sys.executable, *sys.orig_argv[1:]])])
    return False


def start_loopback():
    """A new network's loopback interface is down."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _run_inside(command):
    start_loopback()
    settings = {_INSIDE: "1", "no_grpc_proxy": "127.0.0.1,localhost"}
    os.execvpe(command[0], command, os.environ | settings)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--inside":
        _run_inside(sys.argv[2:])
    enter(sys.argv[1:])
    sys.exit("This machine cannot make a private network: `unshare --net` failed or is missing.")
