"""Runs a command on simulated GPUs, and lets tests look at them.

    python tests/gpu/simulated_gpu.py 2 python -m pytest tests/gpu

Every process that the command starts gets the GPUs when it imports TensorFlow. The first run
downloads TensorFlow's CUDA wheel to read its kernel registrations, and keeps them under build/.
"""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().with_suffix(".cc")
COUNT = int(os.environ.get("SIMULATED_GPUS", 0))
LIBRARY = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"

_PRINT_KERNELS = """
import sys
from tensorflow.python.framework.kernels import get_all_registered_kernels
sys.stdout.buffer.write(get_all_registered_kernels().SerializeToString())
"""


def environment(gpus):
    """This process's environment, with that many GPUs in place of those that it has."""
    own = ("SIMULATED_GPUS", "SIMULATED_GPU_KERNELS", LIBRARY)
    plain = {name: value for name, value in os.environ.items() if name not in own}
    if not gpus:
        return plain
    version = importlib.metadata.version("tensorflow-cpu")
    folder = SOURCE.parents[2] / "build" / "simulated_gpu" / version
    folder.mkdir(parents=True, exist_ok=True)
    kernels = folder / "kernels.pb"
    library = folder / f"{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]}.so"
    if not kernels.exists():
        kernels.write_bytes(_gpu_kernels(version, plain))
    if not library.exists():
        _compile(library)
    # oneDNN rewrites graphs to kernels of its own, which the CUDA wheel does not register.
    settings = dict(zip(own, map(str, (gpus, kernels, library)), strict=True))
    return plain | settings | {"TF_ENABLE_ONEDNN_OPTS": "0"}


def _gpu_kernels(version, variables):
    """The registrations that only the CUDA wheel has, as a serialized `KernelList`."""
    from tensorflow.core.framework.kernel_def_pb2 import KernelList
    from tensorflow.python.framework.kernels import get_all_registered_kernels

    with tempfile.TemporaryDirectory() as folder:
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.check_call([sys.executable, "-m", "pip", *install, f"tensorflow=={version}"])
        printed = subprocess.check_output(
            [sys.executable, "-c", _PRINT_KERNELS], env=variables | {"PYTHONPATH": folder}
        )
    known = {str(kernel) for kernel in get_all_registered_kernels().kernel}
    added = [
        kernel
        for kernel in KernelList.FromString(printed).kernel
        if kernel.device_type == "GPU" and str(kernel) not in known
        # No kernel of the CPU can stand in for these.
        if not any(word in kernel.op for word in ("Nccl", "Xla", "_Fused"))
    ]
    return KernelList(kernel=added).SerializeToString()


def _compile(library):
    import tensorflow as tf

    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    flags += ["-l:libtensorflow_cc.so.2", f"-Wl,-rpath,{tf.sysconfig.get_lib()}"]
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-DNDEBUG", "-w"]
    subprocess.check_call([*compiler, SOURCE, "-o", library, *flags])


def needs_gpus(count):
    """A mark for a test that runs only with at least that many simulated GPUs."""
    import pytest

    return pytest.mark.skipif(count > COUNT, reason=f"needs {count} simulated GPUs: see .ci/gpu")


@contextlib.contextmanager
def crossings():
    """Gives a list that afterwards holds the bytes of each copy from one device to another."""
    device, found = ctypes.CDLL(os.environ[LIBRARY]), []
    device.start_recording()
    try:
        yield found
    finally:
        sizes = ctypes.POINTER(ctypes.c_int64)()
        count = device.stop_recording(ctypes.byref(sizes))
        found += sizes[:count] if count else []


@contextlib.contextmanager
def tensors_up_to(size):
    """Within it, a GPU runs out of memory at any tensor of more than `size` bytes."""
    device = ctypes.CDLL(os.environ[LIBRARY])
    device.limit_tensors(ctypes.c_int64(size))
    try:
        yield
    finally:
        device.limit_tensors(ctypes.c_int64(2**63 - 1))


if __name__ == "__main__":
    gpus, *command = sys.argv[1:]
    os.execvpe(command[0], command, environment(int(gpus)))
